"""Data sets, batchify functions and iterators by name, for configuration files and plug-ins."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

from feedline import arguments
from feedline import datasets as _datasets
from feedline import iterators as _iterators
from feedline.batchify import Append, AsList, Packed, Pad, Stack
from feedline.errors import ArgumentError, FeedlineError
from feedline.registry import mxnet

__all__ = ["Registry", "batchify", "datasets", "iterators"]

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Registry:
    """Classes and functions by name, for configuration files and plug-ins.

    There are three: `fl.registry.datasets`, `fl.registry.batchify` and `fl.registry.iterators`.

    Examples:
        >>> pad = fl.registry.batchify.create("Pad", round_to="4")
        >>> pad([[1], [2, 3]]).tolist()
        [[1, 0, 0, 0], [2, 3, 0, 0]]
    """

    def __init__(self, kind: str, *built_in: Callable[..., Any]) -> None:
        self.kind = kind
        self._group = f"feedline.{kind}"
        self._factories = {factory.__name__: factory for factory in built_in}

    def __repr__(self) -> str:
        return f"registry.{self.kind}"

    def register(self, name: str) -> Callable[[Factory], Factory]:
        """A decorator that makes a class or function the entry `name`.

        Examples:
            >>> sources = fl.registry.Registry("sources")  # or fl.registry.datasets
            >>> @sources.register("Zeros")
            ... def zeros(count: int, shape: tuple[int, ...]):
            ...     return fl.source(np.zeros((count, *shape)))
            >>> sources.create("Zeros", count="10", shape="(3, 28, 28)")[0].shape
            (3, 28, 28)
        """
        if not isinstance(name, str) or not name:
            raise ArgumentError(f'{self}: register takes a name, as in @{self}.register("Name").')

        def add(factory: Factory) -> Factory:
            arguments.function(f"{self}: the entry {name!r}", factory)
            if self._factories.setdefault(name, factory) is not factory:
                raise ArgumentError(f"{self} has an entry {name!r} already. Choose another name.")
            return factory

        return add

    def create(self, name: str, /, **kwargs: Any) -> Any:
        """Call the entry `name` with these arguments, which may be given as strings.

        A string is converted to its parameter's annotated type, or to that of its default: bool,
        int, float, tuple, list, dict, `Literal` or None. A parameter that accepts strings keeps
        them, except that `"None"` becomes None where that is allowed. An unknown name or argument
        raises an error that suggests the nearest one.
        """
        return arguments.call(name, self.find(name), kwargs)

    def names(self) -> list[str]:
        """Those of all entries, including the ones that installed packages offer."""
        return sorted({*self._factories, *entry_points(group=self._group).names})

    def find(self, name: str) -> Callable[..., Any]:
        """The class or function itself. Only the package that offers it is imported."""
        if name in self._factories:
            return self._factories[name]
        offers = {offer.value: offer for offer in entry_points(group=self._group, name=name)}
        if not offers:
            hint = arguments.suggestion(str(name), self.names())
            raise ArgumentError(f"{self} has no entry {name!r}. {hint}")
        if len(offers) > 1:
            raise FeedlineError(
                f"{self}: several packages offer {name!r}: {', '.join(sorted(offers))}. Uninstall "
                "all but one, or register the one that you want under that name."
            )
        ((target, offer),) = offers.items()
        try:
            factory: Callable[..., Any] = offer.load()
        except Exception as error:
            raise FeedlineError(
                f"{self}: the entry {name!r} can't be loaded from {target} "
                f"({type(error).__name__}: {error}). Repair or uninstall its package."
            ) from error
        return arguments.function(f"{self}: the entry {name!r} ({target})", factory)


# The module's stub has no `__all__`, since its names are what `__all__` is made from.
_FORMATS = set(_datasets.__all__) - {"ChunkReader", "RecordIOWriter"}  # type: ignore[attr-defined]
_MXNET_BATCHIFY = mxnet.GroupBatchify, mxnet.PadBatchify, mxnet.StackBatchify
_ITERATORS = [name for name in _iterators.__all__ if name.endswith("Iter")]

datasets = Registry(
    "datasets",
    *(getattr(_datasets, name) for name in _FORMATS),
    mxnet.GroupDataset,
    mxnet.IndexedDataset,
    mxnet.LazyTransformDataset,
    mxnet.NDArrayDataset,
)

batchify = Registry("batchify", Append, AsList, Packed, Pad, Stack, *_MXNET_BATCHIFY)
# The class takes its functions by position, and `create` passes arguments by name.
batchify.register("Group")(mxnet.GroupBatchify)

iterators = Registry("iterators", *(getattr(_iterators, name) for name in _ITERATORS))
