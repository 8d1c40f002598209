"""Functions that reuse a buffer, or change their own data in place."""

import dataclasses
import random

import numpy as np
import pytest
from marks import one_quick

import feedline as fl

any_workers = pytest.mark.parametrize("workers", one_quick([0, 2]))


@dataclasses.dataclass
class Record:
    value: object


def filling(buffer, wrap=lambda buffer: buffer):
    def fill(n):
        buffer[:] = n
        return wrap(buffer)

    return fill


def reusing_a_dict():
    sample = {}

    def fill(n):
        sample["n"] = n
        return sample

    return fill


def reusing_a_list():
    sample = []

    def fill(n):
        sample.clear()
        sample.append(n)
        return (sample,)

    return fill


def without_a_sign_of_writing():
    buffer = np.zeros(1)
    return lambda n: np.multiply(n, 1.0, buffer)


def with_equal_first_results():
    buffer, fill = np.zeros(1), np.multiply
    return lambda n: fill(n * (n >= 40), 1.0, buffer)


def from_a_ring():
    ring = np.zeros((3, 1))
    return lambda n: filling(ring[n % 3])(n)


def only_late():
    buffer = np.zeros(100_000)
    return lambda n: np.array([n]) if n < 50 or n % 8 == 0 else filling(buffer)(n)[:1]


class MadeAtFirstUse:
    buffer = None

    def __call__(self, n):
        if self.buffer is None:
            self.buffer = np.zeros(1)
        self.buffer[:] = n
        return self.buffer


REUSING = {
    "array": lambda: filling(np.zeros(1)),
    "view": lambda: filling(np.zeros(4), lambda buffer: buffer[1:2]),
    "inside": lambda: filling(np.zeros(1), lambda buffer: {"a": [(buffer,)]}),
    "record": lambda: filling(np.zeros(1), Record),
    "dict": reusing_a_dict,
    "list": reusing_a_list,
    "no sign": without_a_sign_of_writing,
    "ring": from_a_ring,
    "late": only_late,
    "first use": MadeAtFirstUse,
}


def number_in(sample):
    while not np.isscalar(sample):
        sample = vars(sample) if isinstance(sample, Record) else sample
        sample = next(iter(sample.values())) if isinstance(sample, dict) else sample[0]
    return sample


@pytest.mark.parametrize("make", REUSING.values(), ids=REUSING)
@pytest.mark.parametrize("size", [1, 8])
def test_a_reused_buffer_gives_each_sample_its_own_value(make, size):
    batches = list(fl.source(range(64)).map(make()).batch(size))
    assert [number_in(sample) for batch in batches for sample in batch] == list(range(64))


def test_a_buffer_is_found_before_its_contents_differ():
    batches = list(fl.source(range(64)).map(with_equal_first_results()).batch(8).collate())
    assert np.ravel(batches).tolist() == [0] * 40 + list(range(40, 64))


@any_workers
def test_a_reused_buffer_is_collated_rightly(workers):
    makers = (REUSING[name] for name in ("array", "no sign", "ring", "late", "first use"))
    first, *others = (fl.source(range(64)).map(make()) for make in makers)
    with fl.Loader(first.zip(*others).batch(8).collate(), workers=workers) as loader:
        rows = np.concatenate([np.hstack(batch) for batch in loader])
    assert rows.tolist() == [[n] * 5 for n in range(64)]


@pytest.mark.parametrize("kind", ["array", "no sign"])
def test_a_data_set_may_reuse_a_buffer_in_getitems(kind):
    class Data:
        __getitem__ = staticmethod(REUSING[kind]())

        def __len__(self):
            return 8

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert np.ravel(list(fl.source(Data()).batch(4).collate())).tolist() == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4])
def test_a_reused_tensor(size):
    import torch

    for fill in (
        filling(torch.zeros(1)),
        filling(torch.zeros(3), lambda buffer: buffer[:1]),
        filling(torch.zeros(1), lambda buffer: buffer.numpy()),
        filling(torch.zeros(1), lambda buffer: buffer.detach()),
        filling(np.zeros(1), torch.from_numpy),
    ):
        batches = list(fl.source(range(8)).map(fill).batch(size))
        assert [float(sample[0]) for batch in batches for sample in batch] == list(range(8))


def test_fresh_results_are_not_copied_or_made_twice():
    made = []

    def make(n):
        sample = {"x": np.zeros(2)}
        sample["x"] += n
        made.append(id(sample["x"]))
        return sample

    batches = list(fl.source(range(64)).map(make).batch(8))
    assert [id(sample["x"]) for batch in batches for sample in batch] == made


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index]


def halved(row):
    row /= 2
    return row


class Halving(Rows):
    def __getitem__(self, index):
        return halved(self.rows[index])


class HalvingAndCopying(Rows):
    def __getitem__(self, index):
        return halved(self.rows[index])[:1] + 0


class Rebinding(Rows):
    def __getitem__(self, index):
        record = self.rows[index]
        record["x"] = record["x"] / 2
        return record


def eights(width=1):
    return np.full((4, width), 8.0)


IN_PLACE = {
    "own rows": lambda: fl.source(Halving(eights())),
    "large rows": lambda: fl.source(Halving(eights(50_000))),
    "a list of arrays": lambda: fl.source(Halving([row.copy() for row in eights()])),
    "rows that aren't returned": lambda: fl.source(HalvingAndCopying(eights(50_000))),
    "records": lambda: fl.source(Rebinding([{"x": 8.0} for _ in range(4)])),
    "a later map": lambda: fl.source(Rows(eights())).map(halved),
    "a later map of records": lambda: fl.source(Rows([{"x": row} for row in eights()])).map(
        lambda record: halved(record["x"])
    ),
}


@any_workers
def test_changes_in_place_do_not_add_up(workers):
    first, *others = (make().map(number_in) for make in IN_PLACE.values())
    with fl.Loader(first.zip(*others).repeat(2).batch(3), workers=workers) as loader:
        for _ in range(3):
            assert [row for batch in loader for row in batch] == [(4,) * len(IN_PLACE)] * 8


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1, "start_method": "fork"}])
def test_changes_to_a_tensor_in_place_do_not_add_up(options):
    import torch

    data = Halving(torch.full((4, 50_000), 8.0))
    with fl.Loader(fl.source(data).map(lambda row: row[-1].item()), **options) as loader:
        assert [list(loader) for _ in range(3)] == [[4] * 4] * 3


@any_workers
def test_an_iterable_that_changes_its_data_starts_from_it_each_time(workers):
    class Shuffling:
        def __init__(self):
            self.order, self.rows = list(range(300)), np.full((300, 1), 8.0)

        def __iter__(self):
            random.shuffle(self.order)
            for index in self.order:
                yield index, halved(self.rows[index])[0]

    def epoch(loader, number):
        loader.set_epoch(number)
        return list(loader)

    source = fl.source(Shuffling())
    with fl.Loader(source.zip(source.repeat(2).skip(300)), workers=workers) as loader:
        last = [epoch(loader, number) for number in range(3)][-1]
    for side in zip(*last, strict=True):
        assert sorted(side) == [(index, 4) for index in range(300)]
    source = fl.source(Shuffling())
    assert epoch(fl.Loader(source.zip(source.repeat(2).skip(300)), workers=0), 2) == last


def test_random_erasing_in_place_does_not_add_up():
    class Erasing(Rows):
        def __getitem__(self, index):
            row = self.rows[index]
            row[random.randrange(100)] = 0
            return row

    loader = fl.Loader(fl.source(Erasing(eights(100))).batch(4).collate(), workers=0)
    assert [(batch == 0).sum() for _ in range(4) for batch in loader] == [4] * 4


def test_the_trainers_writes_to_a_batch_do_not_reach_the_data():
    loader = fl.Loader(fl.source(Rows(eights())), workers=0)
    assert [halved(row)[0] for _ in range(2) for row in loader] == [4] * 8


def test_the_trainers_writes_to_the_data_are_not_undone():
    loader = fl.Loader(fl.source(data := Halving(eights(50_000))).map(number_in), workers=0)
    assert list(loader) == [4] * 4
    data.rows[:] = 20
    assert list(loader) == [10] * 4


def test_caches_in_arrays_are_left_alone():
    class Cached(Rows):
        def __init__(self):
            self.rows, self.is_read = np.zeros((4, 1)), np.zeros(4, bool)

        def __getitem__(self, index):
            if not self.is_read[index]:
                self.rows[index], self.is_read[index] = index + 1, True
            return self.rows[index]

    class LastChunk(Rows):
        chunk = None

        def __getitem__(self, index):
            if self.chunk != index // 2:
                self.chunk = index // 2
                self.rows[:, 0] = np.arange(2) + 2 * self.chunk + 1
            return self.rows[index % 2]

    cached = Cached()
    for data in cached, LastChunk(np.zeros((2, 1))):
        loader = fl.Loader(fl.source(data).batch(4).collate(), workers=0)
        assert np.ravel([*loader, *loader]).tolist() == [1, 2, 3, 4] * 2
    assert cached.is_read.all()


def test_a_change_in_place_that_cannot_be_undone_is_refused():
    pipe = fl.source(HalvingAndCopying(eights(600_000))).batch(2)
    with pytest.raises(fl.ArgumentError, match=r"HalvingAndCopying\.rows in place.*\.copy\(\)"):
        list(pipe)
