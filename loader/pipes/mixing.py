"""`mix`: the one operation that is no method of a pipe."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from numpy.typing import ArrayLike

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.ops.mixing.mix import Mix, Stop
from feedline.pipes.pipe import Pipe, nodes_of


def mix(
    pipes: Sequence[Pipe] | Mapping[str, Pipe],
    weights: ArrayLike | Mapping[str, float] | Sequence[tuple[float, Mapping[str, float]]],
    stop: Stop = "first",
    size: Callable[[Any], float] | None = None,
) -> Pipe:
    """Elements from several pipes on a fixed schedule, in proportion to `weights`.

    It ends when the "first" pipe runs out, when "all" have, or "never". Until then a pipe that
    runs out begins a new pass.

    With dicts the inputs have names. Weights may then count `size(element)`, follow a schedule
    `[(amount mixed so far, weights), ...]`, and change when a state is loaded with `remix=True`.
    """
    arguments.choice("mix: stop", stop, get_args(Stop))
    if not isinstance(pipes, list | tuple | Mapping) or not pipes:
        raise ArgumentError("mix takes a list or dict of one or more pipes, then their weights.")
    if isinstance(pipes, Mapping):
        if odd := [name for name in pipes if not isinstance(name, str)]:
            raise ArgumentError(f"mix: an input's name must be a string, not {odd[0]!r}.")
        nodes = dict(zip(map(str.__str__, pipes), nodes_of("mix", [*pipes.values()]), strict=True))
        size = None if size is None else arguments.function("mix: size", size)
        return Pipe(Mix(nodes, weights, stop, size))
    if size is not None or isinstance(weights, Mapping):
        raise ArgumentError(
            "mix: size and weights by name need named inputs, as in "
            'mix({"web": web, "code": code}, {"web": 3, "code": 1}).'
        )
    return Pipe(Mix(nodes_of("mix", pipes), weights, stop, None))
