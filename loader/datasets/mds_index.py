"""The shards of an MDS folder, as its index.json lists them.

A shard is its count of samples, their offsets and that of its end, all of 32 bits, a copy of its
settings, and the samples.
"""

import json
import posixpath
from functools import cache
from typing import Any, NamedTuple

from feedline import decompression
from feedline.datasets import mds_hashes, mds_samples
from feedline.datasets.columns import chosen
from feedline.datasets.mds_hashes import Hash
from feedline.datasets.mds_samples import Layout
from feedline.errors import DataError
from feedline.storage import files

LARGEST_SAMPLE = 1 << 30
# The compressions whose shards are unpacked in one piece.
UNPACKED_WHOLE = ("br", "snappy")
_LARGEST_SHARD = (1 << 32) - 1


class Shard(NamedTuple):
    path: str
    compression: str
    samples: int
    size: int  # unpacked
    layout: Layout
    hashes: tuple[Hash, ...]
    unpacked_hashes: tuple[Hash, ...]

    @property
    def head(self) -> int:
        """The size of the count and the offsets."""
        return 4 * (self.samples + 2)

    def fault(self, row: int, problem: object) -> DataError:
        return DataError(f"{files.shown(self.path)}, sample {row:,}: {problem}")

    def damaged(self, row: int, reason: object) -> DataError:
        return self.fault(row, f"{reason}. Copy the shard again, with its own index.json.")

    def check_count(self, row: int, count: bytes) -> None:
        if count != self.samples.to_bytes(4, "little"):
            raise self.damaged(row, f"the shard doesn't begin with its count of {self.samples:,}")

    def check_bounds(self, row: int, start: int, stop: int) -> None:
        if not self.head <= start <= stop <= self.size:
            raise self.damaged(row, f"its offsets, {start:,} and {stop:,}, don't fit the shard")
        if stop - start > LARGEST_SAMPLE:
            raise self.fault(row, f"{stop - start:,} bytes are over the limit of 1 GiB. Split it.")

    def sample(self, row: int, data: bytes) -> dict[str, Any]:
        try:
            return self.layout(data)
        except DataError as error:  # a limit
            raise self.fault(row, error) from None
        except ValueError as error:
            raise self.damaged(row, f"it is damaged ({error})") from None


def read_index(path: str, columns: list[str] | None) -> list[Shard]:
    name, query = files.split_query(path)
    folder = name.removesuffix("/index.json").rstrip("/")
    shown = files.shown(index_path := f"{folder}/index.json{query}")
    text = files.read(index_path)

    @cache
    def layout(
        names: tuple[str, ...], encodings: tuple[str, ...], sizes: tuple[Any, ...]
    ) -> Layout:
        if not len(names) == len(encodings) == len(sizes):
            raise ValueError("a shard's lists of columns differ in length")
        wanted = []
        for name in chosen(index_path, names, columns):
            encoding = encodings[number := names.index(name)]
            if (decode := mds_samples.decoding(encoding)) is None and not columns:
                kind = "a pickle, which can run code" if encoding == "pkl" else "not known"
                raise DataError(
                    f"{shown}: the encoding of {name!r}, {encoding}, is {kind}. Leave the column "
                    "out with columns=, or name it there to get its bytes."
                )
            wanted.append((name, number, decode or bytes))
        return Layout([None if size is None else _count(size) for size in sizes], wanted)

    def shard(entry: dict[str, Any]) -> Shard:
        if entry["format"] != "mds":
            raise DataError(f"{shown} lists {entry['format']} shards. Write them with MDSWriter.")
        compression = (entry.get("compression") or "").partition(":")[0]
        is_known = compression in UNPACKED_WHOLE or decompression.by_suffix(f".{compression}")
        if compression and not is_known:
            raise DataError(f"{shown}: the compression {compression!r} is not known. Use zstd.")
        stored = entry["zip_data" if compression else "raw_data"]
        basename = posixpath.normpath(stored["basename"])
        if basename.split("/")[0] in ("", "..") or "://" in basename or "::" in basename:
            raise DataError(f"{shown}: {basename} lies outside its folder. Move the shard into it.")
        samples, size = _count(entry["samples"]), _count(entry["raw_data"]["bytes"])
        own = layout(*(tuple(entry[f"column_{key}"]) for key in ("names", "encodings", "sizes")))
        hashes = mds_hashes.listed(stored), mds_hashes.listed(entry["raw_data"])
        found = Shard(f"{folder}/{basename}{query}", compression, samples, size, own, *hashes)
        if found.head > size:
            raise ValueError(f"{samples:,} samples don't fit in {size:,} bytes")
        return found

    try:
        index = json.loads(text)
        if index["version"] != 2:
            raise ValueError(f"its version is {index['version']!r}, not 2")
        return list(map(shard, index["shards"]))
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{shown} is no index of MDS shards ({type(error).__name__}: {error}). Copy it again."
        ) from error


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST_SHARD:
        raise ValueError(f"{value!r} is no count from 0 to the limit of {_LARGEST_SHARD:,}")
    return value
