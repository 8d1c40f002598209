"""`functional_datapipe`: the decorator that makes a user's class a method of pipes."""

from collections.abc import Callable
from typing import TypeVar

from feedline.pipes.pipe import Pipe

Class = TypeVar("Class", bound=type)


def functional_datapipe(name: str) -> Callable[[Class], Class]:
    """`Pipe.register_datapipe_as_function` as a class decorator."""

    def register(cls: Class) -> Class:
        Pipe.register_datapipe_as_function(name, cls)
        return cls

    return register
