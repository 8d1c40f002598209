"""The last steps of a pass, where they share their samples evenly so that no filler is needed."""

from typing import NamedTuple

from feedline.ops.batch import share_of


class Tail(NamedTuple):
    """From the sample at `start` on, so many `steps` share `samples`. Earlier steps are full."""

    start: int
    samples: int
    steps: int
    stride: int

    def size_at(self, first: int) -> int:
        """The samples in the step of the pass that begins with the one at `first`."""
        if first < self.start:
            return self.stride
        each, extra = divmod(self.samples, self.steps)
        return each + (first - self.start < extra * (each + 1))

    def samples_in(self, steps: int) -> int:
        """The samples in the first steps of a pass that was read from its start."""
        if (own := steps - self.start // self.stride) <= 0:
            return steps * self.stride
        return self.start + share_of(self.samples, own, self.steps).start


def tail_of_two(first: int, end: int, stride: int, world_size: int) -> Tail | None:
    """The last two steps of those from `first` to `end`, if the last has too few for all ranks."""
    full, rest = divmod(end - first, stride)
    if full < 1 or not 0 < rest < world_size:
        return None
    return Tail(end - rest - stride, rest + stride, 2, stride)


def lengthened_tail(samples: int, batch_size: int, added: int) -> Tail | None:
    """The last batches of a shard that must take `added` steps more: each is divided in two."""
    if not added:
        return None
    batches = -(-samples // batch_size)
    full = max(batches - added, 0)
    # A last batch of one sample can't be divided alone.
    full -= samples - full * batch_size < batches + added - full
    start = full * batch_size
    return Tail(start, samples - start, batches + added - full, batch_size)
