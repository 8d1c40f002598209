import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import epoch_of, frozen

import feedline as fl

quick = settings(derandomize=True, deadline=None, max_examples=60)


class Counted(fl.Dataset):
    def __init__(self, length):
        self.length, self.reads = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return index


def loader_of(pipe, state=None, **options):
    loader = fl.Loader(pipe, workers=0, **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def batches(length=10, size=2):
    return fl.source(range(length)).shuffle().batch(size)


TAILS = [
    lambda pipe: pipe,
    lambda pipe: pipe.repeat(2),
    lambda pipe: pipe.skip(1).repeat().take(5),
    lambda pipe: pipe.take(2).repeat(2).skip(1).repeat(2),
]


@quick
@given(
    st.integers(1, 20),
    st.integers(1, 3),
    st.sampled_from(["keep", "drop", "pad", "rollover", None]),
    st.sampled_from(TAILS),
    st.integers(1, 3),
)
@pytest.mark.slow
def test_exact_from_every_step_without_reading_again(length, size, last, tail, world_size):
    dataset = Counted(length)
    pipe = dataset.shuffle().random_map(lambda x, rng: (x, rng.random()))
    pipe = pipe.batch(size, last=last).collate() if last else pipe
    # With fewer steps, a pass of `repeat` could be empty.
    pipe = tail(pipe) if length >= 2 * size * world_size else pipe
    ranks = {"rank": world_size - 1, "world_size": world_size}
    loader, first_rank = loader_of(pipe, **ranks), loader_of(pipe, rank=0, world_size=world_size)
    loader.set_epoch(1)
    first_rank.set_epoch(1)
    states, steps, rows = [loader.state_dict()], [], []
    for batch, _ in zip(loader, first_rank, strict=True):
        assert loader.state_dict() == first_rank.state_dict()
        states.append(loader.state_dict())
        steps.append((frozen(batch), frozen(loader.info)))
        rows.append(len(loader.info.index))
    following = epoch_of(loader)
    for done, state in enumerate(states):
        resumed, dataset.reads = loader_of(pipe, state, **ranks), 0
        assert epoch_of(resumed) == steps[done:]
        assert dataset.reads == sum(rows[done:])
    assert epoch_of(resumed) == following


@quick
@given(st.integers(1, 30), st.integers(1, 6), *[st.integers(1, 3)] * 4)
def test_goes_on_at_the_same_sample_on_another_layout(length, steps, size, world, size_2, world_2):
    loader = loader_of(batches(length, size), rank=0, world_size=world)
    steps = min(steps, len(loader))
    list(islice(loader, steps))
    rest = []
    for rank in range(world_2):
        resumed = loader_of(
            batches(length, size_2), loader.state_dict(), rank=rank, world_size=world_2
        )
        rest += [(resumed.info.step, rank, b) for b in resumed if not resumed.info.padding]
    expected = list(fl.source(range(length)).shuffle())[steps * size * world :]
    assert [x for *_, batch in sorted(rest) for x in batch] == expected


@pytest.mark.parametrize("tail", TAILS)
def test_an_endless_input(tail):
    pipe = tail(fl.source(range(5)).shuffle().repeat().batch(2))
    loader = loader_of(pipe)
    iterator = iter(loader)
    list(islice(iterator, 3))
    assert list(islice(loader_of(pipe, loader.state_dict()), 9)) == list(islice(iterator, 9))


@pytest.mark.parametrize("done", range(1, 8))
def test_the_state_is_equal_on_all_ranks_after_sharding_filter(done):
    pipe = fl.source(range(9)).shuffle().sharding_filter().batch(2).repeat().take(7)
    loaders = [loader_of(pipe, rank=rank, world_size=2) for rank in (0, 1)]
    for loader in loaders:
        list(islice(loader, done))
    state = loaders[0].state_dict()
    assert state == loaders[1].state_dict()
    for rank in (0, 1):
        whole = epoch_of(loader_of(pipe, rank=rank, world_size=2))
        assert epoch_of(loader_of(pipe, state, rank=rank, world_size=2)) == whole[done:]


@pytest.mark.parametrize(
    ("pipe", "options", "message"),
    [
        (batches(), {"seed": 1}, "seed 0, not 1"),
        (batches(11), {}, "length=10.*length=11"),
        (fl.source(range(10)).batch(2), {}, "shuffle.*batch"),
        (batches().take(4), {}, "nothing.*take"),
    ],
)
def test_another_seed_or_pipe_is_refused_unless_not_strict(pipe, options, message):
    saved, loader = loader_of(batches()), loader_of(pipe, **options)
    next(iter(saved))
    with pytest.raises(fl.StateError, match=message):
        loader.load_state_dict(saved.state_dict())
    loader.load_state_dict(saved.state_dict(), strict=False)
    assert next(iter(loader)) == list(loader_of(pipe, **options))[1]


@pytest.mark.parametrize(
    "pipe", [fl.source(range(8)).batch(2, last="rollover"), fl.source(range(8)).sharding_filter()]
)
def test_an_order_that_depends_on_the_layout_needs_the_same(pipe):
    with pytest.raises(fl.StateError, match="world size 1"):
        loader_of(pipe, loader_of(pipe).state_dict(), rank=0, world_size=2)


def test_what_is_no_intact_state_is_refused():
    loader = loader_of(batches())
    state = loader.state_dict()
    for wrong, message in ([], "not a"), (state | {"epoch": 1}, "changed"), ({"format": 9}, "9"):
        with pytest.raises(fl.StateError, match=message):
            loader.load_state_dict(wrong)


class TestEpochs:
    @pytest.fixture
    def epochs(self):
        loader = loader_of(batches())
        return [list(loader) for _ in range(3)]

    def test_an_untouched_iterator_moves_nothing(self, epochs):
        loader = loader_of(batches())
        early = iter(loader)
        assert list(loader) == epochs[0]
        assert list(early) == epochs[1]

    def test_an_unfinished_iterator_is_cancelled_by_the_next(self, epochs):
        loader = loader_of(batches())
        unfinished = iter(loader)
        next(unfinished)
        assert list(loader) == epochs[1]
        with pytest.raises(fl.FeedlineError, match="later iterator"):
            next(unfinished)

    def test_set_epoch_chooses_the_next_one(self, epochs):
        loader = loader_of(batches())
        iterator = iter(loader)
        next(iterator)
        loader.set_epoch(2)
        assert list(iterator) == epochs[0][1:]
        assert list(loader) == epochs[2]
        loader.set_epoch(0)
        assert list(loader) == epochs[0]

    def test_setting_a_loaded_epoch_keeps_its_position(self, epochs):
        loader = loader_of(batches())
        next(iter(loader))
        for epoch, expected in (0, epochs[0][1:]), (1, epochs[1]):
            resumed = loader_of(batches(), loader.state_dict())
            resumed.set_epoch(epoch)
            assert list(resumed) == expected

    def test_a_state_after_the_loop_resumes_with_the_next_epoch(self, epochs):
        with loader_of(batches()) as loader:
            list(loader)
        assert list(loader_of(batches(), loader.state_dict())) == epochs[1]
