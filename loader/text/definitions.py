"""A tokenizer in any of its forms, as the JSON that alone decides its ids."""

import hashlib
import importlib.util
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.errors import ArgumentError, FeedlineError
from feedline.lazy import require
from feedline.text import exactness

_FORMS = (
    "a name on the Hugging Face Hub, a folder, a tokenizer.json, a tokenizers.Tokenizer or a "
    "transformers tokenizer that is built on one"
)


@dataclass(frozen=True)
class Definition:
    """It holds no name or path, so that a fingerprint follows the content alone."""

    # A tokenizer.json without truncation and padding.
    content: bytes = field(compare=False, repr=False)
    digest: str
    # Whether a special token within a text is encoded as ordinary text. The JSON has no such field.
    splits_special_tokens: bool
    is_unigram: bool
    # Texts with their ids, which fastokens must reproduce. None where it isn't known to be exact.
    trial: exactness.Trial | None = field(compare=False, repr=False)


def definition_of(operation: str, tokenizer: Any) -> Definition:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _opened(operation, os.path.expanduser(tokenizer))
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    splits = getattr(backend, "encode_special_tokens", False)
    splits = bool(getattr(tokenizer, "split_special_tokens", splits))
    try:
        # A transformers tokenizer keeps the truncation and padding of its last call.
        fields = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    except Exception as error:  # tokenizers raises no narrower class
        raise ArgumentError(
            f"{operation}: tokenizer must be {_FORMS}, with no parts written in Python. This "
            f"{type(tokenizer).__name__} has no tokenizer.json ({error}). Call it in a map of your "
            "own."
        ) from error
    if fields["model"].get("dropout"):
        raise ArgumentError(
            f"{operation}: this tokenizer has BPE dropout, whose draws can't be seeded, so no run "
            "or resume would repeat its ids. Set its model's dropout to None."
        )
    content = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    return Definition(
        content,
        hashlib.sha256(content).hexdigest(),
        splits,
        fields["model"].get("type") == "Unigram",
        None if splits else exactness.trial_of(fields, content),
    )


def _opened(operation: str, name: str) -> Any:
    try:
        if os.path.isfile(name) or name.endswith(".json"):
            path = name
        elif importlib.util.find_spec("transformers") and not _has_only_a_file(name):
            # It may build another tokenizer than the tokenizer.json describes, as for SmolLM2.
            return require("transformers", "text").AutoTokenizer.from_pretrained(name)
        elif os.path.isdir(name):
            path = os.path.join(name, "tokenizer.json")
        else:
            path = require("huggingface_hub", "text").hf_hub_download(name, "tokenizer.json")
        return require("tokenizers", "text").Tokenizer.from_str(Path(path).read_text("utf-8"))
    except FeedlineError:
        raise
    except Exception as error:
        raise ArgumentError(
            f"{operation}: can't load the tokenizer {name!r}. Give {_FORMS}. The reason: {error}"
        ) from error


def _has_only_a_file(folder: str) -> bool:
    """Whether it is a folder in which transformers would find no class to build."""
    configs = (os.path.join(folder, name) for name in ("config.json", "tokenizer_config.json"))
    return os.path.isdir(folder) and not any(map(os.path.exists, configs))
