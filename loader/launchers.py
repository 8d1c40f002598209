"""What a launcher or a process group says about this process's place among others."""

import os
import sys
from typing import Any, NamedTuple

from feedline.protocol.system import is_slurm_task


class Tasks(NamedTuple):
    """The variables in which a launcher numbers its tasks, which may or may not be ranks."""

    launcher: str
    number: str
    total: str


# MPI's come first, since under Slurm `mpirun` starts its helpers with `srun`.
TASKS = (
    Tasks("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    Tasks("mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    Tasks("mpirun", "PMI_RANK", "PMI_SIZE"),
    Tasks("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    Tasks("srun", "SLURM_PROCID", "SLURM_NTASKS"),
)


def running_distributed() -> Any:
    """torch.distributed if it has a process group, or else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def running_jax() -> Any:
    """JAX if its distributed runtime is up, or else None."""
    distributed = sys.modules.get("jax.distributed")
    return sys.modules["jax"] if getattr(distributed, "is_initialized", bool)() else None


def launchers_tasks() -> Tasks | None:
    """The variables of the `srun` or `mpirun` of which this process is a task."""
    for tasks in TASKS:
        are_set = all(os.environ.get(name, "").isdecimal() for name in (tasks.number, tasks.total))
        if are_set and (is_slurm_task() or tasks.launcher != "srun"):
            return tasks
    return None


def is_first_process() -> bool:
    """Whether it is rank 0 or a launcher's first task, or runs alone."""
    if distributed := running_distributed():
        return bool(distributed.get_rank() == 0)
    if jax := running_jax():
        return bool(jax.process_index() == 0)
    tasks = launchers_tasks()
    number = os.environ.get("RANK", "").strip() or (os.environ[tasks.number] if tasks else "")
    return not number.isdecimal() or int(number) == 0
