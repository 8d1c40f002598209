"""Streams of batches as lists of digests, which no library's version and no path affects."""

import hashlib
import json
import lzma
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from feedline.graph.origins import BatchOrigin, unpacked_origins

FOLDER = Path(__file__).parents[1] / "stored"
SEED = 2024
# In a stream, the end of an epoch.
END = "end"


def stored(kind):
    """The entries of each release's file of this kind, by "version/name"."""
    return {
        f"{path.parent.name}/{name}": entry
        for path in sorted(FOLDER.glob(f"*/{kind}.json.xz"))
        for name, entry in json.loads(lzma.decompress(path.read_bytes())).items()
    }


def plain(value):
    """JSON data that keeps values, dtypes, shapes and kinds of container, but no class's name."""
    if isinstance(value, np.ndarray | np.generic):
        content = plain(value.tolist()) if value.dtype.hasobject else value.tobytes().hex()
        return {"array": [value.dtype.str, value.shape, content]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        return {"dict": [[key, plain(field)] for key, field in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": list(map(plain, value)), "fields": getattr(value, "_fields", None)}
    if isinstance(value, list):
        return list(map(plain, value))
    if type(value).__name__ == "Tensor":
        return {"tensor": plain(value.numpy())}
    if type(value).__name__ == "DataFrame":
        return {"frame": plain(value.to_dict("split"))}
    raise TypeError(f"There is no digest for a {type(value).__name__}.")


def opened(origin):
    is_batch = isinstance(origin, BatchOrigin)
    return (
        [leaf for each in origin.members.tolist() for leaf in opened(each)]
        if is_batch
        else [origin]
    )


def indices(info):
    """The stored digests have an index for each member of a batch within a batch."""
    if (coded := getattr(info, "_origins", None)) is None:
        return np.asarray(info.index).tolist()
    rows = unpacked_origins(coded).tolist()
    return [info._codes.index(leaf) for row in rows for leaf in opened(row)]


def digest(batch, info):
    told = info and [info.epoch, info.step, indices(info), info.padding]
    return hashlib.blake2b(json.dumps([plain(batch), told]).encode(), digest_size=3).hexdigest()


def stream(loader, epoch=0):
    """A digest of each batch with its `info`, and `END` after each epoch, for ever."""
    while True:
        if hasattr(loader, "before_epoch"):
            loader.before_epoch(epoch)
        for batch in loader:
            yield digest(batch, loader.info)
        yield END
        epoch += 1


def up_to_end(entries):
    return entries[: entries.index(END) + 1] if END in entries else entries


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def follow(make, count, state=None, epoch=0, **options):
    """The next `count` entries of a new loader's stream, and its state after them."""
    loader = make()
    try:
        if state is not None:
            loader.load_state_dict(state, **options)
        entries = stream(loader, epoch)
        return [next(entries) for _ in range(count)], saved(loader)
    finally:
        loader.close()


def follow_with_restarts(make, count, state, epoch):
    """The same entries, with a save and a new loader at once, after one entry and halfway."""
    entries = []
    for stop in sorted({0, 1, count // 2, count}):
        more, state = follow(make, stop - len(entries), state, epoch + entries.count(END))
        entries += more
    return entries
