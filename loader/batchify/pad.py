"""Stacking arrays of different sizes."""

import contextlib
import functools
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from operator import countOf, iadd
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline import arguments
from feedline.batchify.arrays import (
    NUMBER_KINDS,
    Array,
    as_arrays,
    common_dtype,
    dtype_of,
    holds,
    ndim_of,
)
from feedline.batchify.base import FieldBatchify, mismatch
from feedline.batchify.containers import Kind, common_kind, kind_of, rebuild, split, subfield
from feedline.columns.kinds import Ragged
from feedline.columns.values import loaded_torch, must_stay_tensors
from feedline.errors import ArgumentError, BatchError
from feedline.protocol import slots

# Up to this length, one assignment through a mask is faster than one for each row.
_SHORT_ROW = 256
# Up to so many bytes a sample, one fill of everything is cheaper than a second assignment a row.
_SMALL_SAMPLE = 8 << 10
# Longer lists are sooner converted one by one.
_SHORT_LIST = 64
# A list may hold itself.
_DEEPEST_LIST = 8
# Row n begins with n times True. Looking masks up is quicker than computing them.
_MASKS = np.tri(_SHORT_ROW + 1, _SHORT_ROW, -1, np.bool_)


class Pad(FieldBatchify):
    """Stacks arrays or lists of different sizes, padding each to the batch's largest.

    The padding goes at the end of every axis. Nested lists are evened out at every depth. The
    result is the batch, or a tuple of the batch, then any lengths, then any mask.

    Args:
        val: The number to pad with.
        dtype: That of the batch, by default the samples' own.
        round_to: Rounds every padded size up to a multiple of this. Samples of several axes then
            need `axes`.
        return_lengths: Adds each sample's size along its first axis, as int64.
        axes: The axes of a sample to pad and round, such as `(0, 1)` for HWC images. The others
            must agree.
        return_mask: Adds booleans over the batch's axis and the padded ones, which are False in the
            padding.

    Examples:
        >>> tokens, lengths = batchify.Pad(return_lengths=True)([[5, 6, 7], [8]])
        >>> tokens.tolist(), lengths.tolist()
        ([[5, 6, 7], [8, 0, 0]], [3, 1])
        >>> batchify.Pad()([{"a": [5, 6], "b": [1]}, {"a": [7], "b": [2]}])
        {'a': array([[5, 6], [7, 0]]), 'b': array([[1], [2]])}

    Notes:
        Each field of a mapping or a dataclass is padded by itself. A tuple is read as one array,
        whose rows must be equally long. To pad a tuple's fields, use `Group(default=Pad())`.
    """

    _may_round_every_axis = False

    def __init__(
        self,
        val: float = 0,
        dtype: DTypeLike | None = None,
        round_to: int | None = None,
        return_lengths: bool = False,
        axes: int | Sequence[int] | None = None,
        return_mask: bool = False,
    ) -> None:
        if not isinstance(val, numbers.Real | np.bool_):
            raise ArgumentError(f"Pad: val must be a number, not {reprlib.repr(val)}.")
        self.val: float = val.item() if isinstance(val, np.generic) else val
        self.dtype: np.dtype[Any] | None = None if dtype is None else _numeric_dtype(dtype)
        self.round_to: int | None = arguments.optional_integer("Pad: round_to", round_to, 1)
        self.return_lengths: bool = arguments.choice(
            "Pad: return_lengths", return_lengths, (True, False)
        )
        self.axes: tuple[int, ...] | None = None if axes is None else _checked_axes(axes)
        self.return_mask: bool = arguments.choice("Pad: return_mask", return_mask, (True, False))
        if self.dtype is not None and not holds(self.dtype, self.val):
            raise ArgumentError(
                f"Pad: dtype {self.dtype} can't hold val={self.val}. Choose another val or dtype."
            )

    def combine(self, values: Sequence[Any], field: str) -> Any:
        given = arrays = values
        if (types := set(map(type, values))) != {np.ndarray}:
            if types == {list} and (padded := self._pad_lists(values, field)) is not None:
                return padded
            if _is_record(values[0]):
                fields = split(values, types, common_kind(values, types, field), field)
                return _by_field(values[0], fields, field, self.combine)
            if list in types:
                with slots.writing_to(None):
                    values = [self._evened(value, field) for value in values]
            arrays = as_arrays(values, field)
        arrays = _of_one_rank(arrays, field)
        self._check_rounding(arrays[0].shape, field)
        dtype = self._result_dtype(arrays, field)
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        axes = self._padded_axes(arrays, field)
        if arrays[0].ndim == 1:
            batch = self._pad_vectors(arrays, lengths, dtype)
        else:
            batch = self._pad_nd(arrays, axes, dtype)
        if self.dtype is None and must_stay_tensors(values):
            batch = loaded_torch().from_numpy(batch).to(values[0].dtype)
        results = [batch]
        if self.return_lengths:
            results.append(lengths)
        if self.return_mask:
            mask = slots.empty((len(arrays), *(batch.shape[1 + axis] for axis in axes)), np.bool_)
            if arrays[0].ndim == 1:
                np.less(np.arange(mask.shape[1]), lengths[:, None], out=mask)
            else:
                mask.fill(False)
                for row, value in zip(mask, given, strict=True):
                    _mark(row, value, axes)
            results.append(mask)
        return tuple(results) if results[1:] else batch

    def combine_column(self, column: Any, field: str) -> Any:
        if isinstance(column, dict):
            return _by_field(column, column, field, self.combine_column)
        if type(column) is not Ragged or column.values.ndim > 1 or self.axes or self.return_mask:
            return super().combine_column(column, field)
        lengths, dtype = column.lengths, self._result_dtype([column.values], field)
        batch = self._pad_vectors(column, lengths, dtype)
        return (batch, lengths) if self.return_lengths else batch

    def __repr__(self) -> str:
        names = "round_to", "return_lengths", "axes", "return_mask"
        given = "" if self.dtype is None else f", dtype='{self.dtype}'"
        given += "".join(f", {name}={getattr(self, name)}" for name in names if getattr(self, name))
        return f"{type(self).__name__}(val={self.val}{given})"

    def _check_rounding(self, shape: tuple[int, ...], field: str) -> None:
        is_unsaid = self.axes is None and not self._may_round_every_axis
        if is_unsaid and len(shape) > 1 and (self.round_to or 1) > 1:
            raise BatchError(
                f"{field} has shape {shape}, and batchify.Pad can't tell which of its axes "
                f"round_to={self.round_to} is meant for. Pass axes=, such as 0 for frames of "
                "features, (0, 1) for HWC images and masks, or (1, 2) for CHW images."
            )

    def _pad_lists(self, values: Sequence[Any], field: str) -> Any:
        """All samples in one assignment, if they are lists of one depth and one type of number."""
        if self.axes is not None or self.round_to is not None:
            return None
        levels, items, types = list[Array](), values, {list}
        while types == {list} and len(levels) < _DEEPEST_LIST:
            levels.append(np.fromiter(map(len, items), np.int64, len(items)))
            if len(levels) == 1 and levels[0].sum() > _SHORT_LIST * len(values):
                return None
            items = functools.reduce(iadd, items, [])
            types = set(map(type, items))
        if types not in ({int}, {float}, {bool}):
            return None
        try:
            joined = np.fromiter(items, types.pop(), len(items))
            dtype = self._result_dtype([joined], field)
        except (OverflowError, BatchError):  # sample by sample, an error can name its row
            return None
        mask = np.ones(len(values), np.bool_)
        for lengths in levels:
            placed = np.zeros(mask.shape, np.int64)
            placed[mask] = lengths
            mask = np.arange(lengths.max()) < placed[..., None]
        batch = slots.empty(mask.shape, dtype)
        batch.fill(self.val)
        batch[mask] = joined
        extras = [levels[0]] * self.return_lengths + [mask] * self.return_mask
        return (batch, *extras) if extras else batch

    def _evened(self, value: Any, field: str, depth: int = 1) -> Any:
        """A list as an array, with its own ragged lists padded.

        One that holds more than numbers is left as it is, for the caller to name its row.
        """
        if type(value) is not list:
            return value
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            pass  # it is ragged, or holds tensors
        else:
            return array if array.dtype.kind in NUMBER_KINDS else value
        with contextlib.suppress(BatchError):
            inner = as_arrays([self._evened(item, field, depth + 1) for item in value], field)
            inner = _of_one_rank(inner, field)
            axes = self._padded_axes(inner, field, depth)
            return self._pad_nd(inner, axes, self._result_dtype(inner, field))
        return value

    def _padded_axes(self, arrays: Sequence[Array], field: str, depth: int = 0) -> Sequence[int]:
        """The axes to pad, of arrays that lie within `depth` lists of a sample."""
        own = range(arrays[0].ndim)
        if self.axes is None:
            return own
        rank = len(own) + depth
        if not all(-rank <= axis < rank for axis in self.axes):
            raise BatchError(
                f"{field} has shape {arrays[0].shape}, so batchify.Pad can't pad axes={self.axes}. "
                "They count a sample's axes, without the batch's."
            )
        padded = {axis % rank - depth for axis in self.axes}
        for axis in set(own) - padded:
            if len({array.shape[axis] for array in arrays}) == 1:
                continue
            largest = max(array.shape[axis] for array in arrays)
            # An empty list can't show its other axes.
            sizes = [array.shape[axis] if any(array.shape) else largest for array in arrays]
            if min(sizes) < largest:
                raise mismatch(
                    field,
                    sizes,
                    [f"has shape {array.shape}" for array in arrays],
                    f"batchify.Pad has axes={self.axes}: add {axis + depth} to them, "
                    "or make that axis the same with a map.",
                )
        return [axis for axis in own if axis in padded]

    def _result_dtype(self, arrays: Sequence[Array], field: str) -> np.dtype[Any]:
        # An empty list is float64 to NumPy, which must not turn a batch of tokens into floats.
        is_mixed = countOf(map(dtype_of, arrays), arrays[0].dtype) < len(arrays)
        deciding = [array for array in arrays if array.size] if is_mixed else arrays[:1]
        own = common_dtype(deciding or arrays, field)
        if self.dtype is not None:
            if self.dtype.kind in "biu" and not np.can_cast(own, self.dtype):
                _check_unchanged(arrays, self.dtype, field)
            return self.dtype
        if not holds(own, self.val):
            raise BatchError(
                f"{field} has dtype {own}, which can't hold the padding value {self.val}. "
                "Give batchify.Pad another val, or a dtype that holds both."
            )
        return own

    def _rounded(self, size: int) -> int:
        return size if self.round_to is None else -(-size // self.round_to) * self.round_to

    def _pad_vectors(
        self, rows: Sequence[Array] | Ragged, lengths: Array, dtype: np.dtype[Any]
    ) -> Array:
        batch = slots.empty((len(rows), self._rounded(int(lengths.max()))), dtype)
        # For short rows one fill of everything is cheaper than a second assignment a row.
        batch.fill(self.val)
        width = batch.shape[1]
        is_short = width <= _SHORT_ROW
        if isinstance(rows, Ragged):
            joined = rows.values.astype(dtype, copy=False)
        elif is_short:
            joined = np.concatenate(rows, dtype=dtype, casting="unsafe")
        else:
            for row, array in enumerate(rows):
                batch[row, : len(array)] = array
            return batch
        batch[_MASKS[lengths, :width] if is_short else np.arange(width) < lengths[:, None]] = joined
        return batch

    def _pad_nd(self, arrays: Sequence[Array], axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
        shapes = [array.shape for array in arrays]
        sizes = list(zip(*shapes, strict=True))
        largest = map(max, sizes)
        full = [self._rounded(size) if axis in axes else size for axis, size in enumerate(largest)]
        batch = slots.empty((len(arrays), *full), dtype)
        pads_only_first = bool(full) and list(map(min, sizes[1:])) == full[1:]
        if pads_only_first and batch.nbytes <= _SMALL_SAMPLE * len(arrays):
            batch.fill(self.val)
            for number, array in enumerate(arrays):
                batch[number, : len(array)] = array
            return batch
        for row, array, shape in zip(batch, arrays, shapes, strict=True):
            inside = tuple(map(slice, shape))
            row[inside] = array
            for axis, size in enumerate(shape):
                if size < full[axis]:
                    row[(*inside[:axis], slice(size, None))] = self.val
        return batch


def _is_record(sample: Any) -> bool:
    """A mapping or a dataclass, unless it converts itself to an array."""
    has_fields = kind_of(sample.__class__) in (Kind.MAPPING, Kind.DATACLASS)
    is_sequence = not isinstance(sample, Mapping) and hasattr(type(sample), "__getitem__")
    return has_fields and not (is_sequence or hasattr(type(sample), "__array__"))


def _by_field(like: Any, fields: dict[Any, Any], field: str, pad: Callable[..., Any]) -> Any:
    padded = {key: pad(values, subfield(field, like, key)) for key, values in fields.items()}
    return rebuild(like, padded)


def _checked_axes(axes: Any) -> tuple[int, ...]:
    listed = axes if isinstance(axes, tuple | list | range) else [axes]
    if not listed:
        raise ArgumentError("Pad: axes is empty. To pad no axis, use batchify.Stack.")
    return tuple(arguments.integer("Pad: each of axes", axis, None) for axis in listed)


def _mark(mask: Array, value: Any, axes: Sequence[int]) -> None:
    """Set a sample's mask, which has only these of its axes, to True where it has values."""
    try:
        shape = np.shape(value)
    except ValueError:  # ragged lists
        inner = [axis - 1 for axis in axes if axis]
        for row, item in enumerate(value):
            _mark(mask[row, ...] if 0 in axes else mask, item, inner)
        return
    if len(shape) > max(axes, default=-1) and (shape[:1] != (0,) or 0 in axes):
        mask[tuple(slice(shape[axis]) for axis in axes)] = True


def _numeric_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    with contextlib.suppress(TypeError, ValueError):
        if np.dtype(dtype).kind in NUMBER_KINDS:
            return np.dtype(dtype)
    raise ArgumentError(
        f"Pad: dtype must be a numeric NumPy dtype, such as 'int64', not {reprlib.repr(dtype)}."
    )


def _of_one_rank(arrays: Sequence[Array], field: str) -> Sequence[Array]:
    ranks = set(map(ndim_of, arrays))
    if ranks == {0}:
        raise BatchError(
            f"{field} is a single number, which has no axis to pad. Use batchify.Stack for it; "
            "batchify.Group gives each field its own function."
        )
    if len(ranks) == 1:
        return arrays
    # An empty list, such as the boxes of an image with none, can't show its other axes.
    rank = max(ranks)
    arrays = [
        a.reshape(a.shape + (0,) * (rank - a.ndim)) if a.shape[-1:] == (0,) else a for a in arrays
    ]
    if len(set(map(ndim_of, arrays))) > 1:
        raise mismatch(
            field,
            list(map(ndim_of, arrays)),
            [f"has shape {array.shape}" for array in arrays],
            "batchify.Pad needs the same number of axes: reshape the field with a map, "
            "or keep it as a list with batchify.AsList.",
        )
    return arrays


def _check_unchanged(arrays: Sequence[Array], dtype: np.dtype[Any], field: str) -> None:
    """Refuse values that the integer `dtype` would wrap around or cut."""

    def survives(values: Array) -> bool:
        try:
            with np.errstate(invalid="ignore"):
                return np.array_equal(values.astype(dtype), values)
        except (OverflowError, ValueError):
            return False

    if survives(np.concatenate(arrays, axis=None)):
        return
    for row, array in enumerate(arrays):
        if not survives(array):
            raise BatchError(
                f"{field} has values in row {row} of the batch that {dtype} can't hold. "
                "Give batchify.Pad a wider dtype, or convert the field with a map.",
                row=row,
            )
