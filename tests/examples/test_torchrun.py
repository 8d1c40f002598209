"""examples/distributed.py under torchrun: a run resumed on other ranks has the same rows."""

import importlib.util
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from real_processes import FEEDLINE, ip, running, torchrun

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "distributed.py"
# Runs the example for so many steps. Each rank writes down its shared service and its batches.
RECORDING = """
import itertools, json, os, pathlib, runpy, sys
import feedline as fl

example, steps, record, options = (sys.argv.pop(1) for _ in range(4))

class Recording(fl.Loader):
    def __init__(self, pipe, **given):
        super().__init__(pipe, **given | json.loads(options))

    def __iter__(self):
        batches = []
        for batch in itertools.islice(super().__iter__(), int(steps)):
            batches.append(batch["tokens"].tolist())
            yield batch
        job = self._executor.is_shared and str(self._executor.service.endpoint)
        pathlib.Path(record + os.environ["RANK"]).write_text(json.dumps([job, batches]))

fl.Loader = Recording
runpy.run_path(example, run_name="__main__")
"""


def unbroken(way, world_size):
    """The rows of one rank that has no workers and shares nothing, over all ranks' steps."""
    specification = importlib.util.spec_from_file_location("example", EXAMPLE)
    specification.loader.exec_module(example := importlib.util.module_from_spec(specification))
    example.STEPS *= world_size
    with (
        mock.patch.object(example.distributed, "get_world_size", return_value=1),
        mock.patch.object(example.fl, "Loader", lambda pipe, **_: pipe),
    ):
        return [row for batch in example.make_loader(way) for row in batch["tokens"].tolist()]


def train(folder, launchers, way, steps, **options):
    """The rows in the order of steps and ranks, and the shared services that were used."""
    (script := folder / "recording.py").write_text(RECORDING)
    for old in folder.glob("rank *"):
        old.unlink()
    arguments = script, EXAMPLE, str(steps), folder / "rank ", json.dumps(options)
    with ExitStack() as stack:
        runs = [
            subprocess.Popen([*launcher, *arguments, folder / "checkpoint", "--way", way])
            for launcher in launchers
        ]
        for run in runs:
            stack.enter_context(run)
            stack.callback(run.terminate)  # which torchrun passes on to its ranks
        assert [run.wait(200) for run in runs] == [0] * len(runs)
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("rank *"))]
    services, streams = zip(*records, strict=True)
    rows = [row for step in zip(*streams, strict=True) for batch in step for row in batch]
    return rows, set(services) - {False}


def on_two_hosts(hosts, ranks_each):
    options = "--nnodes=2 --master-addr=10.0.1.1 --master-port=29500"
    for host in hosts[:2]:
        ip(f"-n {host} link set lo up")
    return [
        [
            *f"ip netns exec {host} env GLOO_SOCKET_IFNAME=cable1".split(),
            *(sys.executable, "-m", "torch.distributed.run", *options.split()),
            *(f"--node-rank={number}", f"--nproc-per-node={ranks_each}"),
        ]
        for number, host in enumerate(hosts[:2])
    ]


def test_four_ranks_share_a_job_and_go_on_as_three(tmp_path):
    first, services = train(tmp_path, [torchrun(4)], "share", 10)
    rest, later_services = train(tmp_path, [torchrun(3)], "share", 99)
    assert first + rest == unbroken("each", 1)
    assert len(services) == len(later_services) == 1


@pytest.mark.parametrize("is_spread", [False, True], ids=["one host", "two hosts"])
def test_two_ranks_with_shards_go_on_as_four(is_spread, tmp_path, request):
    def launchers(ranks):
        if is_spread:
            return on_two_hosts(request.getfixturevalue("hosts"), ranks // 2)
        return [torchrun(ranks)]

    first, _ = train(tmp_path, launchers(2), "shards", 10)
    rest, _ = train(tmp_path, launchers(4), "shards", 99)
    assert first + rest == unbroken("shards", 4)[: 3 * (2 * 10 + 4 * 20)]


def test_two_hosts_share_a_job_through_a_service(hosts, key, tmp_path):
    launchers, address = on_two_hosts(hosts, 1), "tcp://10.0.1.1:5555"
    serve = *FEEDLINE, "serve", "--workers", "1", "--bind", address, "--key", key
    with running("ip", "netns", "exec", hosts[0], *serve) as service:
        assert service.stdout.readline().startswith("Serving")
        options = {"workers": None, "address": address, "key": key, "share": True}
        rows, services = train(tmp_path, launchers, "share", 99, **options)
    assert (rows, len(services)) == (unbroken("each", 1), 1)
