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


@pytest.mark.parametrize("has_function", [False, True])
def test_cheap_batches_share_a_task_unless_a_function_would_run_early(monkeypatch, has_function):
    tasks, execute = [], PipeJob.execute
    monkeypatch.setattr(PipeJob, "execute", lambda *given: tasks.append(1) or execute(*given))
    monkeypatch.setattr(local, "_STEPS_SECONDS", 1e6)
    pipe = fl.source(np.arange(100))
    batches = list((pipe.map(abs) if has_function else pipe).batch(1).collate())
    assert np.concatenate(batches).tolist() == list(range(100))
    assert (len(tasks) == 100) == has_function
