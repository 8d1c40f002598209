"""Batches of packed documents, as transformers and flash attention take them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from feedline.batchify.arrays import Array, as_arrays, common_dtype
from feedline.batchify.base import FieldBatchify, mismatch
from feedline.errors import BatchError
from feedline.protocol import slots

# The label that torch's cross entropy leaves out.
IGNORED = -100
TOKEN_FIELDS = "input_ids", "tokens"
LABEL_FIELDS = "labels", "shift_labels"
# Each is 0 on the tokens that aren't learned.
MASK_FIELDS = (
    *("attention_mask", "loss_mask", "loss_masks", "label_mask", "labels_mask"),
    *("completion_mask", "response_mask", "assistant_mask", "assistant_masks"),
)
# What `pack` adds to each row.
PACKED_FIELDS = frozenset({"segment_ids", "positions"})
# With any attention mask, transformers lets the documents of a row attend to each other.
_REPLACED = {*TOKEN_FIELDS, *PACKED_FIELDS, "position_ids", "attention_mask"}
# From this average size on, filling piece by piece is quicker than computing with `repeat`.
LONG_PIECE = 100

# The batch's length, its count of filler, and those samples if the function may move them.
_current: ContextVar[tuple[int, int, list[Any]]] = ContextVar("filler", default=(0, 0, []))


def call_with_filler(
    function: Callable[[Any], Any], batch: list[Any], count: int, keeps_order: bool
) -> Any:
    """`function(batch)`, where the last `count` samples are filler."""
    token = _current.set((len(batch), count, [] if keeps_order else batch[-count:]))
    try:
        return function(batch)
    finally:
        _current.reset(token)


def _filler_in(samples: Sequence[Any]) -> int:
    """How many of the last samples are filler. None are, in a list that the user has rearranged."""
    length, count, filler = _current.get()
    is_same = len(samples) == length and all(map(operator.is_, samples[-count:], filler))
    return count if is_same else 0


@lru_cache(maxsize=16)
def _numbers(count: int, dtype: np.dtype[Any]) -> Array:
    return np.arange(count, dtype=dtype)


def fill_positions(out: Array, sizes: list[int]) -> None:
    """Write each token's position within its piece, for consecutive pieces of these sizes."""
    if sizes and len(out) >= LONG_PIECE * len(sizes):
        # A memoryview is sliced in half the time of an array.
        numbers, memory, start = _numbers(1 << max(sizes).bit_length(), out.dtype).data, out.data, 0
        for size in sizes:
            memory[start : start + size] = numbers[:size]
            start += size
    else:
        counts = np.array(sizes, np.int64)
        starts = (counts.cumsum() - counts).astype(out.dtype)
        np.subtract(np.arange(len(out), dtype=out.dtype), starts.repeat(counts), out)


class Packed(FieldBatchify):
    """Makes a model's arguments of rows from `pack`, for `model(**batch)`.

    `input_ids`, `labels` and `position_ids` are int64, with one row a sample. Labels are the
    samples' own or else the tokens, unshifted. They are -100 at each document's start, on padding,
    on the filler of a last step, and where a mask such as `loss_mask` or `assistant_masks` is 0.
    `cu_seq_lens_q` and `cu_seq_lens_k` are the documents' boundaries in the flattened rows, where
    a row's padding counts as one, and `max_length_q` and `max_length_k` the longest. `use_cache` is
    False, or the documents would attend to each other. Other fields are kept, except
    `attention_mask`.

    Samples without `segment_ids` are one document each, and are joined into a single row.
    """

    def combine(self, values: Sequence[Any], field: str) -> dict[str, Any]:
        fields = _fields(values, field)
        name = _name_of_tokens(fields, field)
        lengths = _lengths(fields, name, field)
        is_packed = "segment_ids" in fields
        if is_packed and len(set(lengths)) > 1:
            found = [f"has {length} tokens" for length in lengths]
            raise mismatch(field, lengths, found, "Give every pack the same length.")
        total = sum(lengths)
        shape = (len(values), lengths[0]) if is_packed else (1, total)

        def joined(key: str, is_ids: bool) -> Array:
            return _joined(fields[key], shape, is_ids, f"{field}[{key!r}]")

        # One place more, so that the end is the last boundary.
        is_start = np.zeros(total + 1, bool)
        is_start[[0, *accumulate(lengths)]] = True
        is_padding = np.zeros(total, bool)
        if is_packed:
            segments = np.concatenate(fields["segment_ids"])
            is_start[1:-1] |= segments[1:] != segments[:-1]
            is_padding = segments == 0
        if filler := _filler_in(values):
            is_padding[sum(lengths[:-filler]) :] = True
        boundaries = is_start.nonzero()[0]
        sizes = (boundaries[1:] - boundaries[:-1]).tolist()
        batch: dict[str, Any] = {
            "input_ids": joined(name, True),
            "labels": joined("labels" if "labels" in fields else name, True),
            "position_ids": slots.empty(shape, np.int64),
        }
        batch["labels"][_masked(fields, is_start[:-1] | is_padding).reshape(shape)] = IGNORED
        fill_positions(batch["position_ids"].ravel(), sizes)
        longest = max(sizes, default=0)
        batch |= {key: boundaries.astype(np.int32) for key in ("cu_seq_lens_q", "cu_seq_lens_k")}
        batch |= {"max_length_q": longest, "max_length_k": longest, "use_cache": False}
        for key in fields:
            if key not in _REPLACED and key not in batch:
                batch[key] = joined(key, key == "shift_labels")
                if key in LABEL_FIELDS or key in MASK_FIELDS:
                    batch[key][is_padding.reshape(shape)] = IGNORED if key in LABEL_FIELDS else 0
        return batch


def _masked(fields: Mapping[str, Sequence[Array]], is_ignored: Array) -> Array:
    """Adds the tokens that the samples' own fields leave out of the loss."""
    for key in fields.keys() & MASK_FIELDS:
        is_ignored |= np.concatenate(fields[key]) == 0
    if "shift_labels" in fields and "labels" not in fields:
        is_ignored[1:] |= np.concatenate(fields["shift_labels"])[:-1] == IGNORED
    return is_ignored


def _fields(values: Sequence[Any], field: str) -> dict[str, Sequence[Array]]:
    samples = [value if isinstance(value, Mapping) else {"tokens": value} for value in values]
    if any(sample.keys() != samples[0].keys() for sample in samples):
        keys = [frozenset(sample) for sample in samples]
        found = [f"has the fields {list(sample)}" for sample in samples]
        raise mismatch(field, keys, found, "Give all samples the same fields with a map.")
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {key: as_arrays(column, f"{field}[{key!r}]") for key, column in columns.items()}


def _name_of_tokens(fields: Mapping[str, Any], field: str) -> str:
    names = [name for name in TOKEN_FIELDS if name in fields]
    if len(names) != 1:
        raise BatchError(
            f"batchify.Packed needs either 'input_ids' or 'tokens', and {field} has the fields "
            f"{list(fields)}. Rename or drop one with a map."
        )
    return names[0]


def _lengths(fields: Mapping[str, Sequence[Array]], name: str, field: str) -> list[int]:
    lengths = [array.size for array in fields[name]]
    for key, arrays in fields.items():
        for row, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
            if array.shape != (length,):
                raise BatchError(
                    f"{field}[{key!r}] has shape {array.shape} in row {row} of the batch, and "
                    f"batchify.Packed needs one value a token, {(length,)}. Reshape or drop it "
                    "with a map.",
                    row=row,
                )
    return lengths


def _joined(arrays: Sequence[Array], shape: tuple[int, int], is_ids: bool, field: str) -> Array:
    # An empty list is float64 to NumPy.
    filled = [array for array in arrays if array.size]
    dtype = common_dtype(filled, field) if filled else np.dtype(np.int64)
    if is_ids and dtype.kind not in "iu":
        raise BatchError(f"{field} has dtype {dtype}. Convert it to integers with a map.")
    batch = slots.empty(shape, np.int64 if is_ids else dtype)
    np.concatenate(arrays, out=batch.reshape(-1), casting="unsafe")
    return batch


class PackedOrOther:
    """Gives `other` all but packed rows. Those go to `Packed`, if that does the same job.

    The rows decide and not the pipe, since a map may rename fields or files may hold such rows.
    """

    def __init__(self, other: Callable[[Any], Any], is_replaceable: bool) -> None:
        self.__name__ = getattr(other, "__name__", type(other).__name__)
        self._other, self._is_replaceable, self._packed = other, is_replaceable, Packed()

    def __call__(self, rows: Sequence[Any]) -> Any:
        if not isinstance(rows[0], Mapping) or not rows[0].keys() >= PACKED_FIELDS:
            return self._other(rows)
        if not self._is_replaceable:
            raise BatchError(
                f"{self.__name__} would let the documents of a packed row attend to each other. "
                "Leave data_collator out, which gives batchify.Packed(); or, if they should, drop "
                "segment_ids and positions with a map."
            )
        return self._packed(rows)
