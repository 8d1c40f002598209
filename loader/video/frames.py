"""A video file and timestamps to the frames at those times."""

import numbers
import reprlib
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, DataError
from feedline.transforms.base import Transform, encoded_bytes
from feedline.video.demuxing import bad_file, pyav
from feedline.video.file import is_path, video_file
from feedline.video.reading import Pixels, Reading
from feedline.video.timeline import Times

# Any time between two evenly spaced frames passes, but not that of a frame which is missing.
_SHARE_OF_GAP = 0.75
_LEAST_TOLERANCE = 0.001


class Frames(Transform):
    r"""Decodes `(file, timestamps)` to the nearest frames, as uint8 RGB in the shape (T, H, W, 3).

    Timestamps are seconds from the file's first frame, in any order and with any repeats. The
    file may also be given once for each timestamp, as in a window of rows.

    Args:
        tolerance: A timestamp with no frame within so many seconds makes a bad sample. By default
            three quarters of the file's median time between frames. Pass `math.inf` for a
            recording with pauses.

    Examples:
        >>> file = b"YUV4MPEG2 W8 H6 F25:1 C444\n" + (b"FRAME\n" + bytes(144)) * 50  # two seconds
        >>> rows = fl.source([{"file": file, "times": [1.0, 0.2]}])
        >>> (row,) = rows.map(video.Frames(), input_col=["file", "times"], output_col="frames")
        >>> row["frames"].shape
        (2, 6, 8, 3)

    Notes:
        If your timestamps are the file's own presentation times and those don't begin at 0,
        subtract the first frame's.
    """

    _decodes = True

    def __init__(self, *, tolerance: float | None = None) -> None:
        given: Any = tolerance
        if given is not None and not (isinstance(given, numbers.Real) and float(given) >= 0):
            raise ArgumentError(f"Frames: tolerance must be 0 or more seconds, not {given!r}.")
        self._tolerance = tolerance
        pyav()

    def apply(self, example: Any, *timestamps: Any) -> Pixels:
        """Takes the pair, or its two fields."""
        fields = (example, *timestamps) if timestamps else example
        if not isinstance(fields, tuple | list) or len(fields) != 2:
            raise ArgumentError(
                f"Frames needs (path, timestamps), not {reprlib.repr(fields)}. Name the fields: "
                '.map(Frames(), input_col=["path", "timestamps"], output_col="frames").'
            )
        seconds = _seconds(fields[1])
        file = video_file(_one_file(fields[0]))
        return Reading(file, len(seconds), partial(self._numbers, seconds)).pixels()

    def __call__(self, example: Any, /, *timestamps: Any) -> Pixels:
        return self.apply(example, *timestamps)

    def _numbers(self, seconds: list[float], times: Times) -> list[int]:
        if not times:
            raise bad_file("has no frames")
        if (tolerance := self._tolerance) is None:
            tolerance = max(times.usual_gap * _SHARE_OF_GAP, _LEAST_TOLERANCE)
        found = list(map(times.nearest, seconds))
        for time, number in zip(seconds, found, strict=True):
            if abs(times.seconds[number] - time) > tolerance:
                raise DataError(
                    f"the video has no frame within {tolerance:g} s of the timestamp {time:.4f}. "
                    f"The nearest is at {times.seconds[number]:.4f} s, and the last at "
                    f"{times.seconds[-1]:.4f} s. Check that timestamps are seconds from the file's "
                    "first frame, or pass a larger tolerance."
                )
        return found


def _seconds(timestamps: Any) -> list[float]:
    array = np.atleast_1d(timestamps)
    is_list = array.ndim == 1 and array.size and array.dtype.kind in "fiu"
    if not is_list or not np.isfinite(array).all():
        raise DataError(
            f"it needs one or more timestamps in seconds, not {reprlib.repr(timestamps)}. Correct "
            "or remove the sample."
        )
    seconds: list[float] = array.tolist()
    return seconds


def _one_file(file: Any) -> Any:
    """A window of rows has its file once for each row."""
    if isinstance(file, dict) and isinstance(file.get("bytes"), list):  # collated structs
        file = [dict(zip(file, row, strict=True)) for row in zip(*file.values(), strict=True)]
    is_column = isinstance(file, list | tuple) or (isinstance(file, np.ndarray) and file.ndim == 1)
    if not is_column or not len(file) or isinstance(file[0], numbers.Number):
        return file
    first, *others = (each if is_path(each) else encoded_bytes(each, "a video") for each in file)
    if differing := len(others) - others.count(first):
        raise DataError(
            f"it needs one file for all timestamps, and {differing} of {len(file)} "
            f"{'paths' if is_path(first) else 'files'} differ from the first. Keep each window "
            "within one file."
        )
    return first
