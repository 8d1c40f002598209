"""Origins as they travel with elements: integers, and the batches and lists that hold them."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# An `OriginCode` for each element. If all are equally long lists of integers, it may be 2-D.
Origins = NDArray[Any]
_INTEGERS = int, np.integer


class BatchOrigin(NamedTuple):
    """The origins of a batch's members, of which the last `padding` are filler."""

    members: Origins
    padding: int = 0


# A sample's code (`graph/origins.py`), a batch's, or a list for one row that joins several, such
# as a packed row or a zipped pair.
OriginCode = int | BatchOrigin | list[Any]


def as_origins(origins: Sequence[OriginCode]) -> Origins:
    if not origins or isinstance(origins[0], _INTEGERS):
        try:
            return np.fromiter(origins, np.int64, len(origins))
        except (TypeError, ValueError, OverflowError):
            pass
    return np.fromiter(origins, object, len(origins))


def joined_origins(parts: Sequence[Origins]) -> Origins:
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return as_origins([origin for part in parts for origin in part.tolist()])


def row_origins(origin: OriginCode) -> Origins:
    """One for each row of an element. A row may be a batch itself, or be made of one."""
    return origin.members if isinstance(origin, BatchOrigin) else as_origins([origin])


def first_code(origin: Any) -> int:
    while type(origin) is not int:
        if isinstance(origin, np.integer):
            return int(origin)
        origin = origin[0]  # a `BatchOrigin` begins with its members
    return origin


def codes_in(origin: Any) -> list[int]:
    """The codes of all the samples in an element."""
    if isinstance(origin, _INTEGERS):
        return [int(origin)]
    members = origin.members.tolist() if isinstance(origin, BatchOrigin) else origin
    return [code for member in members for code in codes_in(member)]


def packed_origins(origins: Origins) -> Origins | bytes:
    # The codec would make a Python call for each object.
    return pickle.dumps(origins.tolist()) if origins.dtype.hasobject else origins


def unpacked_origins(packed: Origins | bytes) -> Origins:
    return as_origins(pickle.loads(packed)) if isinstance(packed, bytes) else packed
