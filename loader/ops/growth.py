"""Sources that got more files in a remix. The passes that had begun keep their old length."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from feedline.graph.contexts import ALL_SHARDS, EpochContext, Remix, Settings, TaskContext
from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node, OpKind
from feedline.graph.random_keys import Indices, derive
from feedline.graph.rows import Rows, gather


class Growth(NamedTuple):
    """The source with the saved number `node` has this `length` in its first `passes`."""

    node: int
    length: int
    passes: int = ENDLESS
    # What the keys of its passes derive from, or None if it keeps that length for the whole epoch.
    key: int | None = None
    # Whether those passes have a reader each, and aren't positions of a node with random access.
    is_streamed: bool = False

    def as_remix(self) -> Remix:
        """A growth is saved, merged and sent to workers as one of the epoch's remixes."""
        terms = [self.length, self.key, self.is_streamed]
        return Remix(self.node, [terms], {ALL_SHARDS: self.passes})


def growths(graph: Graph, settings: Settings) -> list[Growth]:
    """The growths among the epoch's remixes, oldest first."""
    return [
        Growth(node, terms[0][0], ends[ALL_SHARDS], *terms[0][1:])
        for node, terms, ends in settings.remixes
        if graph.saved_nodes[node].kind is OpKind.SOURCE
    ]


def earlier_length(epoch: EpochContext, source: Node) -> int | None:
    if not epoch.settings.remixes:
        return None
    number = epoch.graph.saved_numbers[source]
    return next((g.length for g in growths(epoch.graph, epoch.settings) if g.node == number), None)


def settings_of_pass(graph: Graph, settings: Settings, pass_key: int) -> Settings:
    """The settings for the stage that is read with this key: without the growths that are over."""
    streamed = [each for each in growths(graph, settings) if each.is_streamed]
    return _without(settings, [each for each in streamed if pass_key not in _pass_keys(each)])


def epoch_of_pass(epoch: EpochContext, pass_key: int) -> EpochContext:
    settings = settings_of_pass(epoch.graph, epoch.settings, pass_key)
    is_same = settings is epoch.settings
    return epoch if is_same else EpochContext(epoch.graph, settings, epoch.number)


@lru_cache
def _pass_keys(growth: Growth) -> frozenset[int]:
    assert growth.key is not None
    return frozenset(derive(growth.key, number) for number in range(growth.passes))


def _without(settings: Settings, over: list[Growth]) -> Settings:
    if not over:
        return settings
    dropped = [each.as_remix() for each in over]
    return settings._replace(remixes=tuple(r for r in settings.remixes if r not in dropped))


class Passes:
    """The passes over a node with random access, end to end, in runs of one length."""

    def __init__(self, epoch: EpochContext, node: Node, key: int) -> None:
        self._node, self._key = node, key
        own = {epoch.graph.saved_numbers[each] for each in Graph(node).nodes}
        grown = [
            each
            for each in growths(epoch.graph, epoch.settings)
            if each.key == key and each.node in own and not each.is_streamed
        ]
        firsts = sorted({0, *(each.passes for each in grown)})
        over = ([each for each in grown if each.passes <= first] for first in firsts)
        settings = (_without(epoch.settings, ended) for ended in over)
        self._epochs = [EpochContext(epoch.graph, each, epoch.number) for each in settings]
        self._firsts = np.array(firsts)
        self._lengths = np.array([each.length(node) for each in self._epochs])
        self._starts = np.cumsum([0, *(np.diff(firsts) * self._lengths[:-1])])

    def locate(self, index: Indices) -> tuple[Indices, Indices]:
        """Each position's pass, and its position in that."""
        runs = np.searchsorted(self._starts, index, "right") - 1
        passes, inner = np.divmod(index - self._starts[runs], self._lengths[runs])
        return self._firsts[runs] + passes, inner

    def read(self, context: TaskContext, index: Indices) -> Rows:
        passes, inner = self.locate(index)

        def read_pass(number: int, rows: Indices) -> Rows:
            # In place, since operations note in the context what they did.
            outer, run = context.epoch, np.searchsorted(self._firsts, number, "right") - 1
            context.epoch = self._epochs[run]
            try:
                return self._node.read(context, inner[rows], derive(self._key, number))
            finally:
                context.epoch = outer

        return gather(passes, read_pass)
