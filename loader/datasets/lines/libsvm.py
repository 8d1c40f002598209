"""`LibSVM`."""

import re
import reprlib
from functools import partial

import numpy as np

from feedline import arguments
from feedline.datasets.lines.line_rows import LineFormat, LineRows
from feedline.example import Example
from feedline.storage import files

_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_LABEL = re.compile(rf"({_NUMBER})(?::{_NUMBER})?")
_FEATURE = re.compile(rf"([0-9]{{1,18}}):({_NUMBER})")
_LARGEST = float(np.finfo(np.float32).max)


class LibSVM(LineRows):
    r"""`Example(dense float32 features, float32 label)` for each line of LibSVM files.

    Args:
        num_features: The length of the array of features.
        zero_based: Whether indices start at 0, and not at 1.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("train.svm").write_text("1 1:0.5 3:2\n")
        >>> features, label = datasets.LibSVM("train.svm", 3)[0]
        >>> features.tolist(), float(label)
        ([0.5, 0.0, 2.0], 1.0)

    Notes:
        Weights, `qid` and comments are not returned. An index that is repeated or out of range
        makes a bad sample.
    """

    def __init__(
        self,
        paths: files.Paths,
        num_features: int,
        *,
        zero_based: bool = False,
        encoding: str = "utf-8",
        storage_options: files.StorageOptions = None,
    ) -> None:
        width = arguments.integer("LibSVM: num_features", num_features, 1)
        arguments.choice("LibSVM: zero_based", zero_based, (True, False))
        parse = partial(_parse, width, 0 if zero_based else 1)
        found = files.expand("LibSVM", paths, storage_options)
        super().__init__(found, LineFormat("LibSVM", encoding, parse, _content))


def _content(line: str) -> str:
    return line.partition("#")[0].strip()


def _number(text: str) -> float:
    if abs(value := float(text)) > _LARGEST:
        raise ValueError(f"{reprlib.repr(text)} is too large for float32. Scale the data.")
    return value


def _parse(width: int, first: int, line: str) -> Example:
    head, *words = _content(line).split()
    if not (label := _LABEL.fullmatch(head)):
        raise ValueError(f"{reprlib.repr(head)} is not a label. Start a comment with #.")
    values: dict[int, float] = {}
    for word in words[1:] if words and words[0].startswith("qid:") else words:
        if not (feature := _FEATURE.fullmatch(word)):
            raise ValueError(f"{reprlib.repr(word)} is not index:value. Correct the line.")
        index = int(feature[1])
        if not 0 <= (place := index - first) < width:
            raise ValueError(
                f"index {index} is not from {first} to {first + width - 1}. "
                "Check num_features and zero_based."
            )
        if place in values:
            raise ValueError(f"index {index} comes twice. Correct the line.")
        values[place] = _number(feature[2])
    row = np.zeros(width, np.float32)
    row.put(list(values), list(values.values()))
    return Example(row, np.float32(_number(label[1])))
