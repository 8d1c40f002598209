"""Hugging Face's streaming data sets, over local files. The oracle is their own iteration."""

import json
import warnings
from itertools import islice

import numpy as np
import pytest
from support import epoch_of, frozen

import feedline as fl
from feedline.datasets import HuggingFace

SHARDS, ROWS = 8, 10
ALL = list(range(SHARDS * ROWS))


@pytest.fixture(scope="module")
def hf():
    import datasets

    return datasets


def rows_of_shard(shard):
    numbers = range(shard * ROWS, (shard + 1) * ROWS)
    return [{"n": n, "text": f"row {n}", "boxes": [[n, 1], [2, 3]]} for n in numbers]


def written(hf, folder, kind="parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = [folder / f"{shard}.{kind}" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        rows = rows_of_shard(shard)
        if kind == "json":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=ROWS // 2)
    options = {"split": "train", "streaming": True, "cache_dir": str(folder / "cache")}
    return hf.load_dataset(kind, data_files=list(map(str, paths)), **options)


@pytest.fixture(scope="module")
def stream(hf, tmp_path_factory):
    return written(hf, tmp_path_factory.mktemp("parquet"))


def generated(hf, opened):
    """It notes each shard that is opened."""

    def generate(shards):
        for shard in shards:
            opened(shard)
            yield from ((row["n"], row) for row in rows_of_shard(shard))

    iterable = hf.iterable_dataset.ExamplesIterable(generate, {"shards": list(range(SHARDS))})
    return hf.IterableDataset(iterable)


def split(hf, dataset, rank=0, world_size=2):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, rank, world_size)


def numbers(rows):
    return [row["n"] for row in rows]


def from_generator(hf):
    def generate(shards):
        for shard in shards:
            yield from rows_of_shard(shard)

    return hf.IterableDataset.from_generator(generate, gen_kwargs={"shards": [0, 1, 2]})


ACCEPTED = {
    "plain": lambda hf, d: d,
    "map": lambda hf, d: d.map(lambda row: {"twice": 2 * row["n"]}, remove_columns="text"),
    "filter": lambda hf, d: d.filter(lambda row: row["n"] % 3 and row["n"] > 25),
    "columns": lambda hf, d: d.select_columns(["n", "text"]).rename_column("text", "words"),
    "cast": lambda hf, d: d.cast_column("n", hf.Value("string")),
    "concatenated": lambda hf, d: hf.concatenate_datasets([d.shard(4, 3), d.shard(4, 0)]),
    "by row group": lambda hf, d: d.reshard(),
    "split for one rank": lambda hf, d: split(hf, d, 0, 1),
    "generator": lambda hf, d: from_generator(hf),
    "in memory": lambda hf, d: hf.Dataset.from_list(rows_of_shard(0)).to_iterable_dataset(3),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_rows_are_those_of_the_data_set(hf, stream, name):
    dataset = ACCEPTED[name](hf, stream)
    with warnings.catch_warnings(action="error", category=fl.FeedlineWarning):
        assert list(HuggingFace(dataset)) == list(dataset) != []


def test_json_files_through_the_registry(hf, tmp_path):
    dataset = written(hf, tmp_path, "json")
    assert list(fl.registry.datasets.create("HuggingFace", dataset=dataset)) == list(dataset)


@pytest.mark.parametrize("form", [None, "numpy"])
def test_lists_stack_by_row(stream, form):
    batch = next(iter(HuggingFace(stream.with_format(form)).batch(3).collate()))
    assert np.asarray(batch["boxes"]).tolist() == [row["boxes"] for row in rows_of_shard(0)[:3]]


def test_each_epoch_has_another_order_of_shards_and_rows(stream):
    loader = fl.Loader(HuggingFace(stream).shuffle(20), workers=0)
    first, second = numbers(loader), numbers(loader)
    assert sorted(first) == sorted(second) == ALL
    halves = [{n // ROWS for n in epoch[: 4 * ROWS]} for epoch in (first, second)]
    assert halves[0] != halves[1]
    assert len({n // ROWS for n in first[:ROWS]}) > 1


def test_a_resume_leaves_finished_shards_unread(hf):
    opened = []
    pipe = HuggingFace(generated(hf, opened.append)).shuffle(20).batch(5)
    whole = list(fl.Loader(pipe, workers=0))
    finished = {row["n"] // ROWS for batch in whole[:8] for row in batch}
    stopped, resumed = fl.Loader(pipe, workers=0), fl.Loader(pipe, workers=0)
    assert list(islice(stopped, 14)) == whole[:14]
    resumed.load_state_dict(stopped.state_dict())
    opened.clear()
    assert list(resumed) == whole[14:]
    assert set(opened) == set(range(SHARDS)) - finished


def test_ranks_get_every_row_once(stream):
    pipe = HuggingFace(stream).shuffle(20).batch(5)
    loaders = [fl.Loader(pipe, workers=0, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(row["n"] for loader in loaders for batch in loader for row in batch) == ALL


def test_with_fixed_shards_a_rank_opens_only_its_own(hf):
    opened = []
    pipe = HuggingFace(generated(hf, opened.append)).sharding_filter(shards=2).batch(5)
    loader = fl.Loader(pipe, workers=0, rank=1, world_size=2, equal_steps=False)
    rows = [row for batch in loader for row in batch]
    assert set(opened) == {n // ROWS for n in numbers(rows)} == {1, 3, 5, 7}


def test_a_concatenation_is_cut_into_shards_once(hf, stream, monkeypatch):
    pipe = HuggingFace(hf.concatenate_datasets([stream, stream]))
    kind, sizes = hf.iterable_dataset.ArrowExamplesIterable, []
    cut = kind.shard_data_sources

    def noted(self, *args, **kwargs):
        sizes.append(self.num_shards)
        return cut(self, *args, **kwargs)

    monkeypatch.setattr(kind, "shard_data_sources", noted)
    assert numbers(pipe) == ALL + ALL
    assert set(sizes) == {1}


def resumed(dataset):
    dataset = dataset.select_columns("n")
    dataset.load_state_dict(dataset.state_dict())
    return dataset


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda hf, d: split(hf, d), "split_dataset_by_node.*Pass the whole"),
        (lambda hf, d: split(hf, d, 1, 3).map(dict), "split_dataset_by_node"),
        (lambda hf, d: d.take(5), r"take would.*\.take\(n\)"),
        (lambda hf, d: d.skip(5).map(dict).select_columns("n"), r"skip would.*\.skip\(n\)"),
        (lambda hf, d: d.shuffle(seed=0), r"shuffle would.*\.shuffle\(\)"),
        (lambda hf, d: d.repeat(2), r"repeat would.*\.repeat\(n\)"),
        (lambda hf, d: d.batch(4), "batch would.*pipe's batch"),
        (lambda hf, d: d.with_format("numpy").batch(4), "batch would"),
        (lambda hf, d: d.batch(by_column="n"), "batch would.*groupby"),
        (lambda hf, d: d.add_column("m", ALL), "add_column.*zip"),
        (lambda hf, d: d.filter(lambda _, n: n < 5, with_indices=True), "with_indices"),
        (lambda hf, d: d.map(dict, batched=True, drop_last_batch=True), "drop_last_batch"),
        (lambda hf, d: d.map(dict, batched=True, batch_size=None), "whole data set"),
        (lambda hf, d: hf.interleave_datasets([d, d]), "interleave_datasets.*mix"),
        (lambda hf, d: hf.interleave_datasets([d, d], [0.5, 0.5]), "interleave_datasets.*mix"),
        (lambda hf, d: hf.concatenate_datasets([d, d.take(5)]), "take would"),
        (
            lambda hf, d: hf.concatenate_datasets(
                [d.select_columns("n"), d.select_columns("text")], axis=1
            ),
            "axis=1.*zip",
        ),
        (lambda hf, d: d._step(2, 0), "StepExamplesIterable.*feedline.source"),
        (lambda hf, d: resumed(d), "loader's state_dict"),
        (lambda hf, d: hf.IterableDatasetDict(train=d), r"one split.*\['train'\]"),
        (lambda hf, d: hf.Dataset.from_dict({"n": [1]}), "not a Dataset.*feedline.source"),
        (lambda hf, d: "a/name", "streaming=True.*not a str"),
    ],
)
def test_what_would_give_other_rows_is_refused(hf, stream, make, message):
    dataset = make(hf, stream)
    with pytest.raises(fl.ArgumentError, match=message):
        HuggingFace(dataset)


def test_the_remedies_give_the_rows_of_what_is_refused(stream):
    pipe = HuggingFace(stream)
    assert list(pipe.skip(15).take(10)) == list(stream.skip(15).take(10))
    added = [row | {"m": m} for row, m in pipe.zip(fl.source(ALL[::-1]))]
    assert added == list(stream.add_column("m", ALL[::-1]))


def test_the_batches_of_a_batched_map_end_with_a_shard(stream):
    dataset = stream.map(lambda rows: {"size": [len(rows["n"])] * len(rows["n"])}, batched=True)
    assert {row["size"] for row in HuggingFace(dataset)} == {ROWS}


def test_a_damaged_shard_is_named_and_costs_no_other(hf, tmp_path):
    pipe = HuggingFace(written(hf, tmp_path))
    (tmp_path / "2.parquet").write_bytes(b"no Parquet file")
    with pytest.raises(fl.SampleError, match=r"Shard 2 \(.*2\.parquet\) failed after 0 rows"):
        list(pipe)
    loader = fl.Loader(pipe.shuffle(20), workers=0, on_error="skip")
    with warnings.catch_warnings(action="ignore"):
        assert sorted(numbers(loader)) == [n for n in ALL if n // ROWS != 2]
    assert len(loader.errors) == 1


def test_a_shard_that_cannot_be_reached_is_not_blamed_on_the_data(hf, tmp_path):
    from feedline.errors import UnreachableError

    pipe = HuggingFace(written(hf, tmp_path))
    (tmp_path / "1.parquet").unlink()
    with pytest.raises(fl.SampleError, match=r"1\.parquet") as caught:
        list(pipe)
    assert isinstance(caught.value.__cause__, UnreachableError)


def test_source_reads_a_stream_by_shard(stream):
    assert numbers(fl.source(stream)) == ALL
    assert numbers(fl.source(stream).shuffle(20)) == numbers(HuggingFace(stream).shuffle(20))


@pytest.mark.parametrize(
    "given", [lambda rows: rows, lambda rows: lambda: rows, lambda rows: rows["n"]]
)
@pytest.mark.slow
def test_a_stream_that_shuffles_itself_does_so_anew_in_each_epoch_and_pass(stream, given):
    shuffled = stream.shuffle(seed=0, buffer_size=20, max_buffer_input_shards=1)
    pipe = fl.source(given(shuffled)).map(lambda row: row if type(row) is int else row["n"])
    loader = fl.Loader(pipe, workers=0)
    orders = [list(loader), list(loader), list(pipe.repeat(2))[len(ALL) :]]
    assert orders[0] == numbers(shuffled)
    assert [sorted(order) for order in orders] == [ALL] * 3
    assert len(set(map(tuple, orders))) == 3


def test_a_split_by_the_librarys_take_and_skip_stays_apart(stream):
    shuffled = stream.shuffle(seed=0, buffer_size=20, max_buffer_input_shards=1)
    train = fl.Loader(fl.source(shuffled.skip(10)), workers=0)
    assert {*numbers(train), *numbers(train)} == set(ALL) - set(numbers(shuffled.take(10)))


@pytest.mark.parametrize("given", [lambda rows: rows, lambda rows: lambda: rows])
def test_source_refuses_a_stream_that_is_split_twice(hf, stream, given):
    pipe = fl.source(given(split(hf, stream)))
    assert len(numbers(pipe)) == len(ALL) // 2
    with pytest.raises(fl.FeedlineError, match="split_dataset_by_node"):
        next(iter(fl.Loader(pipe, workers=0, rank=0, world_size=2)))


def test_source_reads_other_data_as_it_is(hf, stream):
    class IterableDataset:
        __module__ = "datasets.mine"

        def __iter__(self):
            return iter("ab")

    with warnings.catch_warnings(action="error"):
        assert list(fl.source(IterableDataset())) == ["a", "b"]
        assert numbers(fl.source(hf.Dataset.from_dict({"n": [1]}))) == [1]
        assert numbers(fl.source(lambda: stream.take(2))) == [0, 1]


@pytest.mark.slow
def test_workers_give_the_same_batches_and_resume(stream):
    pipe = HuggingFace(stream.map(lambda row: {"m": -row["n"]})).shuffle(20).batch(5).collate()
    alone = fl.Loader(pipe, workers=0)
    first, second = epoch_of(alone), epoch_of(alone)
    batches = iter(alone)
    assert len(list(islice(batches, 9))) == 9
    state, rest = alone.state_dict(), frozen(list(batches))
    with fl.Loader(pipe, workers=2) as loader:
        assert [epoch_of(loader), epoch_of(loader)] == [first, second]
        loader.load_state_dict(state)
        batches = list(loader)
        assert frozen(batches) == rest
        assert len(batches) == 7


@pytest.mark.slow
@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_ranks_share_a_data_set_whatever_else_they_have_read(hf, stream, own_tmpdir):
    from huggingface_hub import HfFileSystem

    def loader(rank):
        pipe = HuggingFace(stream).shuffle(20).batch(5).collate()
        return fl.Loader(pipe, workers=1, share="hub", rank=rank, world_size=2)

    with loader(0) as first:
        batches = list(first)
        next(iter(stream))
        HfFileSystem(endpoint="http://127.0.0.1:1")  # makes no request, but is pickled with it
        with loader(1) as second:
            batches += second
    assert sorted(n for batch in batches for n in batch["n"]) == ALL


@pytest.mark.slow
def test_workers_read_shards_side_by_side(hf, tmp_path):
    def wait_for_another_process(shard):
        import os
        import time

        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)

    pipe = HuggingFace(generated(hf, wait_for_another_process))
    with fl.Loader(pipe.batch(5), workers=2, timeout=100) as loader:
        assert [row["n"] for batch in loader for row in batch] == ALL
