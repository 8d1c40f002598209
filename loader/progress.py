"""The progress bar of long work that the trainer waits for.

Only a terminal or a notebook gets it, so logs stay clean. It is one line of plain text, which both
redraw at a carriage return.
"""

import contextlib
import datetime
import os
import sys
import threading
import time
import unicodedata
from collections.abc import Callable, Iterator
from typing import TextIO

from feedline import launchers
from feedline.terminal import plain

# Work that ends sooner shows nothing.
DELAY_SECONDS = 1.5
_REDRAW_SECONDS = 0.2
_BAR_WIDTH, _MOVING_WIDTH, _USUAL_COLUMNS = 20, 4, 80
# The packages whose stand-in for standard error is a notebook's cell.
_NOTEBOOKS = "ipykernel", "marimo"

# Held while a bar is drawn, so that no fork inherits a half-written stream.
_drawing = threading.RLock()
# The bars under way, outermost first. They would share one line, so only the first is drawn.
_open_bars: "list[_Bar]" = []


def _forget_bars() -> None:
    _open_bars.clear()
    _drawing.release()


os.register_at_fork(
    before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_forget_bars
)


@contextlib.contextmanager
def progress_bar(
    label: str, total: int | None = None, done: int = 0, *, on_this_rank: bool | None = None
) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the count so far. It only notes it, and any thread may call it.

    A thread draws the bar, so the clock runs even for work that can't count. `done` is the count at
    the start. `on_this_rank` says whether this process is the one to show it, by default rank 0.
    """
    bar = _Bar(sys.stderr, label, total, done)
    if not is_watched(sys.stderr):
        on_this_rank = False
    elif on_this_rank is None:
        on_this_rank = launchers.is_first_process()
    with bar.shown() if on_this_rank else contextlib.nullcontext():
        yield bar.note


def is_watched(stream: TextIO | None) -> bool:
    if type(stream).__module__.partition(".")[0] in _NOTEBOOKS:
        return True
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # a logger's stand-in, or a closed stream
        return False


class _Bar:
    def __init__(self, stream: TextIO, label: str, total: int | None, done: int) -> None:
        self._stream, self._label, self._total = stream, label, total
        self._count = self._first_count = done
        self._began = time.monotonic()
        self._drawn_width = 0

    def note(self, count: int) -> None:
        self._count = count

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        has_ended = threading.Event()
        thread = threading.Thread(target=self._redraw, args=[has_ended], daemon=True)
        thread.start()
        _open_bars.append(self)
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
            if time.monotonic() - self._began >= DELAY_SECONDS:
                self._draw(is_last=True)
            if self in _open_bars:  # not in a fork
                _open_bars.remove(self)

    def _redraw(self, has_ended: threading.Event) -> None:
        pause = DELAY_SECONDS
        while not has_ended.wait(pause):
            self._draw()
            pause = _REDRAW_SECONDS

    def _draw(self, is_last: bool = False) -> None:
        # A terminal that has gone is no reason to end the work.
        with _drawing, contextlib.suppress(OSError, ValueError):
            if _open_bars[:1] != [self]:
                return
            # A line that wraps couldn't be redrawn.
            room = self._columns() - 1
            figures = self._figures(is_last)[-room:]
            line = _cut(plain(self._label), room - len(figures)) + figures
            padding = " " * (min(self._drawn_width, room) - _width(line))
            self._stream.write(f"\r{line}{padding}" + "\n" * is_last)
            self._stream.flush()
            self._drawn_width = _width(line)

    def _figures(self, is_last: bool) -> str:
        count, total, seconds = self._count, self._total, time.monotonic() - self._began
        if total:
            bar, amount = "#" * (_BAR_WIDTH * min(count, total) // total), f"{count:,} of {total:,}"
        else:
            place = int(seconds / _REDRAW_SECONDS) % (_BAR_WIDTH - _MOVING_WIDTH + 1)
            bar, amount = "-" * place + "#" * _MOVING_WIDTH, f"{count:,}" if count else ""
        has_bar = total or not is_last
        parts = [f"[{bar:-<{_BAR_WIDTH}}]" if has_bar else "", amount, _clock(seconds)]
        if total and self._first_count < count < total and not is_last:
            parts.append(f"{_clock(seconds * (total - count) / (count - self._first_count))} left")
        return "".join(f"  {part}" for part in parts if part)

    def _columns(self) -> int:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if self._stream.isatty():
                return os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS
        return 2 * _USUAL_COLUMNS


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=int(min(seconds, 1e9)))).removeprefix("0:")


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _cut(text: str, room: int) -> str:
    text = text[:room]
    while _width(text) > room:
        text = text[:-1]
    return text
