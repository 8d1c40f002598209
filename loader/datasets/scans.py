"""The pass over text files that finds their samples and types when a source is made."""

import json
import logging
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeAlias

from feedline.datasets import text
from feedline.datasets.text import Block, Record
from feedline.errors import DataError
from feedline.storage import compression, disk_cache, files

_log = logging.getLogger("feedline")

BLOCK_BYTES = 1 << 20
# Raise it when a scan would give another result, since the disk cache keeps the old ones.
_FORMAT = 4
# A smaller file is scanned in less time than an entry takes to reach the disk.
LEAST_KEPT_BYTES = 1 << 17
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
    progress = Progress(owner, len(paths), is_optional)
    has_cache = disk_cache.current() is not None

    def made(path: str) -> tuple[Facts, Places]:
        facts: Facts = {}
        return facts, _places(of_right_kind(path, survey(path, facts)), is_indexed, progress)

    def kept(path: str) -> tuple[Facts, Places]:
        def packed() -> bytes:
            facts, places = made(path)
            return b"".join([json.dumps(facts).encode(), b"\n", places])

        key = [_FORMAT, owner, options, is_indexed, BLOCK_BYTES, path, files.version(path)]
        facts, _, places = disk_cache.remembered(f"scan {json.dumps(key)}", packed).partition(b"\n")
        return json.loads(facts), array("q", places)

    def scan(path: str) -> tuple[Facts, Places]:
        progress.advance(0)  # a rank that waits for another's scans reads nothing itself
        is_kept = has_cache and files.size_of(path) >= LEAST_KEPT_BYTES
        result = kept(path) if is_kept else made(path)
        progress.files += 1
        return result

    found: dict[str, Places] = {}
    for start in range(0, len(paths), _FILES_AT_ONCE):
        some = paths[start : start + _FILES_AT_ONCE]
        for path, (facts, places) in zip(some, files.each(scan, some), strict=True):
            note(path, facts)
            found[path] = places
    return found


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


class Progress:
    def __init__(self, owner: str, total: int, is_optional: bool) -> None:
        self._owner, self._total, self._is_optional = owner, total, is_optional
        self.files = self._bytes = 0
        self._start = time.monotonic()
        self._next_report: float = _QUIET_SECONDS

    def advance(self, size: int) -> None:
        self._bytes += size
        if (seconds := time.monotonic() - self._start) < self._next_report:
            return
        self._next_report = seconds + _SECONDS_BETWEEN_REPORTS
        _log.warning(
            f"{self._owner}: scanning file {self.files + 1:,} of {self._total:,}, with "
            f"{self._bytes / 1e6:,.0f} MB covered in {seconds:,.0f} s. "
            f"{'Pass scan=False to start at once. ' if self._is_optional else ''}"
            "With FEEDLINE_CACHE_DIR set, the result is kept for other ranks and runs."
        )
