"""MDS, against shards that Mosaic Streaming wrote."""

import contextlib
import gzip
import hashlib
import io
import json
import pickle
import random
import shutil
import struct
import sys

import numpy as np
import pytest
from PIL import Image
from remote_stores import serving_folder
from support import epoch_of, frozen
from write_with_peers import FOLDER, sample_of_all_columns, simple_sample

import feedline as fl
from feedline.datasets import MDS
from feedline.datasets.records import mds
from feedline.graph.failure import may_differ_by_host
from feedline.storage import files

COMPRESSIONS = ["zstd", "gz", "bz2", "br", "snappy"]
SIMPLE = list(map(simple_sample, range(24)))
both_ways = pytest.mark.parametrize("compression", [None, "gz"])


def written(name):
    return FOLDER / "mds" / name


def changed(tmp_path, name="plain", shard=bytes, compression=None, **entry):
    """A copy with other bytes for the first shard, or other fields in its entry."""
    folder = shutil.copytree(written(name), tmp_path / name, dirs_exist_ok=True)
    index = json.loads((folder / "index.json").read_text())
    first = index["shards"][0]
    path = folder / (first["zip_data"] or first["raw_data"])["basename"]
    data = shard(path.read_bytes())
    path.write_bytes(gzip.compress(data) if compression else data)
    first |= entry | (
        {"compression": compression, "zip_data": first["raw_data"]} if compression else {}
    )
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def numbers_and_errors(folder):
    loader = fl.Loader(MDS(folder), workers=0, on_error="skip")
    return [sample["n"] for sample in loader], [error.message for error in loader.errors]


def overwrite(at, word):
    return lambda data: data[:at] + struct.pack("<I", word) + data[at + 4 :]


FIRST = (written("plain") / "shard.00000.mds").read_bytes()
(COUNT,) = struct.unpack_from("<I", FIRST)
OFFSETS = struct.unpack_from(f"<{COUNT + 1}I", FIRST, 4)


@pytest.mark.parametrize("name", ["plain", *COMPRESSIONS])
def test_samples_are_read_as_written(name):
    samples = MDS(written(name))
    assert frozen(list(samples)) == frozen(SIMPLE)
    assert samples._node.random_access == (name == "plain")


@pytest.mark.parametrize("n", range(3))
def test_every_encoding(n):
    def pixels(data):
        return np.array(Image.open(io.BytesIO(data)))

    got, given = MDS(written("all"))[n], sample_of_all_columns(n)
    assert got["any_array"].flags.writeable
    for jpeg in [got.pop("jpeg"), *got.pop("jpegs"), *got.pop("jpeg_array")]:
        assert np.abs(pixels(jpeg) - np.array(given["jpeg"], int)).max() < 10
    got |= {"png": pixels(got["png"]), "pngs": list(map(pixels, got["pngs"]))}
    given |= {name: np.array(given[name]) for name in ("pil", "png")}
    given |= {name: list(map(np.array, given[name])) for name in ("pils", "pngs")}
    names = sorted(given.keys() - {"jpeg", "jpegs", "jpeg_array"})
    assert frozen(got) == frozen({name: given[name] for name in names})


def test_lists_stack_by_row():
    (batch,) = MDS(written("all"), ["json", "int"]).batch(3).collate()
    assert list(batch) == ["json", "int"]
    assert batch["json"]["boxes"].tolist() == [[[n, 2], [3, 4]] for n in range(3)]


def test_a_merged_index_is_read_through_the_registry():
    samples = fl.registry.datasets.create("MDS", path=str(written("merged") / "index.json"))
    assert frozen(list(samples)) == frozen(SIMPLE[:4])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_shuffles_and_resumes_in_workers(name, service):
    pipe = MDS(written(name)).shuffle().batch(5).collate()
    here = fl.Loader(pipe, workers=0)
    next(iter(here))
    here.load_state_dict(state := here.state_dict())
    with fl.Loader(pipe, address=service) as loader:
        loader.load_state_dict(state)
        assert epoch_of(loader) == epoch_of(here)


def test_few_pages_of_offsets_are_kept_and_none_is_sent(monkeypatch):
    monkeypatch.setattr(mds, "_PAGE_SAMPLES", 3)
    monkeypatch.setattr(mds, "_KEPT_BYTES", 40)
    samples = MDS(written("plain"))
    index, rng = samples._node._data, random.Random(0)
    before = pickle.dumps(index)
    for _ in range(20):
        chosen = rng.choices(range(24), k=rng.randint(1, 30))
        assert frozen(index.__getitems__(chosen)) == frozen([SIMPLE[n] for n in chosen])
        assert 0 < sum(page.nbytes for page in index._pages.values()) <= 40
    assert pickle.dumps(index) == before


def test_a_missing_library_is_named_when_the_source_is_made(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"pip install .*pyarrow"):
        MDS(written("br"))
    assert len(list(MDS(written("zstd")))) == 24


def test_a_pickle_is_never_loaded():
    with pytest.raises(fl.DataError, match=r"'object', pkl, is a pickle.*columns="):
        MDS(written("pickle"))
    assert list(MDS(written("pickle"), ["n"])) == [{"n": 1}]
    assert pickle.loads(MDS(written("pickle"), ["object"])[0]["object"]) == {1, 2}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"format": "csv"}, "lists csv shards"),
        ({"raw_data": {"basename": "a/../../b", "bytes": 99}}, "outside its folder"),
        ({"raw_data": {"basename": "/b", "bytes": 99}}, "outside its folder"),
        ({"raw_data": {"basename": "b", "bytes": 1 << 40}}, "limit of 4,294,967,295"),
        ({"samples": 1 << 30}, "don't fit"),
        ({"samples": -1}, "no count"),
        ({"column_sizes": [8]}, "differ in length"),
        ({"column_encodings": ["int", "str", "video"]}, "video, is not known"),
        ({"column_encodings": ["int", "str", "ndarray:object"]}, "no index of MDS shards"),
        ({"column_names": None}, "no index of MDS shards"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, entry, words):
    with pytest.raises(fl.DataError, match=rf"index\.json.*{words}"):
        MDS(changed(tmp_path, **entry))


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(fl.DataError, match=r"index\.json can't be read"):
        MDS(tmp_path)
    with pytest.raises(fl.DataError, match=r"has \['n', 'text', 'tokens'\], not \['m'\]"):
        MDS(written("plain"), ["m"])
    (changed(tmp_path) / "shard.00001.mds").unlink()
    with pytest.raises(fl.SampleError, match=r"shard\.00001\.mds can't be read"):
        list(MDS(tmp_path / "plain"))


@both_ways
def test_a_damaged_sample_costs_no_other(tmp_path, compression):
    folder = changed(tmp_path, "plain", overwrite(OFFSETS[2], 0xFFFFFFFF), compression)
    numbers, (message,) = numbers_and_errors(folder)
    assert numbers == [0, 1, *range(3, 24)]
    assert "shard.00000.mds, sample 2: it is damaged" in message


@both_ways
@pytest.mark.parametrize(
    ("shard", "kept"),
    [
        (lambda data: b"", 0),
        (lambda data: data[:9], 0),
        (lambda data: data[: OFFSETS[3] + 1], 3),
        (overwrite(0, COUNT + 1), 0),
        (overwrite(4 + 4 * COUNT, 0xFFFFFFFF), COUNT - 1),
    ],
)
def test_a_damaged_shard_costs_no_other(tmp_path, compression, shard, kept):
    numbers, messages = numbers_and_errors(changed(tmp_path, "plain", shard, compression))
    assert numbers == [*range(kept), *range(COUNT, 24)]
    assert len(messages) == (1 if compression else COUNT - kept)
    assert f"shard.00000.mds, sample {kept}: " in messages[0]


@pytest.mark.parametrize("name", COMPRESSIONS)
def test_a_cut_compressed_shard_is_a_bad_sample(tmp_path, name):
    numbers, (message,) = numbers_and_errors(changed(tmp_path, name, lambda data: data[:-3]))
    assert numbers[COUNT - 24 :] == list(range(COUNT, 24))
    assert f"shard.00000.mds.{name}, sample" in message
    with pytest.raises(fl.SampleError) as caught:
        list(MDS(tmp_path / name))
    assert not may_differ_by_host(caught.value)  # or ranks couldn't skip it


def test_a_shard_that_mosaic_has_unpacked_is_read(tmp_path):
    packed = changed(tmp_path, "gz") / "shard.00001.mds.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert frozen(list(MDS(tmp_path / "gz"))) == frozen(SIMPLE)


@both_ways
def test_a_sample_over_the_limit_is_not_read(tmp_path, compression):
    raw_data = {"basename": "shard.00000.mds", "bytes": 2**32 - 1}
    shard = overwrite(4 + 4 * COUNT, 2**32 - 1)
    _, (message,) = numbers_and_errors(
        changed(tmp_path, "plain", shard, compression, raw_data=raw_data)
    )
    assert "over the limit of 1 GiB" in message


@pytest.mark.parametrize(("size", "words"), [(2 << 30, "over the limit"), (1 << 30, "unpack to")])
def test_a_claimed_size_is_not_allocated(tmp_path, size, words):
    _, (message,) = numbers_and_errors(changed(tmp_path, "snappy", raw_data={"bytes": size}))
    assert words in message


def test_damaged_samples_raise_only_value_errors():
    (shard,) = MDS(written("all"))._node._data._shards
    data, rng, refused = (written("all") / "shard.00000.mds").read_bytes(), random.Random(0), 0
    sample = data[slice(*struct.unpack_from("<2I", data, 4))]
    # Most of the bytes are in images, which aren't decoded.
    for at in range(len(sample)):
        if at < 200 or at > len(sample) - 450 or rng.random() < 0.1:
            refused += 1
            with contextlib.suppress(ValueError):
                byte = rng.choice([b"\xff", rng.randbytes(1)])
                shard.sample(0, sample[:at] + byte + sample[at + 1 :])
                refused -= 1
    assert refused > 100


@both_ways
def test_a_changed_byte_in_a_shard_loses_nothing_silently(tmp_path, compression):
    rng = random.Random(0)
    for _ in range(25):
        data = bytearray(FIRST)
        data[rng.choice([rng.randrange(4 * COUNT + 8), rng.randrange(OFFSETS[0], len(data))])] ^= 64
        folder = changed(tmp_path, "plain", lambda _, data=data: data, compression)
        numbers, messages = numbers_and_errors(folder)
        assert (len(numbers) == 24) != bool(messages)
        assert all("shard.00000.mds, sample" in message for message in messages)


def with_hashes(folder, name):
    index = json.loads((folder / "index.json").read_text())
    for shard in index["shards"]:
        stored = shard["zip_data"] or shard["raw_data"]
        data = (folder / stored["basename"]).read_bytes()
        library = pytest.importorskip("xxhash") if name.startswith("xxh") else hashlib
        stored["hashes"] = {"unknown": "0", name: getattr(library, name)(data).hexdigest()}
    (folder / "index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize("name", ["sha1", "xxh64"])
@pytest.mark.parametrize("place", ["plain", "packed", "remote"])
def test_a_shard_that_fails_its_hash_gives_no_sample(tmp_path, place, name):
    pack = bytes if place == "plain" else gzip.compress
    folder = with_hashes(changed(tmp_path, compression=None if place == "plain" else "gz"), name)
    with serving_folder(folder) as web:
        root = web.url if place == "remote" else folder
        assert numbers_and_errors(root) == (list(range(24)), [])
        web.write("shard.00000.mds", pack(FIRST[:-1] + bytes([FIRST[-1] ^ 1])))
        numbers, errors = numbers_and_errors(root)
    assert numbers == list(range(COUNT, 24))
    assert errors and all(f"00.mds doesn't have the {name} hash" in error for error in errors)


def test_a_host_reads_a_shard_for_its_hash_only_once(tmp_path, monkeypatch):
    folder = with_hashes(changed(tmp_path), "sha1")
    assert len(list(MDS(folder))) == 24
    opened, reading = [], files.reading
    monkeypatch.setattr(files, "reading", lambda path: opened.append(path) or reading(path))
    assert (len(list(MDS(folder))), opened) == (24, [])
