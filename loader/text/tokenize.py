"""`Tokenize`: from plain text to token ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.columns.bulk import BulkFunction
from feedline.columns.kinds import Ragged, unstack
from feedline.text.definitions import definition_of
from feedline.text.encoders import Preload, encoder_of
from feedline.transforms.printing import ShowsArguments


class Tokenize(ShowsArguments, BulkFunction):
    """Replaces each text by its token ids, as a 1-D int32 array. It never truncates or pads.

    The ids are those of `AutoTokenizer.from_pretrained(name)(text, add_special_tokens=...)`. To
    keep a row's other fields, map it with `input_col="text", output_col="input_ids"`.

    Args:
        tokenizer: A name on the Hugging Face Hub, a folder, a `tokenizer.json`, a
            `tokenizers.Tokenizer` or a transformers tokenizer. It is read once, here, so workers
            need neither the Hub nor transformers, and later changes to it are not seen.
        field: Where a row holds its text. An element may also be a bare string.
        add_special_tokens: Adds those that the tokenizer puts around a text.

    Examples:
        >>> from tokenizers import Tokenizer, models, pre_tokenizers
        >>> words = Tokenizer(models.WordLevel({"a": 0, "cat": 1}))
        >>> words.pre_tokenizer = pre_tokenizers.Whitespace()
        >>> list(fl.source([{"text": "a cat"}]).map(text.Tokenize(words)))
        [array([0, 1], dtype=int32)]

    Notes:
        Byte-level BPE tokenizers, such as those of GPT-2, SmolLM2, Llama 3 and Qwen 2, run in
        fastokens at tens of times the speed. All others run in tokenizers, which is as fast only
        from its release 1.0 on. Each process uses one thread.

        A row without text, such as None or a string with a lone surrogate, is a bad sample. Where
        transformers isn't installed, a name or folder stands for its `tokenizer.json`. A tokenizer
        with BPE dropout, or one written in Python, is refused.
    """

    def __init__(
        self, tokenizer: Any, field: str | int = "text", *, add_special_tokens: bool = False
    ) -> None:
        self.field = field
        self.add_special_tokens = arguments.choice(
            "Tokenize: add_special_tokens", add_special_tokens, (False, True)
        )
        self._definition = definition_of("Tokenize", tokenizer)
        self._preload = Preload(self._definition, self.add_special_tokens)

    def __call__(self, element: Any) -> NDArray[np.int32]:
        text = self._text_of(element)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text has the lone surrogate {text[error.start]!a} at character "
                f"{error.start:,}, which is no Unicode. Mend it in an earlier map, as with "
                "text.encode(errors='replace').decode()."
            ) from None
        return self._encode([text]).values

    def apply_columns(self, columns: Any) -> Ragged:
        rows = columns[self.field] if isinstance(columns, dict) else columns
        texts = unstack(rows)
        if set(map(type, texts)) != {str}:
            texts = list(map(self._text_of, unstack(columns)))
        return self._encode(texts)

    def _encode(self, texts: list[str]) -> Ragged:
        return encoder_of(self._definition, self.add_special_tokens)(texts)

    def _text_of(self, element: Any) -> str:
        text, name = element, "the element"
        if isinstance(element, Mapping):
            if self.field not in element:
                raise LookupError(
                    f"the row has no field {self.field!r}, only {list(element)}. Name the text's "
                    "field with field=."
                )
            text, name = element[self.field], f"the field {self.field!r}"
        elif isinstance(element, tuple) and isinstance(self.field, int):
            text, name = element[self.field], f"the field {self.field}"
        elif isinstance(element, tuple) and self.field in getattr(element, "_fields", ()):
            text, name = getattr(element, str(self.field)), f"the field {self.field!r}"
        if not isinstance(text, str):
            kind = "None" if text is None else f"a {type(text).__name__}"
            raise TypeError(
                f"{name} is {kind}, not a string. Filter out such rows, or make them strings in "
                "an earlier map. Tokenize goes before batch."
            )
        return text
