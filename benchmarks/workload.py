"""How a workload and the loaders that compete on it are declared."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

WORKERS = 2

# A batch is a sequence of arrays or tensors. At least the first has one row a sample.
Batch: TypeAlias = Sequence[Any]
# Each iteration over a loader is one epoch. Leaving the context stops its workers.
OpenLoader: TypeAlias = AbstractContextManager[Iterable[Batch]]


@dataclass(frozen=True)
class Setup:
    """What a contender needs to build its loader. `shuffle`, and with it every random augmentation,
    is off only to check the data.
    """

    mnist_folder: Path | None
    photo_folder: Path
    shuffle: bool = True
    # The files that the workload has written.
    format_folder: Path | None = None


@dataclass(frozen=True)
class Contender:
    """One loader on one workload.

    `open` is called in another process, so it must be defined at the top of a module.
    A peer's `target` is how many times as fast as that peer Feedline should be.
    """

    name: str
    open: Callable[[Setup], OpenLoader]
    target: float | None = None


@dataclass(frozen=True)
class Workload:
    """One job, for which all contenders must give the same data."""

    name: str
    description: str
    feedline: Contender
    peers: tuple[Contender, ...]
    # False where each of a peer's workers fills batches of its own, so only the samples can agree.
    same_batches: bool = True
    # Rows that are padded to at most this many numbers compare equal whatever their padding.
    widest_padding: int = 512
    # Gives a batch's fields one row a sample, for the check, where they don't have that already.
    comparable: Callable[[Batch], Batch] = tuple
    # For random augmentation of images: only the batches with `shuffle` off can agree, and only
    # to within this mean difference from the first peer's.
    pixel_tolerance: float | None = None
    # How long the trainer sleeps after each batch.
    step_seconds: float = 0
    # Fills `Setup.format_folder` before the timing, for peers that read files of their own.
    write_files: Callable[[Setup], None] | None = None
    columns: tuple[str, ...] = ("CPU µs/sample", "Trainer µs/batch", "PSS MB", "First ms")
    # The first peer, which still judges the pixels once `with_only` has left it out of the timing.
    reference: Contender | None = None

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (self.feedline, *self.peers)

    def with_only(self, words: Sequence[str]) -> "Workload":
        """Keeps the peers whose names have one of `words`, or all if there are no words."""
        peers = (p for p in self.peers if any(word.lower() in p.name.lower() for word in words))
        first = next(iter(self.peers), None)
        return replace(self, peers=tuple(peers), reference=first) if words else self
