"""Save points for a reader that runs ahead of the trainer.

A resume drops so many elements after its save point. If a filter has changed since, those are other
elements, and unseen ones would be lost. So a state has a mark wherever it has such a count: a sum
of the positions that had been read by then.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate

from feedline.errors import StateError
from feedline.graph.graph import Graph
from feedline.graph.node import Expansion, Node, Selection
from feedline.graph.reader import HeldBack, Item, Pending, ReaderFactory, Run, as_rows, ignore
from feedline.graph.rows import Rows, join
from feedline.graph.snapshot import Address, SavePoint, depth_in_source, snapshot_size

CHANGED_FUNCTION = (
    "Restore the data and the functions that it was saved with. To leave out more samples, add "
    "another filter and pass remix=True; to begin an epoch, call set_epoch in place of the load."
)


def follows_filter(node: Node) -> bool:
    return any(
        isinstance(each, Selection)
        or (isinstance(each, Expansion) and each.user_code and not each.gives_origins)
        for each in Graph(node).nodes
    )


def require_mark(saved: int | None, found: int | None) -> None:
    if saved is not None and found is not None and saved != found:
        raise StateError(
            "The pipe no longer gives the elements that came just before the saved state, so it "
            f"can't tell which of them were delivered. {CHANGED_FUNCTION}"
        )


class Trail:
    """The marks of a reader that runs ahead, by the count of its elements. None is unknown."""

    def __init__(self, count: int, saved: int | None, start: int | None) -> None:
        """`saved` is the mark at `count`, and `start` that of the save point at or before it."""
        self.latest = start
        self._marks = {count: saved}
        self._kept = self._forgotten = count

    def advance(self, address: Address) -> None:
        if self.latest is not None:
            self.latest += depth_in_source(address)

    def follow(self, count: int, depths: list[int]) -> None:
        """`advance` and `note` for each of the elements after the first `count`."""
        if self.latest is not None:
            marks = list(accumulate(depths, initial=self.latest))
            self._marks.update(enumerate(marks[1:], count + 1))
            self.latest = marks[-1]

    def note(self, count: int) -> None:
        self._marks[count] = self.latest

    def confirm(self, count: int) -> None:
        require_mark(self._marks[count], self.latest)
        self.note(count)

    def at(self, count: int) -> int | None:
        return self._marks.get(count)

    def forget_between(self, first: int, last: int) -> None:
        kept = self.at(first)
        for count in (self._kept, *range(self._forgotten, last)):
            self._marks.pop(count, None)
        self._marks[first], self._kept, self._forgotten = kept, first, last


_SHORTEST_GAP = 32
# After a filter, a snapshot of this size is taken at every step, so that the filter may change.
_SMALL_SNAPSHOT = 4


class SnapshotLog:
    """Wraps a reader, counts its elements, and takes a snapshot of it now and then.

    The reader runs ahead of the trainer, so its present state is of no use for a checkpoint. A
    checkpoint holds the last save point before the trainer's position, and a resume reads on from
    there.

    A snapshot that lists n addresses costs about as much as reading n elements, so the next is
    taken n elements later, or 32 if that is more. That depends only on the stream, so all ranks
    have the same save points.
    """

    def __init__(
        self,
        readers: ReaderFactory,
        node: Node,
        pass_key: int,
        start: SavePoint | None,
        count: int,
        mark: int | None = None,
    ) -> None:
        """Go on after `count` elements, from a save point at or before that, or from the start."""
        start = start or SavePoint()
        self.count = count
        self._left_out = readers.left_out
        self._resumed_at, self._since_resume = count, HeldBack(readers.left_out)
        self._reader = readers.open(node, pass_key, start.snapshot)
        self.progress = self._reader.progress
        self._behind = count - start.elements
        self.trail = Trail(count, mark, self._reader.mark()) if follows_filter(node) else None
        if self.trail and not self._behind:
            self.trail.note(count)
        self._save_points: deque[SavePoint] = deque()
        self._add(start)
        self._gathered: list[Rows] = []

    def poll(
        self, most: int, after_each: Callable[[], None] | None = None
    ) -> Item | Run | Pending | None:
        """The next element, or from a reader with runs, up to `most` elements that are ready."""
        if self._behind and (pending := self.catch_up()):
            return pending
        reader, trail = self._reader, self.trail
        found = reader.peek() if reader.in_bulk else reader.poll()
        if type(found) is Item:
            if trail:
                trail.advance(found.address)
            self._count_taken(1, after_each)
        elif type(found) is Run:
            found, done = found.cut(0, most), 0
            depths = found.addresses.depths.tolist() if trail else []
            while done < len(found):
                # It stops wherever a snapshot is due, so that save points don't depend on runs.
                count = 1 if after_each else min(len(found) - done, max(self._due - self.count, 1))
                reader.advance(count)
                if trail:
                    trail.follow(self.count, depths[done : done + count])
                self._count_taken(count, after_each)
                done += count
        return found

    def _count_taken(self, count: int, then: Callable[[], None] | None) -> None:
        self.count += count
        if self.count >= self._due:
            self._add(self.save_point())
            if self.trail:
                self.trail.latest = self._reader.mark()
        if self.trail:
            self.trail.note(self.count)
        if then:
            then()

    def take(self, count: int) -> Rows | Pending:
        """The next `count` elements, or fewer at the end. No save point lies among them."""
        if self._behind and (pending := self.catch_up()):
            return pending
        missing = count - self.gathered
        may_have_ended = self.count == self._resumed_at and self.count % count
        poll = self._poll_after_short_step if may_have_ended else self._reader.poll_rows
        while missing and (found := poll(missing)) is not None:
            if isinstance(found, Pending):
                return found
            self._gathered.append(found)
            missing -= len(found)
        rows, self._gathered = join(self._gathered) if self._gathered else as_rows([]), []
        self.count += len(rows)
        # No snapshot is taken after the end, which a `take` with a higher count would move.
        if (self.count >= self._due or self._is_small) and not missing:
            self._add(self.save_point())
        return rows

    @property
    def gathered(self) -> int:
        """How many elements a `take` that is pending has got so far."""
        return sum(map(len, self._gathered))

    def save_point(self) -> SavePoint:
        return SavePoint(self.count, self._reader.snapshot())

    def mark(self) -> int | None:
        """Where the reader itself stands, if a filter comes before."""
        return self._reader.mark() if self.trail else None

    def catch_up(self) -> Pending | None:
        """Read from the save point to the position at which it was opened."""
        with self._left_out.diverted(ignore):
            while self._behind:
                if isinstance(found := self._reader.poll(), Pending):
                    return found
                self._behind = self._behind - 1 if found else 0
                if self.trail and found:
                    self.trail.advance(found.address)
                if self.trail and not self._behind:
                    self.trail.confirm(self.count)
        return None

    def at(self, count: int) -> SavePoint:
        """The last save point at or before `count`. Earlier ones are forgotten."""
        while len(self._save_points) > 1 and self._save_points[1].elements <= count:
            self._save_points.popleft()
        return self._save_points[0]

    def forget_between(self, first: int, last: int) -> None:
        """Keep the save point for `first`, but drop the later ones that `last` doesn't need."""
        if self.trail:
            self.trail.forget_between(first, last)
        kept = self.at(first)
        if self.at(last) is not kept:
            self._save_points.appendleft(kept)

    def close(self) -> None:
        self._reader.close()
        self._gathered = []

    def _poll_after_short_step(self, most: int) -> Rows | Pending | None:
        """If no element follows, that step has read to the end, and listed the last bad samples."""
        if self._gathered:
            return self._reader.poll_rows(most)
        try:
            with self._left_out.diverted(partial(self._since_resume.add, 0)):
                found = self._reader.poll_rows(most)
        except Exception:
            self._since_resume.release()
            raise
        if isinstance(found, Rows):
            self._since_resume.release()
        return found

    def _add(self, save_point: SavePoint) -> None:
        self._save_points.append(save_point)
        size = snapshot_size(save_point.snapshot)
        self._due = save_point.elements + max(size, _SHORTEST_GAP)
        self._is_small = self.trail is not None and size <= _SMALL_SNAPSHOT
