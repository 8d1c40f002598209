"""The pipes of `stored/format-2-dcp.tar.xz`, which the last release of format 2 wrote."""

import feedline as fl


def _numbers(first=0):
    return fl.source(range(first, first + 200))


def mixed(weights):
    return fl.mix({"a": _numbers().shuffle(), "b": _numbers(500)}, weights, stop="never")


def _streamed():
    return _numbers().shuffle().filter(lambda n: n % 7 > 0)


# Each with its world size. The loader of rank r is under the key "loader r", after 12 steps.
PIPES = {
    "indexed": (_numbers().shuffle().batch(4), 1),
    "streamed": (_streamed().batch(4), 1),
    "mixed": (mixed({"a": 2, "b": 1}).batch(4).take(30), 1),
    "shards": (_streamed().sharding_filter(shards=2).batch(4), 1),
    "shards on two ranks": (_streamed().sharding_filter(shards=4).batch(2), 2),
}
STEPS = 12


def loaders(name):
    pipe, ranks = PIPES[name]
    return {
        f"loader {r}": fl.Loader(pipe, workers=0, rank=r, world_size=ranks) for r in range(ranks)
    }
