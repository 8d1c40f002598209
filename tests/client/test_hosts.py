"""What a loader takes of a host: its launcher's ranks, their CPUs, and cgroups' limits."""

import json
import os
import subprocess
import sys
import types

import psutil
import pytest

import feedline as fl
from feedline.protocol import system
from feedline.protocol.slots import Store
from feedline.service.launch import default_workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs affinities and cgroups")
GB = 1 << 30
TORCHRUN = {"LOCAL_WORLD_SIZE": 8, "WORLD_SIZE": 16}
SRUN = {"SLURM_STEP_ID": 0, "SLURM_STEP_TASKS_PER_NODE": "4,8(x2),2", "SLURM_NODEID": 2}
ONE_TASK = {"SLURM_STEP_ID": 0, "SLURM_STEP_TASKS_PER_NODE": 1}
LIGHTNING = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": 8, "LOCAL_RANK": 3, "NODE_RANK": 0}
# Each rank's CPUs.
UNBOUND = [range(224)] * 8
EXCLUSIVE = [range(n * 28, n * 28 + 28) for n in range(8)]
BY_NODE = [range(112)] * 4 + [range(112, 224)] * 4


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Makes up this process's lines, and the files under /sys/fs/cgroup, on a host with 1 TB."""
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own", raising=False)
    monkeypatch.setattr(system, "_CGROUPS", tmp_path, raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1 << 40))

    def make(lines, files):
        for name, text in {"own": lines, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


@pytest.fixture
def host(monkeypatch, cgroups):
    """Makes up 224 CPUs and a launcher's processes, of which this one is the first."""

    def launch(variables, bindings, is_wrapped=False):
        cpus = {os.getpid() + n: set(each) for n, each in enumerate(bindings)}
        parents = {pid: -pid if is_wrapped else 2 for pid in cpus} | {2: 1}
        parents |= {-pid: 2 for pid in cpus if is_wrapped}
        table = [types.SimpleNamespace(pid=pid, info={"ppid": up}) for pid, up in parents.items()]
        monkeypatch.setattr(psutil, "process_iter", lambda _: table)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus[pid or os.getpid()])
        monkeypatch.setattr(os, "cpu_count", lambda: 224)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch


LAUNCHES = {
    "no launcher": ({}, UNBOUND[:1], 32, 32),
    "torchrun": (TORCHRUN, UNBOUND, 27, 216),
    "torchrun, bound by node": (TORCHRUN, BY_NODE, 27, 216),
    "torchrun, bound exclusively": (TORCHRUN, EXCLUSIVE, 27, 216),
    "torchrun, all on one node": (TORCHRUN, BY_NODE[:1] * 8, 13, 104),
    "torchrun under taskset": (TORCHRUN, [range(16)] * 8, 2, 16),
    "torchrun under srun": (TORCHRUN | ONE_TASK | {"SLURM_CPUS_PER_TASK": 224}, UNBOUND, 27, 216),
    "more ranks than CPUs": (TORCHRUN, [range(2)] * 8, 1, 2),
    "srun": (SRUN, UNBOUND, 27, 216),
    "srun, bound": (SRUN, EXCLUSIVE, 27, 216),
    "srun, in part of a node": (SRUN | {"SLURM_CPUS_PER_TASK": 8}, [range(64)] * 8, 7, 56),
    "srun, in containers": (SRUN | {"SLURM_CPUS_PER_TASK": 28}, EXCLUSIVE[:1], 27, 216),
    "srun --pty": (SRUN | {"SLURM_PTY_PORT": 1}, UNBOUND[:1], 32, 32),
    "a batch script": ({"SLURM_TASKS_PER_NODE": 8, "SLURM_NODEID": 0}, UNBOUND[:1], 32, 32),
    "Open MPI": ({"OMPI_COMM_WORLD_LOCAL_SIZE": 8} | ONE_TASK, BY_NODE, 27, 216),
    "MPICH and Intel MPI": ({"MPI_LOCALNRANKS": 8}, EXCLUSIVE, 27, 216),
    "MVAPICH": ({"MV2_COMM_WORLD_LOCAL_SIZE": 8}, EXCLUSIVE, 27, 216),
    "DeepSpeed": ({"LOCAL_SIZE": 8, "WORLD_SIZE": 16}, UNBOUND, 27, 216),
    "Lightning": (LIGHTNING, UNBOUND, 27, 216),
    "Lightning under srun": (LIGHTNING | ONE_TASK, UNBOUND, 27, 216),
    "one rank a host": ({"WORLD_SIZE": 8, "MASTER_ADDR": "first"}, UNBOUND[:1], 32, 32),
    "nonsense": ({"LOCAL_WORLD_SIZE": "-2", "LOCAL_SIZE": "0"}, UNBOUND[:1], 32, 32),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_default_workers(host, name):
    variables, bindings, each, pool = LAUNCHES[name]
    host(variables, bindings)
    assert (default_workers(), default_workers(True)) == (each, pool)


def test_ranks_that_each_lie_under_a_script(host):
    host(TORCHRUN, EXCLUSIVE, is_wrapped=True)
    assert default_workers() == 27


def test_lightning_on_several_hosts_has_a_rank_for_each_gpu(host, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    host(LIGHTNING | {"WORLD_SIZE": 32, "MASTER_ADDR": "first"}, UNBOUND)
    assert (default_workers(), default_workers(True)) == (27, 216)


def version_2(folder, quota, limit, used=0, cached=0):
    stat = f"anon 1\nshmem {GB}\nactive_file {cached // 2}\ninactive_file {cached // 2}"
    files = {"cpu.max": f"{quota} 1000", "memory.max": limit, "memory.current": used}
    return {f"{folder}/{name}": text for name, text in (files | {"memory.stat": stat}).items()}


def version_1(folder, quota, limit, used=0, cached=0):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": -1 if quota == "max" else quota,
        f"cpu/{folder}/cpu.cfs_period_us": 1000,
        f"memory/{folder}/memory.limit_in_bytes": (1 << 63) - 4096 if limit == "max" else limit,
        f"memory/{folder}/memory.usage_in_bytes": used,
        f"memory/{folder}/memory.stat": f"inactive_file 0\ntotal_inactive_file {cached}",
    }


TREES = {
    "no limit": ("/job", [("job", "max", "max", GB)], 224, 1024),
    "a container": ("/", [(".", 2500, 8 * GB, 3 * GB)], 3, 5),
    "page cache": ("/", [(".", "max", 8 * GB, 8 * GB, 6 * GB)], 224, 6),
    "over the limit": ("/", [(".", "max", 8 * GB, 9 * GB)], 224, 0),
    "a job's": (
        "/slurm/job/step/task",
        [
            ("slurm/job", 16000, 64 * GB, 34 * GB),
            ("slurm/job/step", 32000, 48 * GB, 4 * GB),
            ("slurm/job/step/task", "max", "max", GB),
            ("slurm/other", 1000, GB),
        ],
        16,
        30,
    ),
    "told the host's path": ("/docker/abc", [(".", 4000, 8 * GB)], 4, 8),
    "nested in such a container": (
        "/docker/abc/a:b c",
        [(".", 4000, 8 * GB), ("a:b c", 2000, 9 * GB)],
        2,
        8,
    ),
}


@pytest.mark.parametrize("version", [version_1, version_2])
@pytest.mark.parametrize("name", TREES)
def test_the_tightest_limits_count(host, cgroups, name, version):
    path, groups, cpus, gigabytes = TREES[name]
    lines = f"4:memory:{path}\n3:cpuset:/\n2:cpu,cpuacct:{path}\n0::/"
    files = {file: text for group in groups for file, text in version(*group).items()}
    cgroups(lines if version is version_1 else f"0::{path}", files)
    host({}, UNBOUND[:1])
    assert (system.usable_cpus(), system.free_memory()) == (cpus, gigabytes * GB)
    assert list(fl.source(range(3)).cache().repeat(2)) == [0, 1, 2] * 2


def test_bound_ranks_divide_their_jobs_quota_and_memory(host, cgroups):
    cgroups("0::/job", version_2("job", 64000, 64 * GB, 48 * GB))
    host(TORCHRUN, EXCLUSIVE)
    assert (default_workers(), default_workers(True)) == (7, 56)
    assert (Store(None).fill, Store(2 * GB).fill) == ((0, GB), (0, 2 * GB))


RANK = """
import json, os, sys, time
rank, cpus = int(sys.argv[1]), json.loads(sys.argv[2])
os.sched_setaffinity(0, [cpus[rank]])
import feedline as fl
from feedline.protocol import system

def meet(news=None):
    print(json.dumps(news), flush=True)
    input()

def where(_):
    time.sleep(0.01)
    return os.getpid(), sorted(os.sched_getaffinity(0)), system.local_ranks()

meet()
pipe = fl.source(range(3000)).map(where).batch(1)
with fl.Loader(pipe, share="bound", rank=rank, world_size=2) as loader:
    workers = {}
    for ((pid, *seen),) in loader:
        workers[pid] = seen
        # The pool may have grown while it waited for the other rank.
        if len(workers) >= 2 and all(each == [cpus, 1] for each in workers.values()):
            break
    meet(list(workers.values())[:2])
"""


@pytest.mark.slow
@pytest.mark.skipif(system.usable_cpus() < 2, reason="needs two CPUs")
def test_a_shared_pool_runs_on_the_cpus_of_all_its_ranks(own_tmpdir, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    cpus = sorted(os.sched_getaffinity(0))[:2]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        subprocess.Popen([sys.executable, "-c", RANK, "0", str(cpus)], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", RANK, "1", str(cpus)], **pipes) as second,
    ):
        for _ in range(2):
            news = [json.loads(rank.stdout.readline()) for rank in (first, second)]
            for rank in (first, second):
                rank.stdin.write("\n")
    # Two workers, each on both CPUs, whose caches wouldn't be divided among the ranks.
    assert news == [[[cpus, 1]] * 2] * 2


@pytest.mark.parametrize(("line", "root"), [("0::/pod/job", ""), ("3:pids:/pod/job", "pids/")])
def test_the_tightest_cgroup_limits_new_threads(cgroups, line, root):
    files = {"pod/pids.max": 100, "pod/pids.current": 93}
    files |= {"pod/job/pids.max": "max", "pod/job/pids.current": 5}
    cgroups(line, {root + name: text for name, text in files.items()})
    assert system.free_threads() == 7


@pytest.mark.parametrize(("limit", "free"), [(20, 0), (100, 70), (10_000, 9500)])
def test_ulimit_u_limits_new_threads(cgroups, tmp_path, monkeypatch, limit, free):
    def process(user, threads):
        uids = types.SimpleNamespace(real=user)
        return types.SimpleNamespace(info={"uids": uids, "num_threads": threads})

    cgroups("0::/", {"loadavg": "0.1 0.1 0.1 2/500 77"})
    table = [process(os.getuid(), 30), process(os.getuid() + 1, 470)]
    monkeypatch.setattr(system, "_LOAD", tmp_path / "loadavg")
    monkeypatch.setattr(psutil, "process_iter", lambda _: table)
    monkeypatch.setattr("resource.getrlimit", lambda _: (limit, limit))
    assert system.free_threads() == free
