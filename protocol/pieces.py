"""A slot's contents on their way through sockets, from a worker that can't reach the arena.

They travel as the last frames of a result. This file needs no NumPy, since the coordinator uses it.
"""

import os
from collections.abc import Sequence

from feedline.protocol import system
from feedline.protocol.errors import ProtocolError
from feedline.protocol.messages import Frame

# ZeroMQ makes several buffers for each encrypted frame. At this size the allocator reuses them and
# they stay in the CPU's cache, while a whole batch would get fresh pages each time.
PIECE_BYTES = 1 << 20
SLOT_STRIDE = 1 << 38
LONGEST_FRAME = (2 << 30) - 1024


def may_share_memory() -> bool:
    return os.environ.get("FEEDLINE_SHARED_MEMORY") != "0"


def open_arena(locator: str) -> tuple[str, int] | None:
    """The arena's name and a new descriptor, or None if it is out of this process's reach."""
    if not may_share_memory():
        return None
    try:
        name, pid, descriptor = locator.split(":")
        return name, system.open_anonymous_file(name, int(pid), int(descriptor))
    except (OSError, ValueError):
        return None


def check_size(size: int) -> None:
    """ZeroMQ would drop the connection for a longer frame, without a word."""
    if size > LONGEST_FRAME:
        raise ProtocolError(
            f"An array of {size:,} bytes can't be sent: the limit is 2 GiB. Use smaller batches, "
            "and read large data from files (numpy.memmap) instead of holding it in the pipe."
        )


def cut(contents: Frame) -> list[Frame]:
    return [contents[at : at + PIECE_BYTES] for at in range(0, len(contents), PIECE_BYTES)]


def split_off(frames: Sequence[Frame], pieces: int) -> tuple[list[Frame], list[Frame]]:
    """A part's own frames, and the pieces that follow them."""
    first = len(frames) - pieces
    return list(frames[:first]), list(frames[first:])


def land(locator: str, slot: int, pieces: Sequence[Frame]) -> bool:
    """Write the pieces to a slot. False if that can't be done from this process."""
    if not (arena := open_arena(locator)):
        return False
    descriptor, offset = arena[1], slot * SLOT_STRIDE
    try:
        for piece in pieces:
            if os.pwrite(descriptor, piece, offset) < len(piece):
                return False
            offset += len(piece)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True
