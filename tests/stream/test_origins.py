"""`info.origins`, and the same origins in errors."""

import copy
import dataclasses
import gzip
import json
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from every_format import SOURCES, source_at, with_every_format
from remote_stores import serving_folder
from support import frozen

import feedline as fl
from feedline import Origin, datasets
from feedline.datasets.lines import line_rows, scans
from feedline.datasets.tables import arrow_files

ROWS = 150


def write(folder, suffix, first):
    """A file whose rows say where they are."""
    path = str(folder / f"{first}.{suffix}")
    rows = [{"path": path, "row": row} for row in range(ROWS)]
    table = pa.Table.from_pylist(rows)
    lines = "".join(json.dumps(row) + "\n" * (1 + row["row"] % 2) for row in rows)
    if suffix == "parquet":
        pq.write_table(table, path, 40)
    elif suffix == "arrow":
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_file(path, table.schema, options=options) as writer:
            writer.write_table(table, 20)
    elif suffix == "csv":
        text = "path,row\n" + "".join(f"{path},{row}\n" for row in range(ROWS))
        (folder / path).write_text(text)
    else:
        packed = gzip.compress if suffix.endswith("gz") else bytes
        (folder / path).write_bytes(packed(lines.encode()))
    return path


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scans, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(line_rows, "SPAN_BYTES", 3000)
    monkeypatch.setattr(arrow_files, "BLOCK_BYTES", 1500)


FILES = {
    "Parquet": (datasets.Parquet, ["parquet"] * 2, {}),
    "Arrow": (datasets.Arrow, ["arrow"] * 2, {}),
    "CSV": (datasets.CSV, ["csv"] * 2, {}),
    "JSONLines": (datasets.JSONLines, ["jsonl"] * 2, {}),
    "JSONLines streamed": (datasets.JSONLines, ["jsonl.gz", "jsonl"], {}),
    "JSONLines unscanned": (datasets.JSONLines, ["jsonl"] * 2, {"scan": False}),
}


def files(folder, kind):
    source, suffixes, options = FILES[kind]
    return source([write(folder, suffix, n) for n, suffix in enumerate(suffixes)], **options)


def told(row, name=None):
    return [Origin(name, row["path"], row["row"])]


def traced(pipe, **options):
    loader = fl.Loader(pipe, workers=0, **options)
    return [(batch, loader.info.origins) for batch in loader]


def indices(pipe, **options):
    return [
        [[origin.index for origin in row] for row in origins]
        for _, origins in traced(pipe, **options)
    ]


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_row_has_its_file_and_its_number_there(tmp_path, small_blocks, kind, is_shuffled):
    pipe = files(tmp_path, kind)
    steps = traced((pipe.shuffle(50) if is_shuffled else pipe).batch(32))
    assert sum(len(batch) for batch, _ in steps) == 2 * ROWS
    assert all(origins == list(map(told, batch)) for batch, origins in steps)


@pytest.mark.parametrize("kind", FILES)
def test_an_error_names_the_file_and_the_row(tmp_path, small_blocks, kind):
    def check(row):
        if row["row"] == 123 and "/1." in row["path"]:
            raise ValueError("a null")
        return row

    pipe = fl.mix({"web": files(tmp_path, kind).shuffle(50)}, {"web": 1}).map(check).batch(8)
    (path,) = map(str, tmp_path.glob("1.*"))
    with pytest.raises(fl.SampleError, match="in the input 'web': ValueError") as caught:
        traced(pipe)
    assert caught.value.origins == [Origin("web", path, 123)]
    assert pickle.loads(pickle.dumps(caught.value)).origins == caught.value.origins
    expected = {"JSONLines": f"{path}, line 185", "JSONLines unscanned": f"a row of {path}"}
    assert expected.get(kind, f"row 123 of {path}") in str(caught.value)

    loader = fl.Loader(pipe, workers=0, on_error="skip")
    assert all(loader.info.origins == [told(row, "web") for row in batch] for batch in loader)
    (bad,) = loader.errors
    assert bad.origins == pickle.loads(pickle.dumps(bad)).origins == caught.value.origins
    assert bad.where.startswith(path)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_bad_rows_and_damage_keep_their_numbers(tmp_path, is_shuffled):
    paths = [tmp_path / f"{n}.jsonl.gz" for n in range(3)]
    for path in paths:
        lines = [json.dumps({"path": str(path), "row": row}) for row in range(40)]
        lines[7] = "{"
        path.write_bytes(gzip.compress("\n".join([*lines, ""]).encode()))
    paths[1].write_bytes(paths[1].read_bytes() + gzip.compress(b"{}\n")[:11])
    pipe = datasets.JSONLines(paths, scan=False)
    loader = fl.Loader((pipe.shuffle() if is_shuffled else pipe), workers=0, on_error="skip")
    assert [loader.info.origins == [told(row)] for row in loader] == [True] * 3 * 39
    expected = [[Origin(None, str(path), 7)] for path in paths] + [[(None, str(paths[1]), 40)]]
    assert sorted(bad.origins for bad in loader.errors) == sorted(expected)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_the_rows_after_a_damaged_record_batch_keep_their_numbers(tmp_path, is_shuffled):
    path = tmp_path / write(tmp_path, "arrow", 0)
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"none", 1))
    pipe = datasets.Arrow(path)
    loader = fl.Loader(pipe.shuffle() if is_shuffled else pipe, workers=0, on_error="skip")
    assert [loader.info.origins == [told(row)] for row in loader] == [True] * (ROWS - 20)


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    return with_every_format(tmp_path_factory.mktemp("formats"))


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - {"IDX", "Npy"}))  # which are plain arrays
def test_a_sources_stage_has_the_name_of_its_format(formats, name):
    pipe = source_at(formats, name)
    assert f"({type(pipe).__name__}) > take" in repr(pipe.take(1))


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_numbers_each_files_rows(formats, name):
    pipe, by_file = source_at(formats, name), {}
    stored = [(frozen(sample), origin) for sample, [[origin]] in traced(pipe)]
    for _, origin in stored:
        by_file.setdefault(origin.path, []).append(origin.index)
    assert all(path.startswith(str(formats)) and (formats / path).is_file() for path in by_file)
    if name not in ("ImageFolder", "ImageList"):
        assert all(rows == list(range(len(rows))) for rows in by_file.values())
    shuffled = {origin: frozen(sample) for sample, [[origin]] in traced(pipe.shuffle())}
    assert shuffled == {origin: sample for sample, origin in stored}


@pytest.mark.parametrize("kind", ["Parquet", "Arrow", "JSONLines", "JSONLines unscanned"])
def test_a_remote_file_is_shown_without_its_signature(tmp_path, small_blocks, kind):
    source, (suffix, _), options = FILES[kind]
    write(tmp_path, suffix, 0)
    with serving_folder(tmp_path) as web:
        url = f"{web.url}/0.{suffix}"
        steps = traced(source(f"{url}?signature=secret", **options).shuffle(50))
    assert [origins for _, origins in steps] == [[[(None, url, row["row"])]] for row, _ in steps]


def test_shards_have_their_own_rows(tmp_path):
    pipe = files(tmp_path, "Parquet").shuffle(50).sharding_filter(shards=4).batch(10)
    ranks = [traced(pipe, rank=rank, world_size=2, equal_steps=False) for rank in range(2)]
    steps = [step for each in ranks for step in each]
    assert len({row[0] for _, origins in steps for row in origins}) == 2 * ROWS
    assert all(origins == list(map(told, batch)) for batch, origins in steps)


def test_token_windows_are_numbered_within_their_files(tmp_path):
    for n in range(2):
        np.save(tmp_path / f"{n}.npy", np.arange(100 * n, 100 * n + 42))
    pipe = datasets.Tokens(tmp_path / "*.npy", 4).shuffle().batch(5).collate()
    for windows, origins in traced(pipe):
        places = [divmod(first, 100) for first in windows[:, 0].tolist()]
        assert origins == [[(None, f"{tmp_path}/{n}.npy", at // 4)] for n, at in places]


def test_map_each_blames_and_drops_one_row(tmp_path):
    lists = files(tmp_path, "Parquet").shuffle(50).batch_by_size(lambda row: row["row"] % 9, 40)
    pipe = lists.map_each(lambda row: [1 / (row["row"] - 123), row][1])
    loader = fl.Loader(pipe, workers=0, on_error="skip")
    assert all(loader.info.origins == list(map(told, batch)) for batch in loader)
    expected = [[(None, f"{tmp_path}/{n}.parquet", 123)] for n in range(2)]
    assert sorted(bad.origins for bad in loader.errors) == expected


def documents(first):
    return fl.source(range(200)).map(lambda n: np.full(1 + n % 7, first + n)).shuffle()


def packed():
    mixed = fl.mix({"a": documents(0), "b": documents(1000)}, {"a": 2, "b": 1}, size=len)
    return mixed.shuffle(20).pack(16, last="drop").shuffle(5).batch(2)


def check_packed(tokens, info):
    for row, origins in zip(tokens, info.origins, strict=True):
        numbers = dict.fromkeys(row.tolist())
        assert origins == [("ab"[number // 1000], None, number % 1000) for number in numbers]
    assert info.index.tolist() == [origins[0].index for origins in info.origins]


def test_a_row_of_whole_documents_lists_them():
    mixed = fl.mix({"a": documents(0), "b": documents(1000)}, {"a": 2, "b": 1})
    loader = fl.Loader(mixed.pack(16, split=False, buffer_size=20).batch(2), workers=0)
    for rows in loader:
        check_packed([row["tokens"][row["segment_ids"] > 0] for row in rows], loader.info)


@pytest.mark.parametrize("has_map", [False, True])
def test_a_packed_row_lists_its_documents_with_workers_and_after_a_resume(service, has_map):
    pipe = packed().collate().map(dict) if has_map else packed().collate()
    with fl.Loader(pipe, address=service, with_info=True) as loader:
        first = list(islice(loader, 25))
        loader.load_state_dict(loader.state_dict())
        rest = list(loader)
    for batch, info in first + rest:
        check_packed(batch["tokens"], info)
    assert rest and [info.origins for _, info in first + rest] == [o for _, o in traced(pipe)]


def test_ranks_that_share_a_job_get_their_own_origins(service):
    pipe = packed().collate()
    with (
        fl.Loader(pipe, address=service, share="origins", rank=0, world_size=2) as first,
        fl.Loader(pipe, address=service, share="origins", rank=1, world_size=2) as second,
    ):
        for batches in zip(first, second, strict=True):
            for batch, loader in zip(batches, (first, second), strict=True):
                check_packed(batch["tokens"], loader.info)


def test_nested_mixes_join_their_names():
    inner = fl.mix({"en": fl.source([0]), "de": fl.source([1])}, {"en": 1, "de": 1})
    pipe = fl.mix({"web": inner, "code": fl.source([2, 2])}, {"web": 1, "code": 1})
    names = {value: origins[0][0].input for value, origins in traced(pipe)}
    assert names == {0: "web/en", 1: "web/de", 2: "code"}


NUMBERS, LATER = fl.source(np.arange(6)), fl.source(np.arange(9)).skip(3)
STREAM, HUGE = fl.source(lambda: range(6)), fl.source(range(1 << 61))
PAIRS = [[n, n + 3] for n in range(6)]
SINGLES = [[n] for n in range(6)]


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (NUMBERS.batch(6).collate(), [SINGLES]),
        (NUMBERS.zip(LATER).batch(6).collate(), [PAIRS]),
        (STREAM.zip(LATER).batch(6), [PAIRS]),
        (NUMBERS.batch(3).zip(LATER.batch(3)), [PAIRS[:3], PAIRS[3:]]),
        (NUMBERS.batch(2).zip(LATER.take(3)).take(1), [[[0, 3], [1, 3]]]),
        (NUMBERS.zip(LATER).cache().repeat(2).batch(6), [PAIRS, PAIRS]),
        (NUMBERS.zip(LATER).concat(NUMBERS).batch(12), [PAIRS + SINGLES]),
        (NUMBERS.zip(LATER).batch(2).batch(2).unbatch(2).batch(6), [PAIRS]),
        (NUMBERS.batch(2).batch(2).unbatch(-1).batch(6), [SINGLES]),
        (NUMBERS.batch(1).batch(2).batch(3).unbatch(2).unbatch().batch(6), [SINGLES]),
        (NUMBERS.batch(2).map(sum).batch(2), [[[0, 1], [2, 3]], [[4, 5]]]),
        (NUMBERS.batch(1).batch(3).batch(2), [[[0, 1, 2], [3, 4, 5]]]),
        (STREAM.groupby(lambda n: n % 2).batch(2), [[[0, 2, 4], [1, 3, 5]]]),
        (STREAM.bucket_by_length(int, [3], [3, 3]).batch(2), [[[0, 1, 2], [3, 4, 5]]]),
        (STREAM.batch_by_size(lambda _: 1, 6).map(sum).batch(2), [[[0, 1, 2, 3, 4, 5]]]),
        (NUMBERS.batch(3).map(lambda b: b[1:2]).unbatch().batch(2), [[[0, 1, 2], [3, 4, 5]]]),
        (NUMBERS.take(2).batch(2).map(lambda b: b * 2).unbatch().batch(4), [[[0, 1]] * 4]),
        (NUMBERS.batch(4, last="pad"), [SINGLES[:4], [[4], [5], [0], [1]]]),
        (NUMBERS.take(2).flat_map(lambda n: [n, n]).batch(4), [[[0], [0], [1], [1]]]),
        (NUMBERS.take(2).interleave(lambda n: [n, n], 2).batch(4), [[[0], [1], [0], [1]]]),
        (NUMBERS.batch(3).flat_map(lambda b: [sum(b)]).batch(2), [[[0, 1, 2], [3, 4, 5]]]),
        (fl.source(range(65)).batch(65).flat_map(lambda b: [sum(b)]), [[[]]]),
        (STREAM.groupby(lambda n: n % 2), [SINGLES[::2], SINGLES[1::2]]),
        (STREAM.group_by_reducer(bool, fl.Reducer(int, max, int)), [[[]], [[]]]),
        (HUGE.take(6).zip(LATER, LATER, LATER).batch(1).take(1), [[[0, 3, 3, 3]]]),
    ],
)
def test_operations_pass_origins_on(pipe, expected):
    assert indices(pipe) == expected


def test_codes_may_outgrow_64_bits(tmp_path, service):
    pipe = files(tmp_path, "Parquet").shuffle(50).zip(HUGE.take(2 * ROWS)).batch(30)
    with fl.Loader(pipe, address=service) as loader:
        for batch in loader:
            assert loader.info.origins == [[*told(row), (None, None, n)] for row, n in batch]


def test_a_replacement_has_its_own_origin():
    pipe = NUMBERS.zip(LATER).concat(NUMBERS.skip(1).map(lambda n: [1 // int(n % 2) * n])).batch(11)
    ((batch, origins),) = traced(pipe, on_error="replace")
    assert [[origin.index for origin in row] for row in origins] == list(map(list, batch))


def test_a_failure_of_a_whole_row_lists_all_its_samples():
    pipe = fl.source([[1], [2], [3]]).pack(3).map(lambda row: row["labels"])
    with pytest.raises(fl.SampleError, match="the first of 3") as caught:
        list(pipe)
    assert caught.value.origins == [(None, None, n) for n in range(3)]


def test_info_is_still_plain_data(tmp_path):
    pipe = files(tmp_path, "Parquet").batch(50)
    (_, one), (_, two) = islice(fl.Loader(pipe, workers=0, with_info=True), 2)
    assert one.index.tolist() == [0] * 40 + [1] * 10
    assert list(vars(one)) == list(dataclasses.asdict(one)) == ["epoch", "step", "index", "padding"]
    for other in (pickle.loads(pickle.dumps(one)), copy.copy(one), copy.deepcopy(one)):
        assert other == one != two
        assert frozen(other) == frozen(one)
        assert other.origins == one.origins != []


@pytest.mark.slow
def test_a_hugging_face_row_is_numbered_within_its_shard(tmp_path):
    library = pytest.importorskip("datasets")
    paths = [write(tmp_path, "parquet", n) for n in range(2)]
    streamed = library.IterableDataset.from_parquet(paths, cache_dir=str(tmp_path / "cache"))
    steps = traced(datasets.HuggingFace(streamed).shuffle(50).batch(100))
    assert [origins for _, origins in steps] == [list(map(told, batch)) for batch, _ in steps]
    assert len(steps) == 3
