"""The progress bar of a save, which only a terminal gets."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def progress_bar(path: str, done: int, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of elements so far."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.completed:,}" + (f" of {total:,}" if total else "")),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    # Without a thread that redraws it, since workers may be forked from this process.
    with progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task, due = (
            bar.add_task(f"Saving {os.path.basename(path)}", total=total, completed=done),
            0.0,
        )

        def show(count: int) -> None:
            nonlocal due
            bar.update(task, completed=count)
            if (now := time.monotonic()) >= due:
                bar.refresh()
                due = now + _REDRAW_SECONDS

        yield show
