import collections
import gzip
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import frozen

import feedline as fl
from feedline.datasets import CSV, JSONLines, LibSVM, Parquet, TextLines
from feedline.datasets.lines import scans
from feedline.iterators import CSVIter, LibSVMIter
from feedline.storage import files


@pytest.fixture
def saved(tmp_path):
    def save(data, name="data"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def test_csv_as_people_save_it(saved, monkeypatch):
    monkeypatch.setattr(scans, "BLOCK_BYTES", 1)
    path = saved(b'\xef\xbb\xbfzip,x,note\r\n\r\n12,1,"a\nb"\r\n007,1.5,c\r\n')
    assert frozen(list(CSV(path))) == frozen(
        [{"zip": "12", "x": 1.0, "note": "a\nb"}, {"zip": "007", "x": 1.5, "note": "c"}]
    )


def test_lines(saved):
    assert TextLines(saved(b"a\r\n\r\nb"))[1] == "b"
    assert list(TextLines(saved(gzip.compress(b"a\nb\n"), "a.gz"))) == ["a", "b"]
    assert JSONLines(saved(b'{"x":[1]}\n{"x":[1.5]}\n'))[0]["x"].dtype == "float64"


def test_shuffled_epoch_reads_each_byte_once(saved, monkeypatch):
    monkeypatch.setattr(scans, "BLOCK_BYTES", 100)
    body = b"".join(b"%d\n" % n for n in range(500))
    pipe, sizes, read = CSV(saved(b"n\n" + body)).shuffle(), [], files.read
    monkeypatch.setattr(files, "read", lambda *a: sizes.append(a[2]) or read(*a))
    assert sorted(row["n"] for row in pipe) == list(range(500))
    assert sum(sizes) == len(body)


def test_parquet_through_workers_and_a_resume(tmp_path):
    table = pa.table({"n": range(100), "v": [[n, 1] for n in range(100)]})
    pq.write_table(table, tmp_path / "t", row_group_size=10)
    pipe = Parquet(tmp_path / "t").shuffle().batch(8).collate()
    expected = list(pipe)
    order = [n for batch in expected for n in batch["v"][:, 0]]
    assert order != sorted(order) == list(range(100))
    with fl.Loader(pipe, workers=2) as loader:
        first, state = next(iter(loader)), loader.state_dict()
        loader.load_state_dict(state)
        assert frozen([first, *loader]) == frozen(expected)


@pytest.mark.slow
def test_fuzzed_libsvm_is_read_or_refused_by_line(saved):
    rng, refusals = random.Random(0), []
    for _ in range(300):
        data = bytearray(b"1 qid:2 1:0.5 3:2e3 # c\n")
        data[rng.randrange(len(data))] = rng.choice(b"09:e-. #x\xff\n")
        try:
            assert all(row.data.shape == (3,) for row in LibSVM(saved(data), 3))
        except fl.FeedlineError as error:
            refusals.append(str(error))
    assert refusals
    assert all(", line " in message for message in refusals)


def test_iterators(saved):
    first, last = CSVIter(saved(b"1,2\n3,4\n5,6\n"), (2,), 2)
    assert (first.data[0].tolist(), last.num_batch_padd) == ([[1, 2], [3, 4]], 1)
    (batch,) = LibSVMIter(saved(b"7 1:2\n"), (2,), 1)
    assert [field.tolist() for field in batch.data] == [[[0, 2]], [7]]


def test_workers_read_each_row_group_once_in_a_shuffled_epoch(tmp_path):
    path, log = tmp_path / "rows.parquet", tmp_path / "log"
    pq.write_table(pa.table({"n": range(6000), "other": range(6000)}), path, row_group_size=500)
    rows = Parquet(path, columns=["n"])
    read = rows._node._read

    def logged(block):
        with log.open("a") as file:
            print(block, file=file)
        return read(block)

    rows._node._read = logged
    with fl.Loader(rows.shuffle().batch(100).collate(), workers=3) as loader:
        batches = list(loader)
    assert {tuple(batch) for batch in batches} == {("n",)}
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(6000))
    # The next epoch is read ahead, so a group may have been read for that too.
    reads = collections.Counter(log.read_text().splitlines())
    assert (len(reads), max(reads.values()) <= 2) == (12, True)


@pytest.mark.parametrize("shuffles", [False, True])
def test_skipping_a_bad_line_of_a_stream_keeps_the_other_lines(saved, shuffles):
    paths = [saved(gzip.compress(b"%d 1:1\nbad\n%d 1:1\n" % (n, n + 5)), f"{n}.gz") for n in (0, 1)]
    rows = LibSVM(paths, 1).shuffle() if shuffles else LibSVM(paths, 1)
    loader = fl.Loader(rows, workers=0, on_error="skip")
    assert sorted(row.target for row in loader) == [0, 1, 5, 6]
    assert ["gz, line 2" in error.message for error in loader.errors] == [True, True]
    with pytest.raises(fl.SampleError, match="gz, line 2"):
        list(rows)


def test_a_shuffles_own_seed_replaces_the_loaders_for_blocks_too(saved):
    rows = CSV(saved(b"n\n" + b"".join(b"%d\n" % n for n in range(30))))

    def epochs(pipe, seed):
        loader = fl.Loader(pipe.repeat(2), workers=0, seed=seed)
        return [[row["n"] for row in loader] for _ in range(2)]

    first, second = epochs(rows.shuffle(seed=5), 0)
    assert [first, second] == epochs(rows.shuffle(seed=5), 1) != epochs(rows.shuffle(seed=6), 0)
    assert first[:30] not in (first[30:], second[:30])
    assert epochs(rows.shuffle(), 0) != epochs(rows.shuffle(), 1)
    first, second = epochs(rows.shuffle(reshuffle=False), 0)
    assert first[:30] == first[30:] == second[:30] != list(range(30))


def test_csv_identifiers_are_never_rounded(saved):
    rows = CSV(saved(b"whole,gaps\n123456789012345678,123456789012345678\n1,\n"))
    assert list(rows) == [
        {"whole": 123456789012345678, "gaps": "123456789012345678"},
        {"whole": 1, "gaps": ""},
    ]
