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
    """Replace each text by its token ids, as a 1-D int32 array: `pipe.map(Tokenize(name))`.

    An element is a string, or a row whose `field` is one. To keep a row's other fields, use
    `pipe.map(Tokenize(name), input_col="text", output_col="input_ids")`. A row that has no text,
    such as None or a string with a lone surrogate, is a bad sample.

    `tokenizer` is a name on the Hugging Face Hub, a folder, a `tokenizer.json`, a
    `tokenizers.Tokenizer` or a transformers tokenizer. It is read once, here, so workers need
    neither the Hub nor transformers, and tokens that you add to it later are not seen.

    The ids are those of `AutoTokenizer.from_pretrained(name)(text, add_special_tokens=...)`. Texts
    are never truncated or padded. Where transformers isn't installed, a name or folder stands for
    its `tokenizer.json`. A tokenizer with BPE dropout, or one written in Python, is refused.

    It needs the `text` extra. Byte-level BPE tokenizers such as those of GPT-2, SmolLM2, Llama 3
    and Qwen 2 run in fastokens, at tens of times the speed. SentencePiece, WordPiece and all other
    kinds run in tokenizers, which is as fast only from its release 1.0 on. Each process uses one
    thread.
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
