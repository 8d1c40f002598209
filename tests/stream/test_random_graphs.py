"""Properties of random graphs. FEEDLINE_TEST_SEEDS=first:stop tries other seeds."""

import json
import os
import tracemalloc
from itertools import chain, islice

import pytest
from marks import one_quick
from random_graphs import OPERATIONS, Builder, counting, outline
from sharing import clients, history, in_turn, ranks, unshared
from support import epoch_of, through_json

import feedline as fl
from feedline.coordinator.lane import BUDGET_BYTES
from feedline.graph.contexts import Settings
from feedline.graph.graph import Graph
from feedline.ops import replayed
from feedline.plan.plan import Plan

SEEDS = range(*map(int, os.environ.get("FEEDLINE_TEST_SEEDS", "0:80").split(":")))
INDEXED = {"batch", "collate", "concat", "zip", "mux", "mix", "take", "skip", "repeat"}
INDEXED |= {"shuffle", "select", "sample", "map", "random_map", "decode"}
KEEPING = INDEXED - {"collate", "map", "random_map", "decode"}
KEEPING |= {"filter", "unbatch", "cache", "demux", "named_mix", "sharding_filter"}
KEEPING |= {"bucket_by_length", "batch_by_size", "random_split"}


@pytest.fixture(autouse=True, params=["one way", pytest.param("the other", marks=pytest.mark.slow)])
def optimizer_switch(request, monkeypatch):
    """The optimizer is on for half of the seeds, and among the slow tests for the other half."""
    params = request.node.callspec.params
    # By the count of its set bits, since most tests take only every second or fourth seed.
    is_odd = params.get("seed", params.get("first", 0)).bit_count() % 2 == 1
    is_on = is_odd != (request.param == "one way")
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", str(int(is_on)))


def built(seed, **options):
    """A case, whether the loader's elements are batches of the model's, and its builder."""
    builder = Builder(seed, **options)
    case = builder.graph(builder.number(1, 6))
    plan = Plan.of(Graph(case.pipe._node), Settings(world_size=2))
    if plan.evens_last_steps and plan.stream is plan.graph.output:  # its last lists are divided
        return case.then(case.pipe, chain.from_iterable), True, builder
    is_batched = builder.flag() or plan.batch is not None or plan.evens_last_steps
    return case._replace(pipe=case.pipe.batch(3)) if is_batched else case, is_batched, builder


def ranks_of(pipe, world_size):
    return [fl.Loader(pipe, workers=0, **each) for each in ranks(world_size, equal_steps=False)]


def samples_of(loaders, is_batched, steps=None):
    """The rest of the epoch without filler, step by step and rank by rank."""
    samples = []
    for step in islice(zip(*loaders, strict=True), steps):
        for loader, value in zip(loaders, step, strict=True):
            if not loader.info.padding:
                samples += value if is_batched else [value]
    return samples


def test_the_graphs_use_every_operation():
    built_in = {
        name
        for name, method in fl.Pipe.functions.items()
        if "dataframe" not in name and "register_datapipe" not in method.__qualname__
    }
    used = set().union(*(built(seed)[2].used for seed in range(80)))
    # The builder's `decode` begins with `read_files`.
    assert used == set(OPERATIONS) >= built_in - {"routed_decode", "read_files"}


@pytest.mark.parametrize("seed", [*SEEDS[:39], *one_quick(SEEDS[39:] or SEEDS[:1])])
def test_a_graph_gives_what_plain_python_gives(seed):
    case, is_batched, _ = built(seed)
    for world_size in (1, 2 + seed % 2):
        loaders = ranks_of(case.pipe, world_size)
        for _ in range(2):
            if case.is_sharded:
                for rank, loader in enumerate(loaders):
                    assert samples_of([loader], is_batched) == case.model(rank, world_size)
            else:
                assert samples_of(loaders, is_batched) == case.model(0, 1)
    if case.pipe._size() is not None and case.model(0, 1):
        assert len(case.pipe) == sum(1 for _ in case.pipe)


@pytest.mark.parametrize("seed", one_quick(SEEDS[::4]))
def test_batches_and_states_are_the_same_without_the_optimizer(seed, monkeypatch):
    pipe, histories = built(seed, draws=True)[0].pipe, []
    for _ in range(2):
        with ranks_of(pipe, 1 + seed % 3)[-1] as loader:
            histories.append(list(history(loader)))
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", str(1 - int(os.environ["FEEDLINE_OPTIMIZE"])))
    assert histories[0] == histories[1]


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_shuffle_that_moves_to_the_sources_keeps_the_elements(seed):
    names = {"map", "filter", "flat_map", "interleave", "concat", "repeat", "batch"}
    names |= {"take", "skip", "zip", "groupby", "cache", "random_split"}
    builder = Builder(seed, without=set(OPERATIONS) - names)
    case = builder.graph(builder.number(1, 5))
    loader = fl.Loader(case.pipe.shuffle(7), workers=0, seed=seed)
    assert sorted(loader, key=repr) == sorted(case.model(0, 1), key=repr)


def numbers_in(value):
    return set().union(*map(numbers_in, value)) if isinstance(value, list | tuple) else {value}


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_origins_name_the_samples_in_each_step(seed):
    """A sample is its index plus a multiple of 1,000, and these operations leave it as it is."""
    case, _, _ = built(seed, without=set(OPERATIONS) - KEEPING)
    loader = fl.Loader(case.pipe, workers=0, rank=seed % 3, world_size=3, equal_steps=False)
    for value in loader:
        told = {origin.index for row in loader.info.origins for origin in row}
        assert told == {number % 1000 for number in numbers_in(value)}


def check_workers(pipe, service, **options):
    with (
        fl.Loader(pipe, workers=0, **options) as reference,
        fl.Loader(pipe, address=service, **options) as loader,
    ):
        first, states = [], []
        for batch in reference:
            first.append((batch, reference.info.origins))
            states.append(through_json(reference))
        assert [((batch, loader.info.origins), through_json(loader)) for batch in loader] == list(
            zip(first, states, strict=True)
        )
        assert epoch_of(loader) == epoch_of(reference)
        for step in range(0, len(first), len(first) // 8 + 1):
            loader.load_state_dict(states[step])
            resumed = [(batch, loader.info.origins) for batch in islice(loader, 12)]
            assert resumed == first[step + 1 : step + 13]


@pytest.mark.parametrize("seed", SEEDS[::16])
@pytest.mark.slow
def test_workers_give_and_resume_the_same(seed, service):
    world_size = 1 + seed % 3
    pipe = built(seed, draws=True)[0].pipe
    check_workers(pipe, service, **ranks(world_size, seed=seed, equal_steps=False)[-1])


@pytest.mark.parametrize("first", one_quick(SEEDS[::20]))
@pytest.mark.slow
def test_workers_give_the_same_for_many_graphs_in_one_job(first, service):
    pipes = [built(seed, draws=seed % 2 == 1)[0].pipe for seed in range(first, first + 20)]
    check_workers(fl.Pipe.concat(*pipes).batch(16), service)


def check_shared(pipe, service, seed, is_sharded):
    """Two epochs on one world size, then resumes on another, all as clients of one job."""
    before, after = (2, 2) if is_sharded else [(1, 2), (3, 1), (2, 3)][seed % 3]
    savers, resumers = (ranks(size, seed=seed, equal_steps=False) for size in (before, after))
    each = [*savers, savers[0], *resumers]
    with clients(pipe, each, share=f"graph {seed}", address=service) as loaders:
        # They all join first, since a graph's record of its reads is part of its fingerprint.
        assert all(loader._executor.is_shared for loader in loaders)
        epochs = [in_turn(loaders[: before + 1]) for _ in range(2)]
        assert epochs == unshared(pipe, each[: before + 1], 2)
        for rank, loader in enumerate(loaders[-after:]):
            saved = epochs[1][rank if is_sharded else 0]
            with fl.Loader(pipe, workers=0, **resumers[rank]) as reference:
                for *_, state in saved[:: len(saved) // 3 + 1]:
                    loader.load_state_dict(json.loads(state))
                    reference.load_state_dict(json.loads(state))
                    assert list(history(loader)) == list(history(reference))


@pytest.mark.parametrize("seed", one_quick(SEEDS[::5]))
def test_a_shared_job_gives_and_resumes_the_same(seed, service):
    case = built(seed, draws=True)[0]
    check_shared(case.pipe, service, seed, case.is_sharded)


@pytest.mark.slow
@pytest.mark.parametrize("first", SEEDS[::20])
def test_a_shared_job_gives_the_same_for_many_graphs_in_one(first, service):
    seeds = range(first, first + 20)
    pipes = [
        built(seed, draws=seed % 2 == 1, without=["sharding_filter"])[0].pipe for seed in seeds
    ]
    check_shared(fl.Pipe.concat(*pipes).batch(16), service, first + 2, False)


@pytest.mark.parametrize("seed", SEEDS[1::3])
def test_a_graph_resumes_at_every_step_on_another_world_size(seed):
    case, is_batched, _ = built(seed, draws=True)
    if is_batched:  # global draws after the split depend on how steps are shared out
        case, is_batched, _ = built(seed)
    before, after = (2, 2) if case.is_sharded else [(1, 2), (3, 1), (2, 3)][seed % 3]
    savers, loaders = ranks_of(case.pipe, before), ranks_of(case.pipe, after)
    if case.is_sharded:
        savers, loaders = savers[1:], loaders[1:]
    expected, done = samples_of(loaders, is_batched), 0
    for step in zip(*savers, strict=True):
        real = [value for s, value in zip(savers, step, strict=True) if not s.info.padding]
        done += sum(map(len, real)) if is_batched else len(real)
        state = through_json(savers[0])
        assert all(saver.state_dict() == state for saver in savers)
        for loader in loaders:
            loader.load_state_dict(state)
        steps = None if done % 32 == 0 else 2
        resumed = samples_of(loaders, is_batched, steps)
        assert resumed == expected[done : steps and done + max(len(resumed), steps)]
    assert done == len(expected)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_random_access_reads_nothing_again(seed):
    case, _, builder = built(
        seed, without=[n for n in (*OPERATIONS, "iterable") if n not in INDEXED]
    )
    pipe = case.pipe.batch(2)
    saver, loader = ranks_of(pipe, 1) + ranks_of(pipe, 1)
    builder.reads.clear()
    marks = [(through_json(saver), len(builder.reads)) for _ in saver]
    reads = builder.reads.copy()
    for state, count in marks[:: len(marks) // 3 + 1]:
        builder.reads.clear()
        loader.load_state_dict(state)
        list(loader)
        assert builder.reads == reads[count:]


def check_against_model(case, seed, service):
    """With and without workers, and from states that either of them saved."""
    pipe, expected = case.pipe.batch(4), case.model(0, 1)
    assert len(expected) > 8
    with fl.Loader(pipe, workers=0) as alone, fl.Loader(pipe, address=service) as served:
        batches, states = zip(*[(batch, through_json(alone)) for batch in alone], strict=True)
        assert [sample for batch in batches for sample in batch] == expected
        assert [(batch, through_json(served)) for batch in served] == list(
            zip(batches, states, strict=True)
        )
        for loader, step in (alone, seed % len(states)), (served, len(states) * 2 // 3):
            loader.load_state_dict(states[step])
            assert tuple(loader) == batches[step + 1 :]
    return states


@pytest.mark.parametrize("seed", one_quick(SEEDS[::27]))
@pytest.mark.parametrize("how", ["mix", "mux", "concat"])
@pytest.mark.slow
def test_a_wide_graph_gives_what_plain_python_gives(how, seed, service):
    case = Builder(f"{how} {seed}", without=["sharding_filter"]).wide(how)
    assert len(Plan.of(Graph(case.pipe._node), Settings()).stages) >= 24
    check_against_model(case, seed, service)


@pytest.mark.parametrize("seed", one_quick(SEEDS[::27]))
@pytest.mark.slow
def test_a_deep_graph_gives_what_plain_python_gives(seed, service):
    case = Builder(seed, without=["sharding_filter"]).deep()
    nodes = len(Graph(case.pipe._node).nodes)
    assert nodes > 100
    states = check_against_model(case, seed, service)
    assert max(len(json.dumps(state)) for state in states) < 1000 * nodes


@pytest.mark.timeout(60)
@pytest.mark.parametrize("seed", one_quick(SEEDS[::20]))
@pytest.mark.parametrize("has_custom_operation", [False, True])
@pytest.mark.slow
def test_an_endless_input_may_dry_up_after_what_is_taken(
    has_custom_operation, seed, service, monkeypatch
):
    monkeypatch.setattr(replayed, "_LEAST_PATIENCE_SECONDS", 0.02)
    check_against_model(Builder(seed).drying(has_custom_operation), seed, service)


def check_memory(case, bound, **placement):
    """Over an epoch, and a resume late in it. It counts this process and shared memory."""
    expected = case.model(0, 1)
    tracemalloc.start()
    try:
        # The bound allows several steps of any size, so they must be small beside it.
        with fl.Loader(case.pipe.batch(10), **placement) as loader:
            samples, states = [], []
            for batch in loader:
                samples += batch
                states.append(through_json(loader))
            assert samples == expected
            loader.load_state_dict(states[-3])
            assert samples_of([loader], True) == expected[10 * (len(states) - 2) :]
            used = tracemalloc.get_traced_memory()[1]
            if "address" in placement:
                # Slots never shrink, so this is their peak too.
                used += 512 * os.fstat(int(loader._executor.slots.locator.split(":")[2])).st_blocks
    finally:
        tracemalloc.stop()
    assert used < bound


@pytest.mark.parametrize("seed", one_quick(SEEDS[::54]))
@pytest.mark.parametrize("has_workers", [False, True])
@pytest.mark.slow
def test_memory_stays_bounded_when_elements_grow_suddenly(has_workers, seed, service):
    # The large ones weigh 600 MB together. A shuffle of batches may hold 60 MB of them.
    case = Builder(seed, without=OPERATIONS[1:]).uneven(tiny=3000, large=2000, size=300_000)
    if has_workers:
        check_memory(case, 3 * BUDGET_BYTES, address=service)
    else:
        check_memory(case, 2 * BUDGET_BYTES, workers=0)


@pytest.mark.parametrize("how", one_quick(["mux", "mix", "concat"]))
@pytest.mark.slow
def test_the_inputs_of_a_wide_graph_share_one_memory_bound(how, service):
    # They weigh 512 MB together, and each would fit in a budget of its own.
    builder = Builder(0)
    inputs = [builder.swollen(counting(20, 1000 * n), 0, 400_000) for n in range(64)]
    case = builder.joined(inputs, how).map(outline)
    case = case.then(case.pipe.take(1280), lambda xs: xs[:1280])
    check_memory(case, 3 * BUDGET_BYTES, address=service)
