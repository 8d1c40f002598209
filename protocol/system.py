"""The calls that only Linux has, each with what stands in for it elsewhere."""

import contextlib
import ctypes
import math
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_MFD_CLOEXEC = 1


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


def free_memory() -> int:
    """The bytes that this process can still have, within its container's limit."""
    import psutil  # only here, since it is a twentieth of a job's start

    free: int = psutil.virtual_memory().available
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup version, or "max"
            free = min(free, int(Path("/sys/fs/cgroup", file).read_text()))
    return free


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


def usable_cpus() -> int:
    """How many CPUs this process may use, by its affinity and its container's quota."""
    if not _LINUX:
        return os.cpu_count() or 1
    cpus = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup version, or "max"
            text = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus
