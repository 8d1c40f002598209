"""What the drop-in remembers of its epochs, and the JSON data in which users store it.

torch draws from its generators at two moments: in `iter(loader)`, and when the sampler gives its
first index. A state records the generators at both, so that a resume can make the same draws again.
The keys and the order of the fields in the JSON data are stored, and must not change.

MERGED: What a sampler's order depends on, as JSON data, so that an epoch can be drawn again.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from feedline.client.generator_states import as_text, global_state, set_global_state, torch_state
from feedline.errors import StateError
from feedline.state.sealing import sealed, unsealed

_DEEPEST_NESTING = 8


def samplers_of(loader: Any) -> list[Any]:
    """The loader's index sampler and those that it wraps."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for _ in range(_DEEPEST_NESTING):
        inner = getattr(found[-1], "batch_sampler", getattr(found[-1], "sampler", None))
        found += [] if inner is None else [inner]
    return found


def sampler_epoch(loader: Any) -> int | None:
    """What `set_epoch` was last given, if a sampler has that method."""
    epochs = (getattr(s, "epoch", None) for s in samplers_of(loader) if hasattr(s, "set_epoch"))
    return next((int(epoch) for epoch in epochs if epoch is not None), None)


def set_sampler_epoch(loader: Any, epoch: int | None) -> None:
    for sampler in samplers_of(loader):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _generators(loader: Any) -> list[Any]:
    held = (getattr(holder, "generator", None) for holder in (loader, *samplers_of(loader)))
    return list({id(g): g for g in held if isinstance(g, torch.Generator)}.values())


def own_state(loader: Any) -> list[str]:
    """That of the generators which the loader and its samplers hold."""
    return [as_text(generator.get_state()) for generator in _generators(loader)]


def set_own_state(loader: Any, state: list[str]) -> None:
    for generator, text in zip(_generators(loader), state, strict=False):
        generator.set_state(torch_state(text))


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)


def drawn_seed(loader: Any) -> int:
    """A draw like those that torch makes for each iterator, which later draws depend on."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())


_LOADER = "feedline.torch.DataLoader"

# Of a map-style data set: the batches done, and a checksum of their indices. Of an iterable one:
# the replica whose turn it is, then the batches done by each.
Position = list[int]


class GeneratorStates(NamedTuple):
    """The states of the global generators, and of those that a loader and its samplers hold."""

    of_process: list[Any]
    of_loader: list[str]

    @classmethod
    def record(cls, loader: Any) -> Self:
        return cls(global_state(), own_state(loader))

    def restore(self, loader: Any) -> None:
        set_global_state(self.of_process)
        set_own_state(loader, self.of_loader)


class DrawKey(NamedTuple):
    """What a map-style data set's random draws in one epoch depend on, besides rank and batch."""

    seed: int
    # 0 if no sampler has an epoch, and -1 before the first epoch.
    sampler_epoch: int = -1
    # The epochs that were begun before this one with the same `sampler_epoch`.
    repeats: int = 0

    def following(self, sampler_epoch: int) -> "DrawKey":
        repeats = self.repeats + 1 if sampler_epoch == self.sampler_epoch else 0
        return DrawKey(self.seed, sampler_epoch, repeats)


class AtIter(NamedTuple):
    """What was settled in `iter(loader)`."""

    generators: GeneratorStates
    # False where persistent workers were kept from an earlier epoch.
    starts_workers: bool
    workers: int
    base_seed: int


class AtFirstBatch(NamedTuple):
    """What was settled just before the sampler gave its first index."""

    generators: GeneratorStates
    sampler_epoch: int | None
    draw_key: DrawKey
    rank: int


class SavedEpoch(NamedTuple):
    """An unfinished epoch: all that its remaining batches depend on, besides the data set."""

    at_iter: AtIter
    at_first_batch: AtFirstBatch
    position: Position

    def to_json(self) -> dict[str, Any]:
        at_iter, at_first_batch, position = self
        origin = {
            "at iter": at_iter.generators,
            "starts workers": at_iter.starts_workers,
            "workers": at_iter.workers,
            "base seed": at_iter.base_seed,
            "at first batch": at_first_batch.generators,
            "sampler epoch": at_first_batch.sampler_epoch,
            "draws": at_first_batch.draw_key,
            "rank": at_first_batch.rank,
        }
        return {"origin": origin, "position": position}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        origin = data["origin"]
        at_iter = AtIter(
            GeneratorStates(*origin["at iter"]),
            origin["starts workers"],
            origin["workers"],
            origin["base seed"],
        )
        at_first_batch = AtFirstBatch(
            GeneratorStates(*origin["at first batch"]),
            origin["sampler epoch"],
            DrawKey(*origin["draws"]),
            origin["rank"],
        )
        return cls(at_iter, at_first_batch, data["position"])


@dataclass
class EpochRecord:
    """How an epoch began, and how far its iterator has come."""

    at_iter: AtIter
    at_first_batch: AtFirstBatch
    # None after the end.
    position: Position | None
    # The position before the latest `next`. None until there has been one.
    position_before: Position | None = None

    def saved_at(self, position: Position | None) -> SavedEpoch | None:
        return None if position is None else SavedEpoch(self.at_iter, self.at_first_batch, position)


@dataclass
class LoaderState:
    """What a drop-in keeps from one iterator to the next."""

    # That of the latest epoch.
    draw_key: DrawKey | None = None
    # The base seed with which the persistent workers were started.
    persistent_seed: int | None = None
    # The epoch of a loaded state, until an iterator goes on with it.
    loaded: SavedEpoch | None = None
    # The latest epoch. It outlives its iterator, so that a state can be saved after a `break`.
    latest: EpochRecord | None = None

    def save(self, loader: Any, before_fetch: bool = False) -> dict[str, Any]:
        epoch, latest = self.loaded, self.latest
        if latest and not epoch:
            epoch = latest.saved_at(latest.position_before if before_fetch else latest.position)
        return sealed(
            {
                "loader": _LOADER,
                "draws": self.draw_key,
                "persistent seed": self.persistent_seed,
                "generators": own_state(loader),
                "epoch": epoch and epoch.to_json(),
            }
        )

    def load(self, loader: Any, saved: Mapping[str, Any]) -> None:
        state = unsealed(saved)
        if state.get("loader") != _LOADER:
            raise StateError("This state is from a feedline.Loader. Load it into one of those.")
        self.draw_key = state["draws"] and DrawKey(*state["draws"])
        self.persistent_seed = state["persistent seed"] if loader.persistent_workers else None
        self.loaded = state["epoch"] and SavedEpoch.from_json(state["epoch"])
        self.latest = None
        set_own_state(loader, state["generators"])
