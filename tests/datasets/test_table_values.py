"""The values, shapes and dtypes that `Parquet` and `Arrow` give, with pyarrow as the oracle."""

import decimal
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import frozen
from table_files import at_once, plain

import feedline as fl
from feedline.batchify import Pad
from feedline.datasets import Arrow, Parquet

NUMBERS = ["bool", "int8", "uint8", "int16", "uint32", "int64", "uint64", "float16", "float32"]
OTHERS = [
    pa.array(["", "é", "long enough to lie outside a view"], pa.string_view()),
    pa.array([b"a", b"", b"bc"], pa.large_binary()),
    pa.array([decimal.Decimal("1.25"), decimal.Decimal("-3.10")]),
    pa.array([1, 10**18 + 1], pa.timestamp("ns", "UTC")),
    pa.array([1, -5], pa.duration("ns")),
    pa.array([1, 9999], pa.date32()),
    pa.nulls(1),
]


@pytest.fixture(params=["Parquet", "mapped", "streamed"])
def source(request, tmp_path):
    def source(column, metadata=None, name="t"):
        schema = pa.schema([pa.field("x", column.type, metadata=metadata)])
        table, path = pa.table([column], schema=schema), tmp_path / name
        if request.param == "Parquet":
            pq.write_table(table, path)
            return Parquet(path)
        options = pa.ipc.IpcWriteOptions(compression=None if request.param == "mapped" else "lz4")
        with pa.ipc.new_stream(str(path), schema, options=options) as writer:
            writer.write_table(table)
        return Arrow(path)

    source.is_parquet = request.param == "Parquet"
    return source


def batches(rows, size, batchify=None):
    pipe = rows.map(lambda row: row["x"]).batch(size).collate(batchify)
    with fl.Loader(pipe if batchify else rows.batch(size).collate(), workers=0) as loader:
        return [batch if batchify else batch["x"] for batch in loader]


def random_column(rng, rows, depth, is_parquet):
    """Parquet stores neither views nor runs, nor nulls in place of lists of a fixed size."""
    ways = ["list", "list", "large", "fixed", "struct", "map", *["view", "runs"] * (not is_parquet)]
    way = rng.choice(ways if depth else ["number"] * 4 + ["other", "dictionary"])
    share = rng.choice([0, 0, 0.25])
    nulls = np.array([rng.random() < share for _ in range(rows)], bool)
    mask = pa.array(nulls) if nulls.any() else None

    def inner(count, depth=depth - 1):
        return random_column(rng, count, depth, is_parquet)

    if way == "number":
        numbers = np.array([rng.randrange(3) for _ in range(rows)], rng.choice(NUMBERS))
        return pa.array(numbers, mask=nulls)
    if way == "other":
        other = rng.choice(OTHERS[is_parquet:])
        return pa.array([None if null else rng.choice(other).as_py() for null in nulls], other.type)
    if way == "dictionary":
        values = rng.choice([pa.array(["a", "b"]), pa.array([1, 2], pa.int16())])
        indices = pa.array([None if null else rng.randrange(2) for null in nulls], pa.int32())
        return pa.DictionaryArray.from_arrays(indices, values)
    if way == "runs":
        ends = [*range(2, rows, 2), rows][:rows]
        return pa.RunEndEncodedArray.from_arrays(ends or [1], inner(len(ends) or 1, 0))[:rows]
    if way == "struct":
        return pa.StructArray.from_arrays([inner(rows), inner(rows, 0)], ["a", "b"], mask=mask)
    if way == "fixed":
        return pa.FixedSizeListArray.from_arrays(inner(2 * rows), 2)
    sizes = rng.choice([[2], [2] * 9 + [0], [0, 1, 2]])
    offsets = np.cumsum([0, *(0 if null else rng.choice(sizes) for null in nulls)], dtype=np.int32)
    items = inner(int(offsets[-1]))
    if way == "map":
        return pa.MapArray.from_arrays(offsets, pa.array(range(len(items)), pa.int8()), items)
    if way == "view":
        starts, lengths = offsets[:-1][::-1].copy(), np.diff(offsets)[::-1].copy()
        return pa.ListViewArray.from_arrays(starts, lengths, items, mask=mask)
    lists = pa.ListArray if way == "list" else pa.LargeListArray
    return lists.from_arrays(offsets, items, mask=mask)


def check_dtypes(value, kind):
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        check_dtypes(value, kind.value_type)
    elif value is None:
        assert not pa.types.is_floating(kind)
    elif pa.types.is_map(kind):
        for key, item in value:
            check_dtypes(key, kind.key_type)
            check_dtypes(item, kind.item_type)
    elif pa.types.is_struct(kind):
        for field in kind:
            check_dtypes(value[field.name], field.type)
    elif isinstance(value, list):
        for item in value:
            check_dtypes(item, kind.value_type)
    elif isinstance(value, np.ndarray | np.generic | int | float):
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        assert np.asarray(value).dtype == kind.to_pandas_dtype()


@pytest.mark.parametrize("tries", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_random_types_have_pyarrows_values_whichever_rows_are_beside_them(source, tries):
    rng = random.Random(tries)
    for _ in range(tries):
        column = random_column(rng, 6, rng.randrange(4), source.is_parquet)
        values = [row["x"] for row in source(column)]
        assert plain(values) == plain(column.to_pylist()), column.type
        for value in values:
            check_dtypes(value, column.type)
        row = rng.randrange(6)
        (alone,) = source(pa.concat_arrays([column.slice(row, 1)]), name="one")
        assert frozen(alone["x"]) == frozen(values[row]), column.type


@pytest.mark.parametrize("tries", [8, pytest.param(150, marks=pytest.mark.slow)])
def test_scattered_rows_of_a_table_have_the_values_that_each_has_alone(tries):
    rng = random.Random(tries)
    for _ in range(tries):
        column = random_column(rng, 12, rng.randrange(3), False)
        table = pa.table({"n": range(9), "x": pa.chunked_array([column[1:4], column[6:]])})
        alone = [fl.source(table)[n] for n in range(9)]
        assert plain(alone) == plain(table.to_pylist()), column.type
        rows = at_once(fl.source(pa.concat_tables([table] * 6)).shuffle())
        assert frozen(rows) == frozen([alone[row["n"]] for row in rows]), column.type


@pytest.mark.parametrize("dtype", NUMBERS)
def test_numbers_collate_as_to_numpy_gives_them(source, dtype):
    numbers = np.array([1, 0], dtype)
    assert frozen(batches(source(pa.array(numbers)), 2)) == frozen([numbers])
    nested = pa.ListArray.from_arrays([0, 1, 2], pa.ListArray.from_arrays([0, 1, 2], numbers))
    assert frozen(batches(source(nested), 2)) == frozen([numbers.reshape(2, 1, 1)])
    (batch,) = batches(source(pa.StructArray.from_arrays([numbers, nested], ["a", "b"])), 2)
    assert frozen(batch) == frozen({"a": numbers, "b": numbers.reshape(2, 1, 1)})


def test_ragged_and_empty_lists_are_padded_in_their_own_dtype(source):
    rows = [[[1], [2, 3]], [[4, 5]], [], [[]], [], []]
    full, *empty = batches(source(pa.array(rows, pa.list_(pa.list_(pa.int16())))), 2, Pad())
    assert frozen(full) == frozen(np.array([[[1, 0], [2, 3]], [[4, 5], [0, 0]]], np.int16))
    assert [batch.dtype for batch in empty] == [np.int16] * 2


@pytest.mark.parametrize("order", [None, [0, 2, 1], [2, 1, 0], [2, 0, 1]])
def test_tensors_of_a_fixed_shape(source, order):
    stored = np.arange(48, dtype=np.uint8).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.uint8(), [2, 3, 4], permutation=order)
    column = kind.wrap_array(pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    # As Arrow's specification has it. For a cycle of axes, to_numpy_ndarray has the wrong strides.
    expected = np.stack([each.transpose(order or [0, 1, 2]) for each in stored])
    assert expected.shape == column.to_numpy_ndarray().shape
    assert frozen(batches(source(column), 2)) == frozen([expected])
    assert frozen([row["x"] for row in source(column)]) == frozen(list(expected))
    (row,) = source(pa.ListArray.from_arrays([0, 2], column))
    assert frozen(row["x"]) == frozen(expected)


def test_a_missing_tensor_is_none(source):
    if source.is_parquet:
        pytest.skip("pyarrow can't read nulls in place of lists of a fixed size")
    kind = pa.fixed_shape_tensor(pa.int8(), [1, 2])
    rows = source(kind.wrap_array(pa.array([[1, 2], None], kind.storage_type)))
    assert frozen([row["x"] for row in rows]) == frozen([np.array([[1, 2]], np.int8), None])


def extension(name, parameters):
    return {"ARROW:extension:name": name, "ARROW:extension:metadata": json.dumps(parameters)}


def variable_tensors(source, tensors, parameters):
    kind = pa.struct({"data": pa.list_(pa.float32()), "shape": pa.list_(pa.int32(), 2)})
    column = pa.array([{"data": x.ravel(), "shape": x.shape} for x in tensors], kind)
    return source(column, extension("arrow.variable_shape_tensor", parameters))


@pytest.mark.parametrize("parameters", [{}, {"permutation": [1, 0]}])
def test_tensors_of_variable_shapes(source, parameters):
    stored = [np.arange(a * b, dtype=np.float32).reshape(a, b) for a, b in [(2, 3), (1, 2), (0, 4)]]
    rows = variable_tensors(source, stored, parameters)
    assert frozen([row["x"] for row in rows]) == frozen([x.T if parameters else x for x in stored])


@pytest.mark.slow
def test_a_type_that_cant_be_pickled_reaches_the_workers(source):
    stored = [np.ones((2, 3), np.float32)]
    with fl.Loader(variable_tensors(source, stored, {}), workers=1) as loader:
        assert frozen([row["x"] for row in loader]) == frozen(stored)


def test_a_hugging_face_array_of_no_rows_keeps_its_other_axes(source):
    column = pa.array([[[1, 2]], [], None, [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int16())))
    name = "datasets.features.features.Array2DExtensionType"
    values = [row["x"] for row in source(column, extension(name, [[None, 2], "int16"]))]
    assert plain(values) == column.to_pylist()
    assert [(x.shape, x.dtype) for x in values if x is not None] == [
        ((rows, 2), np.int16) for rows in (1, 0, 2)
    ]


@pytest.mark.slow
def test_hugging_face_arrays_with_and_without_the_library(tmp_path):
    import datasets

    arrays = {f"{n}": np.arange(2**n, dtype=np.float32).reshape([2] * n) for n in range(2, 6)}
    kinds = {n: getattr(datasets, f"Array{n}D")(x.shape, "float32") for n, x in arrays.items()}
    arrays["none"], kinds["none"] = np.ones((0, 3), "int8"), datasets.Array2D((None, 3), "int8")
    arrays["list"], kinds["list"] = arrays["3"], datasets.List(kinds["2"])
    dataset = datasets.Dataset.from_list([arrays] * 2, datasets.Features(kinds))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "t")
    expected = [{name: np.stack([array] * 2) for name, array in arrays.items()}]
    for rows in Arrow(tmp_path / "saved"), Parquet(tmp_path / "t"):
        for workers in 0, 1:  # a worker doesn't import the library
            with fl.Loader(rows.batch(2).collate(), workers=workers) as loader:
                assert frozen(list(loader)) == frozen(expected)
