"""`CSVIter` and `LibSVMIter`."""

import math
import os
import re
import reprlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline import arguments
from feedline.datasets.libsvm import LibSVM
from feedline.datasets.line_rows import LineFormat, LineRows
from feedline.errors import ArgumentError, DataError
from feedline.iterators.base import DataIter, part_of
from feedline.ops.zipping import Zip
from feedline.pipes.pipe import Pipe
from feedline.storage import files

_QUOTED = re.compile(r'"([^",]*)"')


class CSVIter(DataIter):
    """Batches from files of comma-separated numbers, with no header. Labels default to zeros."""

    def __init__(
        self,
        data_csv: str | os.PathLike[str],
        data_shape: Sequence[int],
        batch_size: int,
        *,
        label_csv: str | os.PathLike[str] = "NULL",
        label_shape: Sequence[int] = (1,),
        dtype: str = "float32",
        round_batch: bool = True,
        **options: Any,
    ) -> None:
        arguments.choice("CSVIter: dtype", dtype, ("float32", "int32", "int64"))
        rows = _arrays(data_csv, "data_shape", data_shape, dtype)
        if label_csv == "NULL":
            rows = rows.map(lambda row: (row, np.zeros(label_shape, dtype)))
        else:
            labels = _arrays(label_csv, "label_shape", label_shape, dtype)
            if sum(1 for _ in labels) < sum(1 for _ in rows):
                raise DataError(f"{label_csv} has fewer rows than {data_csv}. Check label_csv.")
            rows = Pipe(Zip(rows._node, labels._node))  # MXNet allows labels to spare
        super().__init__(rows.batch(batch_size, last="pad"), ["data", "softmax_label"], **options)


class LibSVMIter(DataIter):
    """Dense batches from a LibSVM file with zero-based indices."""

    def __init__(
        self,
        data_libsvm: str | os.PathLike[str],
        data_shape: Sequence[int],
        batch_size: int,
        *,
        num_parts: int = 1,
        part_index: int = 0,
        round_batch: bool = True,
        **options: Any,
    ) -> None:
        if len(data_shape) != 1:
            raise ArgumentError("LibSVMIter: data_shape must be (number of features,).")
        rows: Pipe = LibSVM(data_libsvm, data_shape[0], zero_based=True)
        rows = part_of("LibSVMIter", rows, num_parts, part_index)
        super().__init__(rows.batch(batch_size, last="pad"), ["data", "softmax_label"], **options)


def _arrays(path: files.Path, option: str, shape: Sequence[int], dtype: str) -> Pipe:
    found = files.expand("CSVIter", os.path.join(path, "*") if os.path.isdir(path) else path)
    parse = partial(_array, option, tuple(shape), dtype)
    return LineRows(found, LineFormat("CSVIter", "utf-8", parse, str.strip))


def _array(option: str, shape: tuple[int, ...], dtype: str, line: str) -> Any:
    cells = _QUOTED.sub(r"\1", line).rstrip().removesuffix(",").split(",")
    if len(cells) != math.prod(shape):
        wanted = f"{math.prod(shape)} numbers with commas between, as {option}={shape} needs"
        raise ValueError(f"{reprlib.repr(line)} is not {wanted}. Correct the line, or the shape.")
    try:
        return np.array(cells, dtype).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{error}. Remove any header or empty cell, and check dtype.") from error
