"""States from the end of an epoch, where steps are evened and bad samples may come last."""

import pytest

import feedline as fl

BAD = [7, 38, 46, 48]


def read(n):
    if n in BAD:
        raise ValueError("damaged")
    return n


def loader_of(pipe, rank=0, world_size=3, workers=0):
    options = {"on_error": "skip", "max_errors": len(BAD), "workers": workers}
    return fl.Loader(pipe, rank=rank, world_size=world_size, **options)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("world_size", [3, 1])
def test_each_bad_sample_counts_once(world_size, workers):
    pipe = fl.source(range(53)).map(read).filter(lambda _: True).batch(4)
    with loader_of(pipe, workers=workers) as loader:
        steps = [(loader.state_dict(), [bad.index for bad in loader.errors]) for _ in loader]
    assert [listed for _, listed in steps[-2:]] == [[7, 38], BAD]
    with loader_of(pipe, 0, world_size, workers) as resumed:
        resumed.load_state_dict(steps[-2][0])
        list(resumed)
        assert [bad.index for bad in resumed.errors] == [46, 48]


def test_a_remix_within_a_divided_list_is_refused():
    lists = fl.source(range(13)).bucket_by_length(lambda _: 0, [1], [4, 4])
    state = next(loader.state_dict() for loader in [loader_of(lists)] for _ in loader)
    with pytest.raises(fl.StateError, match="another step"):
        loader_of(lists.map(sorted)).load_state_dict(state, remix=True)


@pytest.mark.parametrize("before", [lambda pipe: pipe, lambda pipe: pipe.skip(0).shuffle(1)])
def test_a_buffer_whose_input_ends_in_a_bad_sample_resumes_at_every_step(before):
    pipe = before(fl.source(range(39)).filter(bool)).map(read).batch_by_size(lambda _: 1, 3)
    loader = loader_of(pipe, world_size=1)
    batches, states = zip(*[(batch, loader.state_dict()) for batch in loader], strict=True)
    for done, state in enumerate(states, 1):
        loader.load_state_dict(state)
        assert tuple(loader) == batches[done:]
