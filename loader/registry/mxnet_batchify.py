"""The batchify functions under the names and arguments of MXNet's C++ registry.

`use_shared_mem` has no effect: a loader decides by itself which batches go through shared memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

from feedline import arguments, batchify

# By MXNet's type flag.
_DTYPES = dict(
    enumerate(
        [None, "float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"], -1
    )
)


class _StackFields(batchify.Stack):
    """To MXNet a sample is a list of fields, however alike they are."""

    builtin = True

    def _is_record(self, sample: list[Any]) -> bool:
        return True


class _PadEveryAxis(batchify.Pad):
    """MXNet rounds every axis."""

    builtin = _may_round_every_axis = True


def StackBatchify(use_shared_mem: bool = False) -> batchify.Stack:
    """Stack, under MXNet's C++ name."""
    return _StackFields()


def PadBatchify(
    pad_val: float = 0, dtype: int = -1, round_to: int = -1, use_shared_mem: bool = False
) -> batchify.Pad:
    """Pad, with MXNet's type flag as `dtype`, and -1 for what isn't set."""
    arguments.choice("PadBatchify: dtype", dtype, list(_DTYPES))
    return _PadEveryAxis(pad_val, _DTYPES[dtype], None if round_to == -1 else round_to)


def GroupBatchify(functions: Sequence[Callable[[Any], Any]]) -> batchify.Group:
    """Batches each field with its own function."""
    return batchify.Group(functions)
