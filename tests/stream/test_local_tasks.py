"""The sizes of the tasks that `workers=0` does."""

import numpy as np
import pytest

import feedline as fl
from feedline.plan.job import PipeJob
from feedline.plan.tasks import TaskSpec
from feedline.stream import local


def task_sizes(monkeypatch, data, seconds):
    """How many positions each task before the split has done, if a task may take so long."""
    sizes, execute = [], PipeJob.execute

    def noting(job, task, inputs, resources):
        outcome = execute(job, task, inputs, resources)
        if task.stage != job.plan_for(TaskSpec.from_bytes(task.spec).settings).last_stage:
            sizes.append(outcome.position - task.start)
        return outcome

    monkeypatch.setattr(PipeJob, "execute", noting)
    monkeypatch.setattr(local, "_TASK_SECONDS", seconds)
    pipe = fl.source(data).filter(lambda row: True).batch(100)
    assert sum(map(len, pipe)) == len(data)
    return sizes


@pytest.mark.parametrize(("seconds", "grows"), [(1e6, True), (0, False)])
def test_tasks_begin_small_and_grow_only_while_they_are_short(monkeypatch, seconds, grows):
    sizes = task_sizes(monkeypatch, np.arange(4000), seconds)
    assert sizes[:3] == [1, 2, 4]
    assert (max(sizes) > 64) == grows
    assert all(size <= max(64, sum(sizes[:n]) // 16) for n, size in enumerate(sizes))
