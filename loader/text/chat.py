"""`Chat`: from conversations to the ids and labels that TRL would train on."""

import importlib.util
import itertools
import json
import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.batchify.packed import IGNORED
from feedline.errors import ArgumentError
from feedline.text import hugging_face
from feedline.transforms.printing import ShowsArguments

_FORMS = "a transformers tokenizer, or its folder or name on the Hugging Face Hub"
_GENERATION_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Chat(ShowsArguments):
    """Applies a model's chat template, and makes `input_ids` and `labels` as TRL does.

    A sample is a list of messages, a dict that has one in `field`, or a dict with a `prompt` and
    a `completion`, which are both lists of messages or both strings. Labels are unshifted, and
    -100 where nothing is learned, as on a prompt.

    Args:
        tokenizer: A transformers tokenizer, or its folder or name on the Hugging Face Hub.
        field: Where a dict holds its messages.
        assistant_only: Learns only the assistant's turns. The template must mark them with
            `{% generation %}`, unless TRL is installed and has a marked one for the model.
        max_length: Keeps so many of the first tokens.

    Examples:
        >>> chat = text.Chat("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> turns = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
        >>> sorted(chat(turns))  # doctest: +SKIP
        ['input_ids', 'labels']

    Notes:
        A dict's `tools` and `chat_template_kwargs` go to the template. A sample that is left with
        nothing to learn is a bad sample.
    """

    def __init__(
        self,
        tokenizer: Any,
        field: str = "messages",
        *,
        assistant_only: bool = True,
        max_length: int | None = None,
    ) -> None:
        self._field = field
        self._assistant_only = arguments.choice(
            "Chat: assistant_only", assistant_only, (True, False)
        )
        self._max_length = arguments.optional_integer("Chat: max_length", max_length, 1)
        self._tokenizer = _own_tokenizer(tokenizer)
        self._template = _marked_template(self._tokenizer) if assistant_only else None

    def __call__(self, sample: Any) -> dict[str, NDArray[np.int32]]:
        row = sample if isinstance(sample, Mapping) else {self._field: sample}
        ids, is_learned = self._tokens(row)
        if not is_learned.any():
            raise ValueError(
                "Chat: this sample has no assistant's turn or completion to learn. Filter it out, "
                'or pass on_error="skip" to the loader.'
            )
        if not is_learned[: self._max_length].any():
            raise ValueError(
                f"Chat: max_length={self._max_length} leaves nothing to learn, since the answer "
                f'begins at token {is_learned.argmax()}. Raise it, or pass on_error="skip" to the '
                "loader, which drops such samples as TRL does."
            )
        ids, is_learned = ids[: self._max_length], is_learned[: self._max_length]
        return {"input_ids": ids, "labels": np.where(is_learned, ids, np.int32(IGNORED))}

    def _tokens(self, row: Mapping[str, Any]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """The ids, and which of them are learned."""
        prompt_ids = []
        # As in TRL, a prompt and a completion go before the messages that some data sets add.
        has_field = self._field != "messages" and self._field in row
        if has_field or row.get("prompt") is None or row.get("completion") is None:
            whole = self._rendered(row, _messages(row, self._field), self._assistant_only)
        elif isinstance(row["prompt"], str) and isinstance(row["completion"], str):
            end = self._tokenizer.eos_token or ""
            prompt_ids = self._tokenizer(row["prompt"])["input_ids"]
            whole = self._tokenizer(row["prompt"] + row["completion"].removesuffix(end) + end)
        else:
            prompt, completion = _messages(row, "prompt"), _messages(row, "completion")
            prompt_ids = self._rendered(row, prompt, False, add_generation_prompt=True)["input_ids"]
            whole = self._rendered(row, prompt + completion, self._assistant_only)
        ids = whole["input_ids"]
        is_learned = np.array(whole.get("assistant_masks", [1] * len(ids)), bool)
        # A token may span the prompt's end, and then belongs to the completion.
        in_prompt = itertools.takewhile(bool, map(operator.eq, prompt_ids, ids))
        is_learned[: sum(in_prompt)] = False
        return np.array(ids, np.int32), is_learned

    def _rendered(
        self, row: Mapping[str, Any], messages: list[Any], with_mask: bool, **options: Any
    ) -> Any:
        tools = row.get("tools")
        tools = json.loads(tools) if isinstance(tools, str) else tools
        tools = tools.tolist() if isinstance(tools, np.ndarray) else tools  # as pandas has lists
        # Some templates announce an empty list of tools.
        options |= {"chat_template": self._template, "tools": tools or None}
        options |= row.get("chat_template_kwargs") or {}
        return self._tokenizer.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=with_mask, **options
        )


def _messages(row: Mapping[str, Any], field: str) -> list[Any]:
    if field not in row:
        raise ValueError(
            f"Chat: this sample has the fields {list(row)}, and neither {field!r} nor a prompt and "
            "a completion. Name the field of the messages with field=."
        )
    value = row[field]
    messages = list(value) if isinstance(value, list | tuple | np.ndarray) else []
    if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise ValueError(
            f"Chat: {field!r} must be a list of dicts with a 'role' and a 'content', not "
            f"{value!r:.80}. Convert it with a map, or use text.Tokenize for plain text."
        )
    return messages


def _own_tokenizer(tokenizer: Any) -> Any:
    """A copy, which later changes to the user's tokenizer don't reach."""
    tokenizer = hugging_face.opened("Chat", tokenizer, _FORMS, needs_transformers=True)
    if not hasattr(tokenizer, "apply_chat_template") or not hasattr(tokenizer, "get_vocab"):
        raise ArgumentError(
            f"Chat: tokenizer must be {_FORMS}, not a {type(tokenizer).__name__}. Of a processor, "
            "pass its .tokenizer."
        )
    return hugging_face.unused_copy(tokenizer)


def _marked_template(tokenizer: Any) -> str | None:
    """One that marks the assistant's turns, or None if the tokenizer's own does."""
    if not tokenizer.chat_template:
        raise ArgumentError(
            "Chat: this tokenizer has no chat template. Take that of an instruction-tuned model, "
            "or set its chat_template. Prompts and completions that are strings need none, with "
            "assistant_only=False."
        )
    remedy = "Run `pip install trl`, which has marked templates for many models; or put"
    if importlib.util.find_spec("trl"):
        from trl.chat_template_utils import get_training_chat_template

        try:
            marked = get_training_chat_template(tokenizer, require_prefix_preservation=False)
        except ValueError:
            remedy = "TRL has no marked one for it. Put"
        else:
            return str(marked) if marked else None
    if _GENERATION_MARKER.search(tokenizer.get_chat_template()):
        return None
    raise ArgumentError(
        f"Chat: this tokenizer's chat template doesn't mark the assistant's turns. {remedy} "
        "{% generation %} and {% endgeneration %} around them in its chat_template; or pass "
        "assistant_only=False, which learns all of a conversation, or only its completion."
    )
