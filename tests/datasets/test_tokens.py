"""`datasets.Tokens`. The files in written/megatron come from megatron-core's own builder."""

import os
import pickle
import random
import runpy
import shutil
import struct
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from write_with_peers import FOLDER, sequences_of_document

import feedline as fl
from feedline.datasets import Npy, Tokens
from feedline.datasets.arrays.tokens import TokenWindows

WRITER = Path(__file__).parents[2] / "benchmarks/language/megatron.py"
write_megatron = runpy.run_path(str(WRITER))["write_megatron"]
WRITTEN = FOLDER / "megatron"
DOCUMENTS = [[t for sequence in sequences_of_document(n) for t in sequence] for n in range(8)]
TOKENS = [token for document in DOCUMENTS for token in document]


def lists(samples):
    return [sample.tolist() for sample in samples]


def windows_of(tokens, length, overlap=0):
    starts = range(0, len(tokens) - length + 1, length - overlap)
    return [list(tokens[start : start + length]) for start in starts]


def write_llmc(path, tokens, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    path.write_bytes(header + np.array(tokens, dtype).tobytes())


def write_npy(path, tokens, dtype="<u2"):
    with open(path, "wb") as file:
        np.save(file, np.array(tokens, dtype))


WRITERS = {
    "flat": lambda path, tokens: np.array(tokens, "<u2").tofile(path),
    "npy": write_npy,
    "llm.c": write_llmc,
    "Megatron": lambda path, tokens: write_megatron(path.with_suffix(""), [tokens[:2], tokens[2:]]),
}


@pytest.fixture
def pair(tmp_path):
    for suffix in ("bin", "idx"):
        shutil.copy(WRITTEN / f"sentences.{suffix}", tmp_path / f"a.{suffix}")
    return tmp_path / "a.bin", tmp_path / "a.idx"


@pytest.mark.parametrize(
    ("name", "dtype", "times"),
    [("sentences", "u2", 1), ("whole", "u2", 1), ("merged", "u2", 2), ("multimodal", "i4", 1)],
)
def test_it_reads_what_megatron_wrote(name, dtype, times):
    documents, windows = Tokens(WRITTEN / name), Tokens(WRITTEN / name, 5, overlap=1)
    assert lists(documents) == DOCUMENTS * times
    assert lists(windows) == windows_of(TOKENS * times, 5, 1)
    assert documents[-1].dtype == windows[-1].dtype == dtype
    assert documents[0].flags.writeable


def test_the_writer_gives_the_bytes_of_megatrons_own(tmp_path):
    write_megatron(tmp_path / "whole", DOCUMENTS)
    for name in ("whole.bin", "whole.idx"):
        assert (tmp_path / name).read_bytes() == (WRITTEN / name).read_bytes()


@pytest.mark.parametrize("name", ["a", "a.bin", "a.idx", "*", "*.idx", "a.{bin,idx}"])
def test_a_pair_is_read_once_however_it_is_named(pair, name):
    assert lists(Tokens(pair[0].parent / name)) == DOCUMENTS


def test_sequences_outside_any_document_give_only_windows():
    assert lists(Tokens(WRITTEN / "unclosed", 4)) == windows_of(TOKENS, 4)
    with pytest.raises(fl.DataError, match=r"10 sequences after its last document.*length="):
        Tokens(WRITTEN / "unclosed")


@pytest.mark.parametrize("seed", range(20))
def test_windows_are_those_of_the_joined_files(tmp_path, seed):
    rng = random.Random(seed)
    length = rng.randint(1, 9)
    overlap, joined = rng.randrange(length), []
    for number in range(rng.randint(1, 5)):
        tokens = rng.choices(range(1 << 16), k=length + rng.randrange(30))
        rng.choice(list(WRITERS.values()))(tmp_path / f"{number}.bin", tokens)
        joined += tokens
    expected = windows_of(joined, length, overlap)
    source = Tokens(tmp_path / "*", length, dtype="uint16", overlap=overlap)
    assert lists(source) == expected
    with fl.Loader(source.shuffle().batch(7).collate(), workers=0) as loader:
        for batch in loader:
            assert batch.tolist() == [expected[n] for n in loader.info.index]


def test_files_of_several_types_give_one_that_holds_all(tmp_path):
    write_llmc(tmp_path / "a.bin", [128_000, 1], 20240801, 7, "<u4")
    write_npy(tmp_path / "b.npy", [-100, 258], ">i2")
    mixed, swapped = Tokens(tmp_path / "*", 2), Tokens(tmp_path / "b.npy", 2)
    assert (lists(mixed), mixed[0].dtype) == ([[128_000, 1], [-100, 258]], np.int64)
    assert (lists(swapped), swapped[0].dtype) == ([[-100, 258]], np.int16)
    documents = Tokens([WRITTEN / "whole", WRITTEN / "multimodal"])
    assert (lists(documents), documents[0].dtype) == (DOCUMENTS * 2, np.int32)


def test_a_flat_file_may_be_named_npy_or_begin_like_a_header(tmp_path):
    tokens = [20240520, *range(5, 400)]
    np.array(tokens, "<u4").tofile(tmp_path / "olmo.npy")
    assert lists(Tokens(tmp_path / "olmo.npy", 4, dtype=np.uint32)) == windows_of(tokens, 4)


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (WRITERS["flat"], {}, r"can't be known\. Pass .*dtype="),
        (WRITERS["flat"], {"dtype": "int64"}, "no whole number of int64"),
        (WRITERS["flat"], {"dtype": "uint16", "length": None}, "Pass length="),
        (write_npy, {"dtype": "int32"}, "holds uint16, not int32"),
        (WRITERS["Megatron"], {"dtype": "int32"}, "holds uint16, not int32"),
        (write_npy, {"length": 7}, "only 6 tokens, so there is no window of 7"),
        (lambda path, t: write_npy(path, [t, t]), {}, r"shape \(2, 6\).*datasets\.Npy"),
        (lambda path, t: write_npy(path, t, "f4"), {}, "holds float32"),
        (lambda path, t: write_llmc(path, t, 20240522), {"dtype": "u2"}, "not those of a token"),
    ],
)
def test_a_file_that_cannot_be_read_as_asked_is_refused(tmp_path, write, options, message):
    write(tmp_path / "a.bin", list(range(6)))
    with pytest.raises(fl.DataError, match=message) as caught:
        Tokens(tmp_path / "a.bin", **{"length": 2, **options})
    assert str(tmp_path / "a.bin") in str(caught.value)


def test_a_compressed_file_and_half_a_pair_are_refused(pair):
    with pytest.raises(fl.DataError, match="Unpack it"):
        Tokens(pair[0].rename(pair[0].with_suffix(".bin.gz")), 2, dtype="uint8")
    with pytest.raises(fl.DataError, match=r"a\.bin can't be read"):
        Tokens(pair[1])


@pytest.mark.parametrize(
    "options",
    [{"length": 0}, {"overlap": 1}, {"length": 2, "overlap": 2}, {"dtype": "f4"}, {"dtype": "x"}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(fl.ArgumentError, match=f"Tokens: {list(options)[-1]}"):
        Tokens(WRITTEN / "whole", **options)


@pytest.mark.parametrize("source", [Npy, partial(Tokens, length=1)])
def test_a_npy_header_that_python_cannot_evaluate_is_named(tmp_path, source):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\x01\x00\x08\x00{[]: 1}\n")
    with pytest.raises(fl.DataError, match=r"a\.npy .*unhashable"):
        source(tmp_path / "a.npy")


@pytest.mark.parametrize(("length", "overlap"), [(1, 0), (4, 0), (4, 1), (9, 7), (17, 0)])
def test_windows_run_on_from_one_file_into_the_next(tmp_path, length, overlap):
    tokens, bounds = np.arange(17), [0, 6, 7, 7, 10, 17]
    for number, part in enumerate(np.split(tokens, bounds[1:-1])):
        np.save(tmp_path / str(number), part.astype("u2" if number % 2 else "i4"))
    source = Tokens(tmp_path / "*", length, overlap=overlap)
    starts = range(0, 18 - length, length - overlap)
    assert lists(source) == [list(range(start, start + length)) for start in starts]
    with fl.Loader(source.batch(len(starts)), workers=0) as loader:
        next(iter(loader))
        paths = [origin.path for (origin,) in loader.info.origins]
    assert paths == [f"{tmp_path}/{n - 1}.npy" for n in np.searchsorted(bounds, starts, "right")]


def test_the_writer_refuses_ids_that_its_type_cannot_hold(tmp_path):
    for ids in np.array([128000, 5]), [-1], [0.5]:
        with pytest.raises(ValueError, match=r"document 1 .*uint16"):
            write_megatron(tmp_path / "o", [[], ids])
    write_megatron(tmp_path / "o", [np.array([128000, 5])], np.int32)
    assert lists(Tokens(tmp_path / "o")) == [[128000, 5]]


@pytest.mark.parametrize("kind", ["npy", "llm.c", "Megatron"])
@pytest.mark.filterwarnings("ignore")  # NumPy's, on odd headers that it can still read
def test_a_damaged_header_is_refused_or_does_no_harm(tmp_path, kind):
    rng, path = random.Random(kind), tmp_path / "a.bin"
    WRITERS[kind](path, TOKENS)
    damaged = tmp_path / "a.idx" if kind == "Megatron" else path
    whole, header = damaged.read_bytes(), {"npy": 70, "llm.c": 12, "Megatron": 34}[kind]
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(header)] = rng.choice([0, 255, rng.randrange(256)])
        damaged.write_bytes(data)
        try:
            assert lists(Tokens(path, 3)) == windows_of(TOKENS, 3)
        except fl.DataError as error:
            assert damaged.name in str(error)


@pytest.mark.parametrize("kind", ["npy", "llm.c", "Megatron"])
def test_a_file_that_is_cut_or_has_grown_is_refused(tmp_path, kind):
    WRITERS[kind](tmp_path / "a.bin", TOKENS)
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        for size in [*range(0, len(whole), 7), len(whole) - 2, len(whole) + 1, len(whole) + 8]:
            path.write_bytes(whole[:size].ljust(size, b"\0"))
            with pytest.raises(fl.DataError, match=path.name):
                Tokens(tmp_path / "a.bin", 3)
        path.write_bytes(whole)


@pytest.mark.slow
def test_a_damaged_length_or_start_never_gives_other_tokens(pair):
    rng, whole, bad = random.Random(0), pair[1].read_bytes(), 0
    for _ in range(150):
        data = bytearray(whole)
        data[rng.randrange(34, 34 + 12 * 10)] ^= 1 << rng.randrange(8)
        pair[1].write_bytes(data)
        try:
            source = Tokens(pair[0])
        except fl.DataError:
            continue
        for number, document in enumerate(DOCUMENTS):
            try:
                assert source[number].tolist() == document
            except fl.SampleError as error:
                assert f"a.bin: document {number} has" in str(error)
                bad += 1
    assert bad > 50


def test_a_damaged_boundary_costs_only_its_two_documents(pair):
    data = bytearray(pair[1].read_bytes())
    struct.pack_into("<q", data, 34 + 12 * 10 + 8 * 2, -1)
    pair[1].write_bytes(data)
    with fl.Loader(Tokens(pair[0]), workers=0, on_error="skip") as loader:
        assert lists(loader) == [DOCUMENTS[0], *DOCUMENTS[3:]]


@pytest.mark.parametrize(("length", "unit"), [(None, "document 0"), (4, "window 0")])
def test_a_file_that_shrinks_later_gives_a_bad_sample(pair, length, unit):
    source = Tokens(pair[0], length)
    os.truncate(pair[0], 2 * len(TOKENS) - 6)
    with pytest.raises(fl.SampleError, match=r"a\.bin has shrunk") as caught:
        list(source)
    assert f"a.bin, {unit}" in str(caught.value)


def test_windows_are_read_a_batch_at_a_time_behind_a_named_mix(monkeypatch):
    sizes, read = [], TokenWindows._read_stacked
    monkeypatch.setattr(
        TokenWindows, "_read_stacked", lambda self, i: sizes.append(len(i)) or read(self, i)
    )
    inputs = {name: Tokens(WRITTEN / name, 2).shuffle() for name in ("whole", "merged")}
    pipe = fl.mix(inputs, {"whole": 3, "merged": 1}).take(8).batch(8).collate()
    with fl.Loader(pipe, workers=0) as loader:
        (batch,) = loader
    assert (batch.shape, batch.dtype, sorted(sizes)) == ((8, 2), np.uint16, [2, 6])
    assert all(row in windows_of(TOKENS * 2, 2) for row in batch.tolist())


@pytest.mark.parametrize("length", [None, 4])
def test_origins_give_the_file_and_the_place_in_it(length):
    paths = [str(WRITTEN / f"{name}.bin") for name in ("whole", "sentences")]
    pipe = fl.mix({"text": Tokens(paths, length)}, {"text": 1}).batch(16)
    with fl.Loader(pipe, workers=0) as loader:
        next(iter(loader))
        found = [origin for (origin,) in loader.info.origins]
    counts = 9 if length else 8, 8  # a window belongs to the file in which it begins
    expected = [(path, n) for path, count in zip(paths, counts, strict=True) for n in range(count)]
    assert found == [fl.Origin("text", *place) for place in expected[:16]]


def write_sparse_megatron(prefix, count, size):
    """All documents are empty but the last, which has all of the file."""
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(size)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 5, count, count + 1))
        file.seek(34 + 4 * (count - 1))
        file.write(struct.pack("<i", size // 8))
        file.seek(34 + 20 * count)
        file.write(struct.pack("<q", count))


def test_memory_does_not_grow_with_the_files(tmp_path):
    write_sparse_megatron(tmp_path / "a", 200_000_000, 10**10)
    tracemalloc.start()
    try:
        windows, documents = Tokens(tmp_path / "a", 1000), Tokens(tmp_path / "a")
        assert (len(windows), len(documents)) == (1_250_000, 200_000_000)
        assert (windows[-1].shape, documents[123_456_789].shape) == ((1000,), (0,))
        with pytest.raises(fl.SampleError, match="over the limit of 1 GiB"):
            documents[-1]
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert len(pickle.dumps((windows, documents))) < 5000


def test_no_file_stays_open(tmp_path):
    for number in range(200):
        write_megatron(tmp_path / f"{number:03}", [[number]])
    before = len(os.listdir("/dev/fd"))
    sources = Tokens(tmp_path / "*"), Tokens(tmp_path / "*", 1)
    assert lists(sources[0]) == lists(sources[1]) == [[number] for number in range(200)]
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.slow
@pytest.mark.parametrize("length", [None, 3000])
def test_workers_and_a_resume_give_the_same_batches(tmp_path, length):
    rng = np.random.default_rng(0)
    for name in "ab":
        write_megatron(tmp_path / name, (rng.integers(9999, size=n) for n in range(600)))
    mixed = fl.mix({n: Tokens(tmp_path / n, length).shuffle() for n in "ab"}, {"a": 1, "b": 2})
    pipe = (mixed if length else mixed.pack(3000).map(lambda row: row["tokens"])).batch(8).collate()
    with fl.Loader(pipe, workers=0) as loader:
        expected = lists(loader)
    with fl.Loader(pipe, workers=2) as loader:
        batches = iter(loader)
        first, state = [next(batches).tolist() for _ in range(3)], loader.state_dict()
    with fl.Loader(pipe, workers=2) as loader:
        loader.load_state_dict(state)
        assert first + lists(loader) == expected
