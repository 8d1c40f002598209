"""Opening Hugging Face's tokenizers, and leaving out what their last call has left in them."""

import copy
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from feedline.errors import ArgumentError, FeedlineError
from feedline.lazy import require

# A transformers tokenizer keeps each call's warnings in this attribute, and its truncation and
# padding in its backend. None of them changes the next call's ids, but a fingerprint would differ.
WARNINGS = "deprecation_warnings"
_OF_LAST_CALL = "truncation", "padding"


def split_json(backend: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The fields of its tokenizer.json without truncation and padding, and then those two."""
    fields = json.loads(backend.to_str())
    return fields | dict.fromkeys(_OF_LAST_CALL), tuple(map(fields.get, _OF_LAST_CALL))


def unused_copy(tokenizer: Any) -> Any:
    """A copy of a transformers tokenizer, as it was before any call."""
    own = copy.deepcopy(tokenizer)
    setattr(own, WARNINGS, {})
    if backend := getattr(own, "backend_tokenizer", None):
        for option in _OF_LAST_CALL:
            getattr(backend, f"no_{option}")()
    return own


def opened(operation: str, tokenizer: Any, forms: str, needs_transformers: bool = False) -> Any:
    """What a name, folder or file stands for. `forms` says in errors what the operation takes."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    name, has_transformers = os.path.expanduser(tokenizer), importlib.util.find_spec("transformers")
    if needs_transformers and not has_transformers:
        raise ArgumentError(f"{operation} needs transformers. Run `pip install transformers`.")
    is_file = os.path.isfile(name) or name.endswith(".json")
    try:
        if needs_transformers or (has_transformers and not is_file and not _has_only_a_file(name)):
            # It may build another tokenizer than the tokenizer.json describes, as for SmolLM2.
            return require("transformers", "text").AutoTokenizer.from_pretrained(name)
        content = Path(name if is_file else _json_path(name)).read_text("utf-8")
        return require("tokenizers", "text").Tokenizer.from_str(content)
    except FeedlineError:
        raise
    except Exception as error:  # tokenizers raises no narrower class
        raise ArgumentError(
            f"{operation}: can't load the tokenizer {name!r}. Give {forms}. The reason: {error}"
        ) from error


def _json_path(name: str) -> str:
    if os.path.isdir(name):
        return os.path.join(name, "tokenizer.json")
    return str(require("huggingface_hub", "text").hf_hub_download(name, "tokenizer.json"))


def _has_only_a_file(folder: str) -> bool:
    """Whether it is a folder in which transformers would find no class to build."""
    configs = (os.path.join(folder, name) for name in ("config.json", "tokenizer_config.json"))
    return os.path.isdir(folder) and not any(map(os.path.exists, configs))
