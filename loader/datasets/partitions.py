"""Columns that are written in the names of folders, as in `year=2024/kind=a/part-0.parquet`."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from feedline.datasets.arrow_values import arrow
from feedline.storage import files

Partition = dict[str, str | None]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")


def partitions_of(matches: Sequence[tuple[str, str]]) -> list[Partition]:
    """For each file, the folders' values below the fixed part that all the patterns share."""
    fixed = [files.shown(folder).rstrip("/").split("/") for folder in {f for _, f in matches}]
    start = len("/".join(os.path.commonprefix(fixed))) + 1  # noqa: RUF071  # of names, not letters
    folders = [files.shown(path)[start:].rpartition("/")[0] for path, _ in matches]
    by_folder = {folder: _partition(folder) for folder in set(folders)}
    return [by_folder[folder] for folder in folders]


def _partition(folder: str) -> Partition:
    pairs = (name.partition("=") for name in folder.split("/"))
    return {
        unquote(key): None if value == _NULL else unquote(value)
        for key, sign, value in pairs
        if key and sign
    }


def partition_types(partitions: Sequence[Partition], stored: Sequence[str]) -> dict[str, Any]:
    """Of the folders' columns that no file has `stored` itself."""
    keys = dict.fromkeys(key for partition in partitions for key in partition)
    return {key: _partition_type(key, partitions) for key in keys if key not in stored}


def _partition_type(name: str, partitions: Sequence[Partition]) -> Any:
    """As in pyarrow: int32 if that holds every value, and else text."""
    texts = {partition.get(name) for partition in partitions}
    are_integers = all(
        text is None or (_INTEGER.fullmatch(text) and -(1 << 31) <= int(text) < 1 << 31)
        for text in texts
    )
    return arrow().int32() if are_integers else arrow().string()
