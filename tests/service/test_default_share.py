"""Loaders that were given no `share`, on a host that has several ranks."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from os import getenv as setting

import pytest
import torch
from real_processes import torchrun
from sharing import calls, clients, documents, in_turn, noted, ranks, unshared

import feedline as fl
from feedline.protocol import addresses, sockets
from feedline.protocol.errors import ServiceError
from feedline.service import default_share, shared

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def launcher(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(os.getpid()))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")


def name_of(pipe, rank=0, world_size=2):
    plan = fl.Loader(pipe.batch(2), rank=rank, world_size=world_size)._plan
    return default_share.job_name(plan, None)


def streamed(function=int):
    return fl.source(range(40)).map(function).filter(bool)


def pool_of(loader):
    report = sockets.fetch_report(loader._executor.service.endpoint)
    return [pool["processes"] for pool in report["pools"]]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def imports_get_rank(n):
    from torch.distributed import get_rank

    return n + get_rank()


def holding(value):
    return lambda n: value is not None and n


DOUBTFUL = {
    "the rank's variable": lambda: lambda n: n + int(os.environ["RANK"]),
    "that under another name": lambda: lambda n: n + int(setting("LOCAL_RANK")),
    "that in a path": lambda: lambda n: os.path.expandvars("/data/$SLURM_PROCID"),
    "the process group": lambda: lambda n: n + torch.distributed.get_rank(),
    "an import of that": lambda: imports_get_rank,
    "the command line": lambda: lambda n: sys.argv[-1],
    "a GPU": lambda: lambda n: torch.tensor(n, device="cuda"),
    "another program": lambda: lambda n: subprocess.check_output(["date"]),
    "an unknown library": lambda: lambda n: pytest.approx(n),
    "eval": lambda: lambda n: eval("n"),
    "a shared tensor": lambda: holding(torch.zeros(2).share_memory_()),
    "a shared array": lambda: holding(torch.zeros(2).share_memory_().numpy()),
    "a lock": lambda: holding(threading.Lock()),
    "a shared value": lambda: holding(multiprocessing.RawValue("i")),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_pipe_that_may_differ_unseen_is_not_shared(case):
    assert name_of(streamed(holding(torch.zeros(2))))
    assert not name_of(streamed(DOUBTFUL[case]()))


def test_only_repeated_work_is_shared(monkeypatch):
    numbers = fl.source(range(40))
    assert name_of(numbers.cache()) and name_of(streamed())
    assert not name_of(numbers.map(abs))
    assert not name_of(streamed().sharding_filter(shards=2))
    assert not name_of(streamed(), world_size=1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert not name_of(streamed())


def test_ranks_meet_only_in_equal_surroundings(monkeypatch, tmp_path):
    def meet_despite(change):
        monkeypatch.setattr(default_share, "_opened", default_share.Counter())
        first = name_of(pipe, 0)
        change()
        return name_of(pipe, 1) == first

    pipe = streamed(lambda n: n * signal.NSIG)
    assert meet_despite(lambda: monkeypatch.setenv("LOCAL_RANK", "1"))
    assert not meet_despite(lambda: monkeypatch.setenv("SOME_LIBRARYS_OPTION", "1"))
    assert not meet_despite(lambda: monkeypatch.chdir(tmp_path))
    assert not meet_despite(lambda: monkeypatch.setattr(signal, "NSIG", 1))
    assert not meet_despite(lambda: name_of(pipe, 1))  # a later job of that rank


@slow
def test_each_rank_adds_its_workers_and_the_work_is_done_once(tmp_path):
    pipe = documents(note=noted(log := tmp_path / "calls")).batch(4).collate()
    expected = unshared(pipe, ranks(2))
    log.unlink()
    with clients(pipe, ranks(2), workers=1, epochs=1) as loaders:
        assert [in_turn(loaders)] == expected
        assert set(calls(log).values()) == {1}
        wait_until(lambda: pool_of(loaders[0]) == [2])
        loaders[1].scale(2)
        wait_until(lambda: pool_of(loaders[0]) == [3])
        loaders[1].close()
        wait_until(lambda: pool_of(loaders[0]) == [1])


@slow
@pytest.mark.parametrize(
    "options", [{"share": False, "workers": 1}, {"workers": 1, "start_method": "fork"}]
)
def test_options_that_keep_a_job_private(options):
    with fl.Loader(streamed().batch(2), rank=0, world_size=2, **options) as loader:
        assert next(iter(loader)) == [1, 2]
        assert not addresses.shared_endpoints()


@slow
def test_a_cache_has_the_room_of_the_ranks_that_joined():
    pipe = fl.source(range(40)).cache(max_bytes=10**6).batch(2)
    with clients(pipe, ranks(2), workers=1) as loaders:

        def room_after_epoch(loader):
            list(loader)
            return sockets.fetch_report(loader._executor.service.endpoint)["jobs"][0]["cache_room"]

        assert room_after_epoch(loaders[0]) == 10**6
        wait_until(lambda: room_after_epoch(loaders[1]) == 2 * 10**6)


@slow
def test_a_change_between_epochs_opens_another_shared_job():
    options = {"factor": 1}
    pipe = streamed(lambda n: n * options["factor"]).batch(2)
    with clients(pipe, ranks(2), workers=1) as loaders:
        for options["factor"] in 1, 2:
            assert [list(loader)[1][0] // options["factor"] for loader in loaders] == [5, 7]
            assert len({loader._executor.service.endpoint for loader in loaders}) == 1


@slow
@pytest.mark.parametrize("good_starts", [0, 1])
def test_a_service_that_fails_to_start_gives_way_to_the_loaders_own(good_starts, monkeypatch):
    starts = iter(range(good_starts))

    def start(service):
        if next(starts, None) is None:
            raise ServiceError("no service")

    monkeypatch.setattr(shared.SharedService, "_start", start)
    pipe = streamed().batch(2)
    with clients(pipe, ranks(2)[:1], workers=1) as loaders:
        assert [in_turn(loaders)] == unshared(pipe, ranks(2)[:1])
        loaders[0].scale(2)
    assert next(starts, None) is None


RANKS = """
import json, os, pathlib, sys
import feedline as fl
from torch import distributed

distributed.init_process_group("gloo")
rank, folder, seen = distributed.get_rank(), pathlib.Path(sys.argv[1]), {}

def pipe_of(name, count, last=abs):
    def note(n):
        with open(folder / name, "a") as file:
            file.write(f"{n}\\n")
        return n
    return fl.source(range(count)).map(note).filter(lambda n: n % 3 > 0).map(last).batch(2)

def loader_of(*arguments):
    return fl.Loader(pipe_of(*arguments), workers=1, epochs=1)

def read(loader):
    batches = list(loader)
    distributed.barrier()
    return batches

training, validation = loader_of("training", 60), loader_of("validation", 12)
batches = iter(training)
seen["training"] = [next(batches)]
seen["validation"] = read(validation)
seen["training"] += read(batches)
seen["by rank"] = read(loader_of("by rank", 12, lambda n: n + 100 * int(os.environ["RANK"])))

long = iter(fl.Loader(fl.source(range(60_000)).filter(lambda n: n % 3 > 0).batch(2), workers=1))
for turn in range(2):  # so that rank 0 starts the service
    if turn == rank:
        seen["long"] = [next(long)]
    distributed.barrier()
if rank:
    seen["long"] += [batch for batch in long if batch[0] % 6000 == 4]
(folder / f"rank {rank}").write_text(json.dumps(seen))
os._exit(0)  # as if it were killed
"""


@slow
def test_ranks_of_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(RANKS))
    subprocess.run([*torchrun(2), script, tmp_path], check=True, timeout=200)
    for rank in range(2):
        seen = json.loads((tmp_path / f"rank {rank}").read_text())
        batches = [[n + 3 * rank + 1, n + 3 * rank + 2] for n in range(0, 60, 6)]
        assert (seen["training"], seen["validation"]) == (batches, batches[:2])
        assert seen["by rank"] == [[n + 100 * rank for n in batch] for batch in batches[:2]]
    assert seen["long"] == [[4, 5], *([n + 4, n + 5] for n in range(6000, 60_000, 6000))]
    counts = [
        set(calls(tmp_path / name).values()) for name in ("training", "validation", "by rank")
    ]
    assert counts == [{1}, {1}, {2}]
