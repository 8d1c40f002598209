"""The real client and coordinator on a simulated clock, with a core for every process."""

import heapq
from collections import Counter, defaultdict, deque
from itertools import count

import numpy as np

from feedline.coordinator.core import Coordinator, Received
from feedline.plan.tasks import LONG_TASK_SECONDS, Step
from feedline.protocol import messages as m
from feedline.protocol.timing import Timing
from feedline.service.session import Session

# In seconds, about as they were measured with cold caches.
TRANSIT, COORDINATOR_A_MESSAGE, WORKER_A_TASK, CLIENT_A_PART = 100e-6, 75e-6, 200e-6, 150e-6
_CLIENT = b"client"
_TIMING = Timing("", 0, 0, {}).to_bytes()
_STEP = Step(None, np.zeros(1, np.int64), 0, ())


class TimedService:
    """A step takes a worker `step_seconds()`. It is also the client's link, codec and arena."""

    bundle, pool_part, locator, was_admitted = (), None, "arena", True

    def __init__(self, workers, step_seconds, step_bytes):
        self.endpoint = self
        self.now = self.worked = 0.0
        self.steps = self.tasks = 0
        # For each worker, the slots that it has written to, and so has had to map.
        self.mapped = defaultdict(set)
        self._step_seconds, self._step_bytes = step_seconds, step_bytes
        self._workers, self._core = workers, Coordinator()
        self._events, self._order = [], count()
        self._free_at, self._inbox = Counter(), deque()

    def start(self, job, parts, placement, require_open, opening):
        for number in range(self._workers):
            self._post(0, b"%d" % number, m.WorkerReady(opening.job, "", number, 0, number, 0))
        return Session(opening, self, self)

    def _at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def _post(self, when, peer, message, frames=()):
        self._at(when + TRANSIT, self._coordinate, Received(peer, message, frames))

    def _coordinate(self, when, event):
        self._free_at[self] = when = max(when, self._free_at[self]) + COORDINATOR_A_MESSAGE
        for sent in self._core.handle(event):
            self._at(when + TRANSIT, self._deliver, *sent)

    def _deliver(self, when, peer, message, frames):
        if peer == _CLIENT:
            self._inbox.append((message, frames))
        elif isinstance(message, m.Task):
            self._perform(max(when, self._free_at[peer]), peer, message)

    def _perform(self, when, peer, task):
        made, seconds = [], 0.0
        while len(made) < task.stop - task.start and seconds <= LONG_TASK_SECONDS:
            made.append(_STEP)
            seconds += self._step_seconds()
        self._free_at[peer] = when = when + seconds + WORKER_A_TASK
        self._at(when, self._count, len(made), seconds)
        self.mapped[peer].add(task.slot)
        size = len(made) * self._step_bytes
        result = m.Result(task.number, task.start + len(made), 0, size, seconds, _TIMING)
        self._post(when, peer, result, [made])

    def _count(self, when, steps, seconds):
        self.tasks += 1
        self.steps += steps
        self.worked += seconds

    def send(self, message, frames=()):
        self._post(self.now, _CLIENT, message, frames)

    def receive(self, seconds):
        while self._events and (self._events[0][0] <= self.now or (seconds and not self._inbox)):
            when, _, action, arguments = heapq.heappop(self._events)
            self.now = max(self.now, when)
            action(when, *arguments)
        assert self._inbox or not seconds, "the run hangs"
        return self._inbox.popleft() if self._inbox else None

    def decode(self, frames, memory):
        self.now += CLIENT_A_PART
        return frames[0]

    def view(self, slot, size):
        return np.empty(0, np.uint8)

    def follow(self, totals):
        return None

    def after_answer(self):
        pass

    def close(self, seconds=0):
        pass
