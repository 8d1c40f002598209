"""The coordinator's rules for jobs with several clients or a sequencer, driven by events alone."""

import random
from collections import Counter, defaultdict
from itertools import count

import pytest

from feedline.coordinator.core import Coordinator, PeerLost, Received, TimePassed
from feedline.coordinator.lane import TASK_SECONDS
from feedline.protocol import messages as m


class Bench:
    """A coordinator with the shared job "job", and the inbox of each peer. Peers are names."""

    def __init__(self, *clients):
        self.core, self.clock, self.inboxes = Coordinator(), count(), defaultdict(list)
        for name in clients:
            self.open(name)

    def happen(self, event):
        for peer, message, _ in self.core.handle(event):
            self.inboxes[peer].append(message)

    def send(self, peer, message, frames=()):
        self.happen(Received(peer, message, frames))

    def take(self, peer, kind):
        """The messages of this kind that have come since the last look."""
        found = [message for message in self.inboxes[peer] if isinstance(message, kind)]
        self.inboxes[peer] = [each for each in self.inboxes[peer] if not isinstance(each, kind)]
        return found

    def open(self, peer, job="job", client=None):
        client = next(self.clock) if client is None else client
        self.send(peer, m.OpenJob(job, ("source",), peer, client, "name", job.encode()))

    def join(self, peer, number=m.SEQUENCER, pool=0):
        self.send(peer, m.WorkerReady("job", "host", 1, pool, number, next(self.clock), peer))

    def bury_sequencer(self):
        who = "job", "host", 1, 0, m.SEQUENCER
        self.send("supervisor", m.WorkerExited(*who, next(self.clock), "was killed"))

    def ask(self, client, lane=0, stop=1000, **options):
        self.send(client, m.Request(lane, 0, 0, stop, 0, b"", **options))

    def work(self, peer, most=1000):
        """It answers tasks until it has none, or has done so many. Returns them."""
        done = []
        while len(done) < most and (tasks := self.take(peer, m.Task)):
            for task in tasks:
                seconds = 1.1 * TASK_SECONDS * (task.stop - task.start)
                self.send(peer, m.Result(task.number, task.stop, 0, 100, seconds))
            done += tasks
        return done


def test_clients_take_turns_and_get_only_their_own_parts():
    bench = Bench("a", "b")
    bench.ask("a")
    bench.ask("b")
    bench.join("worker", 0)
    tasks = bench.work("worker")
    assert [task.arena for task in tasks[:6]] == ["a", "b"] * 3
    assert len({task.lane for task in tasks}) == 2
    for client, made in Counter(task.arena for task in tasks).items():
        assert [(p.lane, p.start) for p in bench.take(client, m.Part)] == [
            (0, start) for start in range(made)
        ]


def test_a_client_that_takes_nothing_stalls_nobody():
    bench = Bench("idle", "busy")
    bench.ask("idle")
    bench.ask("busy")
    bench.join("worker", 0)
    bench.work("worker")
    for _ in range(100):
        bench.send("busy", m.Taken(0, ()))
        assert [task.arena for task in bench.work("worker")] == ["busy"]


def test_a_job_ends_with_its_last_client():
    bench = Bench("a", "b")
    bench.send("pool", m.PoolReady("host", 1, 1, 0))
    bench.join("worker", 0)
    bench.join("sequencer")
    bench.happen(PeerLost("a"))
    assert bench.inboxes["worker"] == bench.inboxes["sequencer"] == [m.ClientLeft("a")]
    assert not bench.take("pool", m.StopJob)
    bench.send("b", m.Leaving())
    assert bench.take("pool", m.StopJob) and bench.take("sequencer", m.Leaving)
    assert not bench.core.jobs and bench.core.peers == ["pool"]


def test_a_client_that_connects_anew_replaces_itself():
    bench = Bench("other")
    bench.open("old", client=99)
    bench.open("new", client=99)
    assert bench.core.peers == ["other", "new"]


def test_a_name_belongs_to_one_pipe_at_a_time():
    bench = Bench("a")
    bench.open("b", job="other")
    assert bench.inboxes["b"] == [m.OtherPipe(b"job")] and list(bench.core.jobs) == ["job"]
    bench.happen(PeerLost("a"))
    bench.open("b", job="other")
    assert list(bench.core.jobs) == ["other"]


def test_one_client_is_asked_for_the_bundle_and_more_if_it_is_silent():
    bench = Bench(*"abcd")
    bench.send("pool", m.PoolReady("host", 1, 1, 0))
    assert [name for name in "abcd" if bench.take(name, m.Bundle)] == ["d"]
    bench.happen(TimePassed(2))
    assert [name for name in "abcd" if bench.take(name, m.Bundle)] == ["b", "c"]
    for name in "bc":
        bench.send(name, m.Bundle(), [b"pipe"])
    bench.happen(TimePassed(2))
    assert bench.take("pool", m.StartJob) == [m.StartJob("job")] and not bench.inboxes["a"]


def test_a_pool_hears_of_each_workers_first_result():
    bench = Bench("a")
    bench.send("pool", m.PoolReady("host", 1, 1, 0))
    bench.join("worker", 0)
    bench.ask("a")
    assert not bench.take("pool", m.JobWorks)
    assert len(bench.work("worker")) > 1 and bench.take("pool", m.JobWorks) == [m.JobWorks("job")]


def test_a_twins_steps_go_to_the_worker_that_made_them():
    bench, makers = Bench("a", "b"), defaultdict(set)
    bench.ask("a", stop=6, stream=7)
    bench.ask("b", stop=4, stream=7, first_step=2)
    for number in range(3):
        bench.join(f"worker {number}", number)
    for worker in [f"worker {number}" for number in range(3)] * 6:
        for task in bench.work(worker, most=1):
            assert task.is_wanted_again
            makers[task.start + 2 * (task.arena == "b")].add(worker)
    assert [len(makers[step]) for step in range(6)] == [1] * 6
    assert len(set.union(*makers.values())) == 3
    assert (len(bench.take("a", m.Part)), len(bench.take("b", m.Part))) == (6, 4)


def test_steps_are_not_kept_for_a_client_of_another_stream():
    bench = Bench("a", "b")
    bench.ask("a", stream=7)
    bench.ask("b", stream=8)
    bench.join("worker", 0)
    assert {task.is_wanted_again for task in bench.work("worker")} == {False}


def test_a_stream_has_one_sequencer_and_streams_spread_over_them():
    bench = Bench(*"abc")
    bench.join("one", pool=1)
    bench.join("two", pool=2)
    for client, stream in zip("abc", (7, 8, 7), strict=True):
        bench.ask(client, to_sequencer=True, stream=stream)
    assert Counter(task.arena for task in bench.work("one")) == dict.fromkeys(
        "ac", m.SEQUENCER_PARTS
    )
    assert {task.arena for task in bench.work("two")} == {"b"}
    bench.send("c", m.Taken(0, ()))
    assert [task.arena for task in bench.work("one")] == ["c"]


def test_a_lost_sequencers_lanes_are_not_retried_and_its_slots_wait_for_its_death():
    bench = Bench("a")
    bench.join("old")
    bench.ask("a", to_sequencer=True)
    (lost,) = bench.take("old", m.Task)
    bench.happen(PeerLost("old"))
    bench.join("other", pool=1)
    bench.send("a", m.Request(0, 0, 1, 1000, 0, b"", to_sequencer=True))
    assert bench.take("a", m.LaneLost) == [m.LaneLost(0)] and not bench.take("other", m.Task)
    bench.ask("a", lane=1, to_sequencer=True)
    assert bench.take("other", m.Task)[0].slot != lost.slot
    bench.bury_sequencer()
    bench.ask("a", lane=2, to_sequencer=True)
    assert bench.take("other", m.Task)[0].slot == lost.slot


def test_a_sequencer_replaces_its_pools_last_although_that_seems_connected():
    bench = Bench("a")
    bench.join("old")
    bench.ask("a", to_sequencer=True)
    bench.join("new")
    assert bench.take("a", m.LaneLost) and list(bench.core.jobs["job"].sequencers.connected) == [
        "new"
    ]


def test_only_sequencers_that_die_without_making_a_step_fail_the_job():
    bench = Bench("a")
    for lane in range(20):
        bench.join(name := f"sequencer {lane}")
        bench.ask("a", lane, to_sequencer=True)
        # The first part of a lane has no steps.
        bench.work(name, most=2 if lane <= 12 else 1)
        assert not bench.take("a", m.JobFailed)
        bench.bury_sequencer()
    assert "8 sequencers died in a row" in bench.take("a", m.JobFailed)[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("slowest", ["workers", "trainers"])
def test_the_clients_of_a_large_pool_settle_on_few_slots(slowest):
    clients, workers = [f"c{n}" for n in range(8)], [f"w{n}" for n in range(216)]
    bench, rng = Bench(*clients), random.Random(0)
    for number, worker in enumerate(workers):
        bench.join(worker, number)
    for client in clients:  # the first has all the workers' credit for a moment
        bench.ask(client, stop=10**6)
    in_use, arrived, slots = set(), defaultdict(dict), defaultdict(list)
    while min(len(slots[client]) for client in clients) < 1200:
        for worker in rng.sample(workers, 8 if slowest == "workers" else 40):
            for task in bench.take(worker, m.Task):
                assert (task.arena, task.slot) not in in_use
                in_use.add((task.arena, task.slot))
                bench.send(worker, m.Result(task.number, task.stop, 0, 38 << 20, 1.0))
        for client in clients:
            arrived[client] |= {part.start: part.slot for part in bench.take(client, m.Part)}
            if (slot := arrived[client].pop(len(slots[client]), None)) is not None:
                slots[client].append(slot)
                in_use.remove((client, slot))
                bench.send(client, m.Taken(0, (slot,)))
    assert max(len(set(slots[client][700:])) for client in clients) <= 96
