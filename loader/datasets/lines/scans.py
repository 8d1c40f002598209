"""The pass over text files that finds their samples and types when a source is made."""

import functools
import hashlib
import json
import logging
import math
import sys
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, islice, takewhile
from pathlib import Path
from typing import Any, TypeAlias

from feedline.datasets.lines import text
from feedline.datasets.lines.text import Block, Record
from feedline.errors import DataError
from feedline.progress import is_watched, progress_bar
from feedline.storage import compression, disk_cache, files

_log = logging.getLogger("feedline")

BLOCK_BYTES = 1 << 20
# A smaller file is scanned in less time than an entry takes to reach the disk.
LEAST_KEPT_BYTES = 1 << 17
# So is a larger file with long lines. A source's first files are timed, to judge its others by.
_TIMED_FILES, _LEAST_KEPT_SECONDS = 32, 0.005
# Two writes this close may leave a file the same times: in whole seconds, or else in clock ticks.
_COARSE_SECONDS, _TICK_SECONDS = 2, 0.02
# The facts of a wide table are large, so only so many files' are held.
_FILES_AT_ONCE = 256
_FIRST_RECORDS = 100
_QUIET_SECONDS, _SECONDS_BETWEEN_REPORTS = 5, 30

Facts = dict[str, Any]
# Yields a file's records, and meanwhile notes what it learns as JSON data.
Survey = Callable[[str, Facts], Iterator[Record]]
# The offset, size and line number of each record, one after another. Or those of each block, with
# the number of records before it.
Places: TypeAlias = "array[int]"


def scanned(
    owner: str,
    paths: Sequence[str],
    survey: Survey,
    note: Callable[[str, Facts], None],
    options: Sequence[Any],
    *,
    is_indexed: bool = False,
    is_optional: bool = True,
) -> dict[str, Places]:
    """Each file's places. `note` gets each file's facts, in order.

    `options` is all that `survey` depends on besides the file.
    """
    paths = list(dict.fromkeys(paths))
    seconds_a_byte: list[float] = []

    def made(path: str) -> tuple[Facts, Places]:
        facts: Facts = {}
        return facts, _places(of_right_kind(path, survey(path, facts)), is_indexed, progress)

    def cached(path: str, size: int) -> tuple[Facts, Places]:
        def packed() -> bytes:
            began = time.perf_counter()
            facts, places = made(path)
            if len(seconds_a_byte) < _TIMED_FILES:
                seconds_a_byte.append((time.perf_counter() - began) / max(size, 1))
            return b"".join([json.dumps(facts).encode(), b"\n", places])

        key = json.dumps([owner, options, is_indexed, BLOCK_BYTES])
        facts, _, places = kept(key, [path], packed).partition(b"\n")
        return json.loads(facts), array("q", places)

    def scan(path: str) -> tuple[Facts, Places]:
        progress.advance(0)  # a rank that waits for another's scans reads nothing itself
        size, is_timed = files.size_of(path), len(seconds_a_byte) >= _TIMED_FILES
        is_quick = is_timed and size * min(seconds_a_byte) < _LEAST_KEPT_SECONDS
        result = made(path) if size < LEAST_KEPT_BYTES or is_quick else cached(path, size)
        progress.finish_file()
        return result

    found: dict[str, Places] = {}
    with showing_progress(owner, len(paths), is_optional) as progress:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            some = paths[start : start + _FILES_AT_ONCE]
            for path, (facts, places) in zip(some, files.each(scan, some), strict=True):
                note(path, facts)
                found[path] = places
    return found


def kept(key: str, paths: Sequence[str], scan: Callable[[], bytes]) -> bytes:
    """`scan()`, or its result from another rank or run with the same key, files and code."""
    is_asked_for = disk_cache.current() is not None
    sizes = accumulate(map(files.size_of, paths))
    if not is_asked_for and all(size < LEAST_KEPT_BYTES for size in sizes):
        return scan()
    versions = [(path, files.version(path)) for path in paths]
    # A store that gives a time of day for an ETag may hide a change within one second.
    is_vague = not is_asked_for and any(":" in mark or " " not in mark for _, mark in versions)
    if is_vague or not all(map(_would_show_change, paths)):
        return scan()
    return disk_cache.remembered(json.dumps([_code_digest(), key, versions]), scan)


def _would_show_change(path: str) -> bool:
    """Whether a write from now on would give the file other times. It waits a tick for that."""
    if files.is_url(path):
        return True
    changed = files.local_status(path).st_ctime_ns
    age = abs(time.time() - changed / 1e9)
    if changed % 10**9 and age < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS - age)
    return bool(changed % 10**9) or age > _COARSE_SECONDS


@functools.cache
def _code_digest() -> str:
    """Of the code that scans, so that no other release's result is taken for this one's."""
    root, digest = Path(__file__).parents[2], hashlib.sha256(sys.version.encode())
    for pattern in ("datasets/**/*.py", "storage/*.py"):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def blocks_of(paths: Sequence[str], found: dict[str, Places], encoding: str) -> Iterator[Block]:
    for path in paths:
        if text.is_streamed(path, encoding):
            yield Block(path)
        else:
            places = found[path]
            yield from (Block(path, *places[at : at + 4]) for at in range(0, len(places), 4))


def of_right_kind(path: str, records: Iterator[Record]) -> Iterator[Record]:
    """The records, unless so many of the first are bad that the whole file must be at fault."""

    def first_records() -> Iterator[Record]:
        count, faults = 0, list[DataError]()
        for record in islice(records, _FIRST_RECORDS):
            count += 1
            if record.problem:
                faults.append(text.fault(path, record, record.problem))
            yield record
        if len(faults) > 1 and 4 * len(faults) > 3 * count:
            raise faults[0]

    return chain(first_records(), records)


def as_far_as_needed(
    path: str, encoding: str, records: Iterator[Record], is_settled: Callable[[], bool]
) -> Iterator[Record]:
    """A streamed file is one block whatever it holds, so its scan is only for the types.

    `is_settled` says that no later record could change those. The first records are always read,
    since they show a file of the wrong kind.
    """
    if not text.is_streamed(path, encoding):
        return records
    rest = takewhile(lambda _: not is_settled(), records)
    return chain(islice(records, _FIRST_RECORDS), rest)


def _places(records: Iterator[Record], is_indexed: bool, progress: "Progress") -> Places:
    blocks, each, start, stop = array("q"), array("q"), -BLOCK_BYTES, 0

    def end_block() -> None:
        if blocks:
            blocks[-3] = stop - start
            progress.advance(stop - start)

    with suppress(compression.DamagedStream):  # reading meets it again, as a bad sample
        for row, (line, offset, size, _, _) in enumerate(records):
            if offset - start >= BLOCK_BYTES:
                end_block()
                blocks.extend((start := offset, 0, line, row))
            stop = offset + size
            if is_indexed:
                each.fromlist([offset, size, line])
    end_block()
    return each if is_indexed else blocks


@contextmanager
def showing_progress(owner: str, total: int, is_optional: bool) -> Iterator["Progress"]:
    """For a scan of `total` files. Of a single file, the bar counts megabytes."""
    label = f"{owner}: scanning {'files' if total > 1 else 'MB'}"
    hint = " (scan=False skips this)" * is_optional
    with progress_bar(label + hint, total if total > 1 else None) as show:
        yield Progress(owner, total, is_optional, show)


class Progress:
    """Moves the bar. Where nobody sees a bar, it logs a line now and then."""

    def __init__(
        self, owner: str, total: int, is_optional: bool, show: Callable[[int], None]
    ) -> None:
        self._owner, self._total, self._is_optional, self._show = owner, total, is_optional, show
        self._files = self._bytes = 0
        self._start = time.monotonic()
        self._next_report = math.inf if is_watched(sys.stderr) else _QUIET_SECONDS

    def finish_file(self) -> None:
        self._files += 1
        if self._total > 1:
            self._show(self._files)

    def advance(self, size: int) -> None:
        self._bytes += size
        if self._total == 1:
            self._show(self._bytes // 10**6)
        if (seconds := time.monotonic() - self._start) < self._next_report:
            return
        self._next_report = seconds + _SECONDS_BETWEEN_REPORTS
        _log.warning(
            f"{self._owner}: scanning file {self._files + 1:,} of {self._total:,}, with "
            f"{self._bytes / 1e6:,.0f} MB covered in {seconds:,.0f} s."
            f"{' Pass scan=False to start at once.' if self._is_optional else ''}"
        )
