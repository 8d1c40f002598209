"""A tokenizer in any of its forms, as the JSON that alone decides its ids."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from feedline.errors import ArgumentError
from feedline.text import exactness, hugging_face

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
    tokenizer = hugging_face.opened(operation, tokenizer, _FORMS)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    splits = getattr(backend, "encode_special_tokens", False)
    splits = bool(getattr(tokenizer, "split_special_tokens", splits))
    try:
        fields, _ = hugging_face.split_json(backend)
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
