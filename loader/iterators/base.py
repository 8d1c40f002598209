"""`DataIter`, and the values that it hands out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.client.control import control_of
from feedline.client.loader import Loader
from feedline.errors import ArgumentError, FeedlineError
from feedline.graph.node import Expansion, Node
from feedline.pipes.pipe import Pipe, nodes_of

_END = object()


@dataclass(eq=False)
class DataInst:
    """One sample: its source index, and its fields."""

    index: int
    data: list[Any]
    extra_data: str = ""


@dataclass(eq=False)
class DataBatch:
    """An array for each field, and a source index for each row.

    The last `num_batch_padd` rows are filler.
    """

    data: list[Any]
    index: NDArray[np.uint64]
    extra_data: str = ""
    num_batch_padd: int = 0


class DataIter:
    """Steps through a pipe, giving a `DataBatch` for each batch or a `DataInst` for each sample.

    `options` are those of `Loader`. Without them it works in this process, as the only rank.
    """

    _value: DataBatch | DataInst | None

    def __init__(self, pipe: Pipe, data_names: Sequence[str] = (), **options: Any) -> None:
        owner = type(self).__name__
        (node,) = nodes_of(owner, [pipe])
        own = arguments.named_parameters(type(self))
        known = [name for name in arguments.named_parameters(Loader) if name != "pipe"]
        arguments.refuse_unknown(owner, options, [*own, *known, "prefetch_buffer"])
        if isinstance(data_names, str):
            raise ArgumentError(f"{owner}: data_names must be a list, such as [{data_names!r}].")
        if "prefetch_buffer" in options:
            if "prefetch" in options:
                raise ArgumentError(f"{owner}: prefetch_buffer is prefetch. Give only one.")
            options["prefetch"] = options.pop("prefetch_buffer")
        if options.keys().isdisjoint(("address", "cluster")):
            options.setdefault("workers", 0)
        # MXNet's scripts divide the data themselves, and must not have it divided again.
        if options.keys().isdisjoint(("rank", "world_size", "group")):
            options.update(rank=0, world_size=1)

        self.data_names = list(data_names)
        self._gives_batches = _gives_batches(node)
        options["pipe"] = pipe.collate() if node.batched else pipe
        self._loader: Loader = arguments.call(owner, Loader, options)
        self._rewind()

    @classmethod
    def init(cls, kwargs: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Self:
        """An iterator from pairs of a name and a value, where values may be strings."""
        iterator: Self = arguments.call(cls.__name__, cls, dict(kwargs))
        return iterator

    def before_first(self) -> None:
        """Go to the start of the next epoch, unless nothing was asked of this one."""
        if self._value is not None:
            control_of(self._loader).end_epoch()
        self._rewind()

    reset = before_first

    def hard_reset(self) -> None:
        """Go to the start of the first epoch, which forgets samples that were rolled over."""
        control_of(self._loader).go_to_epoch(0)
        self._rewind()

    def next(self) -> bool:
        """Move to the next value. False at the end of the epoch, until `before_first`."""
        self._value = None
        element = next(self._elements, _END)
        if element is _END:
            return False
        info, fields = self._loader.info, _fields(element)
        assert info
        if not self.data_names:
            names = element if isinstance(element, Mapping) else getattr(element, "_fields", ())
            self.data_names = list(map(str, names))
        index = np.asarray(info.index).astype(np.uint64)
        if self._gives_batches:
            self._value = DataBatch(fields, index, "", info.padding)
        else:
            self._value = DataInst(int(index.flat[0]), fields)
        return True

    def value(self) -> DataBatch | DataInst:
        """What `next` moved to. It stays valid after later calls."""
        if self._value is None:
            raise FeedlineError("There is no value here. Call value() after next() returns True.")
        return self._value

    def set_data_name(self, name: str) -> None:
        self.data_names.append(name)

    def len_hint(self) -> int:
        """The number of values in the epoch, or -1 if that is unknown."""
        try:
            return len(self._loader)
        except TypeError:
            return -1

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        self._loader.load_state_dict(state_dict, strict)
        self._rewind()

    def close(self) -> None:
        self._loader.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataBatch | DataInst:
        if not self.next():
            raise StopIteration
        return self.value()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rewind(self) -> None:
        self._elements = iter(self._loader)
        self._value = None


def part_of(owner: str, rows: Pipe, num_parts: int, part_index: int) -> Pipe:
    """One of `num_parts` runs of rows, as equal as they go."""
    parts = arguments.integer(f"{owner}: num_parts", num_parts, 1)
    part = arguments.integer(f"{owner}: part_index", part_index)
    if part >= parts:
        raise ArgumentError(f"{owner}: part_index must be below num_parts={parts}.")
    if parts == 1:
        return rows
    return rows.take(len(rows) * (part + 1) // parts).skip(len(rows) * part // parts)


def _gives_batches(node: Node) -> bool:
    """Whether its elements are batches, collated or not."""
    if node.batched or isinstance(node, Expansion):
        return node.batched
    return any(map(_gives_batches, node.inputs))


def _fields(element: Any) -> list[Any]:
    if isinstance(element, Mapping):
        return list(element.values())
    is_record = isinstance(element, tuple) or (
        # Stacking leaves strings and other objects in a list, which is one field.
        isinstance(element, list) and all(hasattr(field, "shape") for field in element)
    )
    return list(element) if is_record else [element]
