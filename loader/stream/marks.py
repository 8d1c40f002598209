"""Telling whether a resume has passed over the very elements that had been delivered.

A resume drops so many elements after its save point. If a filter has changed since, those are
other elements, and unseen ones would be lost. So a state has a mark wherever it has such a count: a
sum of the positions that had been read by then.
"""

from feedline.errors import StateError
from feedline.graph.graph import Graph
from feedline.graph.node import Expansion, Node, Selection
from feedline.graph.snapshot import Address, AssembledAddress, ForwardedAddress, StageAddress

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
            self.latest += _depth_in_source(address)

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


def _depth_in_source(address: Address | int) -> int:
    """It grows along a source, and doesn't depend on the nodes' numbers."""
    total = 0
    while type(address) is not int:
        if type(address) is StageAddress:
            total, address = total + address.ordinal, address.input
        elif type(address) is ForwardedAddress:
            address = address.member
        elif type(address) is AssembledAddress and address.members:
            address = address.members[-1]
        else:
            return total
    return total + address
