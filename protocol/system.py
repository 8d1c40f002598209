"""What this process has of its host: memory, CPUs, and the other ranks that compete for them.

Each call that only Linux has comes with what stands in for it elsewhere.
"""

import contextlib
import ctypes
import itertools
import math
import os
import re
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_MFD_CLOEXEC = 1
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LOAD = Path("/proc/loadavg")

# The ranks on this host. Set for Feedline's own processes, which have no process group to ask.
LOCAL_RANKS_VARIABLE = "FEEDLINE_LOCAL_RANKS"
# The innermost launcher comes first, since `srun` or `mpirun` may have started torchrun.
_LOCAL_RANK_COUNTS = (
    LOCAL_RANKS_VARIABLE,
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


def anonymous_file(name: str) -> int:
    """A descriptor of a file with no path, so no exit can leave it behind. In memory if it may."""
    if _LINUX:
        with contextlib.suppress(OSError):  # some sandboxes forbid the call
            return _memfd_create(name)
    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


def _memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    # conda's Pythons are built for a C library without this call, and may run on one.
    if not (number := _SYS_MEMFD_CREATE.get(os.uname().machine)) or sys.maxsize < 1 << 32:
        raise OSError("This Python has no memfd_create.")
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(number, name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def open_anonymous_file(name: str, pid: int, descriptor: int) -> int:
    """Open another process's `anonymous_file`. Raises OSError where that process isn't visible."""
    path = f"/proc/{pid}/fd/{descriptor}"
    # On another host the same numbers may name an unrelated file.
    if not os.readlink(path).startswith(f"/memfd:{name} "):
        raise FileNotFoundError(f"{path} is not in memory")
    return os.open(path, os.O_RDWR)


def free_pages(descriptor: int, offset: int, size: int) -> None:
    """Take back the memory of a range of an `anonymous_file`, where the system can."""
    if _LINUX:
        span = ctypes.c_int64(offset), ctypes.c_int64(size)
        ctypes.CDLL(None).fallocate(descriptor, _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE, *span)


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1024 if _LINUX else 1)


def die_with_parent() -> None:
    """Be killed when the forking thread ends. Elsewhere the parent kills its children on exit."""
    if _LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's temporaries to the kernel and faulting them back."""
    if _LINUX and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in either version."""
    for line in _words(_OWN_CGROUPS, separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / (controllers and controller)
            parts = [part for part in path.split("/") if part not in ("", "..")]
            # A container may see only its own branch, and still be told the whole path.
            while parts and not os.path.isdir(root.joinpath(*parts)):
                del parts[0]
            yield from (root.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _words(file: Path, separator: str | None = None) -> list[str]:
    try:
        return list(filter(None, os.fsdecode(file.read_bytes()).split(separator)))
    except OSError:  # the other version's, or a controller that is off
        return []


def _numbers(folder: Path, *files: str) -> list[int]:
    """Without "max" and -1, which stand for no limit."""
    return [int(word) for file in files for word in _words(folder / file) if word.isdecimal()]


def free_memory() -> int:
    """The bytes that this process can still have, within the limits of its job or container."""
    import psutil  # only here, since it is a twentieth of a job's start

    free: int = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        if limits := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            # The kernel drops cached files to make room. Shared memory isn't among these.
            for name in ("active_file", "inactive_file", "slab_reclaimable"):
                used -= int(stat.get(f"total_{name}", stat.get(name, 0)))
            free = min(free, max(min(limits) - max(used, 0), 0))
    return free


def free_threads() -> float:
    """How many more processes and threads may start, within `pids.max` and `ulimit -u`."""
    free = math.inf
    for group in _cgroups("pids"):
        if limits := _numbers(group, "pids.max"):
            free = min(free, limits[0] - sum(_numbers(group, "pids.current")))
    if (limit := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        # Counting one user's threads takes milliseconds. Far from the limit, the host's will do.
        on_host = [int(word.partition("/")[2]) for word in _words(_LOAD) if "/" in word]
        used = on_host[0] if on_host and 0 < on_host[0] < limit // 2 else _threads_of_user()
        free = min(free, limit - used)
    return max(free, 0)


def _threads_of_user() -> int:
    import psutil

    found = (each.info for each in psutil.process_iter(["uids", "num_threads"]))
    own = (info for info in found if info["uids"] and info["uids"].real == os.getuid())
    return sum(info["num_threads"] or 1 for info in own)


def mappable_bytes() -> int:
    """The largest file that this process should map, within `ulimit -f` and `ulimit -v`."""
    most = sys.maxsize
    if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        most = limit
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        import psutil

        # A mapping counts in full however little of it is used, and the program needs room too.
        most = min(most, max(limit - psutil.Process().memory_info().vms, 0) // 4)
    return most


def affinity(pid: int = 0) -> set[int]:
    """The CPUs on which a process may run, by default this one."""
    return os.sched_getaffinity(pid) if _LINUX else set(range(os.cpu_count() or 1))


def bind_family(cpus: set[int]) -> None:
    """Set the affinity of every thread of this process and its descendants."""
    import psutil

    own = psutil.Process()
    for process in (own, *own.children(recursive=True)) if _LINUX else ():
        with contextlib.suppress(OSError):  # it has ended
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                os.sched_setaffinity(int(thread), cpus)


def _cpu_quotas() -> dict[Path, float]:
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    found = {group: _numbers(group, *files) for group in _cgroups("cpu")}
    return {group: pair[0] / pair[1] for group, pair in found.items() if pair[1:]}


def cpu_quota() -> int:
    """How many CPUs' time this process's job or container may take."""
    return min(map(math.ceil, _cpu_quotas().values()), default=sys.maxsize)


def unused_cpu_seconds() -> dict[object, float]:
    """Counters of the CPU time left unused: on this process's CPUs, and within each of its quotas.

    Only the change of a counter between two calls has a meaning.
    """
    import psutil

    cpus = frozenset(affinity())
    times = [each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus]
    # A container may be shown only its own CPUs, numbered from 0.
    times = times if len(times) == len(cpus) else psutil.cpu_times(percpu=True)[: len(cpus)]
    unused: dict[object, float] = {cpus: sum(t.idle + getattr(t, "iowait", 0) for t in times)}
    for group, quota in _cpu_quotas().items():
        words = _words(group / "cpu.stat")
        used = [int(n) / 1e6 for name, n in itertools.pairwise(words) if name == "usage_usec"]
        if used := used or [n / 1e9 for n in _numbers(group, "cpuacct.usage")]:
            unused[group, quota] = quota * time.monotonic() - used[0]
    return unused


def usable_cpus() -> int:
    """How many CPUs this process may use, by its affinity and its quota."""
    return min(len(affinity()), cpu_quota())


def is_slurm_task() -> bool:
    """Whether `srun` started this process. A batch script has most of its variables too."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    # With --pty, only the first task runs the command.
    is_in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return is_in_step and "SLURM_PTY_PORT" not in os.environ


def local_ranks() -> int:
    """The ranks on this host, by their launcher's word or else by their world."""
    stated = next(filter(None, map(_number, _LOCAL_RANK_COUNTS)), 0)
    return stated or _slurm_tasks() or _part_of_world()


def sharing_cpus() -> int:
    """How many ranks, with this one, may run on its CPUs. One that can't be seen may."""
    ranks, own = local_ranks(), affinity()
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
                    found.append(affinity(pid))
            break
        ancestors = {pid: parents[above] for pid, above in ancestors.items() if above in parents}
    return found
