"""ChunkDataset: order, policy, workers, ranks and resume."""

import json
from collections import Counter

import numpy as np
import pytest
from support import epoch_of

import feedline as fl
from feedline import transforms
from feedline.datasets import ChunkDataset, ChunkReader

SIZES = [7, 0, 12, 1, 9, 5, 3]
EXAMPLES = [100 * chunk + row for chunk, size in enumerate(SIZES) for row in range(size)]


def reader_of(sizes=SIZES, bad=None, log=None):
    """Example 100 * c + r is row r of chunk c. The class is local, so workers get it by value."""

    class Reader(ChunkReader):
        def read_chunk(self, index):
            if log:
                with open(log, "a") as file:
                    print(index, file=file)
            if index == bad:
                raise OSError("unreadable")
            return [100 * index + row for row in range(sizes[index])]

        def chunk_count(self):
            return len(sizes)

    return Reader()


def flat(batches):
    return [example for batch in batches for example in batch]


def test_batches_span_chunks_and_only_the_last_is_short():
    chunks = ChunkDataset(reader_of(), 5, shuffle_chunks=False, shuffle_examples=False)
    assert list(chunks) == [EXAMPLES[start : start + 5] for start in range(0, 37, 5)]
    assert [len(batch) for batch in ChunkDataset(reader_of(), 5, drop_last=True)] == [5] * 7
    assert list(ChunkDataset(reader_of([]), 5)) == []
    with pytest.raises(TypeError, match="no length"):
        len(chunks)


@pytest.mark.parametrize("together", [1, 2, 3])
def test_examples_are_shuffled_within_their_group_of_chunks(together):
    chunks = ChunkDataset(reader_of([8] * 6), 8 * together, cross_chunk_shuffle_count=together)
    loader = fl.Loader(chunks, workers=0)
    first, second = list(loader), list(loader)
    for group in first:
        assert list(Counter(example // 100 for example in group).values()) == [8] * together
        assert group != sorted(group)
    assert list(map(sorted, first)) != list(map(sorted, second))
    assert sorted(flat(first)) == sorted(flat(second))


def test_a_policy_edits_in_place_or_returns_a_list():
    def batches(policy):
        options = {"shuffle_chunks": False, "shuffle_examples": False}
        chunks = ChunkDataset(
            reader_of([2] * 3),
            4,
            cross_chunk_shuffle_count=2,
            preprocessing_policy=policy,
            **options,
        )
        return list(chunks)

    assert batches(list.reverse) == [[101, 100, 1, 0], [201, 200]]
    assert batches(lambda examples: [x for x in examples if x > 101]) == [[200, 201]]


@pytest.mark.parametrize(("cache_size", "preloader_count"), [(2048, 8), (6, 2), (1, 4)])
def test_workers_and_cache_leave_the_stream_alone(service, cache_size, preloader_count):
    def epochs(where, **cache):
        chunks = ChunkDataset(reader_of(), 4, cross_chunk_shuffle_count=2, **cache)
        with fl.Loader(chunks.map(transforms.Stack()), seed=3, **where) as loader:
            return epoch_of(loader), epoch_of(loader)

    served = epochs({"address": service}, cache_size=cache_size, preloader_count=preloader_count)
    assert served == epochs({"workers": 0})
    assert len(served[0]) == 10


@pytest.mark.parametrize("served", [False, True])
def test_a_chunk_larger_than_the_cache_is_not_read_for_each_part(service, tmp_path, served):
    log = tmp_path / "reads"
    chunks = ChunkDataset(reader_of([100] * 3, log=log), 10, cache_size=8, preloader_count=2)
    with fl.Loader(chunks, **({"address": service} if served else {"workers": 0})) as loader:
        assert sorted(flat(loader)) == list(range(300))
    # A chunk has 25 parts. A loader may also have begun on the next epoch.
    assert max(Counter(log.read_text().split()).values()) <= 2


def test_three_ranks_take_equal_steps_and_every_example_once():
    seen, steps = [], set()
    for rank in range(3):
        loader = fl.Loader(ChunkDataset(reader_of(), 4), workers=0, rank=rank, world_size=3)
        batches = [batch[: len(batch) - loader.info.padding] for batch in loader]
        seen += flat(batches)
        steps.add(len(batches))
    assert (sorted(seen), steps) == (EXAMPLES, {4})


def test_resume_at_every_step_loses_nothing(service):
    def chunks(**options):
        return ChunkDataset(reader_of(), 6, cross_chunk_shuffle_count=2, **options)

    loader = fl.Loader(chunks(), workers=0)
    steps = [(batch, json.dumps(loader.state_dict())) for batch in loader]
    assert sorted(flat(batch for batch, _ in steps)) == EXAMPLES
    with fl.Loader(chunks(cache_size=6, preloader_count=2), address=service) as resumed:
        for done, (_, state) in enumerate(steps, 1):
            resumed.load_state_dict(json.loads(state))
            assert list(resumed) == [batch for batch, _ in steps[done:]]
    other = fl.Loader(chunks(shuffle_examples=False), workers=0)
    with pytest.raises(fl.StateError, match="shuffle_examples"):
        other.load_state_dict(json.loads(steps[0][1]))


def test_errors_name_the_chunk(service):
    chunks = ChunkDataset(reader_of(bad=4), 4, cross_chunk_shuffle_count=3)
    with (
        fl.Loader(chunks, address=service) as loader,
        pytest.raises(fl.SampleError, match="read_chunk failed on chunk 4: OSError: unreadable"),
    ):
        list(loader)
    with pytest.raises(fl.SampleError, match=r"policy failed on chunks \[1\]: ValueError"):
        list(ChunkDataset(reader_of(), 4, preprocessing_policy=lambda found: [max(found)]))


def test_a_bad_chunk_can_be_skipped():
    loader = fl.Loader(ChunkDataset(reader_of(bad=4), 4), workers=0, on_error="skip")
    assert sorted(flat(loader)) == [example for example in EXAMPLES if example // 100 != 4]
    assert [error.index for error in loader.errors] == [4]


@pytest.mark.parametrize(
    "bad",
    [
        {"reader": np.arange(3)},
        {"reader": type(reader_of())},
        {"batch_size": 0},
        {"cache_size": 0},
        {"preloader_count": 0},
        {"cross_chunk_shuffle_count": 0},
        {"shuffle_chunks": "no"},
        {"preprocessing_policy": "sort"},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(fl.ArgumentError, match=f"ChunkDataset: {next(iter(bad))}"):
        ChunkDataset(**{"reader": reader_of(), "batch_size": 2, **bad})
