"""The internal interface through which adapters steer a loader.

Frameworks need more of a loader than a training loop does: they read a batch ahead, and count the
epochs themselves. The adapters (Accelerate, Lightning, Transformers and the MXNet iterators) use a
loader's public methods and `control_of(loader)`, and nothing else. `Control` is what
`feedline.Loader` and `feedline.torch.DataLoader` both offer; `PipeControl` and `DropInControl` add
what only one of them has. None of this is public, so any release may change it.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from feedline.graph.contexts import ShortStep


class Control(Protocol):
    """What an adapter may ask of either kind of loader."""

    @property
    def has_state_by_rank(self) -> bool:
        """Whether the ranks' states may differ after the same step."""

    @property
    def has_fixed_shards(self) -> bool:
        """Whether the ranks' states are parts of one, which `merge_states` makes."""

    def bookmark(self, before_fetch: bool) -> Callable[[], dict[str, Any]]:
        """What gives the present `state_dict` later, and costs next to nothing until then.

        With `before_fetch`, that of before the latest `next`, for a framework that reads one ahead.
        """

    def set_data_ranks(self, rank: int, world_size: int) -> None:
        """Where several processes hold one model: this one's place among those with other data.

        Ranks that the user gave the loader go first.
        """

    def end_epoch(self) -> None:
        """Make the next iterator begin the following epoch, even after a state was loaded."""

    def go_to_epoch(self, epoch: int) -> None:
        """Make the next iterator begin this epoch from its start.

        The drop-in's order is its sampler's, which the caller must tell of the epoch too.
        """


class PipeControl(Control, Protocol):
    """What an adapter may ask of a `feedline.Loader`."""

    @property
    def batch_size(self) -> int:
        """The samples in one rank's full batch."""

    @property
    def world_size(self) -> int:
        """The number of ranks that share each step."""

    @property
    def with_info(self) -> bool:
        """Whether the loader yields `(batch, info)`."""

    @property
    def open_epoch(self) -> int | None:
        """The epoch that an iterator has begun and not finished."""

    @property
    def is_at_raised_take(self) -> bool:
        """Whether a state was just loaded whose epoch a lower final `take` had ended."""

    @property
    def steps_behind(self) -> int:
        """The epoch's steps that aren't left. A state may have counted steps of another size."""

    def keep_steps(self) -> None:
        """Have a skipped batch's step taken by filler, so that the epoch keeps its length."""

    def set_short_step(self, policy: ShortStep) -> None:
        """Choose how ranks share a short last step. Refused once the loader has started."""


class DropInControl(Control, Protocol):
    """What an adapter may ask of a `feedline.torch.DataLoader`."""

    def seed_draws(self, seed: int) -> None:
        """Key the data set's random draws by `seed`, instead of one from torch's generator."""


C = TypeVar("C", bound=Control, covariant=True)


class Controllable(Protocol[C]):
    """A loader. The method has an underscore to keep it out of the loader's public interface."""

    def _control(self) -> C: ...


def control_of(loader: Controllable[C]) -> C:
    return loader._control()


def is_controllable(loader: Any) -> bool:
    """Whether it is one of Feedline's two loaders."""
    return callable(getattr(type(loader), "_control", None))


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True
