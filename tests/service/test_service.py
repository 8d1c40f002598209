"""The commands `serve`, `worker` and `status`, and loaders that use a running service."""

import contextlib
import json
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from real_processes import FEEDLINE, descendants, running, serving, wait_for_exit, wait_until
from support import epoch_of, frozen

import feedline as fl
from feedline.cli.status import status
from feedline.service import launch

PIPE = fl.source(np.arange(100_000).reshape(100, -1)).shuffle().batch(4).collate()


def reference(seed=0):
    return epoch_of(fl.Loader(PIPE, workers=0, seed=seed))


def report(address):
    return json.loads(CliRunner().invoke(status, ["--connect", address, "--json"]).output)


def refusal(*arguments):
    with running(*FEEDLINE, *arguments) as command:
        _, errors = command.communicate(timeout=20)
    assert command.returncode == 1 and "Traceback" not in errors
    return errors


def test_two_jobs_at_once(service):
    with fl.Loader(PIPE, address=service) as one, fl.Loader(PIPE, address=service, seed=1) as two:
        steps = [(frozen(a), frozen(b)) for a, b in zip(one, two, strict=True)]
    assert steps == [(a, b) for (a, _), (b, _) in zip(reference(), reference(1), strict=True)]


def test_status_shows_a_job_until_its_client_goes(service, monkeypatch):
    monkeypatch.setenv("FEEDLINE_ADDRESS", service)
    wait_until(lambda: not report(service)["jobs"])
    with fl.Loader(PIPE) as loader:
        assert epoch_of(loader) == reference()
        wait_until(lambda: len(report(service)["jobs"][0]["workers"]) == 2)
        (job,) = report(service)["jobs"]
        workers = [psutil.Process(worker["pid"]) for worker in job["workers"]]
        with running(*FEEDLINE, "status") as command:
            table, _ = command.communicate()
    assert service in table and job["name"] in table and "shuffle" in table
    assert job["tasks"] > 0 and job["bytes"] >= 800_000
    wait_for_exit(workers)
    assert not report(service)["jobs"]


@pytest.mark.slow
def test_a_worker_command_serves_the_local_address_through_a_restart(private_folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(private_folder))
    with (
        running(*FEEDLINE, "worker", "--processes", "1", TMPDIR=private_folder) as worker,
        fl.Loader(PIPE, address="local", prefetch=2) as loader,
    ):
        assert "Waiting" in worker.stdout.readline()
        batches, stream = iter(loader), []
        for steps in (5, 20):
            with serving("--workers", "0", TMPDIR=private_folder):
                stream += [frozen(next(batches)) for _ in range(steps)]
                assert [pool["pid"] for pool in report("local")["pools"]] == [worker.pid]
                processes = descendants(worker.pid)
        assert stream == [batch for batch, _ in reference()]
        worker.terminate()
        assert worker.wait() == 0
        wait_for_exit(processes)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_service_and_all_its_processes(number, private_folder):
    address = f"ipc://{private_folder}/s"
    # A shell starts background jobs with SIGINT ignored, and their children inherit that.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with serving("--bind", address, "--workers", "1") as serve:
        signal.signal(signal.SIGINT, earlier)
        with fl.Loader(PIPE, address=address) as loader:
            next(iter(loader))
            processes = descendants(serve.pid)
            serve.send_signal(number)
            assert serve.communicate(timeout=20) == ("", "")
            assert serve.returncode == 0
            wait_for_exit(processes)
    assert not os.listdir(private_folder)


def test_a_service_that_never_comes(private_folder, monkeypatch, caplog):
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", 0.3)
    address = f"ipc://{private_folder}/s"
    with pytest.raises(fl.ServiceError, match=r"none came in 0\.3 s.*feedline serve"):
        list(fl.Loader(PIPE, address=address))
    assert caplog.messages == []
    assert "feedline serve" in refusal("status", "--connect", address)


@pytest.mark.parametrize("kind", ["loader", pytest.param("drop-in", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_loader_says_that_it_waits_for_a_service_and_then_uses_it(kind, private_folder, caplog):
    address = f"ipc://{private_folder}/not/made/yet/s"
    if kind == "loader":
        loader = fl.Loader(fl.source(range(5)), address=address)
    else:
        from feedline.torch import DataLoader

        loader = DataLoader(range(5), batch_size=None, address=address)

    def serve_once_it_has_spoken():
        wait_until(lambda: caplog.messages)
        stack.enter_context(serving("--bind", address, "--workers", "1"))

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as thread:
        thread.submit(serve_once_it_has_spoken)
        assert list(loader) == list(range(5))
        if kind == "loader":
            loader.close()
    (message,) = caplog.messages
    assert address in message and "60 s for `feedline serve`" in message


def test_a_second_serve_leaves_the_first_alone(service):
    assert "already" in refusal("serve", "--bind", service)
    assert report(service)["address"] == service


def test_serve_keeps_a_file_at_its_path(private_folder):
    (path := private_folder / "notes").write_text("mine")
    assert "not a socket" in refusal("serve", "--bind", f"ipc://{path}")
    assert path.read_text() == "mine"


def test_a_folder_that_others_can_enter_is_refused(private_folder):
    address = f"ipc://{private_folder}/s"
    with serving("--bind", address, "--workers", "0"):
        private_folder.chmod(0o755)
        with pytest.raises(fl.ServiceError, match="mode 700"):
            list(fl.Loader(PIPE, address=address))
    assert "mode 700" in refusal("serve", "--bind", address)
    assert "mode 700" in refusal("worker", "--connect", address)
