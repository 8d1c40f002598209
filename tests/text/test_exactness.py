"""A faster library may only ever change the speed."""

import json
import sys
import unicodedata

import pytest
from awkward_texts import awkward_texts
from tokenizers import AddedToken, Tokenizer

import feedline as fl
from feedline.text import Tokenize, encoders, exactness

pytestmark = pytest.mark.slow

NAMES = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
]
# Runs of one character have equally good splits, between which a score's last bit decides.
RUNS = [f"{word} {c * n}" for word in ("", "x") for c in "-.=*_0a!w" for n in range(2, 24)]


@pytest.fixture(autouse=True)
def fresh_encoders():
    encoders.encoder_of.cache_clear()
    yield
    encoders.encoder_of.cache_clear()


def ids_by(function, texts):
    return [row.tolist() for row in fl.source(texts).map(function)]


def assert_exact(tokenizer, texts, is_fast):
    function = Tokenize(tokenizer)
    assert bool(encoders._by_fastokens(function._definition, False)) == is_fast
    found = ids_by(function, texts)
    due = (tokenizer.encode(text, add_special_tokens=False).ids for text in texts)
    assert [text for text, a, b in zip(texts, found, due, strict=True) if a != b] == []


@pytest.mark.parametrize("name", NAMES)
def test_the_ids_are_those_of_transformers(name):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(name)
    texts = awkward_texts(1000, reference.all_special_tokens[:8]) + RUNS
    # Reading it by name again would take seconds, and only SmolLM2's is rebuilt differently.
    function = Tokenize(name if "Smol" in name else reference)
    is_fast = bool(encoders._by_fastokens(function._definition, False))
    assert is_fast == (name in NAMES[:2])
    for adds in (False, True):
        function.add_special_tokens = adds
        due = [reference.backend_tokenizer.encode(t, add_special_tokens=adds).ids for t in texts]
        assert due[-500] == reference(texts[-500], add_special_tokens=adds)["input_ids"]
        assert ids_by(function, texts) == due


def test_a_transformers_tokenizer_counts_with_its_tokens_and_not_with_its_last_call(small):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=small, pad_token="<pad>")
    tokenizer.add_tokens(["camelCase"])
    text = "a camelCase<pad> and more"
    for splits in (False, True):
        tokenizer.split_special_tokens = splits
        tokenizer(text, truncation=True, padding="max_length", max_length=3)
        function = Tokenize(tokenizer)
        assert function(text).tolist() == tokenizer(text)["input_ids"]
        assert (tokenizer.pad_token_id in function(text)) != splits


@pytest.mark.parametrize("kind", exactness.PRE_TOKENIZERS)
def test_fastokens_is_exact_on_every_kind_that_it_is_given(kind, byte_level):
    steps = [
        step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step
        for step in exactness.PRE_TOKENIZERS[kind]
    ]
    fields = byte_level(pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    characters = [chr(c) for c in [*range(0x3400), *range(0xE000, 0x20000, 7)]]
    texts = [f"{c}a{c}1{c}!" for c in characters]
    texts = ["".join(texts[n : n + 16]) for n in range(0, len(texts), 16)]
    if kind == "Qwen 2":
        fields["normalizer"] = {"type": "NFC"}
        texts += [unicodedata.normalize("NFD", text) for text in texts]
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    tokenizer.add_special_tokens(["<|end|>", "<|e|>"])
    assert_exact(tokenizer, texts + awkward_texts(2000, ["<|end|>", "<|e|>"]), True)


@pytest.mark.parametrize(
    ("token", "is_fast"),
    [
        (AddedToken("camelCase", normalized=True), True),
        (AddedToken("a<|", normalized=True), False),
        (AddedToken("|>a", normalized=True), False),
        (AddedToken("<mask>", lstrip=True), False),
    ],
)
def test_added_tokens_are_found_as_tokenizers_finds_them(small, token, is_fast):
    small.add_special_tokens(["<|end|>"])
    small.add_tokens([token])
    texts = ["a<|end|>a", *awkward_texts(500, ["<|end|>", token.content])]
    assert_exact(small, texts, is_fast)


def test_a_byte_that_the_vocabulary_lacks_is_left_out(byte_level):
    fields = byte_level(ends="a")
    fields["model"]["merges"].remove(["\u0104", "a"])
    fields["model"]["vocab"]["unused"] = fields["model"]["vocab"].pop("\u0104")
    assert_exact(Tokenizer.from_str(json.dumps(fields)), ["a b", "a\x04b", "c"] * 30, True)


def test_it_works_without_fastokens(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert_exact(small, awkward_texts(50), False)


def test_a_fastokens_that_gives_other_ids_is_not_used(small, byte_level, monkeypatch):
    import fastokens

    other = fastokens.Tokenizer.from_json_str(Tokenize(small)._definition.content.decode())
    small = Tokenizer.from_str(json.dumps(byte_level(ends="s")))
    monkeypatch.setattr(fastokens, "Tokenizer", type("Off", (), {"from_json_str": lambda _: other}))
    assert_exact(small, awkward_texts(50), False)
