"""Refusing what looks across rows, since a trace would repeat it on each frame alone."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError

# With axis=1 these stay within a row. The first kind takes the axis as its first argument.
_AXIS_FIRST = """all any argmax argmin count cummax cummin cumprod cumsum idxmax idxmin kurt
    kurtosis max mean median min mode nunique prod product rank sem skew std sum var argsort"""
_AXIS_LATER = """agg aggregate bfill diff ffill interpolate pct_change quantile shift sort_index
    sort_values transform truncate take"""
_NO_AXIS = """asfreq asof autocorr backfill corr corrwith cov describe drop_duplicates duplicated
    equals ewm expanding factorize first first_valid_index get_dummies groupby head item last
    last_valid_index nlargest nsmallest pad pivot pivot_table reindex resample rolling sample
    searchsorted tail transpose unique unstack value_counts"""
_METHODS = {*_AXIS_FIRST.split(), *_AXIS_LATER.split(), *_NO_AXIS.split()}
ATTRIBUTES = {"T", "size", "empty", "hasnans", "is_unique"} | {
    f"is_monotonic_{direction}" for direction in ("increasing", "decreasing")
}
# Their methods work on one cell at a time, although some have the same names.
_ACCESSORS = "str", "dt", "list", "struct"
# What these are indexed with is a label, a column or a place within each cell.
NOT_BY_PLACE = *_ACCESSORS, "loc", "columns", "dtypes", "shape"
_CALL_IN_TEXT = re.compile(r"(?<!\.str)(?<!\.dt)\.(\w+)\(")


def refusal(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} looks across rows, and would see only one frame at a time. Compute the value "
        "beforehand, or use map(fn) for one of each frame."
    )


def check_call(
    owner: str, name: str, positional: Sequence[Any], named: Mapping[str, Any], is_frame: bool
) -> None:
    """`name` is a method, and `owner` the attribute that it was taken from, if any."""
    first = positional[0] if positional else None
    axis = named.get("axis", first if name in (*_AXIS_FIRST.split(), "dropna") else None)
    if name == "apply" and len(positional) > 1:
        axis = positional[1]
    is_in_row = isinstance(axis, int | str) and axis in (1, -1, "columns")
    if owner in _ACCESSORS:
        is_across = name == "get_dummies" or (name == "cat" and named.get("others", first) is None)
    elif name in ("query", "eval"):
        text = str(named.get("expr", first))
        is_across = not _METHODS.isdisjoint(_CALL_IN_TEXT.findall(text))
    elif name == "apply":
        is_across = is_frame and not is_in_row and not isinstance(first, np.ufunc)
    elif name == "dropna":
        is_across = is_in_row
    elif name == "fillna":
        is_across = named.get("method") is not None or named.get("limit") is not None
    elif name == "reindex":
        is_across = not is_in_row and (bool(positional) or "columns" not in named)
    else:
        is_across = name in _METHODS and not is_in_row and not isinstance(first, np.ufunc)
    if is_across:
        raise refusal(f"{name}()")


def is_by_position(rows: Any) -> bool:
    """Whether this key picks some rows by their place, which would be that in each frame."""
    if isinstance(rows, slice):
        return rows != slice(None)
    return isinstance(rows, int | np.integer | list | range | np.ndarray)
