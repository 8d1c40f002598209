"""How many ranks run on this host, and which of them compete for this process's CPUs."""

import contextlib
import math
import os
import re
import sys

from feedline.protocol import system

# Set for Feedline's own processes, which have no process group to ask.
VARIABLE = "FEEDLINE_LOCAL_RANKS"
# The innermost launcher comes first, since `srun` or `mpirun` may have started torchrun.
_COUNTS = (
    VARIABLE,
    "LOCAL_WORLD_SIZE",  # torchrun, Accelerate, Ray Train
    "LOCAL_SIZE",  # DeepSpeed
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",  # MPICH, Intel MPI
)
# Slurm numbers a job's batch script and its interactive shell as steps from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# A launcher's ranks may each lie under a shell script or a container's starter.
_MOST_GENERATIONS = 3


def is_slurm_task() -> bool:
    """Whether `srun` started this process. A batch script has most of its variables too."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    # With --pty, only the first task runs the command.
    is_in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return is_in_step and "SLURM_PTY_PORT" not in os.environ


def count() -> int:
    """The ranks on this host, by their launcher's word or else by their world."""
    return next(filter(None, map(_number, _COUNTS)), 0) or _slurm_tasks() or _part_of_world()


def sharing_cpus() -> int:
    """How many of them, with this one, may run on its CPUs. One that can't be seen may."""
    ranks, own = count(), system.affinity()
    if ranks == 1 or len(own) == os.cpu_count():
        return ranks
    apart = sum(map(own.isdisjoint, _affinities_of_kin(ranks)))
    sharing = max(ranks - apart, 1)
    # This also holds for tasks in containers that hide them from each other.
    if ranks == _slurm_tasks() and (each := _number("SLURM_CPUS_PER_TASK")):
        return min(sharing, math.ceil(len(own) / each))
    return sharing


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


def _world_size() -> int:
    group = sys.modules.get("torch.distributed")
    is_running = group and group.is_available() and group.is_initialized()
    return int(group.get_world_size()) if group and is_running else _number("WORLD_SIZE")


def _slurm_tasks() -> int:
    """Those on this node, or 0 if they aren't the ranks but have started them."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)  # such as "8(x2),4"
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID")
    are_ranks = is_slurm_task() and node < len(by_node) and _world_size() <= sum(by_node)
    return by_node[node] if are_ranks else 0


def _part_of_world() -> int:
    """For Lightning's launcher and `torch.multiprocessing.spawn`, which tell no local count."""
    if (world := _world_size()) < 2:
        return 1
    if re.fullmatch(r"localhost|127\.[\d.]+|::1", os.environ.get("MASTER_ADDR", "")):
        return world
    gpus: int = sys.modules["torch"].cuda.device_count() if "torch" in sys.modules else 0
    return min(world, gpus or 1)


def _affinities_of_kin(ranks: int) -> list[set[int]]:
    """Those of this process's siblings, or of its nearest cousins that are so many."""
    import psutil  # only here, since it is a twentieth of a job's start

    parents = {each.pid: each.info["ppid"] for each in psutil.process_iter(["ppid"])}
    ancestors, found = parents, []
    for _ in range(_MOST_GENERATIONS):
        own = ancestors.get(os.getpid())
        kin = [pid for pid, ancestor in ancestors.items() if own and ancestor == own]
        if len(kin) >= ranks:
            for pid in kin:
                with contextlib.suppress(OSError):  # it has ended
                    found.append(system.affinity(pid))
            break
        ancestors = {pid: parents[above] for pid, above in ancestors.items() if above in parents}
    return found
