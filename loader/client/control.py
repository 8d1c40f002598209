"""The internal interface through which adapters steer a loader.

Frameworks need more of a loader than a training loop does: they read a batch ahead, and count the
epochs themselves. The adapters (Accelerate, Lightning, Transformers and the MXNet iterators) use a
loader's public methods and `control_of(loader)`, and nothing else. `Control` is what
`feedline.Loader` and `feedline.torch.DataLoader` both offer; `PipeControl` and the drop-in's
`DropInControl` add what only one of them has. None of this is public, so any release may change it.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from feedline.errors import ArgumentError
from feedline.graph.contexts import ShortStep
from feedline.state import checkpoint

if TYPE_CHECKING:
    from feedline.client.loader import Loader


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


C = TypeVar("C", bound=Control, covariant=True)


class Controllable(Protocol[C]):
    """A loader. The method has an underscore to keep it out of the loader's public interface."""

    def _control(self) -> C: ...


def control_of(loader: Controllable[C]) -> C:
    return loader._control()


def is_controllable(loader: Any) -> bool:
    """Whether it is one of Feedline's two loaders."""
    return callable(getattr(type(loader), "_control", None))


def has_pipe(loader: Any) -> bool:
    """Whether it is a `feedline.Loader`, for modules that can't import that class."""
    return is_controllable(loader) and isinstance(control_of(loader), PipeControl)


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


class PipeControl(Control):
    """What an adapter may ask of a `feedline.Loader`."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader
        # Whether the loader yields `(batch, info)`.
        self.with_info = loader._with_info

    @property
    def has_state_by_rank(self) -> bool:
        return self._loader._plan.graph.output.sharded

    @property
    def has_fixed_shards(self) -> bool:
        return bool(self._loader._plan.shards)

    @property
    def steps_behind(self) -> int:
        """The epoch's length less the steps that are left, or a lower number where that is unknown.

        A state may have counted steps of another size.
        """
        plan, cursor = self._loader._plan, self._loader._cursor
        if plan.rank_counting or (plan.counting and not plan.shards):
            return cursor.steps  # a `take` after the split counts steps of any size
        done = cursor.position.samples
        if plan.shards:
            return done // plan.settings.world_size
        samples = plan.samples_in_pass(plan.epoch(cursor.epoch))
        if samples is None:
            return cursor.steps
        return (plan.steps_for(samples) or 0) - (plan.steps_for(max(samples - done, 0)) or 0)

    def bookmark(self, before_fetch: bool) -> Callable[[], dict[str, Any]]:
        loader = self._loader
        cursor = loader._cursor_before if before_fetch else loader._cursor
        return partial(checkpoint.save, loader._plan, cursor)

    def set_data_ranks(self, rank: int, world_size: int) -> None:
        loader = self._loader
        if loader._rank is not None or loader._world_size is not None or loader._group is not None:
            return
        settings = loader._plan.settings if "_plan" in vars(loader) else None
        if settings and (settings.rank, settings.world_size) != (rank, world_size):
            if loader._cursor.position.shards:
                raise ArgumentError("This loader has a position. Prepare it before loading one.")
            self._plan_anew()
        loader._rank, loader._world_size = rank, world_size

    def end_epoch(self) -> None:
        self._loader._end_epoch()

    def go_to_epoch(self, epoch: int) -> None:
        self._loader._go_to_epoch(epoch)

    @property
    def batch_size(self) -> int:
        """The samples in one rank's full batch."""
        return self._loader._plan.batch_size

    @property
    def world_size(self) -> int:
        """The number of ranks that share each step."""
        return self._loader._plan.settings.world_size

    @property
    def has_open_epoch(self) -> bool:
        """Whether an iterator has begun an epoch and not finished it."""
        return self._loader._epochs.current is not None

    @property
    def is_endless(self) -> bool:
        """Whether a new iterator goes on where the last one was left."""
        return self._loader._node.endless

    def put_back(self) -> None:
        """If the next iterator would go on: have it begin with the latest batch again."""
        loader = self._loader
        if self.is_endless and self.has_open_epoch and loader._chosen is None:
            loader._cursor = loader._cursor_before
            loader._drop_current()

    @property
    def is_at_raised_take(self) -> bool:
        """Whether a state was just loaded whose epoch a lower final `take` had ended."""
        return self._loader._cursor.is_at_raised_take

    def keep_steps(self) -> None:
        """Have a skipped batch's step taken by filler, so that the epoch keeps its length."""
        loader = self._loader
        if loader._on_error == "skip" and not loader._keeps_steps and has_length(loader):
            if loader._epochs.current:
                loader._end_epoch()
            loader._end_job()
            self._plan_anew()
            loader._keeps_steps = True

    def set_short_step(self, policy: ShortStep) -> None:
        """Choose how ranks share a short last step. Refused once the loader has started."""
        if policy != self._loader._short_step:
            self._plan_anew()
            self._loader._short_step = policy

    def _plan_anew(self) -> None:
        if self._loader._stop_executor:
            raise ArgumentError("This loader has started. Prepare it before taking a batch.")
        vars(self._loader).pop("_plan", None)  # `len` may have made one


class LightningSampler:
    """Lightning chooses an epoch through `loader.sampler`, which this is. It gives no indices."""

    def __init__(self, loader: Any) -> None:
        # Weak, so that a loader which is dropped stops its workers at once.
        self._loader = weakref.proxy(loader)
        # Lightning names a fit's first epoch when the loader is in it already.
        self.ignores_next_epoch = False
        # None until Lightning has been given the loader.
        self.is_for_training: bool | None = None

    @property
    def batch_size(self) -> int:
        return int(control_of(self._loader).batch_size)

    def set_epoch(self, epoch: int) -> None:
        is_ignored, self.ignores_next_epoch = self.ignores_next_epoch, False
        control = control_of(self._loader)
        if self.is_for_training is not None and control.is_endless:
            # Training goes on through Lightning's epochs. An evaluation begins afresh, since no
            # checkpoint holds its position.
            if not self.is_for_training:
                control.go_to_epoch(epoch)
        elif not is_ignored:
            self._loader.set_epoch(epoch)
