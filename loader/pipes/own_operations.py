"""`functional_datapipe`: the decorator that makes a user's class a method of pipes."""

from collections.abc import Callable
from typing import TypeVar

from feedline.pipes.pipe import Pipe

Class = TypeVar("Class", bound=type)


def functional_datapipe(name: str) -> Callable[[Class], Class]:
    """Decorate a class to make it the method `name` of all pipes.

    The class takes its input as its first argument, and its `__iter__` reads that. It runs in the
    trainer, and a resume replays the epoch. If it keeps nothing between elements, give it the
    attribute `kind = "element"` or `kind = "one-to-one"`, and it runs in the workers.

    Examples:
        >>> @fl.functional_datapipe("totals_so_far")
        ... class Totals:
        ...     def __init__(self, source, start=0):
        ...         self.source, self.start = source, start
        ...
        ...     def __iter__(self):
        ...         total = self.start
        ...         for number in self.source:
        ...             total += number
        ...             yield total
        >>> list(fl.source(range(4)).totals_so_far(start=10))
        [10, 11, 13, 16]
    """

    def register(cls: Class) -> Class:
        Pipe.register_datapipe_as_function(name, cls)
        return cls

    return register
