"""States of release 0.1.0, in which a tar's README and metadata were samples.

With that release installed, `python tests/state/test_tar_states.py FILE` stores them.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import pytest
from record_files import shard
from upgraded_pipes import plain

import feedline as fl
from feedline.datasets import TarShards

STORED = Path(__file__).parents[1] / "stored" / "format-2-tars.json.xz"
PIPES = {
    "indexed": lambda f: TarShards(f / "?.tar"),
    "indexed, shuffled": lambda f: TarShards(f / "?.tar").shuffle(),
    "indexed, with a buffer": lambda f: TarShards(f / "?.tar").filter(bool).shuffle(5),
    "streamed": lambda f: TarShards(f / "?.tgz"),
    "streamed, shuffled": lambda f: TarShards(f / "?.tgz").shuffle(6, open_blocks=2),
    "a repeated key": lambda f: TarShards([f / "again.tgz", f / "0.tgz"]).shuffle(6),
}


def write_files(folder):
    for n in range(3):
        names = ["README", "__meta__/info.json", *(f"{n}{k}.JPG" for k in "abcd"), f"{n}d"]
        names += [f"{n}e.jpg", "__index__", f"{n}f.jpg"]
        shard(folder / f"{n}.tar", "w", names)
        shard(folder / f"{n}.tgz", "w:gz", names)
    shard(folder / "again.tgz", "w:gz", [f"{key}.jpg" for key in "abcdeafg"])


def shown(sample):
    return [sample["__key__"], *sorted(field.lower() for field in sample)]


def pipe_of(name, folder):
    return PIPES[name](folder).map(shown).batch(2)


def check(name, folder, places, **options):
    write_files(folder)
    pipe, run = pipe_of(name, folder), json.loads(lzma.decompress(STORED.read_bytes()))[name]
    today = fl.Loader(pipe, workers=0)
    today.set_epoch(2)
    following = plain(list(today))
    assert ("README" in str(run["batches"]), "README" in str(following)) == (True, False)
    for place in places:
        with fl.Loader(pipe, on_error="skip", **options) as loader:
            loader.load_state_dict(run["states"][place])
            assert next(iter(loader)) == run["batches"][place + 1]
            loader.load_state_dict(plain(loader.state_dict()))
            assert list(loader) == run["batches"][place + 2 :]
            assert list(loader) == following
            loader.load_state_dict(run["after"])
            assert list(loader) == following


@pytest.mark.parametrize("name", PIPES)
def test_the_epoch_ends_in_the_old_order_and_the_next_has_only_samples(name, tmp_path):
    check(name, tmp_path, [0, 3], workers=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["indexed, shuffled", "streamed, shuffled"])
def test_so_it_does_in_workers_and_with_kept_scans(name, tmp_path, monkeypatch, service):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    check(name, tmp_path, [3], address=service)


def recorded(pipe):
    """The batches of epoch 1, the state after each, and that after the epoch's end."""
    loader = fl.Loader(pipe, workers=0, on_error="skip")
    loader.set_epoch(1)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    return {"batches": batches, "states": states, "after": loader.state_dict()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_files(Path(temporary))
        runs = {name: recorded(pipe_of(name, Path(temporary))) for name in PIPES}
    Path(sys.argv[1]).write_bytes(lzma.compress(json.dumps(runs).encode()))
