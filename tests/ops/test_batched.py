"""`map` and `filter` with `batched=True`, and `Ragged` from the source to the batch."""

import random
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline import datasets
from feedline.batchify import AsList, Group, Jagged, Pad, Stack

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
ROWS = [{"n": n, "x": n / 2, "ids": list(range(n % 4))} for n in range(300)]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(field) for key, field in value.items()}
    if isinstance(value, list | tuple | fl.Ragged):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def batches(pipe, size=50, **options):
    with fl.Loader(pipe.batch(size), **{"workers": 0, **options}) as loader:
        return [row for batch in loader for row in batch], loader.errors


def ragged_of(lists):
    values = np.array([n for row in lists for n in row], np.int64)
    return fl.Ragged(values, np.cumsum([0, *map(len, lists)]))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("batched") / "t.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=70)
    return datasets.Parquet(path)


@pytest.fixture(params=["list", "arrays", "stream", "parquet"])
def rows(request, table):
    columns = {"n": np.arange(300), "x": np.arange(300) / 2}
    return {
        "list": fl.source(ROWS),
        "arrays": fl.source(columns | {"ids": ragged_of([row["ids"] for row in ROWS])}),
        "stream": fl.source(lambda: iter(ROWS)),
        "parquet": table,
    }[request.param]


def features(columns):
    assert (columns["n"].dtype, columns["x"].dtype) == (np.int64, np.float64)
    columns["x"] *= 2
    columns["ids"].values += 1
    return columns | {"length": columns["ids"].lengths}


def prepared(pipe):
    return pipe.filter(lambda n: n % 3 > 0, "n", batched=True).map(features, batched=True)


def test_rows_are_the_same_however_they_arrive_and_the_source_is_unchanged(rows):
    expected = [
        {"n": n, "x": float(n), "ids": list(range(1, n % 4 + 1)), "length": n % 4}
        for n in range(300)
        if n % 3
    ]
    for _ in range(2):
        got = list(prepared(rows))
        assert plain(got) == expected
        assert {tuple(map(type, row.values())) for row in got} == {
            (int, np.float64, np.ndarray, int)
        }


def test_a_result_goes_to_output_col(rows):
    pipe = rows.map(lambda n, ids: n + ids.lengths, ["n", "ids"], "sum", batched=True)
    assert [row["sum"] for row in batches(pipe)[0]] == [n + n % 4 for n in range(300)]


@pytest.mark.parametrize("batched", [False, True])
def test_a_numpy_function_of_one_argument_is_not_given_a_second_field_to_write_to(batched):
    pairs = fl.source([{"a": np.ones(1), "b": np.ones(1)}])
    with pytest.raises(fl.ArgumentError, match="once for each field"):
        pairs.map(np.log1p, ["a", "b"], batched=batched)
    assert list(pairs.map(np.add, ["a", "b"], batched=batched)) == [{"a": 2}]


def test_a_values_kind_of_column_does_not_depend_on_its_neighbours():
    def kind(column):
        dtype = getattr(getattr(column, "values", column), "dtype", "")
        return [f"{type(column).__name__} {dtype}"] * len(column)

    kinds = {
        "ndarray int64": [1, np.int64(2)],
        "ndarray float64": [2.5],
        "ndarray bool": [True],
        "Ragged int64": [[1, 2], [], [[1, 2], [3, 4]], np.zeros((2, 3), int)],
        "Ragged float32": [np.zeros(2, "f4")],
        "list ": [None, "a", 1 << 70, ["a"], [[1], [1, 2]], [1, None], {"a": 1}, [-1, 1 << 63]],
    }
    pairs = [(value, name) for name, values in kinds.items() for value in values] * 3
    pipe = fl.source([{"v": value} for value, _ in pairs]).map(kind, "v", batched=True)
    assert [row["v"] for row in batches(pipe)[0]] == [name for _, name in pairs]
    matrix = fl.source(np.ones((9, 2))).map(kind, batched=True)
    assert batches(matrix)[0] == ["Ragged float64"] * 9


def test_tuples_and_equally_long_rows():
    pairs = fl.source((np.arange(12).reshape(6, 2), np.arange(6)))
    pipe = pairs.map(lambda c: (np.asarray(c[0]).sum(1), c[1].astype(str)), batched=True)
    assert batches(pipe)[0] == [(4 * n + 1, str(n)) for n in range(6)]


def test_a_buffer_that_is_filled_again_is_copied():
    buffer = np.empty(100, np.int64)
    pipe = fl.source(range(100)).map(lambda n: np.add(n, 1, out=buffer[: len(n)]), batched=True)
    assert batches(pipe, 10)[0] == list(range(1, 101))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n: n - n.mean(), "depend on that row alone"),
        (lambda n: [[0] * int(n.max())] * len(n), "has the length"),
        (lambda n: n.astype("f4" if len(n) > 1 else "f8"), "has the type"),
        (lambda n: n + np.random.rand(len(n)), "random numbers"),
        (lambda n: n + 0 * random.random(), "draws random numbers"),
        (lambda n: n + np.random.default_rng().random(len(n)), "that row alone"),
        (lambda n: n + 0 * n[1], "fails on one of them alone"),
        (lambda n: {"a": n, "b": n[:1]}, r"given 50 rows, but its result\['b'\] is an array"),
        (lambda n: None, "its result is None"),
    ],
)
def test_a_map_whose_rows_depend_on_the_cut_is_refused(function, message):
    with pytest.raises(fl.SampleError, match=message):
        batches(fl.source(range(100)).map(function, batched=True), on_error="skip", max_errors=None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n: n > n.mean(), "that row alone"),
        (lambda n: n % 2, "True or False .* not an array of int64"),
        (lambda n: True, "True or False .* not a bool"),
    ],
)
def test_a_wrong_mask_is_refused(table, function, message):
    with pytest.raises(fl.SampleError, match=message):
        list(table.filter(function, "n", batched=True))


@pytest.mark.slow
def test_a_worker_refuses_in_the_same_way():
    with pytest.raises(fl.SampleError, match="depend on that row alone"):
        batches(fl.source(range(100)).map(lambda n: n - n.mean(), batched=True), workers=1)


@pytest.mark.parametrize("operation", ["map", "filter"])
def test_one_bad_row_is_one_bad_sample(rows, operation):
    def picky(n):
        n += 1
        if 8 in n or 201 in n:
            raise ValueError("bad")
        return n - 1 if operation == "map" else n > 0

    pipe = getattr(rows, operation)(picky, "n", batched=True).map(lambda c: c["n"], batched=True)
    got, errors = batches(pipe, on_error="skip", max_errors=2)
    assert got == [n for n in range(300) if n not in (7, 200)]
    assert [error.stage for error in errors] == [f"{operation}(picky)"] * 2
    with pytest.raises(fl.SampleError, match=r"(sample|row) 7\b.*bad"):
        batches(pipe)


def test_only_functions_on_numbers_run_in_the_readers_stage(table, tmp_path, capsys):
    prepared(table).shuffle().batch(8).explain()
    assert "map(features)" in capsys.readouterr().out.splitlines()[0]
    pq.write_table(pa.table({"n": [1], "text": ["a"]}), tmp_path / "t.parquet")
    prepared(datasets.Parquet(tmp_path / "t.parquet")).batch(8).explain()
    assert "filter" not in capsys.readouterr().out.splitlines()[0]


def collated(pipe):
    return pipe.batch(16).collate(Group({"ids": Jagged()}, default=Stack()))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("holds", [False, True])
def test_workers_and_a_resume_change_nothing(table, workers, holds):
    pipe = prepared(table).shuffle()
    pipe = collated(pipe.skip(0).shuffle(20) if holds else pipe)
    expected = plain(list(pipe))
    with fl.Loader(pipe, workers=workers) as loader:
        got, state = plain(list(islice(loader, 5))), loader.state_dict()
    with fl.Loader(pipe, workers=0) as loader:
        loader.load_state_dict(state)
        assert got + plain(list(loader)) == expected
    assert sum(len(batch["n"]) for batch in expected) == 200


def test_a_state_of_one_rank_goes_on_with_two(table):
    pipe = table.filter(lambda n: n % 3 > 0, "n", batched=True).map(lambda row: row["n"])
    with fl.Loader(pipe, workers=0) as loader:
        got, state = list(islice(loader, 10)), loader.state_dict()
    for rank in range(2):
        with fl.Loader(pipe, workers=0, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            got += loader
    assert sorted(got) == [n for n in range(300) if n % 3]


@pytest.mark.slow
def test_count(table):
    assert prepared(table).count() == 200


def test_jagged_is_the_same_from_columns_and_from_lists(rows):
    batch = next(iter(collated(rows)))
    assert type(batch["ids"]) is fl.Ragged and batch["ids"].values.dtype == np.int64
    assert plain(batch) == {key: [row[key] for row in ROWS[:16]] for key in ROWS[0]}


def test_jagged_keeps_a_dtype_among_empty_lists_and_names_a_misfit():
    assert Jagged()([[], np.ones((2, 3), "f4")]).values.dtype == np.float32
    with pytest.raises(fl.BatchError, match="row 1"):
        Jagged()([[1], 2])
    with pytest.raises(fl.BatchError, match="only the first axis"):
        Jagged()([np.ones((1, 2)), np.ones((1, 3))])


def test_groups_default_takes_the_other_fields():
    samples = [([1], 2, "a"), ([3, 4], 5, "b")]
    assert plain(Group(Pad(), default=AsList())(samples)) == [[[1, 0], [3, 4]], [2, 5], ["a", "b"]]
    with pytest.raises(fl.BatchError, match="functions for"):
        Group({"typo": Pad()}, default=Stack())([{"a": 1}])


@pytest.mark.slow
@pytest.mark.parametrize("output", ["torch", "jax"])
def test_a_ragged_batch_is_handed_over(output):
    library = pytest.importorskip(output)
    pipe = fl.source(ragged_of([[1, 2], [], [3]])).batch(3).collate(Jagged())
    with fl.Loader(pipe, workers=1, output=output, device="cpu") as loader:
        (batch,) = loader
    kind = library.Tensor if output == "torch" else library.Array
    assert isinstance(batch.values, kind) and isinstance(batch.offsets, kind)
    assert (plain(batch), batch.lengths.tolist()) == ([[1, 2], [], [3]], [2, 0, 1])
    if output == "jax":
        assert library.jit(lambda ragged: ragged.values.sum())(batch) == 6
