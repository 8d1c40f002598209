"""The epochs that a loader has asked workers for."""

from collections.abc import Callable
from typing import NamedTuple

from feedline.plan.step_ranges import EpochPosition
from feedline.state.cursor import Cursor
from feedline.stream.epoch import Epoch


class _Skip(NamedTuple):
    """The epoch that an iterator was reading, and one that is open at the cursor, if any."""

    iterated: Epoch | None
    moved: Epoch | None


class OpenEpochs:
    """The epoch that an iterator has begun, and the one that is prefetched after it."""

    def __init__(self) -> None:
        self.current: Epoch | None = None
        self.prefetched: Epoch | None = None
        # In the place of `current` from a skip until the next batch, for any iterator.
        self.skip: _Skip | None = None

    def was_skipped_in(self, iterated: Epoch | None) -> bool:
        return self.skip is not None and self.skip.iterated is iterated

    def begin(self, cursor: Cursor, open_at: Callable[[Cursor], Epoch]) -> Epoch:
        """Make the epoch at the cursor current. It is opened unless it is open there."""
        if self.skip:
            ready = self.skip.moved
        else:
            ready, self.prefetched = self.prefetched, None
            if ready and (ready.number, EpochPosition()) != (cursor.epoch, cursor.position):
                ready.close()
                ready = None
        self.current, self.skip = ready or open_at(cursor), None
        return self.current

    def begin_skip(self) -> Epoch | None:
        """Returns the open epoch if steps can be passed over in it. All else is closed."""
        iterated, epoch = self.skip or (self.current, self.current)
        usable = epoch if epoch and epoch.can_skip else None
        # The next epoch's lanes would be served before any that are opened now.
        for stale in filter(None, [self.prefetched, None if usable else epoch]):
            stale.close()
        self.current = self.prefetched = None
        self.skip = _Skip(iterated, None)
        return usable

    def end_skip(self, moved: Epoch) -> None:
        if self.skip:  # unless another thread has closed the loader
            self.skip = self.skip._replace(moved=moved)

    def drop_current(self) -> None:
        if epoch := self.skip.moved if self.skip else self.current:
            epoch.close()
        self.current = self.skip = None

    def take_all(self) -> list[Epoch]:
        """Forget them, and leave it to the caller to close them."""
        epochs = self.current, self.prefetched, self.skip.moved if self.skip else None
        self.current = self.prefetched = self.skip = None
        return list(filter(None, epochs))
