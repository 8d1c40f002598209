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
    """Take elements from several pipes in proportion to `weights`, on a fixed schedule.

    Args:
        pipes: A list of pipes, or a dict that gives them names. A named input's order and draws
            depend on its name alone, and the mixture can change on a resume with `remix=True`.
        weights: A list, or with names a dict or a schedule `[(amount mixed so far, dict), ...]`. A
            name that a phase of the schedule leaves out has weight 0 there.
        stop: End when the `"first"` input runs out, when `"all"` that still have a weight have, or
            `"never"`. Until then an input that runs out begins a new pass.
        size: With names, gives an element's size, such as `len` for tokens. Weights and amounts
            then count that in place of elements, and the mix is a stream.

    Examples:
        >>> web, code = fl.source(["w"] * 90), fl.source(["c"] * 40)
        >>> mixed = fl.mix({"web": web, "code": code}, {"web": 3, "code": 1}, stop="never")
        >>> list(mixed.take(100)).count("w")
        75

    Notes:
        An input that gives nothing in a whole pass raises `DataError`.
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
