"""Seeded random pipes, each with a model in plain Python.

Every function works on a digest of its element, so any operation may follow any other.
"""

import asyncio
import contextlib
import itertools
import os
import random
import re
import sys
import zlib
from collections.abc import Callable
from functools import cache, wraps
from typing import NamedTuple

import cloudpickle
import numpy as np

import feedline as fl

cloudpickle.register_pickle_by_value(sys.modules[__name__])

_LONGEST = 400
# Each of these reads its input twice, so a chain of them would cost a power of two.
_BRANCHING = {"fork", "demux"}
_PASSING_ON = ["filter", "skip", "shuffle", "concat", "batch", "groupby"]


def outline(value):
    """The value with each array's length in place of the array."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(outline, value))
    return len(value) if isinstance(value, np.ndarray) else value


def digest(value):
    return zlib.crc32(repr(outline(value)).encode()) >> 8


class Counted:
    """A source that notes its reads in this process."""

    def __init__(self, values, reads):
        self.values, self.reads = values, reads

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        self.reads.append(self.values[index])
        return self.values[index]


class AsyncCounted(Counted):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


def made_async(function):
    @wraps(function)
    async def call(*arguments):
        await asyncio.sleep(0)
        return function(*arguments)

    return call


@fl.functional_datapipe("running_digest")
class RunningDigest:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return itertools.accumulate(self.source, lambda total, x: digest((total, x)))


class Case(NamedTuple):
    pipe: fl.Pipe
    # The elements, given the rank and the world size.
    model: Callable[[int, int], list]

    def then(self, pipe, step):
        return Case(pipe, cache(lambda *ranks: list(step(self.model(*ranks)))))

    def map(self, function):
        return self.then(self.pipe.map(function), lambda xs: map(function, xs))

    @property
    def has_random_access(self):
        return self.pipe._node.random_access

    @property
    def is_sharded(self):
        return self.pipe._node.sharded


@cache
def digit_tokens():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(digit): digit for digit in range(10)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return fl.text.Tokenize(tokenizer)


def spread(x):
    return [digest((x, n)) for n in range(digest(x) % 4)]


def chunks(xs, size, drop=False):
    cut = [xs[start : start + size] for start in range(0, len(xs), size)]
    return [chunk for chunk in cut if len(chunk) == size or not drop]


def padded(row, length):
    return row + [1] * (length - len(row))


def fitted(sizes, length, urgent):
    """Each row's indices, for so few sizes that every pair is tried."""
    left, a_row = list(range(len(sizes))), -(-urgent // max(sum(sizes) // length, 1))
    waiting = left[:urgent]
    while left:
        row, room = [], length
        while waiting and len(row) < a_row and sizes[waiting[0]] <= room:
            if (n := waiting.pop(0)) in left:
                row.append(left.pop(left.index(n)))
                room -= sizes[n]
        while fitting := [sizes[n] for n in left if sizes[n] <= room]:
            exact = [max(pair) for pair in itertools.combinations(fitting, 2) if sum(pair) == room]
            takes_pair = exact and room not in fitting and row and 2 * sizes[row[0]] <= length
            size = max(exact if takes_pair else fitting)
            row.append(left.pop([sizes[n] for n in left].index(size)))
            room -= size
        yield row


def best_fit(documents, length, buffer_size):
    """Each row's pieces."""
    cut, kept = (chunks(document, length) for document in documents if document), []
    while held := kept + list(itertools.islice(cut, buffer_size - len(kept))):
        sizes = [len(pieces[-1]) for pieces in held]
        rows, staying = list(fitted(sizes, length, len(kept))), []
        for filled, row in sorted((sum(sizes[n] for n in row), row) for row in rows):
            may_stay = len(held) == buffer_size and len(staying + row) <= buffer_size // 4
            if may_stay and filled < 0.99 * length and min(row) >= len(kept):
                staying += rows.pop(rows.index(row))
        leaving, kept = list(itertools.chain(*sorted(rows))), [held[n] for n in sorted(staying)]
        while leaving:
            count = sum(end <= length for end in itertools.accumulate(sizes[n] for n in leaving))
            row, leaving = [held[n] for n in leaving[:count]], leaving[count:]
            yield from ([piece] for pieces in row for piece in pieces[:-1])
            yield [pieces[-1] for pieces in row]


def windows(xs, key_of, size_of):
    waiting = {}
    for x in xs:
        key = key_of(x)
        waiting.setdefault(key, []).append(x)
        if len(waiting[key]) == size_of(key):
            yield key, waiting.pop(key)
    yield from sorted(waiting.items())


def sized_lists(xs, size_of, budget, room, padded):
    """The lists of each round of `batch_by_size`, for whole sizes of at most the budget."""

    def cost(sizes):
        return len(sizes) * sizes[0] if padded else sum(sizes)

    def run_from(start):
        fitting = [n for n in range(start + 1, len(held) + 1) if cost(sizes[start:n]) <= budget]
        return range(start, fitting[-1])

    def rank(run):
        room = budget // sizes[run[0]] * sizes[run[0]] if padded else budget
        is_overdue = passed >= patience and old.intersection(held[n] for n in run)
        return not is_overdue, -sum(sizes[n] for n in run) / room

    coming, held, old, passed, patience = iter(range(len(xs))), [], set(), 0, 8 * room
    while held := [*held, *itertools.islice(coming, room - len(held))]:
        held.sort(key=lambda place: (-size_of(xs[place]), place))
        sizes, runs, taken = [size_of(xs[place]) for place in held], [], set()
        candidates = list(map(run_from, range(len(held))))
        for run in candidates if len(held) < room else sorted(candidates, key=rank):
            is_wanted = len(held) < room or len(taken) < room / 4 or not rank(run)[0]
            if is_wanted and taken.isdisjoint(run):
                runs.append([xs[held[n]] for n in run])
                taken.update(run)
        yield runs
        held = [place for n, place in enumerate(held) if n not in taken]
        old, passed = old.intersection(held), passed + len(taken)
        old, passed = (old, passed) if old else (set(held), 0)


def interleaved(lists, cycle_length, block_length):
    waiting, places = list(map(iter, lists)), [None] * cycle_length
    while waiting or any(places):
        for number in range(cycle_length):
            places[number] = places[number] or (waiting.pop(0) if waiting else None)
            block = list(itertools.islice(places[number] or (), block_length))
            yield from block
            if len(block) < block_length:
                places[number] = None


def mixed(cases, weights, stop):
    numbers = [fl.source([number]) for number in range(len(cases))]
    turns = list(fl.mix(numbers, weights, "never").take(sum(weights)))
    assert list(map(turns.count, range(len(cases)))) == weights

    def step(*inputs):
        taken, ended = [0] * len(inputs), set()
        for turn in itertools.cycle(turns):
            if taken[turn] >= len(inputs[turn]):
                ended.add(turn)
                if stop == "first" or len(ended) == len(inputs):
                    return
            yield inputs[turn][taken[turn] % len(inputs[turn])]
            taken[turn] += 1

    return combined(cases, fl.mix([case.pipe for case in cases], weights, stop), step)


def muxed(cases, longest):
    def step(*inputs):
        rounds = (itertools.zip_longest if longest else zip)(*inputs)
        return [x for each in rounds for x in each if x is not None]

    return combined(cases, fl.Pipe.mux(*(case.pipe for case in cases), longest=longest), step)


def concatenated(cases):
    return combined(cases, fl.Pipe.concat(*(case.pipe for case in cases)), itertools.chain)


def combined(cases, pipe, step):
    return Case(pipe, cache(lambda *ranks: list(step(*(case.model(*ranks) for case in cases)))))


def counting(count, first=0):
    values = range(first, first + count)
    return Case(fl.source(values), lambda *_: list(values))


class Builder:
    """Each `op_` method adds one operation. With `draws`, the model doesn't hold."""

    def __init__(self, seed, draws=False, without=(), overlaps=False):
        """`overlaps` gives the same graph, with `concurrency` and `async def` here and there."""
        self.rng = random.Random(seed)
        self._overlaps = random.Random(f"overlaps {seed}") if overlaps else None
        self.draws = draws
        self.reads = []
        self.used = set()
        self._names = [name for name in OPERATIONS if name not in without]
        self._has_iterables = "iterable" not in without
        self._sources = itertools.count()

    def number(self, low, high):
        return self.rng.randint(low, high)

    def flag(self):
        return self.rng.random() < 0.5

    def concurrency(self):
        return self._overlaps and self._overlaps.choice([None, 1, 2, 5, 16])

    def is_async(self):
        return self._overlaps and self._overlaps.random() < 0.4

    def called(self, method, function):
        function = made_async(function) if self.is_async() else function
        return method(function, concurrency=self.concurrency())

    def source(self):
        first = 1000 * next(self._sources)
        values = list(range(first, first + self.rng.choice([0, 1, 7, 30, 45, 60, 90, 150])))
        data = Counted(values, self.reads)
        if self._has_iterables and self.rng.random() < 0.25:
            return Case(
                fl.source(lambda: map(data.__getitem__, range(len(data)))), lambda *_: values
            )
        data = AsyncCounted(values, self.reads) if self.is_async() else data
        return Case(fl.source(data, concurrency=self.concurrency()), lambda *_: values)

    def graph(self, length):
        case = self.source()
        for _ in range(length):
            name = self.rng.choice(self._names)
            longer = getattr(self, f"op_{name}")(case)
            if longer and len(longer.model(0, 1)) <= _LONGEST:
                case = longer
                self.used.add(name)
        return case

    def _extended(self, case, names, length, fewest, most):
        """With `length` more operations, each of which leaves from `fewest` to `most` elements."""
        for _ in range(100 * length):
            longer = getattr(self, f"op_{self.rng.choice(names)}")(case)
            if longer and not longer.is_sharded and fewest <= len(longer.model(0, 1)) <= most:
                case, length = longer, length - 1
                if not length:
                    return case
        raise AssertionError("no operation fits")

    def joined(self, cases, how):
        if how == "mix":
            weights = [self.rng.choice([1, 1, 1, 2, 9]) for _ in cases]
            return mixed(cases, weights, self.rng.choice(["first", "all"]))
        return muxed(cases, self.flag()) if how == "mux" else concatenated(cases)

    def wide(self, how):
        """Dozens of streamed inputs."""
        inputs = []
        for number in range(self.number(24, 40)):
            case = self._extended(
                counting(self.number(8, 20), 1000 * number), self._names, 1, 8, 30
            )
            inputs.append(case.then(case.pipe.filter(lambda _: True), list))
        case = self.joined(inputs, how)
        case = case.then(case.pipe.take(_LONGEST), lambda xs: xs[:_LONGEST])
        return self._extended(case, self._names, 1, 12, _LONGEST)

    def deep(self):
        """A chain of over a hundred operations."""
        case, names = counting(20), [name for name in self._names if name not in _BRANCHING]
        for _ in range(self.number(51, 60)):
            case = self._extended(case, names, 1, 10, 24).map(digest)
        return case

    def swollen(self, case, first, size):
        """Each number with an array, which grows from one byte to `size` at number `first`."""
        case = case.map(lambda n: (n, np.zeros(size if n >= first else 1, np.uint8)))
        return case.then(case.pipe.filter(bool), list)

    def uneven(self, tiny, large, size):
        """Tasks that were sized for `tiny` elements meet `large` ones."""
        case = self.swollen(counting(tiny + large), tiny, size)
        return self._extended(case, _PASSING_ON, 2, large // 4, 2 * (tiny + large)).map(outline)

    def drying(self, has_custom_operation):
        """An endless input that has nothing more to give once `take` has what it needs."""
        last = self.number(100, 200)
        case = Case(fl.source(itertools.count), lambda *_: range(last))
        case = case.then(case.pipe.filter(lambda n: n < last), list)
        names = self.rng.choices(["map", "filter", "flat_map", "skip", "shuffle", "batch"], k=3)
        for name in [*names[:2], *["running_digest"] * has_custom_operation, names[2]]:
            longer = getattr(self, f"op_{name}")(case)
            # These hold elements back until their input ends, which here it never does.
            held = {"shuffle": 50, "batch": 1}.get(name, 0)
            if len(longer.model(0, 1)) > held + 8:
                case = longer.then(longer.pipe, lambda xs, held=held: xs[: len(xs) - held])
        return case._replace(pipe=case.pipe.take(len(case.model(0, 1))))

    def op_map(self, case):
        drawn = lambda x: digest((x, random.random(), np.random.rand()))  # noqa: E731
        function = drawn if self.draws else digest
        return case.then(self.called(case.pipe.map, function), lambda xs: map(function, xs))

    def op_random_map(self, case):
        most = 1000 if self.draws else 1
        pipe = self.called(case.pipe.random_map, lambda x, rng: digest(x) + int(rng.integers(most)))
        return case.then(pipe, lambda xs: map(digest, xs))

    def op_decode(self, case):
        named = case.map(lambda x: (digest(x), os.devnull))
        read = named.then(named.pipe.read_files(1), lambda xs: [(x, b"") for x, _ in xs])
        files = read.map(lambda pair: ("label.cls", b"%d" % pair[0] + pair[1]))
        return files.then(files.pipe.decode(), lambda xs: [(name, int(b)) for name, b in xs])

    def op_filter(self, case):
        def keeps(x):
            return digest(x) % 3 > 0

        return case.then(self.called(case.pipe.filter, keeps), lambda xs: filter(keeps, xs))

    def op_batched(self, case):
        case = case.map(digest)
        pipe = case.pipe.filter(lambda xs: xs % 4 > 0, batched=True)
        pipe = pipe.map(lambda xs: xs // 2, batched=True)
        # To ids and back, since `Tokenize` too takes whole tasks.
        pipe = pipe.map(lambda x: " ".join(str(x))).map(digit_tokens())
        pipe = pipe.map(lambda ids: int("".join(map(str, ids))))
        return case.then(pipe, lambda xs: [x // 2 for x in xs if x % 4])

    def op_window(self, case):
        size, stride, pad = self.number(1, 3), self.number(1, 4), self.flag()
        within = (lambda x: digest(x) % 4 > 0) if self.flag() else None

        def step(xs):
            runs = [list(run) for _, run in itertools.groupby(xs, within or (lambda _: 0))]
            cut = [run[n : n + size] for run in runs for n in range(0, len(run), stride)]
            return [w + w[-1:] * (size - len(w)) for w in cut if pad or len(w) == size]

        return case.then(case.pipe.window(size, stride, within=within, pad=pad), step)

    def op_flat_map(self, case):
        def drawn(x):
            return (digest((y, random.random())) for y in spread(x))

        pipe = case.pipe.flat_map(drawn if self.draws else spread)
        return case.then(pipe, lambda xs: [y for x in xs for y in spread(x)])

    def op_batch(self, case):
        size, drop = self.number(1, 4), self.flag()
        return case.then(case.pipe.batch(size, drop), lambda xs: chunks(xs, size, drop))

    def op_unbatch(self, case):
        if not all(isinstance(x, list) for x in case.model(0, 1)) or self.draws or case.is_sharded:
            case = self.op_batch(case)
        return case.then(case.pipe.unbatch(), itertools.chain.from_iterable)

    def op_collate(self, case):
        case = self.op_batch(case.map(digest))
        return case.then(case.pipe.collate().map(np.ndarray.tolist), list)

    def op_fork(self, case):
        left, right = (Case(branch, case.model) for branch in case.pipe.fork(2))
        return self.op_zip(left.map(digest), self.op_filter(right) if self.flag() else right)

    def op_cache(self, case):
        try:
            return Case(case.pipe.cache(), case.model)
        except fl.ArgumentError:
            return case

    def op_demux(self, case):
        def branch(pipe, number):
            return case.then(pipe, lambda xs: [x for x in xs if digest(x) % 2 == number])

        return self.op_mux(*map(branch, case.pipe.demux(2, lambda x: digest(x) % 2), (0, 1)))

    def op_concat(self, case):
        return concatenated([case, self.graph(1)])

    def op_zip(self, case, other=None):
        other = other or self.graph(1)
        if case.is_sharded or other.is_sharded:  # their lengths depend on the rank
            return None
        count = min(len(case.model(0, 1)), len(other.model(0, 1)))
        count //= 2 if self.draws else 1  # the model then only says which lengths are likely
        return combined([case, other], case.pipe.take(count).zip(other.pipe.take(count)), zip)

    def op_mux(self, case, other=None):
        return muxed([case, other or self.graph(1)], self.flag())

    def op_mix(self, case):
        other, weights = self.graph(1), [self.number(1, 3), self.number(1, 3)]
        if self._may_be_empty(case) or self._may_be_empty(other):
            return None
        return mixed([case, other], weights, self.rng.choice(["first", "all"]))

    def op_named_mix(self, case):
        other = self.graph(1)
        if any(self._may_be_empty(each) or each.is_sharded for each in (case, other)):
            return None
        shares, change = self.rng.choice([(1, 1), (3, 1), (1, 7)]), self.number(1, 60)
        schedule = [(0, dict(zip("ab", shares, strict=True))), (change, {"a": 1})]
        size = (lambda x: 1 + digest(x) % 4) if self.flag() else None
        first_turns = [fl.source([0]), fl.source([1])]
        turns = list(fl.mix(first_turns, shares, "never").take(change))

        def whose_turn(given, largest):
            """Of those that aren't ahead, the one that would first be an element behind."""
            rates = [share / sum(shares) for share in shares]
            behind = [n for n in (0, 1) if given[n] / rates[n] <= sum(given)]
            return min(behind, key=lambda n: (given[n] / rates[n] + largest / rates[n], n))

        def step(*inputs):
            sources, given, largest = list(map(itertools.cycle, inputs)), [0, 0], 0
            for count in range(90):
                if sum(given) >= change:
                    turn = 0
                else:
                    turn = whose_turn(given, largest) if size else turns[count]
                yield (x := next(sources[turn]))
                given[turn] += size(x) if size else 1
                largest = max(largest, size(x) if size else 1)

        pipe = fl.mix({"b": other.pipe, "a": case.pipe}, schedule, "never", size)
        return combined([case, other], pipe.take(90), step)

    def op_take(self, case):
        count = self.number(0, 100)
        return case.then(case.pipe.take(count), lambda xs: xs[:count])

    def op_skip(self, case):
        count = self.number(0, 9)
        with contextlib.suppress(fl.ArgumentError):  # after a shuffle, where it would leak
            return case.then(case.pipe.skip(count), lambda xs: xs[count:])

    def op_random_split(self, case):
        # The model knows neither an element's place in its source nor the splits before this one.
        if self.draws and self.flag():
            with contextlib.suppress(fl.ArgumentError):
                return case.then(case.pipe.random_split([0.9, 0.1])[0], lambda xs: xs[::2])
        if "random_split" in repr(case.pipe):
            return None

        def first_part(pipe):
            return pipe.random_split([0.7, 0.3], seed=5, key=digest)[0]

        return case.then(first_part(case.pipe), lambda xs: first_part(fl.source(list(xs))))

    def _may_be_empty(self, case):
        """A pass that gives nothing raises. With draws, the model only says what is likely."""
        lengths = [len(case.model(rank, world)) for world in (1, 2, 3) for rank in range(world)]
        return min(lengths) < (8 if self.draws else 1)

    def op_repeat(self, case):
        if self._may_be_empty(case):
            return None
        if self.flag():
            return case.then(case.pipe.repeat(2), lambda xs: xs * 2)
        return case.then(case.pipe.repeat().take(70), lambda xs: (xs * 70)[:70])

    def op_shuffle(self, case):
        size, seed = self.number(1, 50), self.number(0, 99)

        def step(xs):
            places = fl.source(range(len(xs)) if case.has_random_access else lambda: range(len(xs)))
            order = list(places.shuffle(size, seed, reshuffle=False))
            assert sorted(order) == list(range(len(xs)))
            return [xs[place] for place in order]

        # The model is of a shuffle that stays where it is written, as it does after a skip.
        pipe = case.pipe if self.draws else case.pipe.skip(0)
        return case.then(pipe.shuffle(size, seed, reshuffle=self.draws), step)

    def _can_choose(self, case):
        return case.has_random_access and not case.is_sharded and len(case.pipe)

    def op_select(self, case):
        if not self._can_choose(case):
            return None
        chosen = self.rng.choices(range(len(case.pipe)), k=40)
        with contextlib.suppress(fl.ArgumentError):  # after a shuffle, where it would leak
            return case.then(case.pipe.select(chosen), lambda xs: [xs[place] for place in chosen])

    def op_sample(self, case):
        if not self._can_choose(case):
            return None
        weights = [self.draws] * (len(case.pipe) - 1) + [1]
        return case.then(case.pipe.sample(20, weights), lambda xs: xs[-1:] * 20)

    def op_sharding_filter(self, case):
        # After a mixture the inputs are dealt, and a short one may leave a rank with nothing.
        if case.is_sharded or re.search(r"\bm[iu]x\b", repr(case.pipe)):
            return None
        return Case(case.pipe.sharding_filter(), lambda r, world: case.model(r, world)[r::world])

    def op_groupby(self, case):
        size, room = self.number(1, 4), self.number(4, 12)

        def step(xs):
            groups = {}
            for x in xs:
                group = groups.setdefault(digest(x) % 5, [])
                group.append(x)
                if len(group) == size:
                    yield digest(x) % 5, groups.pop(digest(x) % 5)
                elif sum(map(len, groups.values())) == room:
                    largest = max(groups, key=lambda key: len(groups[key]))
                    yield largest, groups.pop(largest)
            yield from groups.items()

        options = {"buffer_size": room, "group_size": size, "guaranteed_group_size": 1}
        return case.then(case.pipe.groupby(lambda x: digest(x) % 5, keep_key=True, **options), step)

    def op_group_by_window(self, case):
        functions = (lambda x: digest(x) % 4), (lambda key: key + 1)
        pipe = case.pipe.group_by_window(functions[0], lambda *pair: pair, None, functions[1])
        return case.then(pipe, lambda xs: itertools.chain.from_iterable(windows(xs, *functions)))

    def op_bucket_by_length(self, case):
        def step(xs):
            found = windows(xs, lambda x: digest(x) % 9 // 3, [4, 3, 2].__getitem__)
            return [window for _, window in found]

        pipe = case.pipe.bucket_by_length(lambda x: digest(x) % 9, [3, 6], [4, 3, 2])
        return case.then(pipe, step)

    def op_batch_by_size(self, case):
        budget, padded = self.number(10, 14), self.flag()
        # With this little room each round has one list, so no draw decides their order.
        room = self.number(5, 40) if self.draws else self.number(2, 3)

        def size(x):
            return 1 + digest(x) % 5

        def step(xs):
            return itertools.chain(*sized_lists(xs, size, budget, room, padded))

        pipe = case.pipe.batch_by_size(size, budget, buffer_size=room, padded=padded)
        return case.then(pipe, step)

    def op_map_each(self, case):
        def drawn(x):
            return digest((x, random.random()))

        gather = self.rng.choice([self.op_batch, self.op_bucket_by_length, None])
        case = gather(case) if gather else case.map(spread)
        pipe = self.called(case.pipe.map_each, drawn if self.draws else digest)
        return case.then(pipe, lambda xs: [list(map(digest, x)) for x in xs])

    def op_group_by_reducer(self, case):
        def step(xs):
            keys = sorted({digest(x) % 40 for x in xs})
            return [digest([x for x in xs if digest(x) % 40 == key]) for key in keys]

        merge = (lambda earlier, later: earlier + later) if self.flag() else None
        reducer = fl.Reducer(lambda key: [], lambda state, x: [*state, x], digest, merge)
        return case.then(case.pipe.group_by_reducer(lambda x: digest(x) % 40, reducer), step)

    def op_pack(self, case):
        case, length = case.map(spread), self.number(1, 5)
        pipe = case.pipe.pack(length, eos=-1, last="drop").map(lambda row: row["tokens"].tolist())
        return case.then(pipe, lambda xs: chunks([y for x in xs for y in (*x, -1)], length, True))

    def op_pack_fields(self, case):
        case, length = case.map(spread), self.number(1, 5)
        fields = case.pipe.map(lambda x: {"a": x, "b": [-y for y in x]})
        pipe = fields.pack(length, pad={"b": 1}, last="pad").map(lambda row: row["b"].tolist())

        def step(xs):
            return [padded(row, length) for row in chunks([-y for x in xs for y in x], length)]

        return case.then(pipe, step)

    def op_pack_whole(self, case):
        case, length, room = case.map(spread), self.number(1, 8), self.number(1, 12)
        pipe = case.pipe.pack(length, eos=-1, split=False, buffer_size=room, pad=1)

        def step(xs):
            rows = best_fit([[*x, -1] for x in xs], length, room)
            return [padded(list(itertools.chain(*row)), length) for row in rows]

        return case.then(pipe.map(lambda row: row["tokens"].tolist()), step)

    def op_pack_samples(self, case):
        length, room = self.number(4, 9), self.number(1, 12)

        def size(x):
            return 1 + digest(x) % 4

        def step(xs):
            rows = best_fit([[x] * size(x) for x in xs], length, room)
            return [[piece[0] for piece in row] for row in rows]

        return case.then(case.pipe.pack_samples(size, length, buffer_size=room), step)

    def op_interleave(self, case):
        lengths = self.number(1, 4), self.number(1, 3)
        pipe = case.pipe.interleave(spread, *lengths)
        return case.then(pipe, lambda xs: interleaved(map(spread, xs), *lengths))

    def op_running_digest(self, case):
        return case.then(case.pipe.running_digest(), RunningDigest)


OPERATIONS = [name.removeprefix("op_") for name in vars(Builder) if name.startswith("op_")]
