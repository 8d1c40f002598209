"""`datasets.Arrow`, with pyarrow and Hugging Face's datasets as the oracles."""

import json
import os
import pickle
import random
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from remote_stores import serving_folder, serving_s3
from support import frozen
from table_files import TYPES, at_once, plain, random_table, skipping

import feedline as fl
from feedline.batchify import Group, Pad, Stack
from feedline.datasets import Arrow, Parquet
from feedline.datasets.tables import arrow_files, arrow_index, arrow_ipc

pytestmark = pytest.mark.filterwarnings("ignore:Arrow. .* it is a bad sample")
FORMATS = pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])


@pytest.fixture
def write(tmp_path):
    def write(table, new=pa.ipc.new_stream, rows=10, name="t.arrow", **options):
        table = pa.table(table)
        options = pa.ipc.IpcWriteOptions(**options)
        with new(str(tmp_path / name), table.schema, options=options) as writer:
            writer.write_table(table, rows)
        return tmp_path / name

    return write


@FORMATS
@pytest.mark.parametrize("seed", range(5))
def test_any_rows_by_index_have_pyarrows_values(write, new, seed):
    rng = random.Random(seed)
    table = random_table(rng, 30, rng.sample(sorted(TYPES), 8) if seed else TYPES)
    source = Arrow(write(table, new, rng.choice([1, 7, 30]), use_legacy_format=seed == 1))
    expected = table.to_pylist()
    assert (len(source), plain(source), plain([source[-1]])) == (30, expected, expected[-1:])
    rows = at_once(source.repeat(3).shuffle())
    assert plain(rows) == [expected[row["n"]] for row in rows]
    alone = [source[n] for n in range(30)]
    assert frozen(rows) == frozen([alone[row["n"]] for row in rows])


@FORMATS
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_compressed_and_remote_files_are_streamed(write, tmp_path, new, compression, monkeypatch):
    monkeypatch.setattr(arrow_files, "BLOCK_BYTES", 12_000)
    table = random_table(random.Random(0), 30)
    path = write(table, new, 7, compression=compression)
    with serving_folder(tmp_path) as server:
        remote = Arrow(f"{server.url}/t.arrow")
        assert plain(remote) == plain(Arrow(path)) == table.to_pylist()
        order = [row["n"] for row in remote.shuffle()]
    assert order != sorted(order) == list(range(30))
    assert Arrow(path)._node.random_access == (compression is None)
    assert plain(Arrow(path, ["kind", "n"])) == table.select(["kind", "n"]).to_pylist()


@FORMATS
def test_many_small_remote_batches_take_a_few_requests(write, tmp_path, new):
    write({"n": range(2000)}, new)
    with serving_folder(tmp_path) as server:
        assert [row["n"] for row in Arrow(f"{server.url}/t.arrow")] == list(range(2000))
    assert len(server.requests) <= 5


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_within_a_stream(write, tmp_path, deltas):
    chunks = [pa.array(list(x)).dictionary_encode() for x in ("ab", "abc", "zz", "zya")]
    table = pa.table({"x": pa.chunked_array(chunks), "y": pa.chunked_array(chunks[::-1])})
    source = Arrow(write(table, emit_dictionary_deltas=deltas))
    assert at_once(source.shuffle()) == at_once(fl.source(table.to_pylist()).shuffle())
    with serving_folder(tmp_path) as server:
        assert list(source) == list(Arrow(f"{server.url}/t.arrow")) == table.to_pylist()


def test_files_of_both_formats_and_other_schemas_are_read_together(write, tmp_path):
    write({"n": pa.array([0, 1], pa.int8()), "s": [None, None]}, name="0.arrow")
    write({"n": pa.array([], pa.int64())}, pa.ipc.new_file, name="1.arrow")
    write({"s": ["a"], "n": [300]}, pa.ipc.new_file, name="2.arrow")
    write({"n": [3]}, name="3.arrow")
    expected = [{"n": n, "s": "a" if n == 300 else None} for n in (0, 1, 300, 3)]
    source = fl.registry.datasets.create("Arrow", paths=str(tmp_path / "*.arrow"))
    assert list(source) == expected
    assert at_once(source.repeat(9).shuffle()) == at_once(fl.source(expected).repeat(9).shuffle())
    assert [row["s"] for row in Arrow(tmp_path / "*", ["s"])] == [None, None, "a", None]
    write({"n": ["x"]}, name="4.arrow")
    with pytest.raises(fl.DataError, match=r"int8 in \S*0.arrow, but string in \S*4.arrow"):
        Arrow(tmp_path / "*")


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_partition_folders_are_columns(write, tmp_path, compression):
    for year in 1, 2:
        (tmp_path / f"year={year}").mkdir()
        write({"n": [year * 10] * 2}, name=f"year={year}/t.arrow", compression=compression)
    (batch,) = Arrow(tmp_path / "*/*").batch(4).collate()
    assert (batch["n"].tolist(), batch["year"].tolist()) == ([10, 10, 20, 20], [1, 1, 2, 2])
    assert list(Arrow(tmp_path / "*/*", ["year"])) == [{"year": year} for year in (1, 1, 2, 2)]


@pytest.mark.slow
def test_workers_give_batches_of_arrays_around_a_damaged_row(write):
    path = write({"n": range(400), "x": [[n] * 7 for n in range(400)]}, rows=400)
    replace(path, struct.pack("<3i", 2100, 2107, 2114), struct.pack("<3i", 2100, -1, 2114))
    with fl.Loader(Arrow(path).shuffle().batch(8).collate(), workers=2, on_error="skip") as loader:
        batches = list(loader)
    assert all((batch["x"] == batch["n"][:, None]).all() for batch in batches)
    assert sorted(n for b in batches for n in b["n"]) == [*range(300), *range(302, 400)]


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.slow
def test_workers_and_a_resume(write, compression):
    table = {"n": range(100), "ids": [[n, 1] for n in range(100)], "s": [["a", "b"]] * 100}
    pipe = Arrow(write(table, compression=compression)).shuffle().batch(8).collate()
    expected = list(pipe)
    assert expected[0]["ids"].tolist() == [[n, 1] for n in expected[0]["n"]]
    assert expected[0]["s"] == [["a", "b"]] * 8
    with fl.Loader(pipe, workers=2) as loader:
        first, state = next(iter(loader)), loader.state_dict()
        loader.load_state_dict(state)
        assert frozen([first, *loader]) == frozen(expected)


@pytest.mark.parametrize(
    "column",
    [
        pa.array(range(50), pa.int8()),
        pa.array(np.arange(50, dtype=np.float16)),
        pa.array([2**64 - 1] + [1] * 49, pa.uint64()),
        pa.array([1.5] * 49 + [None]),
        pa.array([[n, 1] for n in range(50)], pa.list_(pa.uint16())),
        pa.array([[n, 1] for n in range(50)], pa.list_(pa.float32(), 2)),
        pa.array([[]] * 50, pa.list_(pa.int8())),
        pa.array([[1.5, 2]] * 49 + [[None, 2]]),
        pa.array([True] * 50),
    ],
    ids=lambda column: str(column.type),
)
def test_batches_that_are_read_as_arrays_are_those_that_collate_makes(write, column):
    batches = Arrow(write({"n": range(50), "x": column})).shuffle().batch(4)
    expected = [Stack()(rows) for rows in batches]
    assert {type(rows[0]["n"]) for rows in batches} == {int}
    with fl.Loader(batches.collate(), workers=0) as loader:
        assert frozen(list(loader)) == frozen(expected)


def test_numbers_go_to_their_batch_without_becoming_rows(write, monkeypatch):
    monkeypatch.delattr("feedline.graph.rows.unstack")
    monkeypatch.delattr("feedline.ops.sources.unstack")
    source = Arrow(write({"n": range(8), "x": [[1.5]] * 8}))
    with fl.Loader(source.batch(4).collate(), workers=0) as loader:
        assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_scattered_rows_are_gathered_from_many_files_without_a_slice_for_each(write, monkeypatch):
    flat = ["bool", "int8", "uint64", "float32", "text", "large", "bytes", "date", "time", "ids"]
    table = random_table(random.Random(1), 200, flat)
    table = table.append_column("pair", pa.array([[n, 1] for n in range(200)], TYPES["pair"][0]))
    paths = [write(table.slice(n, 50), rows=17, name=str(n)) for n in range(0, 200, 50)]
    monkeypatch.delattr(arrow_index._RecordBatches, "_sliced")
    expected = table.to_pylist()
    for source in Arrow(paths), fl.source(pa.Table.from_batches(table.to_batches(17))):
        rows = at_once(source.shuffle())
        assert plain(rows) == [expected[row["n"]] for row in rows] and len(rows) == 200


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_a_process_maps_only_so_many_files(write, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_index, "_FILES_KEPT", 3)
    source = Arrow([write({"n": [n]}, name=str(n)) for n in range(20)])
    assert [source[n]["n"] for n in range(20)] == list(range(20))
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) <= 4


def rows_of_each_kind():
    return [{"n": n, "ids": np.full(n % 3, n, np.int32), "s": str(n)} for n in range(60)]


def doubled(row):
    row["ids"] *= 2
    return row


@pytest.mark.parametrize(
    "build",
    [
        lambda rows: rows.cache().repeat(2),
        lambda rows: rows.cache().map(doubled).repeat(2),
        lambda rows: rows.zip(rows.shuffle(), fl.source(np.arange(60))).shuffle(),
        lambda rows: rows.concat(rows, fl.source(rows_of_each_kind())).shuffle(),
        lambda rows: fl.mix([rows.shuffle(), rows.map(doubled)], [1, 2]).take(90),
        lambda rows: rows.shuffle().map(doubled).filter(lambda row: row["n"] % 7).shuffle(20),
        lambda rows: fl.source([rows.shuffle()[5], rows[-1], *rows.batch(7)[2]]),
        lambda rows: rows.shuffle().batch(50, last="pad"),
        lambda rows: (
            rows.shuffle()
            .batch(50, last="pad")
            .collate(Group({"n": Stack(), "ids": Pad(), "s": Stack()}))
        ),
        lambda rows: rows.shuffle().map(lambda row: 1 // (row["n"] - 5) and row).batch(40),
    ],
)
def test_columns_of_each_kind_give_what_a_list_of_their_rows_gives(write, build):
    table = pa.Table.from_pylist(rows_of_each_kind())
    expected = frozen(skipping(build(fl.source(rows_of_each_kind())))[0])
    for source in Arrow(write(table)), fl.source(table):
        assert frozen(skipping(build(source))[0]) == expected


def test_a_table_gives_the_rows_that_its_file_gives(write):
    table = random_table(random.Random(2), 70).slice(3)
    expected = frozen(at_once(Arrow(write(table)).shuffle()))
    chunked = pa.concat_tables([table[:20], table[:0], table[20:]])
    for data in table, chunked, table.to_batches()[0]:
        source = fl.source(data)
        assert frozen(at_once(source.shuffle())) == expected
        assert plain([source[-1]]) == table[-1:].to_pylist()
    assert list(fl.source(table[:0])) == []


@pytest.mark.parametrize("rows", [1, 50])
def test_changing_a_row_leaves_the_table_alone(rows):
    table = pa.table({"x": [[1, 2]] * rows})
    for pipe in fl.source(table), fl.source(table).shuffle():
        for row in at_once(pipe):
            row["x"][:] = 0
    assert table["x"].to_pylist() == [[1, 2]] * rows


@pytest.mark.parametrize("names", [[], ["a", "a"]])
def test_a_table_needs_names_for_its_dicts(names):
    with pytest.raises(fl.ArgumentError, match="columns with different names"):
        fl.source(pa.table([[1]] * len(names), names))


@pytest.mark.parametrize("name", ["int8", "text", "ids", "time", "inner"])
def test_a_state_knows_a_table_by_its_values(name):
    def loader(table):
        return fl.Loader(fl.source(table).shuffle(), workers=0)

    table, other = (random_table(random.Random(seed), 20, [name]) for seed in (0, 1))
    with loader(table) as first, loader(other) as second:
        state = first.state_dict()
        with pytest.raises(fl.FeedlineError, match="had other rows"):
            second.load_state_dict(state)
    with loader(pa.Table.from_batches(table.to_batches(7))) as again:
        again.load_state_dict(state)


def test_a_slice_of_a_table_travels_as_one_array_that_workers_can_share():
    table, buffers = pa.table({"x": np.arange(100_000)})[500:1500], []
    data = pickle.dumps(fl.source(table), 5, buffer_callback=buffers.append)
    assert len(data) < 2000 and 8000 < sum(len(each.raw()) for each in buffers) < 9000
    before, copy = pa.total_allocated_bytes(), pickle.loads(data, buffers=buffers)
    assert pa.total_allocated_bytes() - before < 1000 and copy[0] == {"x": 500}


@pytest.mark.slow
def test_workers_read_a_table():
    pipe = fl.source(random_table(random.Random(3), 200)).shuffle().batch(64)
    with fl.Loader(pipe, workers=2) as loader:
        assert frozen(list(loader)) == frozen(list(pipe))


@pytest.mark.slow
def test_a_polars_frame_and_its_file(tmp_path):
    polars = pytest.importorskip("polars")
    table = random_table(random.Random(4), 70, sorted(TYPES.keys() - {"map"}))
    (frame := polars.from_arrow(table)).write_ipc(tmp_path / "t")
    expected = frozen(at_once(fl.source(table).shuffle()))
    for source in fl.source(frame), Arrow(tmp_path / "t"):
        assert frozen(at_once(source.shuffle())) == expected
    with pytest.raises(fl.ArgumentError, match="Python objects"):
        fl.source(polars.DataFrame({"x": [object()]}))


def test_lists_of_one_length_in_each_batch_stack_and_others_are_refused(write):
    source = Arrow(write({"x": [[1], [2], [3, 4, 5], [6, 7, 8]] * 20}))
    with fl.Loader(source.batch(2).collate(), workers=0) as loader:
        assert [batch["x"].shape for batch in loader] == [(2, 1), (2, 3)] * 20
    with pytest.raises(fl.FeedlineError, match="has shape"):
        list(source.batch(4).collate())


def test_a_sample_can_be_changed_and_the_file_is_neither_copied_nor_held_open(write):
    source = Arrow(write({"x": list(np.ones((1000, 1000)))}, rows=500))
    before, descriptors = pa.total_allocated_bytes(), len(os.listdir("/dev/fd"))
    source[700]["x"][:] = 5
    assert source[700]["x"].sum() == 1000
    assert pa.total_allocated_bytes() - before < 100_000
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert len(pickle.dumps(source._node._data)) < 2000


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_map_may_change_a_row_in_place(write, tmp_path, compression):
    path = write({"x": [[1, 2]] * 20}, pa.ipc.new_file, compression=compression)
    with serving_folder(tmp_path) as server:
        for source in (Arrow(path), Arrow(f"{server.url}/t.arrow")):
            pipe = source.map(lambda row: np.add(row["x"], 1, out=row["x"]).tolist())
            assert list(pipe.repeat(2)) == [[2, 3]] * 40


def test_a_rewritten_file_is_noticed(write):
    source = Arrow(write({"n": range(5)}))
    write({"n": range(50)})
    with pytest.raises(fl.SampleError, match=r"t\.arrow has changed"):
        list(source)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@FORMATS
@pytest.mark.filterwarnings("ignore:.*pickle-based", "ignore:.*PyExtensionType")
def test_extension_types_are_never_unpickled(write, tmp_path, new):
    metadata = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": pickle.dumps(Trap(tmp_path / "trap"), 0),
    }
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2))
    schema = pa.schema([pa.field("x", pa.int64(), metadata=metadata), ("t", tensors.type)])
    table = pa.table([pa.array([1, 2]), tensors], schema=schema)
    (batch,) = Arrow(write(table, new)).batch(2).collate()
    assert (batch["x"].tolist(), batch["t"].tolist()) == (
        [1, 2],
        tensors.to_numpy_ndarray().tolist(),
    )
    assert not (tmp_path / "trap").exists()


@FORMATS
def test_a_cut_file_gives_its_whole_batches_and_a_bad_sample(write, tmp_path, new):
    path = write({"n": range(300)}, new, 100)
    path.write_bytes(path.read_bytes()[:2400])
    with serving_folder(tmp_path) as server:
        for source in (Arrow(path), Arrow(f"{server.url}/t.arrow")):
            rows, (error,) = skipping(source)
            assert [row["n"] for row in rows] == list(range(200))
            assert "t.arrow, byte 2," in error and "cut short" in error


def test_streams_that_were_joined_lose_no_rows_in_silence(write):
    data = (path := write({"n": [1]})).read_bytes()
    path.write_bytes(data + bytes(8))
    assert list(Arrow(path)) == [{"n": 1}]
    path.write_bytes(data * 2)
    rows, (error,) = skipping(Arrow(path))
    assert rows == [{"n": 1}] and "more after the end" in error


def test_a_file_without_its_footer_gives_its_rows_and_a_bad_sample(write):
    path = write({"n": range(3)}, pa.ipc.new_file)
    path.write_bytes(path.read_bytes()[:-1])
    rows, (error,) = skipping(Arrow(path))
    assert len(rows) == 3 and "footer" in error


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b'{"a": 1}', b"ARROW1\0\0", bytes(99)])
def test_another_kind_of_file_is_a_bad_sample_or_refused_if_alone(write, content, compression):
    good = write({"n": [1]}, compression=compression)
    (bad := good.with_name("bad")).write_bytes(content)
    with pytest.warns(fl.FeedlineWarning, match="/bad .* it is a bad sample"):
        rows, (error,) = skipping(Arrow([bad, good]))
    assert rows == [{"n": 1}] and "/bad " in error
    with pytest.raises(fl.DataError, match=r"/bad .*Arrow"):
        Arrow(bad)


def replace(path, old, new):
    assert path.read_bytes().count(old) == 1
    path.write_bytes(path.read_bytes().replace(old, new))


def test_a_damaged_value_spoils_only_its_row(write):
    replace(path := write({"s": ["one", "two", "three"]}), b"two", b"t\xffo")
    rows, (error,) = skipping(Arrow(path))
    assert rows == [{"s": "one"}, {"s": "three"}] and "t.arrow, row 1 " in error
    with fl.Loader(Arrow(path).batch(3), workers=0, on_error="skip") as loader:
        assert list(loader) == [rows]


@pytest.mark.parametrize("kind", [pa.string(), pa.list_(pa.int32()), pa.list_(pa.string())])
@pytest.mark.parametrize("offset", [-1 << 31, -1, 1 << 20, (1 << 31) - 1])
def test_an_offset_outside_the_batch_spoils_only_the_rows_beside_it(write, kind, offset):
    value = (
        "abcdefg" if kind == pa.string() else pa.array(range(7)).cast(kind.value_type).to_pylist()
    )
    path = write({"x": pa.array([value] * 80, kind)}, rows=80)
    replace(path, struct.pack("<3i", 7, 14, 21), struct.pack("<3i", 7, offset, 21))
    (rows,), errors = skipping(Arrow(path).shuffle().batch(80))
    assert plain(rows) == [{"x": value}] * 78
    assert sorted(error.partition("t.arrow, ")[2][:5] for error in errors) == ["row 1", "row 2"]


def test_big_endian_numbers_are_swapped(write):
    path = write({"n": [1, 2]})
    data = path.read_bytes()
    # The schema's table gets a list of fields of its own, in which that for the byte order is set.
    size, schema = struct.unpack_from("<i", data, 4)[0], arrow_ipc._Table(data[8:]).table(2)
    message = bytearray(data[8 : 8 + size])
    struct.pack_into("<i", message, schema.start, schema.start - size)
    message += struct.pack("<4HH6x", 8, 8, size + 8 - schema.start, 4, 1)
    path.write_bytes(data[:4] + struct.pack("<i", len(message)) + message + data[8 + size :])
    assert list(Arrow(path)) == [{"n": 1 << 56}, {"n": 2 << 56}]


def test_sizes_past_the_limits_are_refused_unallocated(write):
    path = write({"n": np.zeros(12345, np.int64)}, rows=None, compression="zstd")
    replace(path, struct.pack("<q", 12345 * 8), struct.pack("<q", 1 << 40))
    assert "1,099,511,627,776 bytes, and the limit is 2,147,483,648" in skipping(Arrow(path))[1][0]

    path = write({"n": [1]})
    path.write_bytes(path.read_bytes()[:-4] + b"\xff\xff\xff\x7f")
    assert "a header claims 2,147,483,647 bytes" in skipping(Arrow(path))[1][0]

    path = write({"n": pa.nulls(12345)}, rows=None)
    path.write_bytes(path.read_bytes().replace(*(struct.pack("<q", n) for n in (12345, 1 << 50))))
    assert "rows, and the limit is" in skipping(Arrow(path))[1][0]


@FORMATS
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("tries", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_random_damage_is_named_or_loses_no_row(write, new, compression, tries, monkeypatch):
    monkeypatch.setattr(arrow_index, "_FEW_RUNS", 1)
    rng = random.Random(tries)
    for attempt in range(tries):
        if attempt % 25 == 0:
            table = random_table(rng, 6, rng.sample(sorted(TYPES), 4))
            good = (path := write(table, new, 3, compression=compression)).read_bytes()
        data = bytearray(good)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            rows, errors = skipping(Arrow(path).shuffle())
        except fl.DataError as error:
            rows, errors = [], [str(error)]
        assert all("t.arrow" in error for error in errors)
        if not errors and len(rows) != 6:  # as when a footer's list of batches is shortened
            assert len(rows) == len(pa.ipc.open_file(bytes(data)).read_all())


def saved_folder(write, folder):
    names = ["b.arrow", "a.arrow"]
    for n, name in enumerate([*names, "cache-0.arrow"]):
        write({"n": [n]}, name=name)
    state = {"_data_files": [{"filename": name} for name in names]}
    (folder / "state.json").write_text(json.dumps(state))


def test_a_saved_folder_gives_the_files_that_it_lists(write, tmp_path):
    saved_folder(write, tmp_path)
    with serving_folder(tmp_path.parent) as server:
        for path in (tmp_path, f"{tmp_path}/", f"{server.url}/{tmp_path.name}"):
            assert list(Arrow(path)) == [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dataset_dict.json", '{"splits": ["train", "test"]}', r"'test'\]. Name one.*/train"),
        ("state.json", "{", "state.json is not as save_to_disk"),
        ("state.json", '{"_data_files": [{"filename": "../x"}]}', "its own folder"),
        ("other", "", "is a folder"),
    ],
)
def test_other_folders_are_refused_with_advice(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(fl.DataError, match=message):
        Arrow(tmp_path)


@pytest.mark.slow
def test_what_hugging_face_saves(tmp_path):
    import datasets

    features = {
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "ids": datasets.List(datasets.Value("int32")),
        "words": datasets.List(datasets.Value("string")),
        "grid": datasets.Array2D((2, 2), "int16"),
        "image": datasets.Image(decode=False),
    }
    rows = [
        {
            "label": n % 2,
            "ids": [n] * (n % 4),
            "words": [str(n), "b"],
            "grid": [[n, 1], [2, 3]],
            "image": {"bytes": b"%d" % n, "path": None},
        }
        for n in range(2500)
    ]
    saved = datasets.Dataset.from_list(rows, datasets.Features(features)).shuffle(0)
    datasets.DatasetDict(train=saved).save_to_disk(tmp_path, num_shards={"train": 2})
    expected, source = list(datasets.load_from_disk(tmp_path)["train"]), Arrow(tmp_path / "train")
    assert (len(source), plain(source)) == (2500, expected)
    with fl.Loader(Arrow(tmp_path / "train", ["grid"]).batch(2500).collate(), workers=1) as loader:
        assert next(iter(loader))["grid"].tolist() == [row["grid"] for row in expected]
    with serving_folder(tmp_path) as server:
        assert plain(Arrow(f"{server.url}/train")) == expected


@pytest.mark.slow
def test_s3_with_a_saved_folder_a_file_and_partitions(write, tmp_path):
    saved_folder(write, tmp_path)
    write({"n": [7]}, pa.ipc.new_file, name="t.feather", compression="lz4")
    pq.write_to_dataset(pa.table({"n": [1, 2], "k": ["a b", "c"]}), tmp_path, ["k"])
    with serving_s3() as s3:
        s3.empty()
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            s3.write(f"data/{path.relative_to(tmp_path)}", path.read_bytes())
        with fl.Loader(Arrow(f"{s3.url}/data"), workers=1) as loader:
            assert list(loader) == [{"n": 0}, {"n": 1}]
        assert list(Arrow(f"{s3.url}/data/*.feather")) == [{"n": 7}]
        rows = Parquet(f"{s3.url}/data/*/*.parquet")
        assert list(rows) == [{"n": 1, "k": "a b"}, {"n": 2, "k": "c"}]
        assert list(Parquet(f"{s3.url}/data/k=c/")) == [{"n": 2}]
