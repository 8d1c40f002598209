"""Each bad sample is listed once, at the same step, and counts so against `max_errors`."""

import secrets
from itertools import islice

import pytest
from marks import one_quick
from random_graphs import Builder, digest
from real_processes import kill_coordinator
from support import through_json

import feedline as fl


def failing(is_bad):
    def check(n):
        if is_bad(n):
            raise ValueError(f"no {n}")
        return n

    return check


def skipping(pipe, **options):
    return fl.Loader(pipe, **{"workers": 0, "on_error": "skip", **options})


def history(loader, events=None):
    """Each step and the end, with the bad samples that are new there."""
    steps, listed = [], 0

    def note(outcome):
        nonlocal listed
        steps.append((outcome, [(bad.index, bad.stage) for bad in loader.errors[listed:]]))
        listed = len(loader.errors)

    try:
        for batch in loader:
            note(batch)
            (events or {}).get(len(steps), lambda: None)()
        note("end")
    except fl.SampleError:
        note("error")
    return steps


def check_resumes(pipe, **options):
    saver, loader = skipping(pipe, **options), skipping(pipe, **options)
    states, steps = [], history(loader)
    history(saver, {n: lambda: states.append(through_json(saver)) for n in range(len(steps))})
    every = len(states) // 12 + 1
    for done, state in enumerate(states, 1):
        if done % every == 0 or done > len(states) - 3:
            loader.load_state_dict(state)
            assert history(loader) == steps[done:]
    return steps


@fl.functional_datapipe("handed_on")
class PassedOn:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


BAD = [*range(3, 130, 7), 130, 131]
CHECKED = fl.source(range(132)).map(failing(BAD.__contains__))
STREAM = CHECKED.filter(lambda _: True)
PIPES = {
    "a stage after a buffer": STREAM.shuffle(9).filter(lambda _: True).batch(4),
    "a long expansion after a buffer": STREAM.shuffle(3).flat_map(lambda n: [n] * 5).batch(7),
    "a buffer that drains": STREAM.shuffle(40).batch(1),
    "a short last step": STREAM.batch(16),
    "inner batches": CHECKED.batch(5).unbatch().batch(3),
    "shuffled batches": CHECKED.batch(5).shuffle(),
    "map_each": STREAM.batch(4).shuffle(2).map_each(abs).filter(bool).unbatch().batch(2),
    "a user's operation": STREAM.handed_on().shuffle(20).batch(1),
}


@pytest.mark.parametrize("name", PIPES)
def test_a_resume_lists_what_the_unbroken_run_lists_from_there(name):
    steps = check_resumes(PIPES[name])
    assert sorted(index for _, errors in steps for index, _ in errors) == BAD


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPES)
def test_workers_list_each_at_the_same_step(name, service):
    with skipping(PIPES[name], workers=None, address=service) as loader:
        assert history(loader) == history(skipping(PIPES[name]))


@pytest.mark.parametrize("seed", one_quick(range(12)))
def test_random_graphs_list_the_same_after_a_resume(seed):
    builder = Builder(seed, without=["sharding_filter", "zip", "fork", "demux"])
    case = builder.graph(2)
    case = case._replace(pipe=case.pipe.map(failing(lambda x: digest(x) % 5 == 0)))
    for name in builder.rng.choices(["filter", "flat_map", "shuffle", "mux", "pack"], k=3):
        case = getattr(builder, f"op_{name}")(case)
    check_resumes(case.pipe.batch(3), max_errors=None)


def documents():
    good = fl.source(range(4000)).map(failing(lambda n: n % 50 == 7)).filter(lambda _: True)
    return good.shuffle(2000).batch_by_size(lambda n: 1 + n % 9, 100, buffer_size=100)


@pytest.mark.slow
@pytest.mark.parametrize("max_errors", [80, 70])
def test_a_crash_changes_neither_the_list_nor_the_step_that_raises(max_errors):
    expected = history(skipping(documents(), max_errors=max_errors))
    assert sum(len(errors) for _, errors in expected) == min(max_errors + 1, 80)
    with skipping(documents(), workers=2, max_errors=max_errors, prefetch=2) as loader:
        assert history(loader, {40: lambda: kill_coordinator(loader)}) == expected


@pytest.mark.slow
def test_a_client_gets_no_repeats_from_one_that_resumed(service):
    pipe, alone = documents(), skipping(documents())
    list(islice(alone, 40))
    options = {"workers": None, "address": service, "share": secrets.token_hex(4)}
    with skipping(pipe, **options) as resumed, skipping(pipe, **options) as fresh:
        resumed.load_state_dict(alone.state_dict())
        expected = history(skipping(pipe))
        assert history(resumed) == expected[40:]
        assert history(fresh) == expected


@pytest.mark.parametrize("pipe", [STREAM.batch(4), CHECKED.batch(4)], ids=["streamed", "indexed"])
def test_a_resume_raises_at_the_same_step(pipe):
    assert check_resumes(pipe, max_errors=12)[-1][0] == "error"


def test_ranks_save_the_same_state_whatever_their_own_bad_samples():
    ranks = [skipping(CHECKED.batch(4), rank=rank, world_size=2) for rank in range(2)]
    assert all(ranks[0].state_dict() == ranks[1].state_dict() for _ in zip(*ranks, strict=True))


def test_branches_count_a_bad_sample_once():
    even, odd = CHECKED.demux(2, lambda n: n % 2)
    loader = skipping(even.mux(odd, longest=True), max_errors=len(BAD))
    assert len(list(loader)) == 132 - len(BAD)
    assert sorted(bad.index for bad in loader.errors) == BAD


def test_none_allows_any_number():
    loader = skipping(fl.source(range(400)).map(failing(lambda n: n % 2)), max_errors=None)
    assert (len(list(loader)), len(loader.errors)) == (200, 200)


@pytest.mark.parametrize(
    "finish",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.batch(8),
        lambda pipe: pipe.batch(2).batch(5),
        lambda pipe: pipe.filter(bool).batch(8),
        lambda pipe: pipe.batch(10).unbatch().batch(8),
    ],
)
def test_a_fraction_is_of_the_epochs_samples(finish):
    bad = {*range(1, 58, 2)}
    pipe = finish(fl.source(range(100)).map(failing(bad.__contains__)))
    assert history(skipping(pipe, max_errors=0.29))[-1][0] == "end"
    with pytest.raises(fl.SampleError, match=r"29 bad samples .* max_errors=0\.28"):
        list(skipping(pipe, max_errors=0.28))


def test_each_rank_judges_its_own_share():
    pipe = fl.source(range(200)).map(failing(lambda n: n % 10 == 0)).batch(10)
    for rank in range(2):
        ends = [
            history(skipping(pipe, rank=rank, world_size=2, max_errors=limit))[-1][0]
            for limit in (0.1, 0.09)
        ]
        assert ends == ["end", "error"]


@pytest.mark.parametrize(
    "finish",
    [
        lambda pipe: pipe.batch(10),
        lambda pipe: pipe.shuffle(1500).batch_by_size(lambda _: 1, 100),
        lambda pipe: pipe.map(lambda n: [n]).pack(500),
    ],
)
def test_without_a_length_a_fraction_is_of_the_samples_so_far(finish):
    pipe = finish(fl.source(lambda: range(2000)).map(failing(lambda n: n % 10 == 0)))
    assert history(skipping(pipe, max_errors=0.1))[-1][0] == "end"
    loader = skipping(pipe, max_errors=0.05)
    assert history(loader)[-1][0] == "error" and 20 <= len(loader.errors) <= 22


@pytest.mark.parametrize("max_errors", [5, 0.5])
def test_an_endless_run_of_bad_samples_raises(max_errors):
    broken = fl.source(lambda: iter(int, 1)).map(failing(lambda _: True))
    with pytest.raises(fl.SampleError, match=f"max_errors={max_errors}"):
        list(skipping(broken.shuffle(4).filter(bool).batch(2), max_errors=max_errors))


@pytest.mark.parametrize("max_errors", [-1, 1.5, float("nan"), True, "1%"])
def test_a_wrong_limit_is_refused(max_errors):
    with pytest.raises(fl.ArgumentError, match="a fraction"):
        skipping(CHECKED, max_errors=max_errors)
