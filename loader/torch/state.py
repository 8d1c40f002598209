"""What the drop-in remembers of its epochs, and the JSON data in which users store it.

torch draws from its generators at two moments: in `iter(loader)`, and when the sampler gives its
first index. A state records the generators at both, so that a resume can make the same draws again.
The keys and the order of the fields in the JSON data are stored, and must not change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from feedline.errors import StateError
from feedline.graph.global_rngs import global_state, set_global_state
from feedline.state.sealing import sealed, unsealed
from feedline.torch.samplers import own_state, set_own_state

_LOADER = "feedline.torch.DataLoader"
# The keys of the fields of `AtIter` and of `AtFirstBatch`.
_AT_ITER = "at iter", "starts workers", "workers", "base seed"
_AT_FIRST_BATCH = "at first batch", "sampler epoch", "draws", "rank"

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


@dataclass
class EpochRecord:
    """How an epoch began and how far it has come: all that its rest needs, but the data set."""

    at_iter: AtIter
    at_first_batch: AtFirstBatch
    # None after the end.
    position: Position | None
    # The position before the latest `next`. None until there has been one.
    position_before: Position | None = None

    def to_json(self, before_fetch: bool) -> dict[str, Any] | None:
        position = self.position_before if before_fetch else self.position
        fields = zip(_AT_ITER + _AT_FIRST_BATCH, self.at_iter + self.at_first_batch, strict=True)
        return None if position is None else {"origin": dict(fields), "position": position}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        generators, *rest = (data["origin"][key] for key in _AT_ITER)
        at_iter = AtIter(GeneratorStates(*generators), *rest)
        generators, epoch, draw_key, rank = (data["origin"][key] for key in _AT_FIRST_BATCH)
        at_first_batch = AtFirstBatch(GeneratorStates(*generators), epoch, DrawKey(*draw_key), rank)
        return cls(at_iter, at_first_batch, data["position"])


@dataclass
class LoaderState:
    """What a drop-in keeps from one iterator to the next."""

    # The key of the latest epoch's draws.
    draw_key: DrawKey | None = None
    # The base seed with which the persistent workers were started.
    persistent_seed: int | None = None
    # The epoch of a loaded state, until an iterator goes on with it.
    loaded: EpochRecord | None = None
    # The latest epoch. It outlives its iterator, so that a state can be saved after a `break`.
    latest: EpochRecord | None = None

    def save(self, loader: Any, before_fetch: bool = False) -> dict[str, Any]:
        epoch = self.loaded or self.latest
        state = {
            "loader": _LOADER,
            "draws": self.draw_key,
            "persistent seed": self.persistent_seed,
            "generators": own_state(loader),
            "epoch": epoch and epoch.to_json(before_fetch and not self.loaded),
        }
        return sealed(state)

    def load(self, loader: Any, saved: Mapping[str, Any]) -> None:
        state = unsealed(saved)
        if state.get("loader") != _LOADER:
            raise StateError("This state is from a feedline.Loader. Load it into one of those.")
        self.draw_key = state["draws"] and DrawKey(*state["draws"])
        self.persistent_seed = state["persistent seed"] if loader.persistent_workers else None
        self.loaded = state["epoch"] and EpochRecord.from_json(state["epoch"])
        self.latest = None
        set_own_state(loader, state["generators"])
