"""A real local Ray, in a process whose settings keep it on loopback."""

import os
import subprocess
import sys

import pytest
from real_processes import SUPPORT

SCRIPT = """
import os, signal, sys, time
import psutil, pytest, ray
import feedline as fl
from feedline.ray import Cluster
from feedline.workers import sizing
from real_processes import descendants, wait_for_exit, wait_until
from support import noisy, reference, stream_with

with pytest.raises(fl.ServiceError, match="ray.init"):
    list(fl.Loader(noisy(), cluster=Cluster(1)))
assert not ray.is_initialized()

ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", num_cpus=2,
         num_gpus=0, resources={"disk": 4}, object_store_memory=100 << 20, _temp_dir=sys.argv[1])

def job_processes():
    found = []
    for process in descendants():
        try:
            if process.parent().name().startswith("ray::PoolActor") and process.children():
                found.append(process)
        except (psutil.Error, AttributeError):
            pass
    return found

def wait_for_pools(count):
    wait_until(lambda: len(job_processes()) == count, 60)
    wait_until(lambda: ray.available_resources().get("disk", 0) == 4 - count, 60)

def kill_actors():
    wait_for_pools(2)
    doomed = job_processes()
    for process in doomed:
        process.parent().kill()
    wait_for_exit(doomed)

def scale():
    wait_for_pools(2)
    loader.scale(1)
    wait_for_pools(1)

variables = {"env_vars": {"FEEDLINE_SHARED_MEMORY": "0"}}
cluster = Cluster(2, {"CPU": 0.5, "disk": 1}, runtime_env=variables)
with fl.Loader(noisy(), cluster=cluster, prefetch=4) as loader:
    assert stream_with(loader, {10: kill_actors, 40: scale}) == reference(noisy())
wait_for_pools(0)

def reads(seconds):
    return fl.source(range(10**5)).shuffle().map(lambda n: time.sleep(seconds) or n).batch(2)

def train_until(actors, step):
    deadline = time.monotonic() + 90
    while len(loader._executor.service._actors) != actors or len(job_processes()) != actors:
        batch, expected = next(pairs)
        assert batch == expected and time.monotonic() < deadline
        time.sleep(step)

sizing._IDLE_SECONDS = sizing._FIRST_PAUSE_SECONDS = 1
with fl.Loader(reads(0.05), cluster=Cluster((1, 2), {"CPU": 0.5, "disk": 1})) as loader:
    pairs = zip(loader, fl.Loader(reads(0), workers=0))
    train_until(2, step=0)
    train_until(1, step=0.4)
wait_for_pools(0)
ray.shutdown()
print("done")
"""


@pytest.mark.slow
def test_actors_are_killed_and_scaled_mid_epoch(private_folder):
    # By default Ray probes a public address, reports usage and asks cloud metadata services.
    (private_folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(private_folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",  # or other tests would starve the actors
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")])),
    }
    command = sys.executable, "-c", SCRIPT, private_folder
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.endswith("done\n"), result.stderr[-4000:]
