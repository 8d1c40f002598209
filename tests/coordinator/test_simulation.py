"""Thousands of random schedules. FEEDLINE_SEEDS=17:18 replays one, and 0:1000000 looks further."""

import contextlib
import json
import os
import random
import time
from collections import Counter, deque
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
from random_graphs import Builder, counting, outline
from sharing import history, ranks, unshared
from simulation import FAULTS, JOB, MOST_WORKERS, SEQUENCER_FAULTS, Arena, PipeWorld, World, link_to

import feedline as fl
from feedline.client import loader as client_loader
from feedline.coordinator.lane import BUDGET_BYTES, FEWEST_PARTS_A_WORKER, RESERVED_PARTS
from feedline.ops import replayed
from feedline.plan import expansion, tasks
from feedline.plan.tasks import TaskSpec
from feedline.protocol import messages
from feedline.service import launch, sequencer, session
from feedline.stream.lane import LaneOptions

SEEDS = range(*map(int, os.environ.get("FEEDLINE_SEEDS", "0:2000").split(":")))
PARTS_PAST_BUDGET = FEWEST_PARTS_A_WORKER * MOST_WORKERS + RESERVED_PARTS


def open_lane(world, client):
    lane = client.open_lane(0, LaneOptions(world.rng.randrange(2), world.rng.choice([0, 0, 0, 3])))
    for _ in range(world.rng.randrange(1, 3)):
        lane.ask(TaskSpec(0, 0, 0), world.rng.randrange(1, 20))
    number = next(number for number, known in client.lanes.items() if known is lane)
    outputs = ((number, p, n) for p in range(lane.asked) for n in range(world.outputs_of(p)))
    return lane, deque(outputs)


def check_memory(world, client):
    waiting = [message for message, _ in client.link.down if hasattr(message, "slot_bytes")]
    for number, lane in client.lanes.items():
        parts = {part for part, _ in lane.arrived.values()}
        parts.update(part for part in waiting if part.lane == number)
        limit = BUDGET_BYTES + PARTS_PAST_BUDGET * world.largest_part
        assert sum(part.slot_bytes for part in parts) <= limit, "too much is in flight"


def run(world):
    client = session.Session(messages.OpenJob(JOB, (), ""), world, world)
    lanes = [open_lane(world, client) for _ in range(world.rng.randrange(1, 3))]
    held = deque(maxlen=world.rng.choice([1, 3, 20]))
    while lanes:
        lane, expected = pair = world.rng.choice(lanes)
        outputs, tag, memory = lane.receive()
        assert outputs == [expected.popleft() for _ in outputs], "the order is wrong"
        held.append((tag, memory))
        if world.rng.random() < 0.1:  # the trainer pauses
            world.settle()
            check_memory(world, client)
        assert all(view.tobytes() == tag for tag, view in held), "a batch has changed"
        assert bool(expected) == bool(lane.outstanding), "the lane ends in the wrong place"
        if not expected or world.rng.random() < 0.01:
            lane.close()
            lanes.remove(pair)
    client.link.close()
    world.settle()
    jobs = world.coordinator.jobs.values()
    assert not any(job.dispatcher.lanes for job in jobs), "work is left behind"


@pytest.fixture(autouse=True)
def _simulated_links(monkeypatch):
    monkeypatch.setattr(session, "Link", link_to)
    monkeypatch.setattr(session._log, "disabled", True)


def quick_and_slow(seeds):
    cut = len(seeds) // 4 + 1
    slow = pytest.param(seeds[cut:], id="the rest", marks=pytest.mark.slow)
    return pytest.mark.parametrize("seeds", [pytest.param(seeds[:cut], id="some"), slow])


@contextlib.contextmanager
def replayable(seed):
    try:
        yield
    except Exception as error:
        error.add_note(f"Replay it with FEEDLINE_SEEDS={seed}:{seed + 1}")
        raise


@quick_and_slow(SEEDS)
def test_every_position_comes_once_in_order_within_the_memory_bound(seeds, monkeypatch):
    monkeypatch.setattr(session, "Arena", SimpleNamespace(create=lambda: Arena(world)))
    faults = Counter()
    for seed in seeds:
        world = World(seed)
        with replayable(seed):
            run(world)
        faults += world.faults
    assert all(faults[fault.__name__] >= len(seeds) // 10 for fault in FAULTS)


def simulated_loader(pipe, world, monkeypatch, **options):
    """Nothing in it depends on the real time, so a seed gives the same run again."""
    monkeypatch.setattr(launch, "start", world.start)
    monkeypatch.setattr(session, "_COLLECT_SECONDS", 0)
    clock = dict.fromkeys(["monotonic", "perf_counter"], lambda: world.now)
    clock["monotonic_ns"] = lambda: next(world.clock)
    for module in (client_loader, expansion, replayed, sequencer, tasks):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | clock))
    return fl.Loader(pipe, workers=1, **options)


def run_pipe(pipe, world, monkeypatch, **options):
    """Two epochs, with jumps to the states of random steps. Returns the number of jumps."""
    with fl.Loader(pipe, workers=0, **options) as reference:
        epochs = [list(history(reference)) for _ in range(2)]
    rng, jumps = world.rng, 0
    with simulated_loader(pipe, world, monkeypatch, **options) as loader:
        for expected in epochs:
            step, found = 0, history(loader)
            stops = [rng.randrange(len(expected)) for _ in range(2 * bool(expected))]
            while step < len(expected):
                assert next(found) == expected[step]
                if step == 1 or rng.random() < 0.1:
                    world.settle()
                if step in stops:
                    stops.remove(step)
                    step, jumps = rng.choice([step, rng.randrange(len(expected))]), jumps + 1
                    loader.load_state_dict(json.loads(expected[step][2]))
                    found = history(loader)
                step += 1
            assert list(found) == []
    world.settle()
    jobs = world.coordinator.jobs.values()
    assert not any(job.dispatcher.lanes for job in jobs), "work is left behind"
    return jumps


def streamed_pipe(seed):
    """It ends with a shuffle, so that each resume has elements to make again."""
    builder = Builder(seed, draws=True)
    if seed % 8 == 7:
        case = builder.wide(builder.rng.choice(["mix", "mux", "concat"]))
    else:
        case = builder.op_filter(builder.graph(builder.number(1, 5)))
    return case.pipe.shuffle(builder.number(2, 20)).take(100).batch(builder.number(2, 6))


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@quick_and_slow(SEEDS[: len(SEEDS) // 50 + 1])
def test_a_streamed_pipe_gives_and_resumes_as_without_workers(seeds, monkeypatch):
    faults, jumps = Counter(), 0
    for seed in seeds:
        world, size = PipeWorld(seed), 1 + seed % 2
        with replayable(seed):
            options = {"seed": seed, "rank": size - 1, "world_size": size, "equal_steps": False}
            jumps += run_pipe(streamed_pipe(seed), world, monkeypatch, **options)
        faults += world.faults
    assert len(seeds) < 10 or jumps >= len(seeds)
    assert all(faults[fault.__name__] >= len(seeds) // 20 for fault in FAULTS)


def run_clients(pipe, each, world, monkeypatch):
    """Clients of one job read two epochs, each at its own pace. Some jump, or start anew."""
    first, second = unshared(pipe, each, 2)
    expected, rng = [a + b for a, b in zip(first, second, strict=True)], world.rng

    def read(options, steps):
        done, changes = 0, rng.randrange(3)
        while done < len(steps):
            with simulated_loader(pipe, world, monkeypatch, share="job", **options) as loader:
                if done:
                    loader.load_state_dict(json.loads(steps[done - 1][2]))
                found = chain(history(loader), history(loader))
                while done < len(steps):
                    assert next(found) == steps[done]
                    done += 1
                    yield
                    if changes and rng.random() < 0.05:
                        changes, done = changes - 1, rng.choice([done, rng.randrange(len(steps))])
                        break

    readers = {read(*pair): rng.choice([1, 1, 20]) for pair in zip(each, expected, strict=True)}
    while readers:
        (reader,) = rng.choices(list(readers), readers.values())
        if next(reader, True):
            del readers[reader]
        if rng.random() < 0.05:
            world.settle()
    world.settle()
    for job in world.coordinator.jobs.values():
        assert not job.loaders and not job.sequencers.lanes, "work is left behind"


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@quick_and_slow(SEEDS[: len(SEEDS) // 150 + 1])
def test_clients_of_one_job_give_and_resume_as_without_workers(seeds, monkeypatch):
    faults = Counter()
    for seed in seeds:
        world = PipeWorld(seed)
        pipe = fl.source(range(60)).shuffle().batch(3) if seed % 5 == 4 else streamed_pipe(seed)
        pipe = pipe.map(lambda batch: (batch, np.full(3000, random.random()))) if seed % 3 else pipe
        each = [*ranks(2), *world.rng.sample([*ranks(2), *ranks(3, seed=1)], 2)]
        each = [{**options, "equal_steps": False} for options in each]
        with replayable(seed):
            run_clients(pipe, each, world, monkeypatch)
        faults += world.faults
    assert all(faults[fault.__name__] >= len(seeds) // 20 for fault in FAULTS + SEQUENCER_FAULTS)


def waiting_bytes(world):
    """Of the parts of elements that have been made, and that a sequencer hasn't taken."""
    return max(_waiting_in(host.sequencer._session) for host in world.sequencers)


def _waiting_in(client):
    parts = dict(pair for lane in client.lanes.values() for pair in lane.arrived.values())
    parts.update(pair for pair in client.link.down if isinstance(pair[0], messages.Part))
    return sum(
        part.slot_bytes + sum(map(len, frames))
        for part, frames in parts.items()
        if part.lane in client.lanes and client.lanes[part.lane]._template.has_elements
    )


@quick_and_slow(SEEDS[: len(SEEDS) // 300 + 1])
@pytest.mark.slow
def test_a_wide_pipe_stays_within_one_budget_for_the_job(seeds, monkeypatch):
    width, size, small_budget = 90, 20_000, 100_000
    monkeypatch.setattr("feedline.coordinator.lane.BUDGET_BYTES", small_budget)
    monkeypatch.setattr("feedline.coordinator.lane._SMALLEST_PART_BYTES", 1)
    for seed in seeds:
        builder, world, peaks = Builder(seed), PipeWorld(seed), []
        inputs = [builder.swollen(counting(2, 10 * n), 0, size) for n in range(width)]
        case = builder.joined(inputs, ["mux", "mix", "concat"][seed % 3])
        pipe = case.pipe.take(120).shuffle(4).map(outline).batch(4)

        # While the trainer pauses, the sequencer may take in all that is left of the epoch.
        def measured_step(world=world, peaks=peaks, step=world.step):
            if world.sequencers and world.rng.random() < 0.1:
                peaks.append(waiting_bytes(world))
            return step()

        world.step = measured_step
        with replayable(seed):
            run_pipe(pipe, world, monkeypatch)
            bound = small_budget + PARTS_PAST_BUDGET * world.largest_part
            assert size < max(peaks) <= bound < width * size / 3
