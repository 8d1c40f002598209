"""`RecordIO` and `ImageRecord`."""

import posixpath
from typing import Any

import numpy as np

from feedline.datasets import recordio_format, scans
from feedline.datasets.file_lists import file_list
from feedline.errors import ArgumentError
from feedline.example import Example
from feedline.pipes.dataset import Dataset
from feedline.storage import files


class RecordIO(Dataset):
    """The payloads of one or more .rec files, as bytes in file order.

    The .idx file of the same name, or `index`, saves a scan of the file.
    """

    def __init__(
        self,
        paths: files.Paths,
        index: files.Path | None = None,
        *,
        storage_options: files.StorageOptions = None,
    ) -> None:
        owner = type(self).__name__
        paths = files.labelled(owner, paths, storage_options)
        index = files.labelled(owner, index, storage_options)
        self._paths = files.all_pinned(files.expand(owner, paths))
        if index is not None and len(self._paths) > 1:
            raise ArgumentError(
                f"{owner}: index goes with one file. Put each .idx beside its .rec."
            )
        index = None if index is None else files.located(owner, index)
        self._bounds = files.each(lambda file: _bounds(file, index), self._paths)
        self._file_list = file_list(self._paths)
        self._firsts = np.cumsum([0, *(len(bounds) - 1 for bounds in self._bounds)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        return recordio_format.read_record(*self._place(index))

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return files.gathered(self.__getitem__, indices, files.is_url(self._paths[0]))

    def _place(self, index: int) -> tuple[str, int, int]:
        index = range(len(self))[index]
        number = int(self._firsts.searchsorted(index, "right")) - 1
        start, stop = self._bounds[number][index - self._firsts[number] :][:2].tolist()
        return self._paths[number], start, stop

    def _file_and_row(self, index: int) -> tuple[str, int]:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        return files.shown(self._paths[number]), index - int(self._firsts[number])

    def _locate(self, index: int) -> str:
        path, start, _ = self._place(index)
        return f"{files.shown(path)}, byte {start:,}"


class ImageRecord(RecordIO):
    """`Example(encoded bytes, label)` from .rec files of images. A label is float32, or several."""

    def __getitem__(self, index: int) -> Example:
        return Example(*recordio_format.unpack_image(super().__getitem__(index)))

    __getitems__ = RecordIO.__getitems__  # an inherited one isn't used


def _bounds(path: str, index: str | None) -> Any:
    name, query = files.split_query(path)
    beside = f"{posixpath.splitext(name)[0]}.idx{query}"
    if index or (beside != path and files.exists(beside)):
        return recordio_format.read_index(index or beside, path)
    kept = scans.kept("RecordIO", [path], lambda: recordio_format.scan(path).tobytes())
    return np.frombuffer(kept, np.int64)
