"""`datasets.Parquet`, with pyarrow as the oracle."""

import datetime
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from remote_stores import serving_folder
from table_files import plain, random_table, skipping

import feedline as fl
from feedline.datasets import Parquet
from feedline.errors import UnreachableError
from feedline.storage import remote

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


@pytest.fixture
def write(tmp_path):
    def write(name, columns, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **options)
        return path

    return write


@pytest.mark.parametrize("seed", range(4))
def test_every_type_has_pyarrows_values(write, seed):
    rng = random.Random(seed)
    path = write("t", random_table(rng, 40), row_group_size=rng.choice([7, 40]))
    assert plain(Parquet(path)) == pq.read_table(path).to_pylist()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pa.nulls(1), pa.array(["a"])),
        (pa.array([1], pa.int8()), pa.array([2**40])),
        (pa.array([1], pa.uint8()), pa.array([-1], pa.int8())),
        (pa.array([1]), pa.array([1.5], pa.float32())),
        (pa.array(["a"]), pa.array(["b"], pa.large_string())),
        (pa.array(["a"], pa.string_view()), pa.array(["b"])),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"])),
        (pa.array([[]]), pa.array([["a"]])),
        (pa.array([[1]], pa.list_(pa.int8(), 1)), pa.array([[2, 300]], pa.large_list(pa.int64()))),
        (pa.array([["a"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))), pa.array([["b"]])),
        (pa.array([{"a": None, "b": 1}]), pa.array([{"b": 2, "a": "x"}])),
        (pa.nulls(1), pa.array([{"a": [1]}])),
        (pa.array([[{"a": None}]]), pa.array([[{"a": "x"}]])),
        (pa.nulls(1), pa.array([[1.5]])),
        (pa.array([1], pa.timestamp("ms")), pa.array([datetime.datetime(2000, 1, 1, 0, 0, 0, 1)])),
    ],
    ids=lambda column: str(column.type),
)
def test_parts_whose_types_fit_are_read_together(write, one, other):
    paths = [write("0", {"x": one}), write("1", {"x": other})]
    expected = [{"x": value} for value in one.to_pylist() + other.to_pylist()]
    assert plain(Parquet(paths)) == expected
    assert plain(Parquet(paths[::-1])) == expected[::-1]


def test_columns_may_be_missing_or_in_another_order(write):
    paths = [write("0", {"a": [1, 2], "b": ["x", "y"]}), write("1", {"c": [0.5], "a": [3]})]
    rows = list(Parquet(paths))
    assert [list(row) for row in rows] == [["a", "b", "c"]] * 3
    assert plain(rows) == pq.read_table(paths, schema=schema_of(paths)).to_pylist()
    assert np.isnan(rows[0]["c"])
    assert list(Parquet(paths, ["b"])) == [{"b": "x"}, {"b": "y"}, {"b": None}]
    with pytest.raises(fl.DataError, match=r"has \['a', 'b', 'c'\], not \['d'\]"):
        Parquet(paths, ["d"])


def test_fields_may_be_missing_at_any_depth(write):
    paths = [write("0", {"x": [[{"a": 1}]]}), write("1", {"x": [[{"b": "y"}]]})]
    assert [row["x"] for row in Parquet(paths)] == [[{"a": 1, "b": None}], [{"a": None, "b": "y"}]]


def schema_of(paths):
    return pa.unify_schemas(list(map(pq.read_schema, paths)))


def test_a_widened_column_has_one_dtype(write):
    paths = [write(str(t), {"x": pa.array([[1]], pa.list_(t))}) for t in (pa.int8(), pa.int32())]
    assert [row["x"].dtype for row in Parquet(paths)] == [np.int32] * 2


def test_a_conflict_names_both_types_and_files(write):
    paths = [write(name, {"x": [x], "y": [1]}) for name, x in [("a", None), ("b", 1), ("c", "1")]]
    with pytest.raises(fl.DataError, match=r"'x' is int64 in \S*/b, but string in \S*/c.*columns="):
        Parquet(paths)
    assert list(Parquet(paths, ["y"])) == [{"y": 1}] * 3


def test_a_value_that_would_change_or_that_python_lacks_spoils_only_its_row(write):
    rows, errors = skipping(Parquet([write("a", {"x": [1, 2**53 + 1]}), write("b", {"x": [0.5]})]))
    assert rows == [{"x": 1}, {"x": 0.5}]
    assert ["/a, row group 0, row 1 " in error for error in errors] == [True]
    rows, errors = skipping(Parquet(write("c", {"x": pa.array([0, 2**30, 1], pa.date32())})))
    assert (len(rows), len(errors)) == (2, 1)


@pytest.fixture
def partitioned(tmp_path):
    table = pa.table({"n": range(4), "year": [1, 20, 20, None], "kind": ["a/b", "é =", "7", "c"]})
    pq.write_to_dataset(table, tmp_path / "run=1", ["year", "kind"], basename_template="p={i}.pq")
    return tmp_path / "run=1"


def test_partitions_below_the_fixed_part_are_columns(partitioned):
    expected = pq.read_table(partitioned, partitioning=pa_hive()).to_pylist()
    listed = sorted(partitioned.rglob("*.pq"))
    for paths in (partitioned / "**/*.pq", partitioned / "*/*/*", listed):
        assert list(Parquet(paths)) == expected
    assert list(Parquet(partitioned / "year=1/*/*")) == [{"n": 0, "kind": "a/b"}]
    years = Parquet(partitioned / "**/*.pq", ["year"])
    assert [row["year"] for row in years] == [1, 20, 20, None]


def test_a_folder_stands_for_its_files_as_in_pyarrow(partitioned):
    (partitioned / "_temporary").mkdir()
    for name in "_SUCCESS", ".part.crc", "_temporary/part":
        (partitioned / name).touch()
    expected = pq.read_table(partitioned, partitioning=pa_hive()).to_pylist()
    assert list(Parquet(partitioned)) == list(Parquet(f"{partitioned}/")) == expected


def pa_hive():
    import pyarrow.dataset

    return pyarrow.dataset.partitioning(flavor="hive")


def test_columns_leaves_partitions_out(partitioned):
    assert {key for row in Parquet(partitioned / "**/*.pq", ["n"]) for key in row} == {"n"}


def test_a_page_that_fails_its_checksum_is_a_bad_sample(write):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write("t", {"n": [1, 0x1122334455, 1 << 60]}, **options)
    path.write_bytes(path.read_bytes().replace(b"\x55\x44\x33", b"\x54\x44\x33"))
    rows, (error,) = skipping(Parquet(path))
    assert rows == [] and "CRC" in error


def test_a_files_own_column_comes_before_its_folder(write, tmp_path):
    write("k=1/a", {"n": [0], "k": [5]})
    assert list(Parquet(tmp_path / "*/*")) == [{"n": 0, "k": 5}]
    write("k=2/a", {"n": [1]})
    assert [row["k"] for row in Parquet(tmp_path / "*/*")] == [5, 2]


def noise(rows, size, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(size) for _ in range(rows)]


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_map_may_change_a_row_in_place(write, shuffles):
    def doubled(row):
        row["x"] *= 2
        row["y"][0] += 1
        return row

    source = Parquet(write("t", {"x": [[1, 2]] * 40, "y": [[[1]]] * 40}))
    pipe = (source.shuffle() if shuffles else source).map(doubled).repeat(2)
    assert plain(pipe) == [{"x": [2, 4], "y": [[2]]}] * 80


def test_memory_follows_the_rows_in_flight_and_not_the_row_group(write):
    path = write("t", {"x": noise(4000, 10_000)}, use_dictionary=False, write_batch_size=32)
    before, most, count = pa.total_allocated_bytes(), 0, 0
    for _ in Parquet(path):
        most, count = max(most, pa.total_allocated_bytes() - before), count + 1
    assert (count, pq.read_metadata(path).num_row_groups) == (4000, 1)
    assert most < 12 << 20


def test_rows_are_made_by_the_size_of_the_chosen_columns_once_decoded(write):
    ones = pa.FixedSizeListArray.from_arrays(np.ones(2_000_000, np.int32), 20_000)
    path = write("t", {"n": range(100), "ones": ones, "x": noise(100, 30_000)})

    def sizes(column):
        reader = Parquet(path, [column])._node._read
        return [len(batch) for batch in reader._batches(reader._parts[0], 0, "")]

    assert sizes("n") == [1, 99]
    assert max(sizes("ones")[1:]) * 80_000 <= 1 << 20


@pytest.mark.slow
def test_a_small_remote_file_takes_a_few_requests(write, tmp_path):
    path = write("t", {"n": range(10_000), "s": list(map(str, range(10_000)))}, row_group_size=100)
    with serving_folder(tmp_path) as server:
        rows = list(Parquet(f"{server.url}/t").shuffle())
    assert rows == list(Parquet(path).shuffle())
    assert len(server.requests) <= 4


def test_remote_row_groups_take_a_request_each_and_only_their_columns(write, tmp_path):
    columns = {"a": noise(300, 3000), "b": noise(300, 3000, 1), "c": noise(300, 9000, 2)}
    path = write("t", columns, row_group_size=100, write_statistics=False)
    with serving_folder(tmp_path) as server:
        source = Parquet(f"{server.url}/t", ["b", "a"])
        server.sent.clear()
        assert list(source) == list(Parquet(path, ["b", "a"]))
    assert len(server.sent) <= 4
    assert sum(server.sent) < 0.6 * path.stat().st_size


def test_small_row_groups_of_much_data_share_requests_only_in_order(write, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 50_000)
    monkeypatch.setattr(remote, "PIECES_KEPT", 2)
    path = write("t", {"x": noise(100, 5000)}, row_group_size=1, write_statistics=False)
    with serving_folder(tmp_path) as server:
        source = Parquet(f"{server.url}/t")
        assert list(source) == list(Parquet(path))
        assert len(server.sent) < 16
        server.sent.clear()
        assert list(source.shuffle()) == list(Parquet(path).shuffle())
    assert sum(server.sent) < 3 * path.stat().st_size


def test_a_server_that_fails_within_a_row_group_is_not_taken_for_damage(write, tmp_path):
    write("t", {"x": noise(2, 700_000)}, row_group_size=1, write_statistics=False)
    with serving_folder(tmp_path) as server:
        read = Parquet(f"{server.url}/t")._node._read
        list(read((0, 0)))
        server.before = lambda method, path: 403
        with pytest.raises(UnreachableError, match="403"):
            list(read((0, 1)))


def test_a_large_remote_row_group_comes_in_parts_and_once(write, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(remote, "HELD_BYTES", 400_000)
    columns = {"n": range(2000), "a": noise(2000, 400), "b": noise(2000, 1200, 1), "m": range(2000)}
    options = {"use_dictionary": False, "write_batch_size": 8, "data_page_size": 10_000}
    path = write("t", columns, **options)
    with serving_folder(tmp_path) as server:
        assert list(Parquet(f"{server.url}/t")) == list(Parquet(path))
    assert max(server.sent) <= 400_000
    assert len(server.sent) < 30
    assert sum(server.sent) < 1.1 * path.stat().st_size


def test_the_job_carries_no_footers(write):
    wide = {f"column {n}": range(50) for n in range(20)}
    source = Parquet([write(f"{n}", wide, row_group_size=1) for n in range(3)])
    fresh = pickle.dumps(source._node._read)
    assert len(list(source)) == 150
    assert len(pickle.dumps(source._node._read)) == len(fresh) < 3000


def test_a_rewritten_file_is_not_read_by_its_old_footer(write):
    source = Parquet(write("t", {"n": [1, 2]}))
    write("t", {"n": [1, 2, 3]})
    with pytest.raises(fl.SampleError, match="/t has changed"):
        list(source)


def test_a_long_footer_and_an_empty_file(write):
    path = write("t", {"n": range(1500)}, row_group_size=1)
    assert pq.read_metadata(path).serialized_size > 64 << 10
    assert list(Parquet([write("e", {"n": pa.array([], pa.int64())}), path]).take(2)) == [
        {"n": 0},
        {"n": 1},
    ]


@pytest.mark.parametrize("cut", [0, 3, 100, -1])
def test_a_file_without_its_footer_is_a_bad_sample_or_refused_if_alone(write, cut):
    path, good = write("t", {"n": range(100)}), write("good", {"n": [1]})
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.warns(fl.FeedlineWarning, match="/t can't be read .* a bad sample") as caught:
        source = Parquet([path, good])
    assert caught[0].filename == __file__
    for pipe in (source, source.shuffle()):
        rows, (error,) = skipping(pipe)
        assert rows == [{"n": 1}] and "/t can't be read as Parquet" in error
    with pytest.raises(fl.DataError, match=r"/t can't be read as Parquet.*cut short"):
        Parquet(path)


def test_a_footer_that_contradicts_itself_is_named_and_ends_no_process(write, tmp_path):
    path = write("t", {"x": [[1], [], None], "n": [1, 2, 3]}, store_schema=False)
    # The list's element turns from optional to required, which its statistics don't fit.
    path.write_bytes(path.read_bytes().replace(b"\2\x18\7element", b"\0\x18\7element"))
    with serving_folder(tmp_path) as server:
        for each in (path, f"{server.url}/t"):
            rows, (error,) = skipping(Parquet(each))
            assert not rows and "/t, row group 0 can't be read" in error
            assert [row["n"] for row in Parquet(each, ["n"])] == [1, 2, 3]


@pytest.mark.slow
def test_damaged_pages_are_named_and_spare_the_other_row_groups(write):
    rng, columns = random.Random(0), ["text", "ids", "kind"]
    path = write("t", random_table(rng, 30, columns), row_group_size=10, compression="none")
    good, expected = path.read_bytes(), pq.read_table(path).to_pylist()
    start, stop = (
        pq.read_metadata(path).row_group(n).column(0).dictionary_page_offset for n in (1, 2)
    )
    for _ in range(40):
        at = rng.randrange(start, stop)
        path.write_bytes(good[:at] + bytes([good[at] ^ rng.randrange(1, 256)]) + good[at + 1 :])
        rows, errors = skipping(Parquet(path))
        assert plain(rows[:10] + rows[-10:]) == expected[:10] + expected[-10:]
        assert len(rows) == 30 or errors
        assert all("/t, row group 1" in error for error in errors)


LENGTHS = {
    "alone": lambda rows: rows,
    "shuffled": lambda rows: rows.shuffle(5).map(dict).batch(4).collate(),
    "whole batches": lambda rows: rows.shuffle().map(dict).shuffle(5).batch(4, drop_last=True),
    "counted": lambda rows: rows.skip(3).repeat(2).take(30).batch(3),
    "joined": lambda rows: rows.concat(rows).zip(fl.source(range(46))),
    "mixed": lambda rows: fl.mix([rows.map(dict), rows.take(9)], [2, 1]),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_the_footers_give_the_length(write, name):
    paths = [
        write(str(n), {"n": pa.array(range(n), "int8")}, row_group_size=3) for n in (10, 0, 13)
    ]
    pipe = LENGTHS[name](Parquet(paths))
    assert len(pipe) == sum(1 for _ in pipe) > 0
    for rank in range(2):
        with fl.Loader(pipe, workers=0, rank=rank, world_size=2) as loader:
            assert len(loader) == sum(1 for _ in loader)


def test_where_rows_may_be_left_out_there_is_no_length_and_ranks_agree(write):
    path = write("t", {"n": range(40)}, row_group_size=10)
    path.write_bytes(b"PAR1" + bytes(20) + path.read_bytes()[24:])
    rows = Parquet(path)
    assert len(rows) == 40
    for rank in range(2):
        with fl.Loader(
            rows.batch(5), workers=0, on_error="skip", rank=rank, world_size=2
        ) as loader:
            assert sum(1 for _ in loader) == 3
            with pytest.raises(TypeError, match="no length"):
                len(loader)
    for pipe in rows.filter(bool), rows.sharding_filter(shards=2):
        with pytest.raises(TypeError, match="no length"):
            len(pipe)
