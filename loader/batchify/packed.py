"""Batches of packed documents, as transformers and flash attention take them."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from feedline import arguments
from feedline.batchify.arrays import Array, as_arrays, common_dtype
from feedline.batchify.base import FieldBatchify, mismatch
from feedline.columns.deferred import DeferredRows
from feedline.errors import ArgumentError, BatchError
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
_LONG_PIECE = 100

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
    if sizes and len(out) >= _LONG_PIECE * len(sizes):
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
    """Makes a transformers model's arguments out of packed documents, for `model(**batch)`.

    It takes rows from `pack`, lists from `pack_samples`, or single documents. A sample has its
    tokens in `tokens` or `input_ids`, or is an array of tokens. The batch is a dict:

    | Key | Type | Content |
    |---|---|---|
    | `input_ids` | int64, (rows, length) | The tokens |
    | `labels` | The same | The field `labels`, or else the tokens. They are not shifted |
    | `position_ids` | The same | From 0 in each document, and in a row's padding |
    | `cu_seq_lens_q`, `cu_seq_lens_k` | int32, 1-D | The documents' bounds in the flattened rows |
    | `max_length_q`, `max_length_k` | `int` | The length of the longest document |
    | `use_cache` | `False` | With a cache, a row's documents would attend to each other |

    Labels are -100 at each document's first token, on padding, on the filler rows of a last step,
    and where a mask is 0. A row's padding counts as one document.

    Args:
        eos: Makes each sample a row, such as a window of `datasets.Tokens`, in which a document
            ends at each of these tokens.
        pad_to: Pads each row to this length, with the token 0. A longer row is an error.
        concat: Fields that are joined along their first axis, in the samples' order, such as
            `pixel_values`. A sample may lack one, or have None or an empty array. If all samples
            do, the batch lacks the field.

    Examples:
        >>> documents = fl.source([[1, 2, 3], [4, 5], [6, 7, 8]])
        >>> (batch,) = documents.pack(4).batch(2).collate(batchify.Packed())
        >>> batch["labels"].tolist()
        [[-100, 2, 3, -100], [-100, -100, 7, 8]]
        >>> batch["cu_seq_lens_q"].tolist()
        [0, 3, 4, 5, 8]

    Notes:
        Samples that have no `segment_ids`, which `pack` adds, are one document each and are joined
        into a single row. So are the samples of all the lists from `pack_samples`, unless `pad_to`
        makes each list a row.

        The masks are `attention_mask`, `loss_mask(s)`, `label(s)_mask`, `completion_mask`,
        `response_mask` and `assistant_mask(s)`. The batch keeps the samples' other fields, except
        `attention_mask`. `shift_labels` gets -100 on padding.
    """

    def __init__(
        self, eos: int | None = None, pad_to: int | None = None, concat: Sequence[str] = ()
    ) -> None:
        self._eos = arguments.optional_integer("Packed: eos", eos, None)
        self._pad_to = arguments.optional_integer("Packed: pad_to", pad_to, 1)
        names = [concat] if isinstance(concat, str) else concat
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise ArgumentError(f"Packed: concat must be a list of field names, not {concat!r}.")
        if own := [n for n in names if n in _REPLACED or n in LABEL_FIELDS or n in MASK_FIELDS]:
            raise ArgumentError(f"Packed: {own[0]!r} has one value a token. Take it out of concat.")
        self._concat = tuple(names)

    def __repr__(self) -> str:
        options = {"eos": self._eos, "pad_to": self._pad_to, "concat": list(self._concat) or None}
        given = (f"{name}={value}" for name, value in options.items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    def combine(self, values: Sequence[Any], field: str) -> dict[str, Any]:
        filler = _filler_in(values)
        if not any(map(_is_list_of_samples, values)):
            return self._batch(values, None, len(values) - filler, field)
        lists = [value if isinstance(value, list | tuple) else [value] for value in values]
        firsts = [0, *accumulate(map(len, lists))]
        samples = [sample for each in lists for sample in each]
        try:
            return self._batch(samples, firsts, firsts[len(lists) - filler], field)
        except BatchError as error:
            if error.row is not None:  # the loader knows the origins by list
                error.row = bisect_right(firsts, error.row) - 1
            raise

    def combine_column(self, column: Any, field: str) -> Any:
        """Rows straight from `pack` list their pieces, so no segment ids are made and searched."""
        is_plain = self._eos is None and not self._pad_to and not self._concat
        if not (is_plain and type(column) is dict and column.keys() == {"tokens", *PACKED_FIELDS}):
            return super().combine_column(column, field)
        tokens, segments = column["tokens"], column["segment_ids"]
        is_ids = type(tokens) is np.ndarray and tokens.dtype.kind in "iu"
        if not is_ids or type(segments) is not DeferredRows or tokens.shape != segments.shape:
            return super().combine_column(column, field)
        ids, labels = slots.empty(tokens.shape, np.int64), slots.empty(tokens.shape, np.int64)
        ids[...] = tokens
        labels[...] = ids
        sizes = [size for row in segments.descriptions for size in row if size]
        boundaries = np.array([0, *accumulate(sizes)])
        labels.put(boundaries[:-1], IGNORED)
        for row, (*_, padding) in enumerate(segments.descriptions):
            if padding:
                labels[row, -padding:] = IGNORED
        return _arguments(ids, labels, boundaries)

    def _batch(
        self, values: Sequence[Any], firsts: list[int] | None, real: int, field: str
    ) -> dict[str, Any]:
        """`firsts` are the bounds of the samples' lists, if any. Filler follows `real` samples."""
        samples = [value if isinstance(value, Mapping) else {"tokens": value} for value in values]
        fields = _fields(samples, self._concat, field)
        name = _name_of_tokens(fields, field)
        lengths = _lengths(fields, name, field)
        is_packed = "segment_ids" in fields
        if firsts is None and (is_packed or self._eos is not None):
            firsts = list(range(len(samples) + 1))
        elif firsts is None or not self._pad_to:
            firsts = [0, len(samples)]
        shape, gaps = self._layout(lengths, firsts, is_packed, field)
        if any(gaps):
            fields = {key: _with_gaps(arrays, gaps) for key, arrays in fields.items()}
        starts = [0, *accumulate(map(operator.add, lengths, gaps))]

        def joined(key: str, is_ids: bool) -> Array:
            return _joined(fields[key], shape, is_ids, f"{field}[{key!r}]")

        # One place more, so that the end is the last boundary.
        is_start = np.zeros(starts[-1] + 1, bool)
        is_start[starts] = True
        is_padding = np.zeros(starts[-1], bool)
        if is_packed:
            segments = np.concatenate(fields["segment_ids"])
            is_start[1:-1] |= segments[1:] != segments[:-1]
            is_padding = segments == 0
        elif any(gaps):
            for end, gap in zip(starts[1:], gaps, strict=True):
                is_start[end - gap] = is_padding[end - gap : end] = True
        if self._eos is not None:
            is_start[1:] |= (np.concatenate(fields[name]) == self._eos) & ~is_padding
        is_padding[starts[real] :] = True
        ids, labels = joined(name, True), joined("labels" if "labels" in fields else name, True)
        labels[_masked(fields, is_start[:-1] | is_padding).reshape(shape)] = IGNORED
        batch = _arguments(ids, labels, is_start.nonzero()[0])
        for key in fields:
            if key not in _REPLACED and key not in batch:
                batch[key] = joined(key, key == "shift_labels")
                if key in LABEL_FIELDS or key in MASK_FIELDS:
                    batch[key][is_padding.reshape(shape)] = IGNORED if key in LABEL_FIELDS else 0
        for key in self._concat:
            column = [sample.get(key) for sample in samples]
            if (array := _concatenated(column, f"{field}[{key!r}]")) is not None:
                batch[key] = array
        return batch

    def _layout(
        self, lengths: list[int], firsts: list[int], is_packed: bool, field: str
    ) -> tuple[tuple[int, int], list[int]]:
        """The batch's shape, and the padding after each sample. `firsts` are the rows' bounds."""
        rows, gaps = [sum(lengths[a:b]) for a, b in pairwise(firsts)], [0] * len(lengths)
        if not self._pad_to:
            if len(set(rows)) > 1:
                found = [f"has {length} tokens" for length in rows]
                remedy = "Give every pack the same length." if is_packed else "Pass pad_to."
                raise mismatch(field, rows, found, remedy)
            return (len(rows), rows[0]), gaps
        for (first, stop), length in zip(pairwise(firsts), rows, strict=True):
            if length > self._pad_to:
                raise BatchError(
                    f"a row has {length} tokens, which is over pad_to={self._pad_to}. Raise that, "
                    "or make the rows with pack_samples and a size_fn that counts every token.",
                    row=first,
                )
            if stop == first:
                raise BatchError(f"{self!r} got an empty list. Filter out empty lists before it.")
            gaps[stop - 1] = self._pad_to - length
        return (len(rows), self._pad_to), gaps


def _arguments(ids: Array, labels: Array, boundaries: Array) -> dict[str, Any]:
    sizes = (boundaries[1:] - boundaries[:-1]).tolist()
    positions, longest = slots.empty(ids.shape, np.int64), max(sizes, default=0)
    fill_positions(positions.ravel(), sizes)
    batch: dict[str, Any] = {"input_ids": ids, "labels": labels, "position_ids": positions}
    batch |= {key: boundaries.astype(np.int32) for key in ("cu_seq_lens_q", "cu_seq_lens_k")}
    return batch | {"max_length_q": longest, "max_length_k": longest, "use_cache": False}


def _is_list_of_samples(value: Any) -> bool:
    """As opposed to a list of tokens."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], Mapping | list) or bool(getattr(value[0], "ndim", 0))


def _with_gaps(arrays: Sequence[Array], gaps: list[int]) -> list[Array]:
    """So many zeros after each array."""
    dtype = next((array.dtype for array in arrays if array.size), np.dtype(np.int64))
    pairs = zip(arrays, gaps, strict=True)
    return [piece for array, gap in pairs for piece in (array, np.zeros(gap, dtype))]


def _concatenated(column: list[Any], field: str) -> Array | None:
    """None if no sample has anything in this field."""
    arrays = as_arrays([() if value is None else value for value in column], field)
    filled = {row: np.atleast_1d(array) for row, array in enumerate(arrays) if array.size}
    if not filled:
        return None
    first, *_ = parts = list(filled.values())
    for row, array in filled.items():
        if array.shape[1:] != first.shape[1:]:
            raise BatchError(
                f"{field} has shape {array.shape} in row {row} of the batch, and {first.shape} in "
                "an earlier one. concat joins along the first axis, so make the others equal with "
                "a map.",
                row=row,
            )
    shape = sum(map(len, parts)), *first.shape[1:]
    joined = slots.empty(shape, common_dtype(parts, field))
    np.concatenate(parts, out=joined, casting="unsafe")
    return joined


def _masked(fields: Mapping[str, Sequence[Array]], is_ignored: Array) -> Array:
    """Adds the tokens that the samples' own fields leave out of the loss."""
    for key in fields.keys() & MASK_FIELDS:
        is_ignored |= np.concatenate(fields[key]) == 0
    if "shift_labels" in fields and "labels" not in fields:
        is_ignored[1:] |= np.concatenate(fields["shift_labels"])[:-1] == IGNORED
    return is_ignored


def _fields(
    samples: Sequence[Mapping[str, Any]], concat: Sequence[str], field: str
) -> dict[str, Sequence[Array]]:
    """Those with one value a token."""
    if concat:
        samples = [{key: each[key] for key in each if key not in concat} for each in samples]
    if any(sample.keys() != samples[0].keys() for sample in samples):
        keys = [frozenset(sample) for sample in samples]
        found = [f"has the fields {list(sample)}" for sample in samples]
        remedy = "Give all samples the same fields with a map, or name the others in concat."
        raise mismatch(field, keys, found, remedy)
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
                    "with a map, or name it in concat.",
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
