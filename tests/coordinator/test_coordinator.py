"""The coordinator's core, driven by events alone."""

import random
from collections import Counter, defaultdict, deque
from itertools import count

import pytest

from feedline.coordinator.core import Coordinator, PeerLost, Received, TimePassed
from feedline.coordinator.job import PATIENCE_SECONDS
from feedline.coordinator.lane import (
    BUDGET_BYTES,
    FATAL_DEATHS,
    LARGEST_TASK,
    RESERVED_PARTS,
    TASK_SECONDS,
    fewest_parts,
)
from feedline.protocol import messages as m

CLIENT, POOL = b"client", 77


class Bench:
    """A coordinator with one job, and the inbox of each of its peers."""

    def __init__(self, workers=2, bundle=()):
        self.core, self.clock = Coordinator(), count()
        self.inboxes = defaultdict(deque)
        self.send(CLIENT, m.OpenJob("job", ("source",), "arena"), bundle)
        for pid in range(workers):
            self.join(pid)

    def happen(self, event):
        for peer, message, _ in self.core.handle(event):
            self.inboxes[peer].append(message)

    def send(self, peer, message, frames=()):
        self.happen(Received(peer, message, frames))

    def join(self, pid):
        self.send(b"%d" % pid, m.WorkerReady("job", "host", pid, POOL, pid, next(self.clock)))

    def exit(self, pid, site=0, key=0):
        who = "job", "host", pid, POOL, pid, next(self.clock)
        self.send(b"supervisor", m.WorkerExited(*who, "was killed", 0, site, key))

    def ask(self, stop, lane=0, **options):
        self.send(CLIENT, m.Request(lane, 0, 0, stop, 0, b"", **options))

    def tasks(self, pid):
        return self.inboxes[b"%d" % pid]

    def answer(self, pid, seconds=1.1 * TASK_SECONDS, size=100, reached=None):
        """The worker does its oldest task, at this cost for each position."""
        task = self.tasks(pid).popleft()
        steps = task.stop - task.start
        position, skip = reached or (task.stop, 0)
        self.send(b"%d" % pid, m.Result(task.number, position, skip, size * steps, seconds * steps))
        return task

    def work_until_idle(self, pids, **cost):
        done = []
        while busy := [pid for pid in pids if self.tasks(pid)]:
            done += [self.answer(pid, **cost) for pid in busy]
        return done

    def told(self, kind):
        return [message for message in self.inboxes[CLIENT] if isinstance(message, kind)]

    def consume(self, pids, stop, **cost):
        """Work and take parts in order up to `stop`. Returns the parts."""
        position, taken = 0, []
        while position < stop:
            self.work_until_idle(pids, **cost)
            (part,) = [part for part in self.told(m.Part) if part.start == position]
            self.inboxes[CLIENT].remove(part)
            self.send(CLIENT, m.Taken(part.lane, (part.slot,)))
            position = part.position
            taken.append(part)
        return taken


def test_every_position_is_delivered_once():
    bench = Bench(workers=3)
    bench.ask(5000)
    parts = bench.consume(range(3), 5000, seconds=1e-4)
    assert [p for part in parts for p in range(part.start, part.position)] == list(range(5000))
    assert bench.told(m.Part) == []


@pytest.mark.parametrize(
    ("seconds", "size"),
    [(1, 1), (TASK_SECONDS / 1.2, 2), (TASK_SECONDS / 49.5, 50), (1e-9, LARGEST_TASK)],
)
def test_tasks_are_sized_by_their_cost(seconds, size):
    bench = Bench()
    bench.ask(10**9)
    parts = bench.consume([0, 1], 30 * size, seconds=seconds, size=1)
    assert parts[0].position == 1
    assert parts[-1].position - parts[-1].start == size


@pytest.mark.parametrize(("has_elements", "times"), [(False, 1), (True, 4)])
def test_only_tasks_of_elements_grow_as_their_stage_works_on(has_elements, times):
    bench = Bench()
    bench.ask(10**9, has_elements=has_elements)
    parts = bench.consume([0, 1], 4000, seconds=TASK_SECONDS / 9.9, size=1)
    sizes = [part.position - part.start for part in parts]
    assert (sizes[20], sizes[-1]) == (10, 10 * times)


def test_a_client_that_takes_nothing_stops_the_work_at_the_byte_budget():
    bench, size = Bench(), BUDGET_BYTES // 6
    bench.ask(10**9)
    done = bench.work_until_idle([0, 1], size=size)
    assert BUDGET_BYTES <= len(done) * size <= BUDGET_BYTES + size
    bench.send(CLIENT, m.Taken(0, ()))
    assert len(bench.work_until_idle([0, 1], size=size)) == 1


def test_the_next_epoch_gets_one_part_and_what_this_one_leaves_of_the_budget():
    bench, size = Bench(), BUDGET_BYTES // 6
    bench.ask(6, priority=1)
    bench.ask(10**9, lane=1, priority=2)
    lanes = [task.lane for task in bench.work_until_idle([0, 1], size=size)]
    assert (lanes.count(0), lanes.count(1)) == (6, 1)
    for _ in range(6):
        bench.send(CLIENT, m.Taken(0, ()))
    assert len(bench.work_until_idle([0, 1], size=size)) == 5


def test_small_parts_count_as_large_ones_whose_slots_they_take():
    bench = Bench(workers=1)
    bench.ask(10**9)
    bench.answer(0, size=BUDGET_BYTES // 5)
    assert len(bench.work_until_idle([0], size=1)) == 5


def test_prefetch_limits_the_positions_ahead():
    bench = Bench(workers=4)
    bench.ask(100, prefetch=3)
    assert sorted(task.start for task in bench.work_until_idle(range(4), seconds=0)) == [0, 1, 2]


def test_prefetch_holds_when_tasks_shrink_because_workers_join():
    bench = Bench(workers=1)
    bench.ask(100, prefetch=8)
    done = bench.work_until_idle([0], seconds=0)
    for pid in (1, 2, 3):
        bench.join(pid)
    done += bench.work_until_idle(range(4), seconds=0)
    assert max(task.stop - task.start for task in done) > 1
    assert max(task.stop for task in done) == 8


def test_others_go_on_past_a_slow_task():
    bench = Bench()
    bench.ask(100)
    assert [task.start for task in bench.work_until_idle([1], seconds=1)][:3] == [1, 2, 3]


def test_lanes_are_served_by_priority():
    bench = Bench(workers=0)
    bench.ask(2, lane=0, priority=5)
    bench.ask(2, lane=1, priority=1)
    bench.join(0)
    assert [task.lane for task in bench.work_until_idle([0])] == [1, 1, 0, 0]


WIDTH = 40


def wide_bench(workers):
    """With so many lanes of elements that they share a budget. Workers join after the requests."""
    bench = Bench(workers=0)
    for lane in range(WIDTH):
        bench.ask(10**9, lane, priority=lane, has_elements=True)
    for pid in range(workers):
        bench.join(pid)
    return bench


def take_from(bench, lane, **cost):
    """As a client does: it says what it waits for, and takes that lane's earliest part."""
    bench.send(CLIENT, m.Waiting(lane))
    bench.work_until_idle([0, 1], **cost)
    parts = [part for part in bench.told(m.Part) if part.lane == lane]
    assert parts, "the client would wait for ever"
    bench.inboxes[CLIENT].remove(part := min(parts, key=lambda part: part.start))
    bench.send(CLIENT, m.Taken(lane, (part.slot,)))
    return part


def test_the_lane_that_the_client_waits_for_is_served_first():
    bench = wide_bench(workers=0)
    bench.send(CLIENT, m.Waiting(WIDTH - 1))
    bench.join(0)
    assert [task.lane for task in bench.work_until_idle([0])] == [WIDTH - 1, *range(WIDTH - 1)]


def test_among_many_lanes_a_heavy_one_gets_more_parts_while_it_is_heavy():
    bench = wide_bench(workers=2)
    for heavy in (7, 30):
        for _ in range(30):
            take_from(bench, heavy)
        bench.work_until_idle([0, 1])
        ready = Counter(part.lane for part in bench.told(m.Part))
        assert ready[heavy] >= fewest_parts(2)
        assert {ready[lane] for lane in range(WIDTH) if lane not in (7, 30)} == {1}
    for _ in range(ready[7]):
        take_from(bench, 30)
        take_from(bench, 30)
        take_from(bench, 7)
    bench.work_until_idle([0, 1])
    assert sum(part.lane == 7 for part in bench.told(m.Part)) < ready[7]


def test_parts_shrink_so_that_one_for_each_lane_fits_in_the_budget():
    bench = wide_bench(workers=0)
    for lane in range(WIDTH, 500):
        bench.ask(10**9, lane, has_elements=True)
    bench.join(0)
    tasks = bench.work_until_idle([0], seconds=1e-6, size=10_000)
    assert sorted(task.lane for task in tasks) == list(range(500))
    assert sum(task.part_bytes for task in tasks) <= BUDGET_BYTES
    assert BUDGET_BYTES / 2 < sum(part.slot_bytes for part in bench.told(m.Part)) <= BUDGET_BYTES


@pytest.mark.parametrize("size", [BUDGET_BYTES // 12, 2 * BUDGET_BYTES])
def test_large_elements_stay_within_the_shared_budget_and_any_awaited_lane_is_served(size):
    bench, rng, taken = wide_bench(workers=2), random.Random(0), Counter()
    for lane in rng.choices(range(WIDTH), k=300):
        assert take_from(bench, lane, size=size).start == taken[lane]
        taken[lane] += 1
        bench.work_until_idle([0, 1], size=size)
        assert len(bench.told(m.Part)) <= BUDGET_BYTES // size + fewest_parts(2) + 1


def test_closed_lanes_give_their_share_of_the_budget_back():
    bench, size = wide_bench(workers=2), BUDGET_BYTES // 12
    served = {task.lane for task in bench.work_until_idle([0, 1], size=size)}
    assert 12 <= len(served) < WIDTH / 2
    for lane in served:
        bench.send(CLIENT, m.CloseLane(lane))
    assert len(bench.work_until_idle([0, 1], size=size)) >= 12


def test_steps_are_made_though_elements_have_spent_the_shared_budget():
    bench = wide_bench(workers=2)
    bench.work_until_idle([0, 1], size=BUDGET_BYTES)
    bench.ask(3, lane=WIDTH)
    assert {task.lane for task in bench.work_until_idle([0, 1])} == {WIDTH}


def test_slots_are_reused_but_never_while_the_client_holds_them():
    bench = Bench()
    bench.ask(10**9)
    first = bench.answer(0)
    bench.inboxes[CLIENT].clear()
    bench.send(CLIENT, m.Taken(0, ()))
    seen = set()
    for _ in range(200):
        seen |= {task.slot for task in bench.work_until_idle([0, 1])}
        part = min(bench.told(m.Part), key=lambda part: part.start)
        bench.inboxes[CLIENT].remove(part)
        bench.send(CLIENT, m.Taken(0, (part.slot,)))
    assert first.slot not in seen
    assert len(seen) < 40


def test_a_lost_workers_task_goes_to_another_even_with_no_credit_left():
    bench = Bench()
    bench.ask(10**9)
    bench.work_until_idle([1], size=BUDGET_BYTES)
    bench.happen(PeerLost(b"0"))
    assert bench.tasks(1)[0].start == 0


def test_a_lost_workers_slot_waits_until_it_has_exited():
    bench = Bench(workers=1)
    bench.ask(1)
    slot = bench.tasks(0)[0].slot
    bench.happen(PeerLost(b"0"))
    bench.join(1)
    assert bench.answer(1).slot != slot
    bench.exit(0)
    bench.ask(1, lane=1)
    assert bench.tasks(1)[0].slot == slot


def test_a_result_from_a_worker_that_was_given_up_is_dropped():
    bench = Bench(workers=1)
    bench.ask(1)
    bench.exit(0)
    bench.answer(0)
    assert bench.told(m.Part) == []
    assert "was killed" in bench.told(m.Notice)[0].text


def test_a_result_for_a_closed_lane_is_dropped_and_frees_its_slot():
    bench = Bench(workers=1)
    bench.ask(100)
    bench.send(CLIENT, m.CloseLane(0))
    (task,) = bench.work_until_idle([0])
    bench.ask(1, lane=1)
    assert bench.told(m.Part) == []
    assert bench.tasks(0)[0].slot == task.slot


def test_a_long_task_goes_on_in_its_worker_and_a_retry_skips_what_was_delivered():
    bench = Bench()
    bench.ask(1)
    bench.answer(0, reached=(0, 7))
    assert [(task.start, task.skip) for task in bench.tasks(0)] == [(0, 7)]
    assert not bench.tasks(1)
    bench.exit(0)
    assert [(task.start, task.skip) for task in bench.tasks(1)] == [(0, 7)]


def test_the_long_task_that_the_client_awaits_keeps_a_reserve_of_credit():
    bench = Bench()
    bench.ask(10**9)
    bench.work_until_idle([1], size=BUDGET_BYTES)
    skip = 0
    while bench.tasks(0):
        skip += 1
        bench.answer(0, size=BUDGET_BYTES, reached=(0, skip))
    assert skip == RESERVED_PARTS


def test_a_call_that_keeps_killing_workers_is_declared_fatal():
    bench = Bench(workers=0)
    bench.ask(1)
    for pid in range(FATAL_DEATHS):
        bench.join(pid)
        assert bench.tasks(pid)[0].fatal == ()
        bench.exit(pid, site=3, key=42)
    bench.join(99)
    assert [call[:2] for call in bench.tasks(99)[0].fatal] == [(3, 42)]


def test_workers_that_only_die_fail_the_job():
    bench = Bench(workers=0)
    bench.ask(1)
    for pid in range(8):
        assert bench.told(m.JobFailed) == []
        bench.join(pid)
        bench.exit(pid)
    assert "8 workers died in a row" in bench.told(m.JobFailed)[0].reason


def test_many_workers_that_die_at_once_do_not_fail_the_job():
    bench = Bench(workers=40)
    bench.ask(1000)
    for pid in range(40):
        bench.exit(pid)
    assert bench.told(m.JobFailed) == []


def test_work_with_no_worker_fails_in_the_end_but_an_idle_job_waits():
    bench = Bench(workers=0)
    bench.happen(TimePassed(10 * PATIENCE_SECONDS))
    bench.ask(1)
    bench.happen(TimePassed(PATIENCE_SECONDS - 1))
    assert bench.told(m.JobFailed) == []
    bench.happen(TimePassed(1))
    assert "feedline worker" in bench.told(m.JobFailed)[0].reason


def test_pools_start_a_job_whenever_they_join_and_stop_it_with_its_client():
    bench = Bench(workers=0, bundle=[b"code"])
    bench.send(b"pool", m.PoolReady("host", 1, 2, POOL))
    bench.happen(PeerLost(CLIENT))
    assert [type(message) for message in bench.inboxes[b"pool"]] == [m.StartJob, m.StopJob]
    assert bench.core.jobs == {}


def test_the_last_event_of_a_group_brings_out_the_tasks_that_earlier_ones_allow():
    bench = Bench(workers=1)
    bench.ask(100)
    result = m.Result(bench.tasks(0).popleft().number, 1, 0, 0, TASK_SECONDS)
    sent = bench.core.handle(Received(b"0", result), more_follow=True)
    assert [type(each.message) for each in sent] == [m.Part]
    sent = bench.core.handle(Received(b"stranger", m.Waiting(0)))
    assert [(each.peer, each.message.start) for each in sent] == [(b"0", 1), (b"0", 2)]


def test_a_client_that_asked_for_a_position_twice_can_be_dropped():
    bench = Bench()
    bench.ask(1)
    bench.ask(1)
    bench.happen(PeerLost(CLIENT))
    assert not bench.core.jobs


def test_a_late_result_does_not_answer_a_later_job_of_the_same_name():
    bench = Bench(workers=1)
    bench.ask(1)
    late = bench.tasks(0).popleft()
    bench.happen(PeerLost(CLIENT))
    bench.send(CLIENT, m.OpenJob("job", ("source",), "another arena"))
    bench.join(0)
    bench.ask(1)
    bench.send(b"0", m.Result(late.number, 1, 0, 100, TASK_SECONDS))
    assert not bench.told(m.Part)


def test_workers_may_arrive_before_their_client():
    core = Coordinator()
    core.handle(Received(b"worker", m.WorkerReady("job", "host", 1, POOL, 0, 0)))
    core.handle(Received(CLIENT, m.OpenJob("job", (), "")))
    (sent,) = core.handle(Received(CLIENT, m.Request(0, 0, 0, 1, 0, b"order")))
    assert (sent.peer, sent.message.spec) == (b"worker", b"order")


@pytest.mark.parametrize(
    "message", [m.Request(0, 0, 0, 1, 0, b""), m.Result(0, 1, 0, 0, 0.0), m.Taken(0, (1,))]
)
def test_strangers_are_ignored(message):
    assert Bench().core.handle(Received(b"stranger", message)) == []
