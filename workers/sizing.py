"""How many workers a job should have. Totals in, a count out: it has no clock and no I/O."""

import enum
import math
import resource
from typing import NamedTuple

from feedline.protocol.totals import Totals

# Shares of the workers' time in tasks: from which more are tried, below which some are given back,
# and what that aims at. The aim lies between the others, so that one change doesn't cause the next.
_BUSY, _IDLE, _AIM = 0.7, 0.4, 0.55
# A pause, as for validation, is one long window. So it takes several to give workers back.
_IDLE_WINDOWS, _IDLE_SECONDS = 3, 10
# Workers that started together deliver together, so a window outlasts the work for one batch.
_WINDOW_SECONDS, _WINDOW_ROUNDS, _WARM_UP_ROUNDS = 1, 1.5, 0.75
# A smaller growth than the least is lost in the noise, and can't be judged.
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 8
_MARGIN = 1.3
# New workers all stay if they bring this part of what they would with nothing in their way.
_GOOD_RETURN = 0.6
# The pause after a growth that was taken back. It lengthens each time.
_FIRST_PAUSE_SECONDS, _PAUSE_GROWTH = 120, 4
# A cluster may have to start machines.
_START_SECONDS = 300
# The results that each worker has under way or waiting for the trainer.
_RESULTS_A_WORKER = 3
# Added workers may take as much memory as they leave free, and go once they have this many times.
_OVERDRAFT = 3
_MOST_GROWTH_IN_ALL, _MOST_WORKERS = 32, 256
# A job process holds three descriptors for each worker, and dies if it can't have them.
_DESCRIPTORS_A_WORKER = 4


class Room(NamedTuple):
    """What the host has to spare, and what one worker takes. By default there is no limit."""

    cpus: float = math.inf
    memory: float = math.inf
    cpus_each: float = 0.0
    memory_each: float = 0.0
    # Limits on processes count each thread.
    threads: float = math.inf
    threads_each: int = 1


class Limit(enum.Enum):
    """Why a pool doesn't grow although its trainer waits."""

    CPUS = enum.auto()
    MEMORY = enum.auto()
    COUNT = enum.auto()
    # The system allows no more processes or threads.
    PROCESSES = enum.auto()
    # The workers are often without a task.
    ELSEWHERE = enum.auto()
    # More workers only slowed each other down.
    CONTENTION = enum.auto()
    # The pool is sized in another process.
    UNKNOWN = enum.auto()


class _Trial(NamedTuple):
    """How things were before a growth that is yet to be judged."""

    size: int
    all_workers: int
    cost: float
    at: float


def most_for(start: int) -> int:
    """How far a pool that starts with about one worker a CPU may grow."""
    openable = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_A_WORKER
    return max(min(start * _MOST_GROWTH_IN_ALL, _MOST_WORKERS, openable), start)


class Sizer:
    """Keeps `size` between `least` and `most`. Each growth is a trial, which it judges.

    Give `window` the totals as they come, and `decide` each window that it returns.
    """

    def __init__(self, least: int, most: int) -> None:
        self.size = self.least = least
        self.most = most
        self.limit: Limit | None = None
        self._start: Totals | None = None
        self._is_warming_up = False
        self._trial: _Trial | None = None
        self._now = self._paused_until = 0.0
        self._pause = float(_FIRST_PAUSE_SECONDS)
        # The seconds and the busy workers of each window, since the pool was last needed in full.
        self._idle: list[tuple[float, float]] = []

    def window(self, totals: Totals) -> Totals | None:
        """What has happened since the last window, once that is enough to go by."""
        # The time before the first totals went into starting, and they start anew with a service.
        if not self._start or totals.elapsed < self._start.elapsed:
            self._start = totals
        window = totals.since(self._start)
        if window.batches <= 0 or window.worked <= 0:
            return None
        rounds = _WARM_UP_ROUNDS if self._is_warming_up else _WINDOW_ROUNDS
        if window.elapsed < max(_WINDOW_SECONDS, rounds * window.cost):
            return None
        self._start = totals
        return window

    def decide(self, window: Totals, room: Room, running: int, others: int = 0) -> int:
        """`running` of this pool's workers have started. The job has `others` in other pools."""
        self._now += window.elapsed
        before = self.size
        each = max(room.memory_each + _RESULTS_A_WORKER * window.result_bytes, 1)
        added = self.size - self.least
        affordable = self._with_half_of(room.memory / each)
        if added * each > _OVERDRAFT * room.memory:
            self.size, self._trial = int(affordable), None
            self._pause_growth(Limit.MEMORY)
        elif self._trial and running < self.size:
            if self._now - self._trial.at > _START_SECONDS:
                self.size, self._trial = max(running, self._trial.size), None
                self._pause_growth(Limit.CPUS)
            return self.size
        elif not self._is_warming_up:
            if self._trial:
                self._judge(self._trial, window, others)
            if self.size == before:
                self._adapt(window, room, affordable, others)
        self._is_warming_up = self.size != before
        if self._is_warming_up:
            self._idle.clear()
        return self.size

    def settle_for(self, size: int, was_refused: bool) -> None:
        """The pool keeps only `size` workers: it has rested, or `was_refused` a process."""
        self.size, self._trial, self._start, self._is_warming_up = size, None, None, True
        self._idle.clear()
        if was_refused:
            self._pause_growth(Limit.PROCESSES)

    def _judge(self, trial: _Trial, window: Totals, others: int) -> None:
        """Keep only so many of the new workers as have added to what the pool can make."""
        self._trial = None
        hoped = (self.size + others) / trial.all_workers
        gain = hoped * trial.cost / window.cost
        if hoped > 1 and (part := (gain - 1) / (hoped - 1)) < _GOOD_RETURN:
            kept = math.ceil((self.size - trial.size) * part) if gain >= _LEAST_GROWTH else 0
            self.size = trial.size + kept
            self._pause_growth(Limit.CONTENTION)

    def _with_half_of(self, spare_workers: float) -> float:
        """The size at which the added workers take as much of something as they leave."""
        return self.least + (spare_workers + self.size - self.least) / 2

    def _pause_growth(self, limit: Limit) -> None:
        self.limit, self._paused_until = limit, self._now + self._pause
        self._pause *= _PAUSE_GROWTH

    def _adapt(self, window: Totals, room: Room, affordable: float, others: int) -> None:
        busy = window.worked / window.elapsed / (self.size + others)
        self._give_back(window.elapsed, busy)
        if not window.waits or self._now < self._paused_until:
            return
        if busy < _BUSY:
            self.limit = Limit.ELSEWHERE if room.cpus else Limit.CPUS
            return
        ceilings = {
            Limit.CPUS: self.size + room.cpus / max(room.cpus_each, 1e-3),
            Limit.MEMORY: affordable,
            Limit.PROCESSES: self._with_half_of(room.threads / room.threads_each),
            Limit.COUNT: self.most,
        }
        smallest = math.ceil(self.size * _LEAST_GROWTH)
        # The last step, to `most` itself, may be a small one.
        smallest = min(smallest, max(self.most, self.size + 1))
        self.limit = next((limit for limit, most in ceilings.items() if most < smallest), None)
        if not self.limit:
            growth = _MARGIN / max(1 - window.waited / window.elapsed, _MARGIN / _MOST_GROWTH)
            self._trial = _Trial(self.size, self.size + others, window.cost, self._now)
            self.size = int(min(math.ceil(self.size * growth), *ceilings.values()))

    def _give_back(self, seconds: float, busy: float) -> None:
        if busy >= _IDLE or self.size == self.least:
            self._idle.clear()
            return
        self._idle.append((seconds, busy))
        if len(self._idle) >= _IDLE_WINDOWS and sum(s for s, _ in self._idle) >= _IDLE_SECONDS:
            busiest = max(share for _, share in self._idle)
            self.size = max(math.ceil(self.size * busiest / _AIM), self.least)
            self._idle.clear()
