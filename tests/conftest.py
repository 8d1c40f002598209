import contextlib
import gc
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from real_processes import ip, is_alive, serving

from feedline.protocol import addresses
from feedline.workers import kept_imports


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch, tmp_path_factory):
    scans = tmp_path_factory.getbasetemp() / "caches" / secrets.token_hex(8)
    monkeypatch.setenv("XDG_CACHE_HOME", str(scans))  # made only if a scan is kept
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "FEEDLINE_ADDRESS", "FEEDLINE_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("FEEDLINE_CACHE_DIR", "FEEDLINE_CACHE_BYTES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def private_folder():
    """Unlike `tmp_path`, short enough to hold a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def own_tmpdir(private_folder, monkeypatch, tmp_path_factory):
    """So that "local" and shared names are this test's alone."""
    tmp_path_factory.getbasetemp()  # or else it might be made in this folder, and go with it
    monkeypatch.setattr(tempfile, "tempdir", str(private_folder))
    monkeypatch.setenv("TMPDIR", str(private_folder))
    return private_folder


@pytest.fixture
def key(tmp_path):
    addresses.write_key(tmp_path / "key")
    return str(tmp_path / "key")


@pytest.fixture
def hosts():
    """A hub, and two hosts that reach it as 10.0.1.1 and 10.0.2.1. None reaches anything else."""
    names = [f"feedline-{secrets.token_hex(4)}" for _ in range(3)]
    with contextlib.ExitStack() as stack:
        for name in names:
            made = (
                shutil.which("ip") and not subprocess.run(["ip", "netns", "add", name]).returncode
            )
            if not made:
                (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `ip netns add`")
            stack.callback(ip, f"netns delete {name}")
        for n in (1, 2):
            ip(f"-n {names[0]} link add cable{n} type veth peer name cable{n} netns {names[n]}")
            for end, name in enumerate((names[0], names[n]), 1):
                ip(f"-n {name} address add 10.0.{n}.{end}/24 dev cable{n}")
                ip(f"-n {name} link set cable{n} up")
        yield names


@pytest.fixture(scope="session")
def service():
    """The address of a running `feedline serve` with two workers."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/s"
        with serving("--bind", address, "--workers", "2"):
            yield address


@pytest.fixture(scope="session", autouse=True)
def _no_process_is_left_behind():
    """Orphans lose their parent, but keep their environment."""
    os.environ["FEEDLINE_TEST_RUN"] = mark = secrets.token_hex(8)
    yield
    gc.collect()
    kept_imports.stop()  # as the exit of this process would

    def is_left(process):
        # Python's helper lives as long as this process, and so does torch's if a test started it.
        command = " ".join(process.info["cmdline"] or ())
        is_child = process.info["ppid"] == os.getpid()
        is_helper = "resource_tracker" in command or (is_child and command == "torch_shm_manager")
        return (process.info["environ"] or {}).get("FEEDLINE_TEST_RUN") == mark and not is_helper

    left = list(filter(is_left, psutil.process_iter(["environ", "cmdline", "ppid"])))
    _, alive = psutil.wait_procs(left, 10)
    assert [process.info["cmdline"] for process in alive if is_alive(process)] == []


def pytest_configure(config):
    # Models are read from the real cache, which would otherwise move with XDG_CACHE_HOME.
    real_caches = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(real_caches, "huggingface"))
    # For fixtures that outlive a test, which must not write to the real home either.
    caches = tempfile.TemporaryDirectory(prefix="caches-")
    config.add_cleanup(caches.cleanup)
    os.environ["XDG_CACHE_HOME"] = caches.name
    # Otherwise importing Albumentations asks the internet for its latest version.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
