"""`load_state_dict(state, remix=True)`: other weights and more inputs, with nothing lost."""

import json
from collections import Counter, deque
from itertools import count, islice

import numpy as np
import pytest
from marks import one_quick
from random_graphs import OPERATIONS, Builder, Case, Counted
from sharing import clients, ranks
from support import through_json

import feedline as fl
from feedline.graph.graph import Graph

FIRST = {"code": 1, "web": 3}
# New names come before, between and after the old ones.
SECOND = {"art": 2, "code": 3, "web": 1}
THIRD = {"art": 1, "code": 0, "math": 2, "web": 1, "zines": 1}
BASES = {name: 10_000 * n for n, name in enumerate(THIRD, 1)}


def corpus(name, streamed=False):
    pipe = fl.source(range(BASES[name], BASES[name] + 400))
    return pipe.filter(bool) if streamed else pipe


def mix(weights, streamed=False, size=None, stop="never", make=corpus):
    names = weights if isinstance(weights, dict) else weights[-1][1]
    return fl.mix({name: make(name, streamed) for name in names}, weights, stop, size)


def mixed_so_far(loader):
    return sum(each.elements for each in loader.stats().inputs.values())


def length(number):
    return 2 + number % 7


# Each as a pipe, and as plain Python that takes from its input no sooner than it must.
def buffered(xs, size):
    held = deque(islice(xs, size))
    for x in xs:
        held.append(x)
        yield held.popleft()


def packed(xs):
    tokens = []
    while True:
        while len(tokens) < 16:
            tokens += [x := next(xs)] * length(x)
        yield tokens[:16]
        del tokens[:16]


def document(number):
    return np.full(length(number), number)


LAZY = {
    "nothing": (lambda p: p, iter),
    "filter": (lambda p: p.filter(lambda x: x % 5 == 0), lambda xs: (x for x in xs if x % 5 == 0)),
    "flat_map": (
        lambda p: p.flat_map(lambda x: [x] * (x % 4)),
        lambda xs: (x for x in xs for _ in range(x % 4)),
    ),
    "pack": (lambda p: p.map(document).pack(16).map(lambda r: r["tokens"].tolist()), packed),
    "buffer": (lambda p: p.shuffle(30).map(int), lambda xs: buffered(xs, 30)),
    "skip and batch": (
        lambda p: p.skip(5).batch(2),
        lambda xs: zip(*[islice(xs, 5, None)] * 2, strict=True),
    ),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", LAZY)
def test_the_weights_change_at_the_last_element_that_the_steps_needed(name, streamed):
    after, model = LAZY[name]
    old = fl.Loader(after(mix(FIRST, streamed)).batch(3), workers=0)
    new = fl.Loader(after(mix(SECOND, streamed)).batch(3), workers=0)
    taken = count()
    plain = model(x for x, _ in zip(mix(FIRST), taken, strict=False))
    batches = []
    for batch in islice(old, 14):
        batches.append(batch)
        assert len(list(islice(plain, 3))) == 3
    switch = next(taken)
    assert mixed_so_far(old) == switch
    new.load_state_dict(through_json(old), remix=True)
    planned = after(mix([(0, FIRST), (switch, SECOND)], streamed)).batch(3)
    assert batches + list(islice(new, 30)) == list(planned.take(44))


@pytest.mark.parametrize("seed", [*range(6), *one_quick(range(6, 80))])
@pytest.mark.slow
def test_a_random_graph_after_the_mix_goes_on_as_if_a_schedule_had_said_so(seed):
    def graph(weights):
        builder = Builder(seed, without=["sharding_filter", "repeat", "named_mix", "zip", "fork"])
        pipe = mix(weights, streamed=seed % 2).take(150)
        case = Case(pipe, lambda *_: list(mix(weights).take(150)))
        for name in builder.rng.choices([n for n in OPERATIONS if n in builder._names], k=4):
            case = getattr(builder, f"op_{name}")(case) or case
        return case._replace(pipe=case.pipe.batch(3))

    old, new = (fl.Loader(graph(weights).pipe, workers=0) for weights in (FIRST, SECOND))
    done = []
    for step, batch in enumerate(old):
        done += batch
        if step not in (0, 3, 11, 12, 30):
            continue
        if not old.stats().inputs:
            assert Graph(graph(FIRST).pipe._node).rereaders
            with pytest.raises(fl.StateError, match="can't change this mix"):
                new.load_state_dict(through_json(old), remix=True)
            return
        new.load_state_dict(through_json(old), remix=True)
        switch = mixed_so_far(old)
        model = graph([(0, FIRST), (switch, SECOND)] if switch else SECOND).model(0, 1)
        assert done + [x for batch in new for x in batch] == model


def shuffled(name, streamed):
    return corpus(name, streamed).shuffle(25).map(document)


def pretraining(weights, streamed, size, shards=None):
    mixed = mix(weights, streamed, size, make=shuffled)
    mixed = mixed.sharding_filter(shards=shards) if shards else mixed
    mixed = mixed.take(328 // (shards or 1))
    return mixed.shuffle(20) if streamed else mixed


def run(pipe, world_size, state, steps, **options):
    """The samples of some steps on all ranks, and the merged state after them."""
    with clients(pipe, ranks(world_size, equal_steps=False), **options) as loaders:
        samples = []
        for loader in loaders:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)), remix=True)
            for batch in islice(loader, steps):
                samples += batch[: len(batch) - loader.info.padding]
        return samples, fl.merge_states([through_json(loader) for loader in loaders])


def three_runs(build, **options):
    samples, state, states = [], None, []
    for weights, world_size, steps in (FIRST, 2, 7), (SECOND, 4, 2), (SECOND, 1, 5), (THIRD, 2, 99):
        more, state = run(build(weights), world_size, state, steps, **options)
        samples, states = samples + more, [*states, state]
    return samples, states


KINDS = [(True, len), (False, None), (True, None)]


@pytest.mark.parametrize("shards", [None, 4])
@pytest.mark.parametrize("kind", one_quick(KINDS))
@pytest.mark.slow
def test_over_several_remixes_and_world_sizes_nothing_is_repeated_or_lost(kind, shards):
    streamed, size = kind

    def build(weights):
        return pretraining(weights, streamed, size, shards).pack(4, last="drop").batch(4)

    def whole(weights):
        return pretraining(weights, streamed, size, shards).map(lambda d: int(d[0])).batch(3)

    documents, _ = three_runs(whole, workers=0)
    assert len(documents) == len(set(documents)) == 328
    for name in THIRD:
        own = {n for n in documents if n // 10_000 * 10_000 == BASES[name]}
        alone = mix({name: 1}, streamed, size, make=shuffled).map(lambda d: int(d[0]))
        order = list((alone.sharding_filter(shards=shards) if shards else alone).take(400))
        for shard in range(shards or 1):
            is_taken = [n in own for n in order[shard :: shards or 1]]
            assert is_taken[0] and is_taken == sorted(is_taken, reverse=True)

    rows, _ = three_runs(build, workers=0)
    tokens = Counter(token for row in rows for token in row["tokens"].tolist())
    assert all(seen <= length(n) for n, seen in tokens.items())
    # Each shard drops its last, incomplete row.
    assert sum(length(n) - seen for n, seen in tokens.items()) < 4 * (shards or 1)


@pytest.mark.parametrize("shards", one_quick([None, 4]))
@pytest.mark.parametrize("kind", one_quick(KINDS))
@pytest.mark.slow
def test_a_shared_job_remixes_as_one_process_does(kind, shards, service):
    def build(weights):
        rows = pretraining(weights, *kind, shards)
        return (rows.pack(4).map(lambda row: row["tokens"]) if kind[0] else rows).map(list).batch(4)

    assert three_runs(build, share="remix", address=service) == three_runs(build, workers=0)


@pytest.mark.parametrize("kind", one_quick([*KINDS, (False, len)]))
@pytest.mark.slow
def test_states_after_a_remix_load_as_usual_and_the_next_epoch_starts_afresh(kind):
    def loader(weights):
        rows = mix(weights, *kind, make=shuffled).shuffle(30).pack(9)
        return fl.Loader(rows.map(lambda row: row["tokens"].tolist()).batch(2).take(50), workers=0)

    old, new, again = loader(FIRST), loader(THIRD), loader(THIRD)
    assert len(list(islice(old, 20))) == 20
    new.load_state_dict(through_json(old), remix=True)
    first = through_json(new)
    steps = [(batch, through_json(new)) for batch in new]
    for done, state in list(enumerate([first, *(state for _, state in steps)]))[::3]:
        again.load_state_dict(state)
        assert [(batch, through_json(again)) for batch in again] == steps[done:]
    (fresh := loader(THIRD)).set_epoch(1)
    assert list(new) == list(fresh)


def test_new_shares_by_size_count_from_the_remix_and_a_schedule_keeps_its_amounts():
    old = fl.Loader(mix(FIRST, size=length), workers=0)
    amount = sum(map(length, islice(old, 100)))
    new = fl.Loader(mix([(0, SECOND), (amount + 600, THIRD)], size=length), workers=0)
    new.load_state_dict(through_json(old), remix=True)
    given, names = Counter(), {base: name for name, base in BASES.items()}
    for number in new:
        if given.total() >= 600:
            break
        given[names[number // 10_000 * 10_000]] += length(number)
        assert all(abs(given[n] - given.total() * SECOND[n] / 6) <= 8 for n in SECOND)
    assert given.keys() == SECOND.keys()


@pytest.mark.parametrize("streamed", [False, True])
def test_an_inner_mix_changes_while_the_outer_one_gains_an_input(streamed):
    def loader(inner, outer):
        inputs = {"text": mix(inner, streamed)} | {n: corpus(n) for n in outer.keys() - {"text"}}
        return fl.Loader(fl.mix(inputs, outer, "never").skip(0).shuffle(10).batch(5), workers=0)

    old, new = (
        loader(FIRST, {"text": 1, "zines": 1}),
        loader(SECOND, {"math": 1, "text": 2, "zines": 1}),
    )
    samples = [x for batch in islice(old, 20) for x in batch]
    new.load_state_dict(through_json(old), remix=True)
    samples += [x for batch in islice(new, 60) for x in batch]
    assert len(set(samples)) == len(samples)
    for base in BASES.values():
        assert set(range(base, base + 15)) <= set(samples)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
def test_a_late_remix_reads_and_saves_no_more_than_an_early_one(streamed):
    reads = []

    def counted(name, streamed):
        pipe = fl.source(Counted(range(BASES[name], BASES[name] + 8), reads))
        return pipe.filter(bool) if streamed else pipe

    def cost(steps):
        old, new = (
            fl.Loader(mix(weights, streamed, make=counted).batch(32), workers=0)
            for weights in (FIRST, SECOND)
        )
        deque(islice(old, steps), 0)
        reads.clear()
        new.load_state_dict(old.state_dict(), remix=True)
        next(iter(new))
        return len(reads), len(json.dumps(new.state_dict()))

    (early_reads, early_bytes), (late_reads, late_bytes) = cost(3), cost(150)
    assert late_reads <= 1.5 * early_reads < 200
    assert late_bytes < 1.1 * early_bytes


def saved(pipe, **options):
    loader = fl.Loader(pipe, workers=0, **options)
    assert len(list(islice(loader, 5))) == 5
    return through_json(loader)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"code": 1, "web": 1}, "had other weights"), (SECOND, "had no input 'art'")],
)
def test_without_remix_the_refusal_names_it(weights, message):
    loader, state = fl.Loader(mix(weights), workers=0), saved(mix(FIRST))
    with pytest.raises(fl.StateError, match=f"{message}. Pass remix=True"):
        loader.load_state_dict(state)
    with pytest.raises(fl.StateError, match=f"{message}. Pass remix=True"):
        loader.load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: mix(w, stop="all"), 'Use stop="never"'),
        (lambda w: mix(w).take(99).shuffle(), "a full permutation follows it"),
        (lambda w: mix(w).take(99).repeat(), "repeat reads it again"),
        (lambda w: mix(w, True).running_digest(), "running_digest reads it again"),
        (
            lambda w: mix(w, True).skip(0).sharding_filter(),
            r"sharding_filter\(shards=n\) directly after",
        ),
        (lambda w: mix(w, make=lambda n, _: corpus(n, n == "art")), "a new one has none"),
        (lambda w: mix(w).zip(mix({"art": 1})), "another mix has an input 'art' too"),
        (lambda w: mix({"web": 1} if w is SECOND else w), r"'code', which is gone.*weight 0"),
        (lambda w: mix(w, size=None if w is FIRST else length), "Build the same pipe"),
        (lambda w: mix(w).skip(len(w)), "Build the same pipe"),
        (lambda w: fl.mix([corpus("web"), corpus("code")], [len(w), 1]), "Build the same pipe"),
    ],
)
def test_what_cant_be_remixed_is_refused_with_the_remedy(build, message):
    loader = fl.Loader(build(SECOND), workers=0)
    with pytest.raises(fl.StateError, match=message):
        loader.load_state_dict(saved(build(FIRST)), remix=True)


def test_remix_changes_nothing_where_the_mix_is_the_same_or_the_epoch_has_not_begun():
    state, loader = saved(mix(FIRST)), fl.Loader(mix(FIRST), workers=0)
    loader.load_state_dict(state, remix=True)
    assert loader.state_dict() == state
    old, new, fresh = (
        fl.Loader(mix(weights, stop="first").shuffle(), workers=0)
        for weights in (FIRST, SECOND, SECOND)
    )
    deque(old, 0)
    new.load_state_dict(old.state_dict(), remix=True)
    fresh.set_epoch(1)
    assert list(new) == list(fresh)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_mix_that_has_ended_behind_a_filter_keeps_its_elements(streamed):
    """The filter drops the mix's last elements, which a resume from the save point reads again."""

    def loader(weights):
        kept = mix(weights, streamed).take(24).filter(lambda n: n % 10_000 < 3)
        return fl.Loader(kept.concat(corpus("zines").take(9)), workers=0)

    old, new = loader(FIRST), loader(SECOND)
    batches = iter(old)
    assert list(islice(batches, 8))[-2:] == [BASES["zines"], BASES["zines"] + 1]
    new.load_state_dict(through_json(old), remix=True)
    assert list(new) == list(batches)


def test_a_resumed_run_knows_where_the_mix_stands_before_it_needs_another_element():
    def loader(weights):
        rows = mix(weights, size=length).map(lambda n: np.full(200, n)).pack(2)
        return fl.Loader(rows.map(lambda row: int(row["tokens"][0])), workers=0)

    old, resumed = loader(FIRST), loader(FIRST)
    deque(islice(batches := iter(old), 150), 0)
    resumed.load_state_dict(through_json(old))
    assert next(iter(resumed)) == next(batches)
    assert mixed_so_far(resumed) == 2
    assert resumed.state_dict() == old.state_dict()
