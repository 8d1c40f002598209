"""Origins as users see them, and as they travel: integers, and batches and lists of those."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.graph.random_keys import Indices, Keys

if TYPE_CHECKING:
    from feedline.graph.node import Node

# An `OriginCode` for each element. If all are equally long lists of integers, it may be 2-D.
Origins = NDArray[Any]
_INTEGERS = int, np.integer
_INT64_END = 1 << 63


class BatchOrigin(NamedTuple):
    """The origins of a batch's members, of which the last `padding` are filler."""

    members: Origins
    padding: int = 0


# A sample's code (see `OriginCodes`), a batch's, or a list for one row that joins several, such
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


class Origin(NamedTuple):
    """Where a sample came from.

    Attributes:
        input: Its input's name in a named mix, or None. Nested names are joined with `/`.
        path: Its file, or None. A URL has no password or signature.
        index: Its row in the file, from 0. For other sources and for image files, its index in the
            source. Bad rows count; headers and skipped blank lines don't.

    Examples:
        >>> mixed = fl.mix({"web": fl.source(["a", "b"])}, {"web": 1})
        >>> loader = fl.Loader(mixed.batch(1), workers=0)
        >>> [loader.info.origins for batch in loader][1]
        [[Origin(input='web', path=None, index=1)]]
    """

    input: str | None
    path: str | None
    index: int  # type: ignore[assignment]


# An origin's input and file.
Place = tuple[str | None, str | None]


class Resolved(NamedTuple):
    """Many origins. Each has its element's number, which ascend, its place's number and its row."""

    places: list[Place]
    owners: Indices
    numbers: Indices
    rows: Indices


class OriginCodes:
    """Gives each sample of one graph an integer, its code, and reads such codes.

    A code is `index + stride * (source + sources * detail)`. `index` is what `info.index` shows,
    and `detail` is the source's own, such as a block and a row. Source number `sources - 1` stands
    for a sample that can't be traced. Codes beyond 63 bits are kept in arrays of objects.
    """

    def __init__(self, scopes: "dict[Node, tuple[str, ...]]", nodes: "list[Node]") -> None:
        self._sources = [node for node in nodes if node.gives_origins]
        self._inputs = ["/".join(scopes[node]) if scopes[node] else None for node in self._sources]
        self._stride = max([1, *(node.index_limit for node in self._sources)])
        self._bases = {node: self._stride * number for number, node in enumerate(self._sources)}
        self._untraced = self._stride * len(self._sources)
        self._span = self._untraced + self._stride
        self._are_indices = len(self._sources) == 1 and not any(n.may_lose_origins for n in nodes)

    def of_source(self, node: "Node", index: Indices) -> Origins:
        if not (base := self._bases.get(node)):
            return index
        return (index if self._span < _INT64_END else index.astype(object)) + base

    def of_details(self, node: "Node", index: Indices, details: Origins) -> Origins:
        if (int(details.max(initial=0)) + 1) * self._span >= _INT64_END:
            index, details = index.astype(object), details.astype(object)
        codes: Origins = details * self._span + self.of_source(node, index)
        return codes

    def untraced(self, origin: OriginCode) -> int:
        """A code that keeps only the index."""
        return self.index(origin) + self._untraced

    def untraced_rows(self, origin: OriginCode) -> OriginCode:
        """Like `untraced`, but a batch keeps the index of each row."""
        if not isinstance(origin, BatchOrigin):
            return self.untraced(origin)
        members = as_origins(list(map(self.untraced, row_origins(origin).tolist())))
        return BatchOrigin(members, origin.padding)

    def index(self, origin: OriginCode) -> int:
        """The source index of the element's first sample."""
        return first_code(origin) % self._stride

    def indices(self, origins: Origins) -> Indices:
        """`index` of each."""
        if origins.dtype.hasobject:
            stride = self._stride
            firsts = [each[0] if type(each) is list else each for each in origins.tolist()]
            found = [(code if type(code) is int else first_code(code)) % stride for code in firsts]
            return np.array(found, np.int64)
        codes = origins if origins.ndim == 1 else origins[:, 0]
        return codes if self._are_indices and codes is origins else codes % self._stride

    def identities(self, origins: Origins) -> Keys:
        """For each element, a number that its first sample has in every graph and order."""
        if origins.dtype.hasobject or origins.ndim > 1:
            origins = as_origins(list(map(first_code, origins.tolist())))
        details, rest = origins // self._span, origins % self._span
        # The index of a row from a block depends on which blocks are read together.
        by_detail = np.array([node.origins_are_details for node in self._sources] + [False])
        sources = (rest // self._stride).astype(np.int64)
        return np.where(by_detail[sources], details, rest % self._stride).astype(np.uint64)

    def origins(self, origin: OriginCode) -> list[Origin]:
        """Those of all samples in an element. It may read files, to count their rows."""
        return self.by_row(as_origins([origin]))[0]

    def resolved(self, origins: Origins) -> Resolved:
        """Those of all samples in these elements."""
        owners, codes = np.arange(len(origins)), origins
        if origins.dtype.hasobject or origins.ndim > 1:
            lists = list(map(codes_in, origins.tolist()))
            owners = owners.repeat(list(map(len, lists)))
            codes = as_origins([code for each in lists for code in each])
        if self._span >= _INT64_END:
            codes = codes.astype(object)
        sources = codes % self._span // self._stride
        places: list[Place] = []
        parts = [np.empty((3, 0), np.int64)]
        for source in set(sources.tolist()) - {len(self._sources)}:
            (at,), name = (sources == source).nonzero(), self._inputs[source]
            index, details = (codes[at] % self._stride).tolist(), (codes[at] // self._span).tolist()
            own = self._sources[source].origins_at(index, details)
            parts.append(np.stack([at[own.owners], own.numbers + len(places), own.rows]))
            places += [(_within(name, inner), path) for inner, path in own.places]
        found = np.concatenate(parts, axis=1)
        samples, numbers, rows = found[:, found[0].argsort(kind="stable")]
        return Resolved(places, owners[samples.astype(np.int64)], numbers, rows)

    def describe(self, origin: OriginCode) -> tuple[str, str]:
        """What a message calls the element's first sample, and that sample's file or key."""
        for node, name, index, detail in self._traced([first_code(origin)]):
            sample, where = node.describe(index, detail)
            return (sample if name is None else f"{sample} in the input {name!r}"), where
        return f"sample {self.index(origin)}", ""

    def _traced(self, codes: list[int]) -> "Iterable[tuple[Node, str | None, int, int]]":
        for code in codes:
            detail, rest = divmod(code, self._span)
            if rest < self._untraced:
                number, index = divmod(rest, self._stride)
                yield self._sources[number], self._inputs[number], index, detail

    def by_row(self, origins: Any) -> list[list[Origin]]:
        """Those of each row, from an array or what `packed_origins` made of it."""
        found = self.resolved(origins := unpacked_origins(origins))
        rows: list[list[Origin]] = [[] for _ in range(len(origins))]
        for owner, number, row in np.stack(found[1:], axis=1).tolist():
            name, path = found.places[number]
            rows[owner].append(Origin(name, path, row))
        return rows


def _within(name: str | None, inner: str | None) -> str | None:
    """The name of an input of a mix that was saved, and then mixed again."""
    return inner if name is None else name if inner is None else f"{name}/{inner}"


class Lazy:
    """A list that is made when it is first read or pickled."""

    def __init__(self, make: Callable[[Any], list[Any]], argument: Any) -> None:
        self._make, self._argument = make, argument

    @cached_property
    def value(self) -> list[Any]:
        return self._make(self._argument)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (list, self.value)
