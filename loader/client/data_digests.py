"""What a state knows of the data: enough to tell other data, and nothing that moving it changes.

A digest is words: a count of files or rows, and then hashes of that many. A word that one of two
digests lacks is unknown there, and so no difference.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from feedline.batchify.tensors import is_tensor
from feedline.graph.node import Node
from feedline.ops.packing import Pack
from feedline.ops.sampling import Sample
from feedline.ops.sources import OPTIONS_LABEL, FileList, Source

_MOST_NAMES, _MOST_ROWS, _MOST_VALUES_A_ROW, _MOST_CHARACTERS, _DEEPEST = 100_000, 1024, 32, 256, 4
# Not in the nodes, which must stay equal in all processes whether or not those have saved.
_known: WeakKeyDictionary[Node, str] = WeakKeyDictionary()


def digest_of(node: Node) -> str:
    """Empty for an operation without data, and for a user's own data set."""
    if node not in _known:
        _known[node] = _digest(node)
    return _known[node]


def agree(first: str, second: str) -> bool:
    return all(a == b for a, b in zip(first.split(), second.split(), strict=False))


def begins_with(source: Source, saved: str) -> bool:
    """Whether the data with that digest is the source's first files or rows."""
    return bool(saved and digest_of(source)) and agree(
        saved, _of_source(source, int(saved.split()[0]))
    )


def _digest(node: Node) -> str:
    if isinstance(node, Source):
        return _of_source(node, None)
    if isinstance(node, Sample) and node._weights is not None:
        # Rounded, since weights are often computed, and hosts may differ in the last bit.
        return _hash((node._weights / node._weights.max()).astype("<f4").tobytes())
    if isinstance(node, Pack) and (eos := node._eos) is not None:
        return _hash_of(sorted(eos.items()) if isinstance(eos, Mapping) else [eos])
    return ""


def _of_source(source: Source, count: int | None) -> str:
    if source.files:
        return _of_files(source.files, count)
    if not source.gives_origins or not (columns := list(filter(_is_cheap, source.columns))):
        return ""
    count = min(len(columns[0]), len(columns[0]) if count is None else count)
    rows = [_values(column[n], 0) for column in columns for n in _spread(count, _MOST_ROWS)]
    return f"{count} {_hash_of(list(islice(row, _MOST_VALUES_A_ROW)) for row in rows)}"


def _of_files(files: FileList, count: int | None) -> str:
    count = min(len(files.paths), len(files.paths) if count is None else count)
    some = (files.paths[n] for n in _spread(count, _MOST_NAMES))
    paths = [_without_query(OPTIONS_LABEL.sub("", path)) for path in some]
    folder = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    words = f"{count} {_hash_of(path[folder:] for path in paths)}"
    sizes = files.sizes[:count]
    return f"{words} {_hash_of(sizes)}" if sizes and None not in sizes else words


def _spread(count: int, most: int) -> Sequence[int]:
    return range(count) if count <= most else [n * (count - 1) // (most - 1) for n in range(most)]


def _is_cheap(column: Any) -> bool:
    """Others, such as an array in an HDF5 file, would have to be read or decoded."""
    is_on_host = is_tensor(column) and column.is_cpu and str(column.layout) == "torch.strided"
    return is_on_host or isinstance(column, list | range | np.ndarray)


def _values(value: Any, depth: int) -> Iterator[Any]:
    """Those of its values that are equal in every run: not objects, sets or a path's folders."""
    if isinstance(value, str | os.PathLike):
        name = _without_query(os.fsdecode(value)).rpartition("/")[2]
        yield name[:_MOST_CHARACTERS], len(name)
    elif isinstance(value, bytes):
        yield value[:_MOST_CHARACTERS], len(value)
    elif isinstance(value, np.generic) and depth < _DEEPEST:
        yield from _values(value.item(), depth + 1)
    elif type(value) in (bool, float) or (type(value) is int and value.bit_length() <= 64):
        yield value
    elif depth < _DEEPEST:
        for part in _parts(value):
            yield from _values(part, depth + 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return len(value), *value[:_MOST_VALUES_A_ROW]
    if isinstance(value, dict):
        return map(value.get, sorted(key for key in value if type(key) is str))
    if not _is_cheap(value) or isinstance(value, range):
        return ()
    if not value.ndim:
        return [value.item()]
    flat = value.reshape(-1) if is_tensor(value) else np.asarray(value).flat
    # From the middle, since the edges of pictures and sounds are often blank.
    start = max(len(flat) - _MOST_VALUES_A_ROW, 0) // 2
    return len(flat), *flat[start : start + _MOST_VALUES_A_ROW].tolist()


def _without_query(path: str) -> str:
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def _hash_of(values: Iterable[Any]) -> str:
    return _hash(ascii(list(values)).encode())


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()
