"""`share=`: loaders that are clients of one job, on a host or through a running service."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner
from real_processes import FEEDLINE, descendants, running, serving, wait_until
from sharing import (
    PIPES,
    calls,
    clients,
    documents,
    files_in,
    history,
    in_turn,
    job_named,
    noted,
    ranks,
    report,
    unshared,
)
from support import is_first_time

import feedline as fl
from feedline.cli.status import status, top
from feedline.protocol import addresses
from feedline.service.sequencer import WINDOW_BYTES

pytestmark = pytest.mark.usefixtures("own_tmpdir")
slow = pytest.mark.slow
OWN = {"share": "job", "workers": 2}
# Two runs, of which one has tensor-parallel peers, and a loader on its own.
MIXED = [*ranks(3), *ranks(2, seed=1), *ranks(2, seed=1, prefetch=2), {"seed": 2}]


@pytest.fixture
def served(service, request):
    return {"share": request.node.name, "address": service}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if "maps" in kind else slow) for kind in PIPES]
)
@pytest.mark.slow
def test_clients_get_what_they_would_without_share(kind, own_tmpdir):
    pipe, before = PIPES[kind](), descendants()
    with clients(pipe, MIXED, **OWN) as loaders:
        assert [in_turn(loaders) for _ in range(2)] == unshared(pipe, MIXED, 2)
        job = job_named("job")
        assert (len(job["clients"]), len(job["workers"]), job["retries"]) == (len(MIXED), 2, 0)
        assert len(job["sequencers"]) == (kind != "with random access")
        assert len(descendants() - before) == 5 + len(job["sequencers"])
    assert not descendants() - before and not files_in(own_tmpdir)


@slow
@pytest.mark.parametrize("kind", PIPES)
def test_clients_of_a_running_service_get_the_same(kind, served):
    with clients(pipe := PIPES[kind](), MIXED, **served) as loaders:
        assert [in_turn(loaders) for _ in range(2)] == unshared(pipe, MIXED, 2)
        assert len(job_named(served["share"], served["address"])["clients"]) == len(MIXED)


@slow
def test_clients_over_tcp_get_the_same_from_two_pools_without_shared_memory(key):
    options = "--bind", "tcp://127.0.0.1:0", "--key", key, "--workers", "1"
    with running(*FEEDLINE, "serve", *options, FEEDLINE_SHARED_MEMORY=0) as coordinator:
        address = coordinator.stdout.readline().removeprefix("Serving at ").strip()
        options = "--connect", address, "--key", key, "--processes", "1"
        with running(*FEEDLINE, "worker", *options, FEEDLINE_SHARED_MEMORY=0):
            wait_until(lambda: len(report(address, key)["pools"]) == 2)
            for kind, make in PIPES.items():
                with clients(pipe := make(), MIXED, share=kind, address=address, key=key) as all_:
                    assert [in_turn(all_) for _ in range(2)] == unshared(pipe, MIXED, 2)
                    assert len(job_named(kind, address, key)["clients"]) == len(MIXED)


@slow
def test_loaders_that_start_at_the_same_moment_end_up_with_one_service():
    pipe = PIPES["with maps after the split"]()
    with clients(pipe, ranks(4), **OWN) as loaders, ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda loader: list(history(loader)), loaders))
        assert [found] == unshared(pipe, ranks(4))
        assert len(report()["pools"]) == 1 and len(job_named("job")["clients"]) == 4


def test_each_document_is_processed_once_for_all_ranks(served, tmp_path):
    pipe = documents(10**6, noted(tmp_path / "log")).batch(4).collate()
    with clients(pipe, ranks(4), **served) as loaders:
        steps = list(islice(zip(*loaders, strict=True), 40))
    counts = calls(tmp_path / "log")
    assert [counts[n] for n in np.array(steps)[..., 0].flat] == [1] * 640


@pytest.mark.parametrize("is_streamed", [pytest.param(False, marks=slow), True])
def test_twins_have_a_step_made_once_and_each_may_write_to_its_own(is_streamed, served, tmp_path):
    numbers = fl.source(range(10**6))
    numbers = (
        numbers.filter(lambda n: True).skip(0).shuffle(buffer_size=1) if is_streamed else numbers
    )
    pipe = numbers.map(noted(tmp_path / "log")).map(lambda n: np.full(3000, n)).batch(2).collate()
    with clients(pipe, [{}] * 3, prefetch=4, **served) as loaders:
        streams = list(map(iter, loaders))
        for step in range(100):
            for stream in streams:
                batch = next(stream)
                assert (batch == [[2 * step], [2 * step + 1]]).all()
                batch[:] = -1
    # What the first had asked for before the others came is made again.
    assert {calls(tmp_path / "log")[n] for n in range(20, 200)} == {1}


@slow
def test_a_failure_that_passes_is_not_kept_for_twins(served, tmp_path):
    def read(n):
        if n == 50 and is_first_time(tmp_path / "failed"):
            raise OSError("the disk is away")
        return n

    with clients(fl.source(range(99)).map(read).batch(1), [{}] * 2, prefetch=2, **served) as twins:
        with pytest.raises(fl.FeedlineError, match="the disk is away"):
            list(zip(*twins, strict=True))
        # The failure goes to whichever asks first, so the first twin may have got past it.
        states = [twin.state_dict() for twin in twins]
        assert [state["steps"] for state in states] in ([50, 50], [51, 50])
        for twin, state in zip(twins, states, strict=True):
            twin.load_state_dict(state)
            assert list(twin) == [[n] for n in range(state["steps"], 99)]


@pytest.mark.slow
def test_ranks_share_one_cache(served, tmp_path):
    samples = fl.source(range(200)).map(noted(tmp_path / "log")).map(lambda n: np.full(1000, n))
    pipe = samples.cache(max_bytes=10**7).shuffle().batch(5).collate()
    with clients(pipe, ranks(4), **served) as loaders:
        found, first = [in_turn(loaders)], calls(tmp_path / "log")
        found += [in_turn(loaders), in_turn(loaders)]
        job = job_named(served["share"], served["address"])
        # The second epoch is prefetched, and may miss what the first is about to store.
        assert calls(tmp_path / "log").total() - first.total() <= 10
        assert 200 * 8000 <= job["cached"] < 300 * 8000 and job["cache_room"] == 10**7
        before = calls(tmp_path / "log")
        found.append(in_turn(loaders))
        assert calls(tmp_path / "log") == before
    assert found == unshared(pipe, ranks(4), 4)


@slow
@pytest.mark.parametrize("shards", [None, 6])
def test_a_cache_after_sharding_filter_keeps_ranks_and_world_sizes_apart(shards, served):
    pipe = fl.source(range(60)).sharding_filter(shards=shards).map(np.square).cache()
    pipe, each = pipe.shuffle().batch(4), [*ranks(2), *ranks(3), {}]
    with clients(pipe, each, **served) as loaders:
        assert [in_turn(loaders) for _ in range(3)] == unshared(pipe, each, 3)


@slow
@pytest.mark.parametrize("kind", PIPES)
def test_clients_may_peek_join_late_resume_and_leave(kind, served):
    pipe = PIPES[kind]()
    first, second = unshared(pipe, ranks(3), 2)
    with clients(pipe, ranks(3), **served) as (steady, peeking, late):
        assert next(history(peeking)) == first[1][0]
        stream = history(steady)
        assert list(islice(stream, 10)) == first[0][:10]
        peeking.load_state_dict(json.loads(first[1][4][2]))
        assert list(history(peeking)) == first[1][5:]
        assert list(history(peeking)) == second[1]
        peeking.close()
        late.load_state_dict(json.loads(second[0][12][2]))
        assert list(history(late)) == second[2][13:]
        assert list(stream) == first[0][10:]
        late.set_epoch(0)
        assert in_turn([steady, late]) == [second[0], first[2]]


@slow
def test_a_rank_that_lags_beyond_the_window_costs_only_time(served, tmp_path):
    size, count = 1 << 20, 2 * WINDOW_BYTES >> 20
    numbers = fl.source(range(count)).map(noted(tmp_path / "log"))
    rows = (
        numbers.map(lambda n: np.full(size // 8, n))
        .filter(lambda row: True)
        .skip(0)
        .shuffle(buffer_size=4)
    )

    def labels(loader):
        return ((batch[:, -1].tolist(), loader.state_dict()) for batch in loader)

    with clients(pipe := rows.batch(2).collate(), ranks(2), **served) as loaders:
        fast, lagging = map(labels, loaders)
        begun = [next(lagging)]
        found = [list(fast), begun + list(lagging)]
    assert calls(tmp_path / "log")[count // 2] >= 2
    with clients(pipe, ranks(2), workers=0) as loaders:
        assert found == [list(labels(loader)) for loader in loaders]


@slow
def test_any_client_scales_the_shared_pool():
    pipe = PIPES["with maps after the split"]()
    with clients(pipe, ranks(2), **OWN) as loaders:
        found = [in_turn(loaders)]
        for loader, workers in zip(loaders, (3, 1), strict=True):
            loader.scale(workers)
            wait_until(lambda workers=workers: len(job_named("job")["workers"]) == workers)
            found.append(in_turn(loaders))
    assert found == unshared(pipe, ranks(2), 3)


@slow
def test_share_true_joins_the_same_pipe_of_the_same_run(service, monkeypatch):
    training, validation = fl.source(range(20)).batch(2), fl.source(range(10)).batch(2)
    loaders = []
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    for pipe, port in (training, 1), (training, 1), (validation, 1), (training, 2):
        monkeypatch.setenv("MASTER_PORT", str(port))
        loaders.append(fl.Loader(pipe, share=True, address=service))
        assert next(iter(loaders[-1])) == [0, 1]
    jobs = [job for job in report(service)["jobs"] if job["name"].startswith("run-")]
    for loader in loaders:
        loader.close()
    assert [len(job["clients"]) for job in jobs] == [2, 1, 1]


@slow
@pytest.mark.parametrize("variables", [(), ("SLURM_JOB_ID", "SLURM_STEP_ID")])
def test_share_true_shares_only_under_a_launcher(variables, monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID"):
        monkeypatch.setenv(name, "7" if name in variables else "")
    with clients(fl.source(range(8)).batch(2), ranks(2), share=True, workers=1) as loaders:
        assert [list(loader) for loader in loaders] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
        assert len(addresses.shared_endpoints()) == bool(variables)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"share": "job", "start_method": "fork"}, "share can't be used with"),
        ({"share": True, "cluster": object()}, "share can't be used with"),
        ({"share": ""}, "share must be a name or True"),
        ({"share": 3}, "share must be a name or True"),
    ],
)
def test_what_cannot_be_shared_is_refused(options, text):
    with pytest.raises(ValueError, match=text):
        fl.Loader(fl.source(range(3)), **options)


@slow
def test_another_pipe_is_refused_only_while_the_name_is_in_use():
    with fl.Loader(fl.source(range(8)).batch(2), **OWN) as first:
        stream = iter(first)
        assert next(stream) == [0, 1]
        with fl.Loader(other := fl.source(range(8)).batch(4), **OWN) as second:
            with pytest.raises(ValueError, match="batch"):
                list(second)
            assert list(stream) == [[2, 3], [4, 5], [6, 7]]
    with fl.Loader(other, **OWN) as third:
        assert list(third) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@slow
def test_a_refusal_is_not_blamed_on_an_operation_that_runs_in_the_trainer():
    count = fl.Reducer(lambda key: 0, lambda total, _: total + 1, int)
    other = fl.source(range(8)).group_by_reducer(bool, count).batch(2)
    with fl.Loader(fl.source(range(8)).batch(2), **OWN) as first, fl.Loader(other, **OWN) as second:
        assert next(iter(first)) == [0, 1]
        with pytest.raises(ValueError, match=r"^Loader: share=.* is in use by another pipe"):
            list(second)


def printed(command, *arguments):
    result = CliRunner().invoke(command, arguments, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("has_service", [False, pytest.param(True, marks=slow)])
def test_status_and_top_show_the_name_the_clients_and_the_cache(has_service, monkeypatch):
    monkeypatch.setattr("feedline.client.loader._REPORT_SECONDS", 0)
    beside = serving("--workers", "0") if has_service else contextlib.nullcontext()
    name = "[red]../a\x1b[2J\udc80"
    pipe = fl.source(range(99)).map(np.zeros).cache(max_bytes=10**6).batch(2)
    with beside, clients(pipe, ranks(2), share=name, workers=1) as loaders:
        for steps, loader in zip((3, 5), loaders, strict=True):
            loader.set_epoch(4)
            list(islice(loader, steps))
        wait_until(lambda: report()["jobs"][0]["clients"][1]["step"] == 5)
        (job,) = json.loads(printed(status, "--json"))["jobs"]
        texts = printed(status), printed(top, "--once")
    fields = "rank", "world_size", "pid", "epoch", "step"
    assert [[client[field] for field in fields] for client in job["clients"]] == [
        [0, 2, os.getpid(), 4, 3],
        [1, 2, os.getpid(), 4, 5],
    ]
    assert job["clients"][0]["waited"] > 0 and 0 < job["cached"] < job["cache_room"] == 10**6
    for text in texts:
        assert text.endswith("\n")
        assert r"[red]../a\x1b[2J" in text and "\x1b[2J" not in text and "of 1.0 MB" in text
        (row,) = [line.split() for line in text.splitlines() if " 1 of 2 " in line]
        assert row[-5:-2] == [str(os.getpid()), "4", "5"] and row[-1] == "s"


@slow
def test_the_shared_coordinator_loads_no_numpy():
    program = "import sys, feedline.service.shared; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
