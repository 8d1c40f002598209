"""Files whose names say that they are compressed."""

from typing import BinaryIO

from feedline.storage import files
from feedline.storage.decompression import DamagedStream as DamagedStream
from feedline.storage.decompression import by_suffix


def is_compressed(name: str) -> bool:
    return by_suffix(files.shown(name)) is not None


def inner_name(name: str) -> str:
    """Without a compression's suffix, or a URL's query."""
    shown = files.shown(name)
    return shown.rpartition(".")[0] if by_suffix(shown) else shown


def decompressed(file: BinaryIO, name: str) -> BinaryIO:
    """The file itself if it is plain, or else a stream whose reads may raise `DamagedStream`."""
    compression = by_suffix(files.shown(name))
    return compression.opened(file) if compression else file
