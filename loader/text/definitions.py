"""A tokenizer in any of its forms, as the JSON that alone decides its ids."""

import hashlib
import importlib.util
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from feedline.errors import ArgumentError
from feedline.lazy import require

_FORMS = (
    "a name on the Hugging Face Hub, a folder, a tokenizer.json, a tokenizers.Tokenizer or a "
    "transformers tokenizer"
)


class Definition(NamedTuple):
    """It holds no name or path, so that a fingerprint follows the content alone."""

    # A tokenizer.json without truncation and padding.
    content: bytes
    # Whether a special token within a text is encoded as ordinary text. The JSON has no such field.
    splits_special_tokens: bool
    digest: str


def definition_of(operation: str, tokenizer: Any) -> Definition:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _opened(operation, os.path.expanduser(tokenizer))
    splits = getattr(tokenizer, "split_special_tokens", None)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if splits is None:
        splits = getattr(backend, "encode_special_tokens", False)
    if isinstance(backend, dict):
        fields = backend
    elif hasattr(backend, "to_str"):
        fields = json.loads(backend.to_str())
    else:
        raise ArgumentError(
            f"{operation}: tokenizer must be {_FORMS} that is built on tokenizers, not a "
            f"{type(tokenizer).__name__}. Call any other tokenizer in a map of your own."
        )
    # A transformers tokenizer keeps those of its last call.
    fields = fields | {"truncation": None, "padding": None}
    content = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    return Definition(content, bool(splits), hashlib.sha256(content).hexdigest())


def _opened(operation: str, name: str) -> Any:
    try:
        if os.path.isfile(name) or name.endswith(".json"):
            return _fields_in(name)
        if importlib.util.find_spec("transformers") and not _is_only_a_file(name):
            # It may build another tokenizer than the tokenizer.json describes.
            return require("transformers", "text").AutoTokenizer.from_pretrained(name)
        if os.path.isdir(name):
            return _fields_in(os.path.join(name, "tokenizer.json"))
        hub = require("huggingface_hub", "text")
        return _fields_in(hub.hf_hub_download(name, "tokenizer.json"))
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"{operation}: can't load the tokenizer {name!r}. Give {_FORMS}. The reason: {error}"
        ) from error


def _is_only_a_file(folder: str) -> bool:
    """Whether it is a folder in which transformers would find no class to build."""
    configs = (os.path.join(folder, name) for name in ("config.json", "tokenizer_config.json"))
    return os.path.isdir(folder) and not any(map(os.path.exists, configs))


def _fields_in(path: str) -> dict[str, Any]:
    fields = json.loads(Path(path).read_bytes())
    if not isinstance(fields, dict) or not isinstance(fields.get("model"), dict):
        raise ValueError(f"{path} is no tokenizer.json, since it has no model.")
    return fields
