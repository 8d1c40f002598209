"""Which tokenizers fastokens may stand in for.

tests/text/test_exactness.py compares it with tokenizers on each kind that is named here. Other
kinds are left to tokenizers: fastokens is known to differ on some added tokens, for example.
"""

from typing import Any, NamedTuple

from feedline.lazy import require

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")


def _bytes(*, use_regex: bool, add_prefix_space: bool = False) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "use_regex": use_regex}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


PRE_TOKENIZERS = {
    "GPT-2": [_bytes(use_regex=True)],
    "prefix space": [_bytes(use_regex=True, add_prefix_space=True)],
    "digits": [{"type": "Digits", "individual_digits": True}, _bytes(use_regex=True)],
    "Llama 3": [_split(_LLAMA_3), _bytes(use_regex=False)],
    "Qwen 2": [_split(_QWEN_2), _bytes(use_regex=False)],
}
_CASE_BLIND = {kind for kind, steps in PRE_TOKENIZERS.items() if "(?i" in str(steps)}
_BPE_OPTIONS = "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip"
_TRIED_TEXTS = (
    "",
    " ",
    "It's 12345.6,\t'll DON'T  x86_64\r\n\n   def f():\xa0\u3000pass \n",
    "Cafe\u0301 \ufb01n \u2167\xb2 \u4e2d\u6587\u3002\ud55c \u0645\u0631 \U0001f44d\U0001f3fd  ",
)
_TRIED_TOKENS = 16


class Trial(NamedTuple):
    """It catches a release of fastokens that reads the tokenizer differently."""

    kind: str
    texts: tuple[str, ...]
    # Each text's ids, without and with special tokens.
    ids: tuple[list[list[int]], ...]


def trial_of(fields: dict[str, Any], content: bytes) -> Trial | None:
    if not (kind := kind_of(fields)):
        return None
    added = [token["content"] for token in fields["added_tokens"]]
    some = dict.fromkeys(added[:_TRIED_TOKENS] + added[-_TRIED_TOKENS:])
    texts = (*_TRIED_TEXTS, "".join(f"{token}a {token} {token}" for token in some))
    tokenizer = require("tokenizers", "text").Tokenizer.from_str(content.decode())
    encode = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode
    ids = ([encode(text, add_special_tokens=adds).ids for text in texts] for adds in (False, True))
    return Trial(kind, texts, tuple(ids))


def is_exact_on(kind: str, texts: list[str]) -> bool:
    """A pattern's case-blind `'s` also matches a long s in tokenizers, but not in fastokens."""
    if kind not in _CASE_BLIND:
        return True
    return not any("\u017f" in text and "'\u017f" in text for text in texts)


def kind_of(fields: dict[str, Any]) -> str | None:
    """Its name in `PRE_TOKENIZERS`, if it is a byte-level BPE with nothing unusual."""
    model, normalizers = fields["model"], _steps(fields.get("normalizer"), "normalizers")
    if model.get("type") != "BPE" or any(map(model.get, _BPE_OPTIONS)):
        return None
    if normalizers not in ([], [{"type": "NFC"}]):
        return None
    if not _are_plain(fields.get("added_tokens", []), bool(normalizers)):
        return None
    steps = _steps(fields.get("pre_tokenizer"), "pretokenizers")
    steps = [{key: step[key] for key in step if key != "trim_offsets"} for step in steps]
    return next((kind for kind, known in PRE_TOKENIZERS.items() if steps == known), None)


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return part[key] if part["type"] == "Sequence" else [part]


def _are_plain(added: list[dict[str, Any]], has_normalizer: bool) -> bool:
    """tokenizers finds normalized tokens in a second pass, and fastokens finds all in one."""
    if any(token[option] for token in added for option in _TOKEN_OPTIONS):
        return False
    first = {token["content"] for token in added if not token["normalized"]}
    second = {token["content"] for token in added if token["normalized"]}
    if not second:
        return True
    return not (has_normalizer or _may_begin_in(first, second) or _may_begin_in(second, first))


def _may_begin_in(tokens: set[str], others: set[str]) -> bool:
    """Whether a text can have one of the tokens begin within one of the others."""
    prefixes = {token[:end] for token in tokens for end in range(1, len(token) + 1)}
    for other in others:
        for start in range(len(other)):
            rest = other[start:]
            if rest in prefixes or any(rest[:end] in tokens for end in range(1, len(rest))):
                return True
    return False
