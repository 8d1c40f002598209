"""A world for the real coordinator and client: wires, workers and faults, all driven by a seed."""

import copy
import random
from collections import Counter, defaultdict, deque
from itertools import count

import numpy as np

from feedline.coordinator.core import Coordinator, PeerLost, Received, TimePassed
from feedline.coordinator.job import SILENT_SECONDS
from feedline.protocol import messages as m
from feedline.protocol import slots
from feedline.protocol.codec import Codec
from feedline.protocol.payload import detached
from feedline.protocol.sockets import LinkLost
from feedline.protocol.timing import Timing
from feedline.service.sequencer import SequencedPipeJob, SequencerProcess
from feedline.service.session import Session
from feedline.workers.job import TaskResources

JOB = "job"
MOST_WORKERS = 5
_LONGEST_SILENCE = 100
_LONGEST_PART_WAIT = 0.2
_TIMING = Timing("", 0, 0, {}).to_bytes()
_REPEATABLE = (m.Part, m.Result, m.WorkerReady, m.WorkerExited)


class Wire:
    """Messages keep their order within a wire, and none between wires."""

    def __init__(self, world):
        self.peer = b"%d" % next(world.clock)
        self.up, self.down = deque(), deque()
        self.is_cut = False
        world.wires[self.peer] = self

    def send(self, message, frames=()):
        if not self.is_cut:
            self.up.append(Received(self.peer, message, frames))

    def close(self, seconds=0):
        """What was sent may still arrive."""
        if not self.is_cut:
            self.is_cut = True
            self.up.append(PeerLost(self.peer))


class ClientLink(Wire):
    was_admitted = True

    def __init__(self, world):
        super().__init__(world)
        self._world = world

    def receive(self, seconds):
        for _ in range(self._world.rng.randrange(4)):
            self._world.step()
        while not self.down and not self.is_cut:
            if not seconds or not self._world.step():
                return None
        if not self.down:
            raise LinkLost
        return self.down.popleft()


class SequencerLink(Wire):
    """It never waits, since a sequencer acts only in its turn."""

    was_admitted = True

    def __init__(self, host):
        super().__init__(host.world)
        self._host, host.wire = host, self

    def receive(self, seconds):
        if self.down:
            return self.down.popleft()
        if self.is_cut:
            raise LinkLost
        if seconds:
            self._host.is_idle = seconds > _LONGEST_PART_WAIT
        return None


def link_to(endpoint):
    return ClientLink(endpoint) if isinstance(endpoint, World) else SequencerLink(endpoint)


class Arena:
    """Each slot is 8 bytes, which name what was last written there."""

    def __init__(self, world):
        self.locator = str(next(world.clock))
        self._slots = world.memory[self.locator]

    def view(self, slot, size):
        return np.frombuffer(self._slots[slot], np.uint8)


class Worker:
    def __init__(self, world, pool, number):
        self.world, self.pool, self.number = world, pool, number
        self.who = JOB, "host", next(world.clock), pool, number
        self.is_leaving = False
        self.connect()

    def connect(self):
        self.wire = Wire(self.world)
        self.wire.send(m.WorkerReady(*self.who, next(self.world.clock)))

    @property
    def can_act(self):
        return bool(self.wire.down or self.wire.is_cut)

    def act(self):
        message, frames = self.wire.down.popleft() if self.wire.down else (m.Leaving(), ())
        if isinstance(message, m.Task):
            self.perform(message, frames)
        elif isinstance(message, m.CloseLane):
            self.forget(message.lane)
        elif isinstance(message, m.Leaving):
            self.wire.close()
            self.world.workers.remove(self) if self.is_leaving else self.connect()

    def forget(self, lane):
        pass

    def spoil_slot(self, task):
        self.world.memory[task.arena][task.slot][:] = b"half-way"

    def perform(self, task, frames):
        """Make some of the task's outputs. It writes to the slot even if it has been given up."""
        world, position, skip, outputs = self.world, task.start, task.skip, []
        while position < task.stop and (not outputs or world.rng.random() < 0.8):
            outputs.append((task.lane, position, skip))
            skip += 1
            if skip == world.outputs_of(position):
                position, skip = position + 1, 0
            if len(outputs) * world.output_bytes >= world.largest_part:
                break
        tag = next(world.clock).to_bytes(8)
        world.memory[task.arena][task.slot][:] = tag
        size, seconds = world.output_bytes * len(outputs), world.output_seconds * len(outputs)
        result = m.Result(task.number, position, skip, size, seconds, _TIMING)
        self.wire.send(result, [(outputs, tag)])


class World:
    """It is also the client's service and codec."""

    bundle, pool_part = (), None
    worker_kind = Worker
    sequencers = ()

    def __init__(self, seed):
        self.rng, self.clock = random.Random(seed), count(1)
        self.endpoint = self
        self.output_bytes = self.rng.choice([100, 8 << 20, 100 << 20])
        self.largest_part = max(self.output_bytes, 32 << 20)
        self.output_seconds = self.rng.choice([1e-4, 5e-3, 1.0])
        self._long_every = self.rng.choice([3, 1000])
        self._faults_left, self._fault_rate = self.rng.randrange(8), self.rng.choice([0.02, 0.2])
        self.faults = Counter()
        self.coordinator, self.wires = Coordinator(), {}
        self.memory = defaultdict(lambda: defaultdict(lambda: bytearray(8)))
        self._frozen_pool, self._silences = None, 0
        self._numbers = count()
        self._start_pools()
        self.workers = []
        for _ in range(self.rng.randrange(1, 4)):
            self.add_worker()

    def _start_pools(self):
        self._pools = [Wire(self), Wire(self)]
        for pool, wire in enumerate(self._pools):
            wire.send(m.PoolReady("host", pool, 12, pool))

    def outputs_of(self, position):
        return 5 if position % self._long_every == 1 else 1

    def decode(self, frames, memory):
        return *frames[0], memory

    def follow(self, totals):
        return None

    def after_answer(self):
        self._silences = 0

    def after_silence(self, seconds, is_connected):
        self._silences += 1
        assert self._silences < _LONGEST_SILENCE, "the run hangs"
        self._happen(TimePassed(SILENT_SECONDS / 4))
        for pool, wire in enumerate(self._pools):
            if pool != self._frozen_pool:
                wire.send(m.Probe())

    def step(self):
        """One random thing happens. False if nothing can."""
        if self._faults_left and self.rng.random() < self._fault_rate:
            self._faults_left -= 1
            fault = self.rng.choice(FAULTS + SEQUENCER_FAULTS * bool(self.sequencers))
            self.faults[fault.__name__] += 1
            fault(self)
            return True
        wires = [wire for wire in self.wires.values() if wire.up]
        workers = [worker for worker in self._awake() if worker.can_act]
        if not wires and not workers:
            return False
        chosen = self.rng.choice(wires + workers)
        self._read_group(chosen) if isinstance(chosen, Wire) else chosen.act()
        return True

    def _read_group(self, wire):
        """The coordinator takes an event, and maybe more that are waiting, as its server does."""
        while wire:
            event = wire.up.popleft()
            others = [other for other in self.wires.values() if other.up]
            wire = self.rng.choice(others) if others and self.rng.random() < 0.3 else None
            self._happen(event, more_follow=bool(wire))

    def settle(self):
        """The trainer pauses until nothing more can happen."""
        while self.step():
            pass

    def _awake(self):
        return [w for w in (*self.workers, *self.sequencers) if w.pool != self._frozen_pool]

    def _happen(self, event, more_follow=False):
        if isinstance(event, PeerLost):
            self.wires.pop(event.peer, None)
        for peer, message, frames in self.coordinator.handle(event, more_follow):
            if (wire := self.wires.get(peer)) and not wire.is_cut:
                wire.down.append((message, frames))

    def add_worker(self):
        if len(self.workers) < MOST_WORKERS:
            # The first is in the pool that never freezes, and never leaves.
            number = next(self._numbers)
            self.workers.append(self.worker_kind(self, number % 2, number))

    def drain_worker(self):
        worker = self.rng.choice(self.workers)
        if worker.number and not worker.is_leaving:
            worker.is_leaving = True
            worker.wire.send(m.Leaving())

    def kill_worker(self):
        self.workers.remove(worker := self.rng.choice(self.workers))
        if worker.wire.down and isinstance(task := worker.wire.down[0][0], m.Task):
            worker.spoil_slot(task)
        worker.wire.close()
        if self.rng.random() < 0.8:  # or else its supervisor died too
            news = Wire(self)
            news.send(m.WorkerExited(*worker.who, next(self.clock), "was killed"))
            news.close()
        self.workers.append(self.worker_kind(self, worker.pool, worker.number))

    def cut_worker_off(self):
        self.rng.choice(self.workers).wire.close()

    def cut_client_off(self):
        if links := [wire for wire in self.wires.values() if isinstance(wire, ClientLink)]:
            self.rng.choice(links).close()

    def freeze_or_thaw_pool(self):
        self._frozen_pool = 1 if self._frozen_pool is None else None

    def restart_coordinator(self):
        for wire in self.wires.values():
            wire.is_cut = True
        self.coordinator, self.wires = Coordinator(), {}
        self._start_pools()

    def repeat_messages(self):
        for wire in self.wires.values():
            if wire.up and isinstance(getattr(wire.up[-1], "message", None), _REPEATABLE):
                wire.up.append(wire.up[-1])
            if wire.down and isinstance(wire.down[-1][0], _REPEATABLE):
                wire.down.append(wire.down[-1])


class PipeWorker(Worker):
    """It does a real pipe's tasks, in real shared memory. Only their durations are made up."""

    _job = None

    def connect(self):
        if self._job:
            self._job._generators.clear()
        super().connect()

    def forget(self, lane):
        if self._job:
            self._job.forget(lane)

    def spoil_slot(self, task):
        if arena := self.world.arena(task.arena):
            arena.view(task.slot, slots.SMALL_BYTES)[:] = 255

    def perform(self, task, frames):
        world = self.world
        # A copy has a runtime of its own, as an unpickled job has.
        self._job = self._job or copy.copy(world.job)
        arena = world.arena(task.arena)
        writer = arena and slots.SlotWriter(arena, task.slot)
        resources = TaskResources(writer=writer, codec=world.codec)
        outputs, position, skip, *_ = self._job.perform(task, frames, resources)
        outputs, size = list(map(bytes, detached(outputs, writer))), writer.size if writer else 0
        world.largest_part = max(world.largest_part, size + sum(map(len, outputs)))
        seconds = world.output_seconds * max(position - task.start, 1)
        self.wire.send(m.Result(task.number, position, skip, size, seconds, _TIMING), outputs)


class SequencerHost:
    """The process of a real sequencer. One act is one round of its loop."""

    def __init__(self, world, pool):
        self.world, self.pool = world, pool
        self.who = JOB, "host", next(world.clock), pool, m.SEQUENCER
        self.is_idle = False
        job = copy.copy(world.job)
        job.window_bytes = min(job.window_bytes, world.window_bytes)
        self.sequencer = SequencerProcess(job, self, m.WorkerReady(*self.who, 0), world.codec)

    @property
    def can_act(self):
        return bool(self.wire.down or self.wire.is_cut or not self.is_idle)

    def act(self):
        self.is_idle = False
        self.sequencer.serve()


class PipeWorld(World):
    """The service of real loaders. Its faults are spread over a longer run."""

    worker_kind = PipeWorker

    def __init__(self, seed):
        super().__init__(seed)
        self.codec, self.job, self.session = Codec(in_one_process=True), None, None
        self.window_bytes = self.rng.choice([1, 50_000, 1 << 30])
        self.largest_part, self.now = 0, 0.0
        self.output_seconds = self.rng.choice([1e-4, 2e-3, 1.0])
        self._fault_rate = self.rng.choice([0.003, 0.02])
        self._arenas = {}

    def start(self, job, parts, placement, require_open, opening):
        self.job = self.job or job
        if isinstance(job, SequencedPipeJob) and not self.sequencers:
            self.sequencers = [SequencerHost(self, pool) for pool in range(self.rng.randint(1, 2))]
        opening = opening._replace(job=JOB, graph=tuple(label for label, _ in parts))
        self.session = Session(opening, self.codec, self)
        return self.session

    def kill_sequencer(self):
        self.sequencers.remove(host := self.rng.choice(self.sequencers))
        host.wire.close()
        if self.rng.random() < 0.8:  # or else its supervisor died too
            news = Wire(self)
            news.send(m.WorkerExited(*host.who, next(self.clock), "was killed"))
            news.close()
        self.sequencers.append(SequencerHost(self, host.pool))

    def cut_sequencer_off(self):
        self.rng.choice(self.sequencers).wire.close()

    def arena(self, locator):
        if locator not in self._arenas:
            self._arenas[locator] = slots.Arena.attach(locator)
        return self._arenas[locator]

    def step(self):
        self.now += 0.01
        return super().step()

    def close(self):
        pass


FAULTS = [
    World.add_worker,
    World.drain_worker,
    World.kill_worker,
    World.cut_worker_off,
    World.cut_client_off,
    World.freeze_or_thaw_pool,
    World.restart_coordinator,
    World.repeat_messages,
]
SEQUENCER_FAULTS = [PipeWorld.kill_sequencer, PipeWorld.cut_sequencer_off]
