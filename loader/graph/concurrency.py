"""What a node with `concurrency=` or an `async def` declares."""

from collections.abc import Awaitable, Callable
from typing import Any

from feedline import arguments
from feedline.errors import ArgumentError

_ASYNC_DEFAULT = 64
_MOST = 4096


class MayOverlap:
    """A node whose calls may be in flight together. That shows in no stream and in no state."""

    concurrency = 1
    # Whether its function gives something to await.
    is_async = False

    def _set_concurrency(self, operation: str, function: Any, concurrency: int | None) -> None:
        if arguments.is_async(function):
            self.is_async, self.concurrency = True, _ASYNC_DEFAULT
        if concurrency is not None:
            self.concurrency = checked(operation, concurrency)


def checked(operation: str, concurrency: Any) -> int:
    count = arguments.integer(name := f"{operation}: concurrency", concurrency, 1)
    arguments.at_most(name, count, _MOST, "It counts the calls in each worker, so add workers.")
    return count


def concurrency_of(node: object) -> int:
    return node.concurrency if isinstance(node, MayOverlap) else 1


def refuse_concurrency(operation: str, concurrency: int | None, why: str) -> None:
    if concurrency is not None and checked(operation, concurrency) > 1:
        raise ArgumentError(f"{operation}: concurrency doesn't apply {why}")


async def then(result: Awaitable[Any], finish: Callable[[Any], Any]) -> Any:
    return finish(await result)
