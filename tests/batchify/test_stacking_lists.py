"""Lists are values, which stack by row."""

import copy
import io
import json
import pickle
import tarfile
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import frozen
from table_files import plain

import feedline as fl
from feedline.batchify import AsList, Group, Pad, Stack
from feedline.columns.values import safe_copy
from feedline.protocol.codec import Codec

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def row(n):
    return {
        "n": n,
        "boxes": [[n, 2], [3, 4]],
        "words": [f"w{n}"] * (n % 3),
        "inner": {"size": [n / 2, 1.5], "tags": ["a", f"t{n}"]},
        "turns": [{"role": "user", "ids": [n, n]}] * (1 + n % 2),
        "lines": [[n], [1, 2]],
    }


def stacked(rows, function=None):
    return (function or Stack())([{"x": each} for each in rows])["x"]


def padded(rows, **options):
    return stacked(rows, Group({"x": Pad(**options)}))


def check(batch):
    rows = [row(n) for n in batch["n"].tolist()]
    assert frozen(batch["boxes"]) == frozen(np.array([r["boxes"] for r in rows]))
    assert frozen(batch["inner"]["size"]) == frozen(np.array([r["inner"]["size"] for r in rows]))
    assert batch["inner"]["tags"] == [r["inner"]["tags"] for r in rows]
    for name in ("words", "turns", "lines"):
        assert plain(batch[name]) == [r[name] for r in rows]


def through_codec(samples):
    return Codec().decode(Codec().encode(samples))


@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize(
    "passed",
    [list, through_codec, safe_copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
)
def test_they_stack_alike_when_copied_or_sent(passed, count):
    samples = [row(n) for n in range(count)]
    assert frozen(passed(samples)) == frozen(samples)
    check(Stack()(passed(samples)))


def test_a_copy_shares_no_list():
    sample = row(1)
    safe_copy(sample)["boxes"][0].append(9)
    assert sample == row(1)


def file_source(kind, path, rows):
    table = pa.Table.from_pylist(rows)
    if kind == "Parquet":
        pq.write_table(table, path, 7)
    elif kind == "Arrow":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, 7)
    elif kind == "JSONLines":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with tarfile.open(path, "w") as tar:
            for n, data in enumerate(json.dumps(each).encode() for each in rows):
                member = tarfile.TarInfo(f"{n}.json")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        return fl.datasets.TarShards(path).decode().map(itemgetter("json"))
    return getattr(fl.datasets, kind)(path)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["Parquet", "Arrow", "JSONLines", "TarShards"])
def test_each_source_through_a_shuffle_buffer(tmp_path, kind, workers):
    source = file_source(kind, tmp_path / "t", rows := [row(n) for n in range(40)])
    assert plain(source) == rows
    pipe = source.shuffle().map(dict).filter(bool).shuffle(8).map(dict).batch(5).collate()
    with fl.Loader(pipe, workers=workers) as loader:
        batches = list(loader)
    assert len(batches) == 8
    for batch in batches:
        check(batch)


def test_through_a_cache():
    pipe = fl.source([row(n) for n in range(8)]).cache().batch(4).collate()
    with fl.Loader(pipe, workers=0) as loader:
        for batch in [*loader, *loader]:
            check(batch)


@pytest.mark.parametrize(
    "rows",
    [[["a"], []], [[], []], [["a"], None], [[1, None], [1, 2]], [[1, "a"], [2, "b"]], [[1], 2]],
)
def test_what_is_no_array_is_gathered_by_row(rows):
    assert stacked(rows) == rows


def test_numbers_stay_exact_and_mix_with_arrays():
    assert stacked([[2**63 + 1, -1], [1, 2]]).tolist() == [[2**63 + 1, -1], [1, 2]]
    assert stacked([[True], [False]]).dtype == bool
    assert stacked([[1, 2], np.array([3, 4]), (5, 6)]).tolist() == [[1, 2], [3, 4], [5, 6]]


def test_lists_of_arrays_stack_and_pad_with_their_dtype():
    steps = list(np.arange(6, dtype=np.float32).reshape(3, 2))
    assert frozen(stacked([steps, steps[::-1]])) == frozen(np.array([steps, steps[::-1]]))
    expected = np.array([[[0, 1], [2, 0]]], np.float32)
    assert frozen(padded([[steps[0], steps[1][:1]]])) == frozen(expected)


@pytest.mark.parametrize("odd", [[[1, 2], [3, 4]], []])
def test_rows_of_other_shapes_are_refused_as_arrays_are(odd):
    with pytest.raises(fl.BatchError, match=r"sample\['x'\] has shape .* in row 1 .*Pad"):
        stacked([[[1, 2]], odd, [[5, 6]]])


def test_pad_evens_out_every_depth():
    assert frozen(padded([[[1, 2]], [], [[3], [], [4, 5]]], val=-1)) == frozen(
        np.array([[[1, 2], [-1, -1], [-1, -1]], [[-1, -1]] * 3, [[3, -1], [-1, -1], [4, 5]]])
    )
    batch, lengths = padded(
        [[[[1], [2, 3]], []], [[]]], return_lengths=True, round_to=2, axes=range(3)
    )
    assert (batch.shape, batch.sum(), lengths.tolist()) == ((2, 2, 2, 2), 6, [2, 1])
    with pytest.raises(fl.BatchError, match="in row 1 of the batch, which is not a dense array"):
        padded([[[1]], [["a"], [1, 2]]])


def test_lists_that_a_program_makes_stack_by_row():
    def batch(samples):
        return next(iter(fl.source(samples).batch(2).collate()))

    assert batch([{"ids": [1, 2]}, {"ids": [3, 4]}])["ids"].tolist() == [[1, 2], [3, 4]]
    assert batch([[1, 2], [3, 4.5]]).tolist() == [[1, 2], [3, 4.5]]
    assert batch([{"w": ["a", "cat"]}, {"w": ["the", "dog"]}])["w"] == [
        ["a", "cat"],
        ["the", "dog"],
    ]
    assert batch([["a", None], ["b", "c"]]) == [["a", None], ["b", "c"]]
    assert batch([[np.zeros(3), np.ones(3)]] * 2).tolist() == [[[0] * 3, [1] * 3]] * 2
    assert [field.tolist() for field in batch([(1, 2), (3, 4)])] == [[1, 3], [2, 4]]


@pytest.mark.parametrize("other", [7, "a", np.ones((2, 2), np.uint8), np.ones(3), [1, 2], {"a": 1}])
def test_a_sample_that_is_a_list_of_unlike_items_is_a_record(other):
    sample = [np.ones((2, 2)), other]
    assert frozen(Stack()([sample] * 3)) == frozen(list(Stack()([tuple(sample)] * 3)))


@pytest.mark.parametrize("others", [[], [3], [None], [np.ones(5, np.float32)]])
def test_a_transformed_image_in_a_list_stacks_as_an_array_does(others):
    samples = [[np.full((4, 4, 3), n, np.uint8), *others] for n in range(2)]
    pipe = fl.source(samples).map(fl.vision.RandomHorizontalFlip()).map(fl.vision.ToTensor())
    assert frozen(list(pipe.batch(2).collate())) == frozen([Stack()(list(pipe))])


@pytest.mark.slow
def test_lists_of_tensors_stack_by_row_except_in_the_drop_in():
    import torch

    from feedline.torch import DataLoader

    views = [{"views": [torch.full((3,), n), torch.full((3,), -n)]} for n in range(4)]
    assert Stack()(views)["views"][:, :, 0].tolist() == [[n, -n] for n in range(4)]
    (batch,) = DataLoader([{"ids": [1, 2]}, {"ids": [3, 4]}], batch_size=2)
    assert [field.tolist() for field in batch["ids"]] == [[1, 3], [2, 4]]


def test_a_group_takes_a_list_apart():
    assert Group(AsList(), Stack())([["a", 1]] * 2)[1].tolist() == [1, 1]
