"""Beginning the slow reads of a worker's next batch while it decodes the present one."""

from collections.abc import Callable, Hashable

from feedline.plan.tasks import TaskSpec
from feedline.protocol.messages import Task
from feedline.storage import options, overlap
from feedline.workers.job import TaskResources

# Begins the first reads of a step, which is counted from the start of its request.
Announce = Callable[[TaskSpec, int], None]


class NextBatch:
    """The reads that were begun for one step. They are dropped if any other step is made first."""

    def __init__(self) -> None:
        self._begun: dict[Hashable, overlap.Begun] = {}

    def handed_over(self, task: Task, position: int) -> overlap.Begun:
        """What has been begun for the step at this position of the task's lane."""
        begun, self._begun = self._begun, {}
        return begun.get((task.lane, task.spec, position)) or overlap.Begun()

    def begin(
        self, task: Task, position: int, resources: TaskResources, announce: Announce
    ) -> None:
        """Announce the step that is made after this one, once, and only if it is known by now."""
        resources.reads_ahead = True
        if self._begun or not (found := _step_after(task, position, resources)):
            return
        task, position = found
        spec, job = TaskSpec.from_bytes(task.spec), options.job_epoch.get()
        self._begun[task.lane, task.spec, position] = begun = overlap.Begun()
        # Remote files' versions are checked once an epoch, and this may be the next one.
        token = options.job_epoch.set(job and job._replace(epoch=spec.epoch))
        try:
            with overlap.reading_ahead(begun):
                announce(spec, position - spec.base)
        finally:
            options.job_epoch.reset(token)


def _step_after(task: Task, position: int, resources: TaskResources) -> tuple[Task, int] | None:
    if position + 1 < task.stop:
        return task, position + 1
    later = resources.next_task()
    if later and not later.fatal and _stage_of(later) == _stage_of(task):
        return later, later.start
    return None


def _stage_of(task: Task) -> tuple[bytes, int]:
    return TaskSpec.from_bytes(task.spec).settings, task.stage
