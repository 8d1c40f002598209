"""`Loader.skip`: the same state and later batches as taking the steps, without their work."""

import json
from itertools import islice

import pytest
from marks import one_quick
from random_graphs import Builder, Counted
from sharing import PIPES, clients, history, ranks

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:.*cache keeps nothing")


def check_skips(loader, expected):
    """Before the loop, twice in a row, within it, and past the end. `expected` is its history."""
    done, steps = 0, history(loader)
    for count, then_taken in (2, 0), (1, 2), (0, 1), (1, 1), (len(expected) // 2, 2), (10**9, 1):
        skipped = min(count, len(expected) - done)
        assert loader.skip(count) == skipped
        if done := done + skipped:
            assert json.dumps(loader.state_dict()) == expected[done - 1][-1]
        assert list(islice(steps, then_taken)) == expected[done : done + then_taken]
        if (done := done + then_taken) > len(expected):
            return


def check_two_epochs(pipe, placement, **options):
    with (
        fl.Loader(pipe, workers=0, **options) as reference,
        fl.Loader(pipe, **placement, **options) as loader,
    ):
        for _ in range(2):
            check_skips(loader, list(history(reference)))
            assert loader.state_dict() == reference.state_dict()


@pytest.mark.parametrize("first", one_quick(range(0, 48, 6)))
def test_any_graph_skips_to_where_taking_leads(first):
    for seed in range(first, first + 6):
        case = (builder := Builder(seed, draws=True)).graph(1 + seed % 4)
        is_repeated = seed % 2 and not builder._may_be_empty(case)
        pipe = case.pipe.batch(2).repeat(2).skip(1).take(40) if is_repeated else case.pipe.take(60)
        check_two_epochs(
            pipe, {"workers": 0}, rank=seed % 3, world_size=1 + seed % 3, equal_steps=False
        )


@pytest.mark.parametrize("name", one_quick(list(PIPES)))
def test_workers_skip_the_same(name, service):
    check_two_epochs(PIPES[name](), {"address": service}, rank=1, world_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPES)
def test_a_client_of_a_shared_job_skips_alone(name, service):
    pipe = PIPES[name]()
    expected = [list(history(fl.Loader(pipe, workers=0, **rank))) for rank in ranks(2)]
    with clients(pipe, ranks(2), share=f"skip {name}", address=service) as (first, second):
        check_skips(second, expected[1])
        assert list(history(first)) == expected[0]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("has_workers", one_quick([False, True]))
def test_shards_skip_the_same(is_streamed, has_workers, service):
    samples = fl.source(range(150)).shuffle().sharding_filter(shards=4)
    pipe = (samples.filter(bool).skip(0).shuffle(5) if is_streamed else samples).batch(3).map(sum)
    placement = {"address": service} if has_workers else {"workers": 0}
    check_two_epochs(pipe, placement, rank=1, world_size=2, equal_steps=not is_streamed)


@pytest.mark.parametrize("size", [None, abs])
def test_it_goes_on_from_a_remixed_state(size):
    def loader(weight):
        inputs = {"a": fl.source(range(1, 9)).shuffle(), "b": fl.source(range(-9, 0))}
        mixed = fl.mix(inputs, {"a": weight, "b": 1}, "never", size)
        return fl.Loader(mixed.batch(3).take(40), workers=0)

    saver, reference, skipper = loader(1), loader(5), loader(5)
    saver.skip(7)
    for each in reference, skipper:
        each.load_state_dict(saver.state_dict(), remix=True)
    check_skips(skipper, list(history(reference)))
    assert skipper.state_dict() == reference.state_dict()


@pytest.mark.parametrize("shards", [None, 2])
def test_random_access_reads_nothing(shards):
    reads = []
    samples = fl.source(Counted(range(100), reads)).shuffle().repeat()
    samples = samples.sharding_filter(shards=shards) if shards else samples
    loader, steps = fl.Loader(samples.batch(4), workers=0), 1000 if shards else 10**12
    assert loader.skip(steps) == steps and not reads
    assert next(iter(loader)) == reads and loader.info.step == steps


def test_a_stream_is_read_once_and_nothing_after_the_split_is_done():
    reads, mapped = [], []
    pipe = fl.source(Counted(range(400), reads)).filter(lambda _: True).shuffle(50)
    loader = fl.Loader(pipe.map(lambda n: mapped.append(n) or n).batch(4), workers=0)
    assert loader.skip(30) + loader.skip(30) == 60 and not mapped
    assert [n for batch in loader for n in batch] == mapped
    assert len(mapped) == 160 and sorted(reads) == list(range(400))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_it_gets_past_a_step_that_has_raised(is_streamed):
    samples = fl.source(range(-3, 5))
    samples = samples.filter(lambda _: True) if is_streamed else samples
    loader = fl.Loader(samples.map(lambda n: 12 // n).batch(2), workers=0)
    with pytest.raises(fl.SampleError):
        list(loader)
    assert loader.skip(1) == 1 and list(loader) == [[12, 6], [4, 3]]


def test_bad_samples_before_the_split_count_as_usual():
    pipe = fl.source(range(-5, 5)).filter(lambda n: 1 / n != 0).batch(2)
    loader = fl.Loader(pipe, workers=0)
    with pytest.raises(fl.SampleError, match="sample 5"):
        loader.skip(4)
    assert loader.state_dict()["steps"] == 2
    loader = fl.Loader(pipe, workers=0, on_error="skip")
    loader.skip(4)
    assert list(loader) == [[4]] and [error.index for error in loader.errors] == [5]


@pytest.mark.parametrize("name", list(PIPES)[1:])
def test_the_last_of_set_epoch_a_load_and_skip_decides(name):
    reference, loader = (fl.Loader(PIPES[name](), workers=0) for _ in range(2))
    epochs = [list(history(reference)) for _ in range(3)]
    next(iter(loader))
    loader.set_epoch(2)
    loader.skip(3)
    loader.set_epoch(2)
    assert next(history(loader)) == epochs[2][3]
    loader.skip(3)
    loader.set_epoch(1)
    assert next(history(loader)) == epochs[1][0]
    loader.skip(3)
    loader.load_state_dict(json.loads(epochs[0][5][-1]))
    assert next(history(loader)) == epochs[0][6]


def test_a_wrong_count_or_a_closed_loader_is_refused():
    with fl.Loader(fl.source(range(9)), workers=0) as loader:
        for count in -1, 1.5, None:
            with pytest.raises(fl.ArgumentError, match="skip: steps"):
                loader.skip(count)
    with pytest.raises(fl.FeedlineError, match="closed"):
        loader.skip(1)
