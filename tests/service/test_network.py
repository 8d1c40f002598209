"""Workers on other hosts, which are network namespaces joined by virtual cables."""

import contextlib
import os
import subprocess
import sys

import pytest
from real_processes import FEEDLINE, ip, running, wait_until
from support import noisy, reference, stream_with

import feedline as fl
from feedline.cli.status import fetch_report
from feedline.protocol import addresses


@pytest.mark.slow
def test_the_stream_survives_a_join_a_cut_link_and_a_restart(hosts, key, private_folder):
    local, pipe, coordinators = f"ipc://{private_folder}/s", noisy(400), []

    def start(host, *arguments):
        command = "ip", "netns", "exec", hosts[host], *FEEDLINE, *arguments, "--key", key
        return stack.enter_context(running(*command, FEEDLINE_SHARED_MEMORY=0))

    def serve():
        for coordinator in coordinators:
            coordinator.kill()
            coordinator.wait()
        coordinators.append(
            start(0, "serve", "--workers", "0", "--bind", local, "--bind", "tcp://*:5555")
        )
        assert coordinators[-1].stdout.readline().startswith("Serving")

    def join(host):
        return start(host, "worker", "--processes", "1", "--connect", f"tcp://10.0.{host}.1:5555")

    def wait_for_workers(count):
        def workers():
            jobs = fetch_report(addresses.resolve(local))["jobs"]
            return sum(len(job["workers"]) for job in jobs)

        wait_until(lambda: workers() == count, 40)

    def cut():
        ip(f"-n {hosts[1]} link set cable1 down")

    def restore():
        (job,) = fetch_report(addresses.resolve(local))["jobs"]
        assert (len(job["workers"]), job["retries"] > 0) == (1, True)
        ip(f"-n {hosts[1]} link set cable1 up")
        wait_for_workers(2)

    with contextlib.ExitStack() as stack:
        serve()
        join(1)
        events = {
            10: lambda: (join(2), wait_for_workers(2)),
            20: cut,
            50: restore,
            70: serve,
            90: lambda: wait_for_workers(2),
        }
        with fl.Loader(pipe, address=local, prefetch=4) as loader:
            assert stream_with(loader, events) == reference(pipe)


@pytest.mark.parametrize(
    ("bind", "has_ipv6", "reached_as"),
    [
        ("*", True, ["127.0.0.1", "[::1]", "only-ipv6"]),
        ("*", False, ["127.0.0.1"]),
        ("only-ipv6", True, ["only-ipv6"]),
    ],
)
@pytest.mark.slow
def test_both_families_of_addresses(key, tmp_path, bind, has_ipv6, reached_as):
    if subprocess.run(
        ["unshare", "--net", "--mount", "ip", "link"], capture_output=True
    ).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `unshare` and `ip`")
    (names := tmp_path / "hosts").write_text("::1 only-ipv6\n")
    set_up = (
        f"echo {int(not has_ipv6)} > /proc/sys/net/ipv6/conf/all/disable_ipv6 && ip link set lo up"
        f' && mount --bind {names} /etc/hosts && exec "$@"'
    )
    command = "unshare", "--net", "--mount", "sh", "-c", set_up, "sh", sys.executable, "-c"
    result = subprocess.run(
        [*command, ASK_AS_EACH, key, bind, *reached_as], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


ASK_AS_EACH = """
import os, sys, threading
from feedline.cli.status import fetch_report
from feedline.coordinator.server import Server
from feedline.protocol.addresses import resolve

key, bind, *hosts = sys.argv[1:]
threading.Thread(target=Server([resolve(f"tcp://{bind}:5555", key)]).run, daemon=True).start()
for host in hosts:
    assert not fetch_report(resolve(f"tcp://{host}:5555", key))["jobs"]
os._exit(0)  # without closing the socket under its thread
"""
