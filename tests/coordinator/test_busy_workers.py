"""Credit and task sizes leave no worker idle, as a simulated clock shows."""

import random
from types import SimpleNamespace

import pytest
from timed_service import WORKER_A_TASK, TimedService

import feedline as fl
from feedline.service import launch, session


@pytest.fixture
def idle_fraction(monkeypatch):
    def run(workers, step_seconds, step_bytes, steps, epochs):
        """Of the workers' time, in the epochs after the first."""
        service = TimedService(workers, step_seconds, step_bytes)
        monkeypatch.setattr(launch, "start", service.start)
        monkeypatch.setattr(session, "Link", lambda _: service)
        monkeypatch.setattr(session, "_COLLECT_SECONDS", 0)
        monkeypatch.setattr(session, "Arena", SimpleNamespace(create=lambda: service))
        marks = []
        with fl.Loader(fl.source(range(steps)).batch(1), workers=1) as loader:
            for _ in range(1 + epochs):
                assert sum(1 for _ in loader) == steps
                marks.append((service.now, service.worked + service.tasks * WORKER_A_TASK))
        (began, before), *_, (ended, busy) = marks
        return 1 - (busy - before) / (ended - began) / workers

    return run


def test_rare_slow_samples_and_short_epochs_leave_two_workers_busy(idle_fraction):
    rng = random.Random(0)

    def step_seconds():
        return sum(0.05 if rng.random() < 0.01 else 0.0005 for _ in range(16))

    assert idle_fraction(2, step_seconds, 1000, steps=63, epochs=10) < 0.01


@pytest.mark.parametrize(("megabytes", "seconds"), [(10, 0.02), (40, 0.04), (40, 0.1)])
@pytest.mark.parametrize(("spread", "most"), [(0.1, 0.01), (0.4, 0.07)])
def test_large_batches_leave_15_workers_busy(idle_fraction, megabytes, seconds, spread, most):
    rng = random.Random(0)

    def step_seconds():
        return seconds * rng.lognormvariate(0, spread)

    assert idle_fraction(15, step_seconds, megabytes << 20, steps=200, epochs=3) < most
