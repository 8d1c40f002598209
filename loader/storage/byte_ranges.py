"""Reading many ranges of many files in few calls."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.storage import files, local_files, threads

# A file, and the offsets of a first byte and of the one after the last.
Range = tuple[str, int, int]
_Target = tuple[int, NDArray[Any]]

# Remote ranges this near are read as one, since a request costs as much as so many bytes do.
_LARGEST_GAP = 128 << 10
_LONGEST_RUN = 4 << 20


def read_ranges(ranges: Sequence[Range]) -> list[bytes]:
    """The bytes of each range, which are fewer only at a file's end."""
    results = [b""] * len(ranges)
    by_file: dict[str, list[int]] = {}
    for number, (path, _, _) in enumerate(ranges):
        by_file.setdefault(path, []).append(number)

    def read_local(numbers: list[int], descriptor: int) -> None:
        for number in numbers:
            _, start, stop = ranges[number]
            results[number] = local_files.read_at(descriptor, start, stop - start)

    def read_remote(run: list[int]) -> None:
        path, first, _ = ranges[run[0]]
        data = files.read(path, first, max(ranges[number][2] for number in run) - first)
        for number in run:
            _, start, stop = ranges[number]
            results[number] = data[start - first : stop - first]

    runs = []
    for path, numbers in by_file.items():
        if files.is_url(path):
            runs += _runs(ranges, numbers)
        else:
            local_files.with_descriptor(path, partial(read_local, numbers))
    threads.side_by_side(read_remote, runs)
    return results


def read_exactly(ranges: Sequence[Range]) -> list[bytes]:
    """`read_ranges`, for ranges that were within their files when the source was made."""
    found = read_ranges(ranges)
    for (path, start, stop), data in zip(ranges, found, strict=True):
        if len(data) < stop - start:
            raise DataError(f"{files.shown(path)} has shrunk. Copy it again.")
    return found


def read_into(targets: Sequence[tuple[str, int, NDArray[Any]]]) -> None:
    """Fill each contiguous 1-D array from its file and offset. Local bytes are copied only once."""
    by_file: dict[str, list[_Target]] = {}
    for path, start, array in targets:
        by_file.setdefault(path, []).append((start, array))

    def unfilled(own: list[_Target], descriptor: int) -> list[_Target]:
        return [(at, a) for at, a in own if os.preadv(descriptor, [a.data], at) < a.nbytes]

    rest = [
        (path, start, array)
        for path, own in by_file.items()
        for start, array in (
            own if files.is_url(path) else local_files.with_descriptor(path, partial(unfilled, own))
        )
    ]
    ranges = [(path, start, start + array.nbytes) for path, start, array in rest]
    for (_, _, array), data in zip(rest, read_exactly(ranges) if rest else (), strict=True):
        array[:] = np.frombuffer(data, array.dtype)


def _runs(ranges: Sequence[Range], numbers: list[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    first = last = 0
    for number in sorted(numbers, key=ranges.__getitem__):
        _, start, stop = ranges[number]
        if not runs or start - last > _LARGEST_GAP or stop - first > _LONGEST_RUN:
            runs.append([])
            first = start
        runs[-1].append(number)
        last = stop
    return runs
