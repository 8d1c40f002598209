"""The decision on a pool's size, against a seeded model of a host, a store and a trainer."""

import dataclasses
import itertools
import math
import random

import pytest

from feedline.protocol.totals import Totals
from feedline.workers.sizing import Limit, Room, Sizer, most_for

GB = 10**9
seeded = pytest.mark.parametrize("seed", range(8))


@dataclasses.dataclass
class World:
    """Times are seconds for one batch."""

    seed: int
    least: int = 2
    most: int = 64
    waiting: float = 1.0
    computing: float = 0.002
    step: float = 0.0
    cpus: float = 2
    # How many reads the store serves at once, and the batches a second that pass all else.
    store: float = math.inf
    elsewhere: float = math.inf
    memory: float = 100 * GB
    memory_each: float = 0.01 * GB
    batch_bytes: int = 1000
    batches_a_result: int = 1
    others: int = 0
    # The most workers that can be started.
    startable: float = math.inf
    # The threads that may start beyond those of the first workers. Each worker has three.
    threads: float = math.inf

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.sizer = Sizer(self.least, self.most)
        self.totals = Totals()
        self.sizes = [self.least]

    def noisy(self, value):
        return value * self.random.uniform(0.9, 1.1)

    def run(self, seconds):
        """Returns the sizes that the pool has had, without repeats."""
        first, end = len(self.sizes) - 1, self.totals.elapsed + seconds
        while self.totals.elapsed < end:
            self.report()
        return [size for size, _ in itertools.groupby(self.sizes[first:])]

    def report(self, pause=0):
        running = min(self.sizer.size, self.startable)
        workers, alone = running + self.others, self.waiting + self.computing
        supply = min(min(workers, self.store) / alone, self.cpus / self.computing)
        self.rate = min(supply, self.elsewhere, 1 / (self.step or 1e-9))
        cost = self.noisy(workers / supply if self.rate == supply else alone)
        batches = math.ceil(self.rate)
        seconds = self.noisy(batches / self.rate)
        waited = max(seconds - batches * self.step, 0) if self.rate * self.step < 0.999 else 0
        added = seconds + pause, waited, batches, batches * cost, batches * self.batch_bytes
        added += (batches / self.batches_a_result,)
        self.totals = Totals(*map(sum, zip(self.totals, added, strict=True)))
        if window := self.sizer.window(self.totals):
            used = self.rate * self.computing
            room = Room(
                max(self.cpus - used - 0.25, 0), self.free, used / workers, self.memory_each
            )
            threads = self.threads - 3 * (running - self.least)
            room = room._replace(threads=threads, threads_each=3)
            self.sizer.decide(window, room, running, self.others)
        self.sizes.append(self.sizer.size)

    @property
    def free(self):
        each = self.memory_each + 3 * self.batch_bytes * self.batches_a_result
        return max(self.memory - (self.sizer.size - self.least) * each, 0)


@seeded
def test_a_pool_that_waits_for_storage_is_twenty_times_as_fast_within_twenty_seconds(seed):
    world = World(seed, waiting=64 * 0.03, most=most_for(2))
    world.run(16)
    assert world.rate * 64 > 20 * 66
    assert world.run(1000) == [64]
    assert world.sizer.limit is Limit.COUNT


@seeded
def test_it_grows_until_the_trainer_stops_waiting(seed):
    world = World(seed, step=0.1)
    world.run(30)
    (size,) = world.run(1000)
    assert 10 <= size <= 20


@seeded
@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"waiting": 0, "computing": 0.1}, Limit.CPUS),
        ({"waiting": 0, "computing": 0.1, "cpus": 8, "least": 7}, Limit.CPUS),
        ({"cpus": 0.2}, Limit.CPUS),
        ({"step": 0.51}, None),
        ({"elsewhere": 1}, Limit.ELSEWHERE),
        ({"memory": GB, "memory_each": GB}, Limit.MEMORY),
        ({"memory": GB, "batch_bytes": GB // 4}, Limit.MEMORY),
        ({"threads": 5}, Limit.PROCESSES),
        ({"most": 2}, Limit.COUNT),
    ],
)
def test_it_adds_nothing(seed, changes, limit):
    world = World(seed, **changes)
    assert world.run(300) == [world.least]
    assert world.sizer.limit is limit


@seeded
def test_it_stops_short_of_filling_the_cpus(seed):
    world = World(seed, waiting=0.9, computing=0.1)
    assert 14 <= max(world.run(300)) <= 20
    assert world.sizer.limit is Limit.CPUS


@seeded
def test_workers_that_did_not_help_go_and_are_tried_ever_more_seldom(seed):
    world = World(seed, waiting=0.1, store=2)
    assert world.run(100) == [2, 16, 2]
    assert world.sizer.limit is Limit.CONTENTION
    assert world.run(2000) == [2, 16, 2, 16, 2]


@seeded
def test_it_keeps_as_many_as_the_store_can_serve(seed):
    world = World(seed, waiting=0.1, store=6)
    assert 5 <= world.run(100)[-1] <= 8


@seeded
def test_a_store_that_has_become_faster_is_found_out(seed):
    world = World(seed, waiting=0.1, store=2)
    world.run(60)
    world.store = math.inf
    assert world.run(120)[-1] == 64


@seeded
def test_added_workers_take_half_of_the_memory_and_go_when_others_need_it(seed):
    world = World(seed, memory=10 * GB, memory_each=0.5 * GB)
    assert 10 <= max(world.run(300)) <= 12
    assert world.sizer.limit is Limit.MEMORY
    world.memory = 5 * GB
    assert world.run(5)[-1] <= 7
    assert len(world.run(1000)) == 1


@seeded
def test_added_workers_take_half_of_the_threads_that_may_start(seed):
    world = World(seed, threads=120)
    assert max(world.run(300)) == 22
    assert world.sizer.limit is Limit.PROCESSES


@seeded
@pytest.mark.parametrize("was_refused", [False, True])
def test_it_grows_again_at_once_after_a_rest_and_later_after_a_refusal(seed, was_refused):
    world = World(seed)
    world.run(30)
    world.sizer.settle_for(2, was_refused)
    assert world.run(20)[-1] == (2 if was_refused else 64)
    assert world.run(150)[-1] == 64


@seeded
def test_results_of_many_batches_count_in_full(seed):
    world = World(seed, waiting=0.05, memory=3 * GB, batch_bytes=GB // 100, batches_a_result=16)
    assert 4 <= max(world.run(300)) <= 6
    assert world.sizer.limit is Limit.MEMORY


@seeded
def test_idle_workers_are_given_back_but_not_for_a_pause(seed):
    world = World(seed)
    assert world.run(30)[-1] == 64
    world.report(pause=600)
    assert world.run(30) == [64]
    world.step = 0.2
    assert 5 <= world.run(30)[-1] <= 13
    world.step = 5
    assert world.run(100)[-1] == 2


@seeded
def test_a_pool_beside_a_larger_one_is_judged_by_its_own_part(seed):
    assert World(seed, others=30, cpus=64, least=8).run(60)[-1] == 64


@seeded
def test_workers_that_never_start_are_waited_for_and_then_given_up(seed):
    world = World(seed, startable=5)
    assert world.run(250) == [2, 16]
    assert world.run(100) == [16, 5]


@pytest.mark.parametrize("seed", range(60))
def test_any_steady_pipe_settles_within_its_bounds(seed):
    draw = random.Random(seed)
    world = World(
        seed,
        least=draw.choice([1, 2, 7]),
        waiting=draw.choice([0, 0.05, 0.3, 1]),
        computing=draw.choice([0.002, 0.02, 0.2]),
        step=draw.choice([0, 0.01, 0.05, 0.3]),
        cpus=draw.choice([2, 8, 64]),
        store=draw.choice([3, 20, math.inf]),
        elsewhere=draw.choice([10, math.inf]),
        memory_each=draw.choice([0.01, 5]) * GB,
    )
    world.run(300)
    # At most one more trial, and its end.
    assert len(world.run(1500)) <= 3
    assert world.least <= min(world.sizes) <= max(world.sizes) <= world.most
    assert (max(world.sizes) - world.least) * world.memory_each <= world.memory / 2
