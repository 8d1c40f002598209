import os
import tempfile
from pathlib import Path

import pytest
from real_processes import serving

from feedline.protocol import keys


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "FEEDLINE_ADDRESS", "FEEDLINE_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def private_folder():
    """Unlike `tmp_path`, short enough to hold a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def key(tmp_path):
    keys.write_key(tmp_path / "key")
    return str(tmp_path / "key")


@pytest.fixture(scope="session")
def service():
    """The address of a running `feedline serve` with two workers."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/s"
        with serving("--bind", address, "--workers", "2"):
            yield address


def pytest_configure():
    # Otherwise importing Albumentations asks the internet for its latest version.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
