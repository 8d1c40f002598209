"""`remix=True` with other operations after the sources, and with added files."""

import json
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline import datasets

# A token is its document's number and its own place in it.
PLACES = 16


def tokenize(number):
    return [number * PLACES + place for place in range(1, 3 + number % 11)]


def is_good(tokens):
    return tokens[0] // PLACES % 7 > 0


def is_allowed(tokens):
    return tokens[0] // PLACES % 3 > 0


def loader_of(pipe, state=None, remix=False, **options):
    loader = fl.Loader(pipe, **{"workers": 0, **options})
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)), remix=remix)
    return loader


def flat(batches):
    return [sample for batch in batches for sample in batch]


def tokens_in(batches):
    return [int(token) for batch in batches for row in batch for token in row["tokens"] if token]


def changed(before, after, steps, later=None, **options):
    """The batches up to the change and after it. The run is stopped and resumed once more."""
    first = loader_of(before)
    done = list(islice(first, steps))
    with loader_of(after, first.state_dict(), True, **options) as second:
        at_once = second.state_dict()
        rest = list(islice(second, 1))
        state = second.state_dict()
    rest += islice(loader_of(after, state), later)
    assert repr(list(islice(loader_of(after, at_once), len(rest)))) == repr(rest)
    return done, rest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for part in range(6):
        table = pa.table({"n": range(40 * part, 40 * part + 40)})
        pq.write_table(table, folder / f"{part}.parquet", row_group_size=10)
        (folder / f"{part}.txt").write_text("".join(f"{n}\n" for n in table["n"].to_pylist()))
    return folder


def streamed(folder, parts=range(4)):
    rows = datasets.Parquet([folder / f"{part}.parquet" for part in parts])
    return rows.shuffle(20).map(lambda row: row["n"])


def indexed(folder, parts=range(4)):
    return datasets.TextLines([folder / f"{part}.txt" for part in parts]).shuffle().map(int)


def documents(numbers, filters):
    pipe = numbers.map(tokenize)
    for function in filters:
        pipe = pipe.filter(function)
    return pipe


def mix_of(pipe, size=len, stop="never"):
    others = fl.source(range(1000, 1300)).shuffle().map(tokenize)
    return fl.mix({"a": pipe, "b": others}, {"a": 1, "b": 1}, stop=stop, size=size)


SHAPES = {
    "plain": lambda docs, length: docs.pack(length, last="pad"),
    "whole documents": lambda docs, length: docs.pack(length, split=False, buffer_size=30),
    "buffer": lambda docs, length: (
        docs.flat_map(lambda d: [d]).shuffle(25).pack(length, last="pad")
    ),
    "mix by size": lambda docs, length: mix_of(docs, stop="first").pack(length, last="pad"),
    "mix by count": lambda docs, length: mix_of(docs, None, "first").pack(length, last="pad"),
    "shards": lambda docs, length: docs.sharding_filter(shards=2).pack(length, last="pad"),
    "mix and shards": lambda docs, length: (
        mix_of(docs).sharding_filter(shards=2).pack(length, last="pad")
    ),
}
CHANGES = {
    "longer rows": ([], [], 40),
    "shorter rows": ([is_good], [is_good], 13),
    "a filter": ([], [is_allowed], 16),
    "a later filter": ([is_good], [is_good, is_allowed], 16),
    "an earlier filter and longer rows": ([is_good], [is_allowed, is_good], 24),
}


def found_and_expected(done, rest, filters):
    """The tokens of documents 0 to 159 after the change, and those that were still to come."""
    done, rest = ([t for t in tokens_in(each) if t < 1000 * PLACES] for each in (done, rest))
    wanted = {t for n in range(160) if all(f(tokenize(n)) for f in filters) for t in tokenize(n)}
    return Counter(rest), Counter(wanted - set(done))


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("shape", [name for name in SHAPES if name != "mix and shards"])
@pytest.mark.parametrize("source", [streamed, indexed])
def test_every_token_comes_once(folder, source, shape, change):
    old, new, length = CHANGES[change]
    before = SHAPES[shape](documents(source(folder), old), 16).batch(2)
    after = SHAPES[shape](documents(source(folder), new), length).batch(3)
    for steps in 3, 19:
        found, expected = found_and_expected(*changed(before, after, steps), new)
        assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize("change", ["shorter rows", "an earlier filter and longer rows"])
def test_shards_of_a_mix_go_on_with_other_ranks_and_workers(folder, change):
    old, new, length = CHANGES[change]
    before = SHAPES["mix and shards"](documents(streamed(folder), old), 16).batch(2).take(9)
    after = SHAPES["mix and shards"](documents(streamed(folder), new), length).batch(1).take(30)
    ranks = [loader_of(before, rank=rank, world_size=2) for rank in range(2)]
    done = [batch for loader in ranks for batch in loader]
    state = fl.merge_states([loader.state_dict() for loader in ranks])
    with loader_of(after, state, True, workers=1) as loader:
        rest = list(loader)
    assert len(rest) == 21
    assert set(Counter(tokens_in(done + rest)).values()) == {1}
    # Each input of a shard keeps its order, so a lost document would leave a gap in that.
    seen = set(tokens_in(done + rest))
    further = mix_of(documents(streamed(folder), new)).sharding_filter(shards=2)
    for shard in range(2):
        order = [t for d in islice(loader_of(further, rank=shard, world_size=2), 200) for t in d]
        for is_first in True, False:
            own = [token in seen for token in order if (token < 1000 * PLACES) == is_first][:200]
            assert own == sorted(own, reverse=True)


NUMBERS = fl.source(range(30)).shuffle()


def is_odd(number):
    return number % 2 == 1


@pytest.mark.parametrize(
    "then",
    [
        lambda p: p,
        lambda p: p.repeat().take(200),
        lambda p: p.concat(fl.source(range(31, 60, 2))),
        lambda p: fl.mix({"a": p, "b": fl.source([101])}, {"a": 1, "b": 1}, stop="never"),
    ],
)
@pytest.mark.parametrize("steps", [2, 7])
def test_a_filter_joins_a_pipe_with_random_access(then, steps):
    before, after = then(NUMBERS).batch(4), then(NUMBERS.filter(is_odd)).batch(2)
    _, rest = changed(before, after, steps, 20)
    found = [n for batch in rest for n in batch if n < 100]
    unbroken = [n for batch in islice(before, steps, 90) for n in batch if n < 100 and is_odd(n)]
    assert found == unbroken[: len(found)]
    assert len(found) >= min(len(unbroken), 20)


def test_maps_come_and_go_and_so_does_a_last_filter():
    plain, other = NUMBERS.batch(4), NUMBERS.map(float).batch(4).map(tuple)
    assert changed(plain, other, 3)[1] == list(other)[3:]
    assert changed(other, plain, 3)[1] == list(plain)[3:]
    (done,), rest = changed(NUMBERS.filter(is_odd).batch(4), plain, 1)
    assert flat(rest) == list(NUMBERS)[list(NUMBERS).index(done[-1]) + 1 :]


def test_a_filter_may_leave_out_the_element_that_flat_map_is_in():
    before, after = (
        p.flat_map(lambda n: [n] * 5).batch(2) for p in (NUMBERS, NUMBERS.filter(is_odd))
    )
    for steps in range(1, 12):
        rest = flat(changed(before, after, steps)[1])
        assert rest == list(filter(is_odd, flat(list(before)[steps:])))


def test_a_buffer_two_stages_after_the_new_filter_keeps_all_that_passes():
    before, after = (
        p.shuffle(1).flat_map(lambda n: [n]).map(int).shuffle(9).batch(2)
        for p in (NUMBERS.flat_map(lambda n: [n]), NUMBERS.flat_map(lambda n: [n]).filter(is_odd))
    )
    done, rest = changed(before, after, 4)
    assert sorted(flat(rest)) == [n for n in range(1, 30, 2) if n not in flat(done)]


def test_weights_inputs_and_operations_change_together(folder):
    before = mix_of(documents(streamed(folder), [is_good])).pack(16).batch(2)
    inputs = {
        "a": documents(streamed(folder), [is_good, is_allowed]),
        "added": documents(fl.source(range(2000, 2100)), [is_allowed]),
        "b": fl.source(range(1000, 1300)).shuffle().map(tokenize),
    }
    mixed = fl.mix(inputs, {"a": 1, "added": 1, "b": 0}, stop="never", size=len)
    done, rest = changed(before, mixed.pack(32).batch(2), 11, 7)
    found, expected = found_and_expected(done, rest, [is_good, is_allowed])
    assert found <= expected
    assert abs(sum(t >= 2000 * PLACES for t in tokens_in(rest)) - 256) < 24


@pytest.mark.parametrize("source", [streamed, indexed])
def test_added_files_join_the_next_epoch(folder, source):
    before, after = (source(folder, range(parts)).batch(8) for parts in (4, 6))
    first = loader_of(before)
    done = list(islice(first, 7))
    second = loader_of(after, first.state_dict(), True)
    done += islice(second, 2)
    third = loader_of(after, second.state_dict())
    assert done + list(third) == list(before)
    assert sorted(flat(third)) == list(range(240))


@pytest.mark.parametrize(
    "repeated",
    [
        lambda p: p.repeat(),
        lambda p: p.repeat().shuffle(1),
        lambda p: fl.mix({"a": p, "b": fl.source([999])}, {"a": 3, "b": 1}, stop="never"),
        lambda p: fl.mix({"a": p.repeat(), "b": fl.source([999]).repeat()}, {"a": 3, "b": 1}),
    ],
)
@pytest.mark.parametrize("source", [streamed, indexed])
def test_added_files_join_the_next_pass(folder, source, repeated):
    check_passes(folder, source, repeated, workers=0)


@pytest.mark.slow
@pytest.mark.parametrize("source", [streamed, indexed])
def test_workers_know_the_length_of_each_pass(folder, source):
    check_passes(folder, source, fl.Pipe.repeat, workers=1)


def check_passes(folder, source, repeated, workers):
    before, after, last = (repeated(source(folder, range(n))).batch(10) for n in (2, 3, 4))
    first = loader_of(before)
    batches = list(islice(first, 13))
    with loader_of(after, first.state_dict(), True, workers=workers) as second:
        batches += islice(second, 14)
    batches += islice(loader_of(last, second.state_dict(), True), 45)
    numbers = iter([n for batch in batches for n in batch if n != 999])
    for length in 80, 80, 120, 160:
        assert sorted(islice(numbers, length)) == list(range(length))


@pytest.mark.parametrize("source", [streamed, indexed])
def test_added_files_join_the_same_pass_in_all_shards(folder, source):
    before, after = (
        fl.mix({"a": source(folder, range(n))}, {"a": 1}, stop="never")
        .sharding_filter(shards=2)
        .batch(10)
        for n in (2, 3)
    )
    # After nine steps, only the first shard has begun its second pass.
    done, rest = changed(before, after, 9, 18)
    assert Counter(flat(done + rest)) == Counter([*range(80), *range(80), *range(120)])


DOCUMENTS = NUMBERS.map(tokenize)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (DOCUMENTS, DOCUMENTS.pack(8), "Build the same pipe otherwise"),
        (DOCUMENTS.pack(4).shuffle(9), DOCUMENTS.pack(8).shuffle(9), "rows that were packed"),
        (DOCUMENTS.pack(4, split=False), DOCUMENTS.pack(9, split=False), "longer than a row"),
        (DOCUMENTS.map(list).pack(4), DOCUMENTS.pack(4), "a map is gone"),
        (
            NUMBERS.filter(bool).batch(7).unbatch(),
            NUMBERS.filter(bool).filter(is_odd).batch(7).unbatch(),
            "stands within an element",
        ),
        (NUMBERS, fl.source(range(-5, 30)).shuffle(), "List the old files first"),
        (NUMBERS, fl.source(range(20)).shuffle(), "length=30"),
        (NUMBERS.repeat(2), fl.source(range(40)).shuffle().repeat(2), "between two epochs"),
    ],
)
def test_what_can_not_be_done_exactly_is_refused(before, after, message):
    def refusals():
        for steps in range(17, 23):
            first = loader_of(before.batch(2 if "pack" in repr(before) else 1))
            list(islice(first, steps))
            try:
                loader_of(after.batch(1), first.state_dict(), True)
            except fl.StateError as error:
                yield str(error)

    assert message in next(refusals())


def test_between_epochs_anything_may_change():
    first = loader_of(DOCUMENTS.batch(4))
    list(first)
    second = loader_of(fl.source(range(9)).batch(3), first.state_dict(), True)
    assert (len(list(second)), second.info.epoch) == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "is_replaced"), [(3, False), (11, False), (5, True)])
def test_a_batched_map_after_a_table_of_numbers_can_be_removed(folder, steps, is_replaced):
    rows = datasets.Parquet([folder / f"{part}.parquet" for part in range(4)]).shuffle(20)
    before = rows.map(lambda columns: {"n": columns["n"] + 1000}, batched=True).batch(7)
    done, rest = changed(before, (rows.map(dict) if is_replaced else rows).batch(7), steps)
    found = [row["n"] - 1000 for row in flat(done)] + [row["n"] for row in flat(rest)]
    assert sorted(found) == list(range(160))


def test_a_batched_map_that_may_have_left_out_bad_samples_must_stay(folder):
    rows = datasets.Parquet(folder / "0.parquet")
    first = loader_of(rows.map(dict, batched=True).batch(7), on_error="skip")
    next(iter(first))
    with pytest.raises(fl.StateError, match="a batched map is gone, which may have left out"):
        loader_of(rows.batch(7), first.state_dict(), True, on_error="skip")
