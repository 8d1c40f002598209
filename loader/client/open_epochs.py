"""The epochs that a loader has asked workers for.

MERGED: What becomes of a loader's job when the trainer changes the pipe's data or settings.
"""

from collections.abc import Callable
from typing import NamedTuple

from feedline.errors import FeedlineError
from feedline.graph.graph import Graph
from feedline.ops.sources import Source
from feedline.plan.step_ranges import EpochPosition
from feedline.service.launch import Placement
from feedline.state.cursor import Cursor
from feedline.stream.epoch import Epoch
from feedline.workers.changes import Watch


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
        self._skip: _Skip | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self.current or self._skip)

    @property
    def is_after_skip(self) -> bool:
        return self._skip is not None

    def was_skipped_in(self, iterated: Epoch | None) -> bool:
        return self._skip is not None and self._skip.iterated is iterated

    def begin(self, cursor: Cursor, open_at: Callable[[Cursor], Epoch]) -> Epoch:
        """Make the epoch at the cursor current. It is opened unless it is open there."""
        if self._skip:
            ready = self._skip.moved
        else:
            ready, self.prefetched = self.prefetched, None
            if ready and (ready.number, EpochPosition()) != (cursor.epoch, cursor.position):
                ready.close()
                ready = None
        self.current, self._skip = ready or open_at(cursor), None
        return self.current

    def begin_skip(self) -> Epoch | None:
        """Returns the open epoch if steps can be passed over in it. All else is closed."""
        iterated, epoch = self._skip or (self.current, self.current)
        usable = epoch if epoch and epoch.can_skip else None
        # The next epoch's lanes would be served before any that are opened now.
        for stale in filter(None, [self.prefetched, None if usable else epoch]):
            stale.close()
        self.current = self.prefetched = None
        self._skip = _Skip(iterated, None)
        return usable

    def end_skip(self, moved: Epoch) -> None:
        if self._skip:  # unless another thread has closed the loader
            self._skip = self._skip._replace(moved=moved)

    def drop_current(self) -> None:
        if epoch := self._skip.moved if self._skip else self.current:
            epoch.close()
        self.current = self._skip = None

    def take_all(self) -> list[Epoch]:
        """Forget them, and leave it to the caller to close them."""
        epochs = self.current, self.prefetched, self._skip.moved if self._skip else None
        self.current = self.prefetched = self._skip = None
        return list(filter(None, epochs))


class PipeChanges:
    """Compares the pipe, before each epoch, with what it was when its job started."""

    def __init__(self) -> None:
        self._watch: Watch | None = None
        self._is_shared = self._runs_here = False

    def note_start(self, graph: Graph, placement: Placement) -> None:
        self._is_shared, self._runs_here = placement.is_shared, placement.workers == 0
        nodes = [node for node in graph.nodes if not node.runs_in_trainer]
        local = [each for node in graph.nodes if node.runs_in_trainer for each in node.user_code]
        code = [each for node in nodes for each in node.user_code]
        # Without workers only caches can go stale, and what was found in the user's code.
        has_copies = not self._runs_here or not all(node.is_in_state for node in nodes)
        roots = [*code, *nodes] if has_copies else code
        self._watch = Watch(roots, local) if roots else None

    def need_new_job(self) -> bool:
        """Raises if one is needed and can't be had."""
        counts_own_state = not (self._is_shared or self._runs_here)
        name = self._watch and self._watch.first_change(counts_own_state)
        if name and self._is_shared:
            raise FeedlineError(
                f"{name} has changed since this loader started, but the workers of a shared job "
                "serve other loaders too, and keep the old value. Derive it from "
                "feedline.context().epoch in the pipe's code, or leave out share."
            )
        return bool(name)


def require_same_lengths(graph: Graph) -> None:
    """Positions, states and `len(loader)` all rest on the lengths that the sources had."""
    for node in graph.nodes:
        if isinstance(node, Source) and node.user_code:
            then, now = node.index_limit, len(node.user_code[0])
            if then != now:
                raise FeedlineError(
                    f"{node.label} had {then:,} samples when the pipe was built, and has {now:,} "
                    "now. Build the pipe and its loader again, and call set_epoch."
                )
