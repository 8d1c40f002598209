"""`sharding_filter(shards=n)` and `merge_states`, against a model in plain Python."""

import gzip
import io
import json
import random
import secrets
import tarfile
from collections import Counter
from contextlib import ExitStack
from itertools import islice, zip_longest

import pytest
from random_graphs import Builder
from rank_steps import ranks_of
from support import epoch_of, frozen

import feedline as fl
from feedline.storage import files

SHARDS, WORLD_SIZES = 4, (1, 2, 4)
HOLE = object()
# Without these, shard 0 has one number left.
GAPS = range(4, 22, 4)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def loaders(pipe, world_size, **options):
    """They pass over holes. `test_equal_steps.py` has the ranks that keep in step."""
    return ranks_of(pipe, world_size, equal_steps=False, **options)


def streams(pipe, world_size, **options):
    return [list(loader) for loader in loaders(pipe, world_size, **options)]


def model(shards, world_size):
    """Each rank's batches, given each shard's."""
    places = [batch for turn in zip_longest(*shards, fillvalue=HOLE) for batch in turn]
    return [[b for b in places[rank::world_size] if b is not HOLE] for rank in range(world_size)]


def dealt(items):
    return [list(items)[shard::SHARDS] for shard in range(SHARDS)]


def batched(items, size=2):
    return [items[first : first + size] for first in range(0, len(items), size)]


def numbers(count):
    return fl.source(range(count))


def shard(pipe):
    return pipe.sharding_filter(shards=SHARDS)


def is_kept(n):
    """Leaves shard 1 short and shard 2 empty."""
    return n % 4 in (0, 3) or n == 5


def kept(items):
    return list(filter(is_kept, items))


# A pipe, and what a shard makes of its numbers below 22.
CASES = {
    "elements": (shard(numbers(22)), list),
    "batches": (shard(numbers(22)).batch(2), batched),
    "dropped rest": (shard(numbers(22)).batch(2, last="drop"), lambda s: batched(s)[: len(s) // 2]),
    "holes": (shard(numbers(22)).filter(is_kept), kept),
    "batches with holes": (shard(numbers(22)).filter(is_kept).batch(2), lambda s: batched(kept(s))),
    "filter before": (shard(numbers(22).filter(is_kept)).batch(2), lambda s: batched(kept(s))),
    "iterable": (shard(fl.source(lambda: iter(range(22)))).batch(2), batched),
    "take in a shard": (shard(numbers(22)).skip(1).take(3).batch(2), lambda s: batched(s[1:4])),
    "repeated batches": (shard(numbers(22)).batch(2).repeat(2), lambda s: batched(s) * 2),
    "repeated stream": (
        shard(numbers(22)).filter(lambda n: n not in GAPS).batch(2).take(2).repeat(2).map(tuple),
        lambda s: list(map(tuple, batched([n for n in s if n not in GAPS])[:2])) * 2,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ranks_take_the_shards_batches_in_turn(case):
    pipe, make = CASES[case]
    shards = list(map(make, dealt(range(22))))
    assert [list(pipe)] == model(shards, 1)
    for world_size in WORLD_SIZES:
        expected = model(shards, world_size)
        assert streams(pipe, world_size) == expected
        assert streams(pipe.skip(1).take(3).map(str), world_size) == [
            list(map(str, batches[1:4])) for batches in expected
        ]


@pytest.mark.parametrize("case", ["elements", "batches", "dropped rest", "repeated batches"])
def test_lengths(case):
    for pipe in (CASES[case][0], CASES[case][0].skip(2).take(5)):
        assert len(pipe) == len(list(pipe))
        for world_size in WORLD_SIZES:
            assert all(len(each) == len(list(each)) for each in loaders(pipe, world_size))


def with_draws(n, rng):
    return n, int(rng.integers(1 << 30)), random.getrandbits(30)


def drawing(count=48, is_streamed=True):
    pipe = shard(numbers(count).shuffle())
    pipe = pipe.filter(lambda _: True) if is_streamed else pipe
    return pipe.shuffle(buffer_size=4).random_map(with_draws).batch(2)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_draws_and_info_are_the_same_on_every_world_size(is_streamed):
    pipe = drawing(is_streamed=is_streamed)

    def sequence(world_size, epoch):
        ranks = loaders(pipe, world_size, with_info=True)
        for loader in ranks:
            loader.set_epoch(epoch)
        steps = zip(*ranks, strict=True)
        return [(batch, info.index.tolist()) for step in steps for batch, info in step]

    first = sequence(1, 0)
    assert sequence(2, 0) == sequence(4, 0) == first != sequence(1, 1) == sequence(4, 1)
    rows = [row for batch, _ in first for row in batch]
    assert [n for _, index in first for n in index] == [row[0] for row in rows]
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [48] * 3


def test_each_shard_has_a_buffer_and_an_order_of_its_own():
    shards = streams(shard(numbers(80)).filter(lambda _: True).skip(0).shuffle(5), SHARDS)
    assert list(map(sorted, shards)) == dealt(range(80))
    assert len({tuple(n // SHARDS for n in each) for each in shards}) == SHARDS


@pytest.mark.parametrize(
    ("pipe", "share"),
    [
        (drawing(45), True),
        pytest.param(drawing(45), False, marks=pytest.mark.slow),
        pytest.param(drawing(45, False), True, marks=pytest.mark.slow),
        pytest.param(drawing(45, False), False, marks=pytest.mark.slow),
        pytest.param(CASES["holes"][0], True, marks=pytest.mark.slow),
        pytest.param(CASES["iterable"][0].collate(), True, marks=pytest.mark.slow),
    ],
)
def test_workers_and_sharing_change_nothing(pipe, share, service):
    where = {"workers": None, "address": service, "share": share and secrets.token_hex(4)}

    def run(**options):
        with ExitStack() as stack:
            two, four = (
                [stack.enter_context(each) for each in loaders(pipe, size, **options)]
                for size in (2, 4)
            )
            heads = [[repr(batch) for batch in islice(each, 3)] for each in two]
            states = [each.state_dict() for each in two]
            unbroken = [epoch_of(each) for each in four]
            # These steps have the numbers of some that were just made, and other batches.
            for each in four:
                each.load_state_dict(fl.merge_states(states))
            return heads, states, unbroken, [[epoch_of(each), epoch_of(each)] for each in four]

    assert run(**where) == run()


def test_another_world_size_or_a_second_number_of_shards_is_refused():
    with pytest.raises(fl.ArgumentError, match=r"4 shards .* among 3 ranks"):
        streams(shard(numbers(9)), 3)
    with pytest.raises(fl.ArgumentError, match="shards=2 and shards=4"):
        list(shard(numbers(9)).concat(numbers(9).sharding_filter(shards=2)))
    with pytest.raises(fl.ArgumentError, match="sharded already"):
        shard(shard(numbers(9)))
    with pytest.raises(fl.ArgumentError, match="shards"):
        numbers(9).sharding_filter(shards=0)


def write_tar(path, rows):
    with tarfile.open(path, "w:gz") as tar:
        for row in rows:
            tar.addfile(tarfile.TarInfo(f"{row}.txt"), io.BytesIO())


def write_parquet(path, rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"n": rows}), path)


def write_text(path, rows):
    path.write_bytes(gzip.compress("\n".join(map(str, rows)).encode()))


FORMATS = {
    "tar.gz": (write_tar, fl.datasets.TarShards, lambda r: int(r["__key__"])),
    "parquet": (write_parquet, fl.datasets.Parquet, lambda row: row["n"]),
    "txt.gz": (write_text, fl.datasets.TextLines, int),
}


def rows_in_files(folder, kind, count):
    """File f has the numbers from 10 f to 10 f + 2. Returns the source, and a row's number."""
    write, read, number = FORMATS[kind]
    for file in range(count):
        write(folder / f"{file}.{kind}", [10 * file + n for n in range(3)])
    return read([folder / f"{file}.{kind}" for file in range(count)]), number


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_files_are_dealt_before_they_are_read(kind, is_shuffled, tmp_path, monkeypatch):
    source, number = rows_in_files(tmp_path, kind, 12)
    pipe = (source.shuffle() if is_shuffled else source).map(number).filter(lambda n: n % 10 < 2)
    pipe = shard(pipe.repeat(2).map(int))
    reads, opened = [], files.opened
    monkeypatch.setattr(files, "opened", lambda path: reads.append(path) or opened(path))
    passes = []
    for loader in loaders(pipe, SHARDS):
        reads.clear()
        rows = list(loader)
        assert len(rows) == 2 * len(reads) == 12
        assert set(reads) == {str(tmp_path / f"{row // 10}.{kind}") for row in rows}
        passes.append((sorted(rows[:6]), sorted(rows[6:])))
    everything = [10 * file + n for file in range(12) for n in range(2)]
    for shares in zip(*passes, strict=True):
        assert sorted(row for share in shares for row in share) == everything
    assert any(first != second for first, second in passes) == is_shuffled
    assert streams(pipe, 2) == model(streams(pipe, SHARDS), 2)


@pytest.mark.parametrize("kind", FORMATS)
def test_fewer_files_than_shards_are_refused(kind, tmp_path):
    source, number = rows_in_files(tmp_path, kind, 3)
    for pipe in (source, source.shuffle().map(number).repeat()):
        with pytest.raises(fl.ArgumentError, match=r"3 files or blocks .* 4 shards"):
            shard(pipe)


@pytest.mark.parametrize(
    "pipe",
    [
        numbers(3).filter(bool).repeat(),
        fl.mix([numbers(3), numbers(9)], [1, 1]),
        fl.mix([numbers(3).filter(bool), numbers(9)], [1, 1], stop="never"),
    ],
)
def test_an_input_that_would_leave_a_shard_without_its_mixture_or_its_steps_is_refused(pipe):
    with pytest.raises(fl.ArgumentError, match=r"3 elements .* 4 shards"):
        shard(pipe)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_every_shard_has_the_whole_mixture(is_streamed, tmp_path):
    words = fl.source(["word"] * 40)
    other = rows_in_files(tmp_path, "txt.gz", 4)[0].map(int) if is_streamed else numbers(40)
    mixed = fl.mix([words, other], [3, 1], stop="never").map(type)
    for stream in streams(shard(mixed).take(40), SHARDS):
        assert Counter(stream) == {str: 30, int: 10}


def failing(n):
    if n in (2, 9, 13):
        raise OSError(f"no {n}")
    return n


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_on_error_works_within_each_shard(on_error, size, is_streamed):
    pipe = numbers(24).map(failing)
    pipe = shard(pipe.filter(lambda _: True) if is_streamed else pipe)
    pipe = pipe.batch(size) if size else pipe
    shards = streams(pipe, SHARDS, on_error=on_error)
    for own, stream in zip(dealt(range(24)), shards, strict=True):
        rows = {n for batch in stream for n in batch} if size else set(stream)
        assert rows == set(own) - {2, 9, 13}
    for world_size in (1, 2):
        ranks = loaders(pipe, world_size, on_error=on_error)
        assert [list(each) for each in ranks] == model(shards, world_size)
        assert [sorted(error.index for error in each.errors) for each in ranks] == [
            [n for n in (2, 9, 13) if n % world_size == rank] for rank in range(world_size)
        ]


def test_a_bad_sample_that_all_shards_pass_over_is_listed_once():
    pipe = shard(numbers(9).flat_map(lambda n: [n // n * n]))
    loader = fl.Loader(pipe, workers=0, on_error="skip", max_errors=1)
    assert list(loader) == list(range(1, 9))
    assert [error.index for error in loader.errors] == [0]


def advance(pipe, world_size, state, steps):
    """Each rank's next batches, at most `steps` of them, and its state after those."""
    ranks = loaders(pipe, world_size)
    for loader in ranks if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return [list(islice(each, steps)) for each in ranks], [each.state_dict() for each in ranks]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "world_sizes", [(2, 4), (4, 2), *slow((2, 1), (2, 2), (1, 4, 1, 2, 4))], ids=str
)
def test_a_merged_state_goes_on_with_the_sequence(world_sizes, is_streamed):
    pipe = drawing(20, is_streamed).repeat()
    sequence = list(islice(pipe, 100))
    for steps in range(8):
        state, seen = None, []
        for world_size in world_sizes:
            batches, states = advance(pipe, world_size, state, steps if state is None else 3)
            seen += [batch for step in zip(*batches, strict=True) for batch in step]
            state = fl.merge_states(reversed(states))
        assert seen == sequence[: len(seen)]
        assert len(seen) == steps * world_sizes[0] + 3 * sum(world_sizes[1:])


@pytest.mark.parametrize("case", ["batches", "holes", "batches with holes", "repeated stream"])
@pytest.mark.parametrize(
    "world_sizes", [(4, 2, 4), *slow((2, 4, 1), (1, 4, 2), (2, 2, 2))], ids=str
)
def test_with_holes_and_finished_ranks_every_batch_comes_once(case, world_sizes):
    pipe = CASES[case][0]
    whole = list(pipe)
    for steps in range(len(whole) // world_sizes[0] + 2):
        state, seen = None, []
        for world_size, count in zip(world_sizes, (steps, 1, None), strict=True):
            if not state or not state["epoch"]:
                batches, states = advance(pipe, world_size, state, count)
                seen += [batch for stream in batches for batch in stream]
                state = fl.merge_states(states)
        assert sorted(seen) == sorted(whole)
        assert advance(pipe, 2, state, None)[0] == streams(pipe, 2)


@pytest.mark.parametrize("case", ["batches", "batches with holes", "iterable"])
def test_a_ranks_own_state_and_a_merged_one_give_the_same_rest(case):
    pipe = CASES[case][0].skip(1).take(3)
    whole = streams(pipe, 2)
    for steps in range(min(map(len, whole)) + 1):
        _, states = advance(pipe, 2, None, steps)
        rest = [stream[steps:] for stream in whole]
        assert advance(pipe, 2, fl.merge_states(states), None)[0] == rest
        for loader, state, expected in zip(loaders(pipe, 2), states, rest, strict=True):
            loader.load_state_dict(state)
            assert loader.state_dict() == state
            assert list(loader) == expected


def test_states_that_dont_belong_together_are_refused_by_name():
    pipe = shard(numbers(40))
    four, later, two = (advance(pipe, size, None, n)[1] for size, n in ((4, 2), (4, 3), (2, 2)))
    other_seed = loaders(pipe, 4, seed=1)[3].state_dict()
    assert fl.merge_states(four * 2) == fl.merge_states(four)
    for states, message in [
        (four[:2] + four[3:], "rank 2 of 4 is missing"),
        ([*four, later[1]], "rank 1 has different states"),
        ([later[0], *four[1:]], r"rank 0 is at epoch 0, step 3, .* step 2"),
        ([*four[:2], *two], "world sizes 2, 4"),
        ([*four[:3], other_seed], "seed"),
        ([*four[:3], advance(shard(numbers(41)), 4, None, 2)[1][3]], "pipe"),
        ([*four[:3], four[3] | {"steps": 1}], "changed or damaged"),
        ([], "list"),
        (four[0], "list"),
    ]:
        with pytest.raises(fl.StateError, match=message):
            fl.merge_states(states)
    with pytest.raises(fl.StateError, match=r"rank 1 of 4.* rank 0 of 2.*merge_states"):
        advance(pipe, 2, four[1], 1)
    with pytest.raises(fl.StateError, match="shards=4"):
        advance(numbers(40).sharding_filter(shards=2), 2, fl.merge_states(four), 1)


def test_states_without_shards_merge_to_the_one_that_all_ranks_have():
    _, states = advance(numbers(20).filter(bool).batch(2), 2, None, 2)
    assert fl.merge_states(states) == states[0]
    with pytest.raises(fl.StateError, match=r"shards=n"):
        fl.merge_states(advance(numbers(20).filter(bool).sharding_filter(), 2, None, 2)[1])


class ShardsBuilder(Builder):
    def op_sharding_filter(self, case):
        if case.is_sharded:
            return None
        return case._replace(pipe=case.pipe.sharding_filter(shards=2))


@pytest.mark.parametrize("seed", [*range(4), *slow(*range(4, 24))])
def test_random_graphs_give_one_sequence_and_resume_from_merged_states(seed):
    builder = ShardsBuilder(seed, draws=True)
    try:
        case = builder.graph(builder.number(1, 6))
        pipe = (builder.op_sharding_filter(case) or case).pipe.batch(2).map(frozen)
    except fl.ArgumentError as error:
        assert "can't be dealt" in str(error)
        return
    shards = streams(pipe, 2)
    (whole,) = streams(pipe, 1)
    assert [whole] == model(shards, 1)
    if shortest := min(map(len, shards)):
        steps = builder.number(0, shortest - 1)
        merged = fl.merge_states(advance(pipe, 2, None, steps)[1])
        (batch,), states = advance(pipe, 1, merged, 1)
        assert batch == whole[2 * steps :][:1]
        rest = advance(pipe, 2, fl.merge_states(states), None)[0]
        assert rest == [shards[1][steps:], shards[0][steps + 1 :]]
