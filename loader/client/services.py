"""The two kinds of service that a loader uses: one of its own, and one that is running."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from feedline.coordinator.job import PATIENCE_SECONDS
from feedline.coordinator.server import serve_one_loader
from feedline.protocol import addresses
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame
from feedline.workers.processes import Child

_log = logging.getLogger("feedline")
_SOCKET_PATH_TAIL = len("/feedline-12345678/socket")


class Service(Protocol):
    endpoint: str
    # What the coordinator passes to its pools.
    bundle: Sequence[Frame]

    def after_silence(self, seconds: float) -> None:
        """Mend what can be mended. Raises ServiceError if waiting is of no use."""

    def after_answer(self) -> None: ...

    def close(self) -> None: ...


class EmbeddedService:
    bundle: Sequence[Frame] = ()

    def __init__(self, start_job: Callable[[str], Child], kind: type[Child]) -> None:
        """`start_job` is given the endpoint. The coordinator is started as a `kind`."""
        fits = len(tempfile.gettempdir().encode()) + _SOCKET_PATH_TAIL <= addresses.LONGEST_PATH
        with contextlib.ExitStack() as stack:
            folder = tempfile.mkdtemp(prefix="feedline-", dir=None if fits else "/tmp")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self.endpoint = addresses.endpoint_at(Path(folder, "socket"))
            coordinator = kind("coordinator", serve_one_loader, self.endpoint)
            stack.callback(coordinator.stop)
            job_process = start_job(self.endpoint)
            stack.callback(job_process.stop)
            self._children = coordinator, job_process
            self._stack = stack.pop_all()

    def after_silence(self, seconds: float) -> None:
        for child in self._children:
            if news := child.revive():
                _log.warning("%s", news)

    def after_answer(self) -> None:
        for child in self._children:
            child.did_work()

    def close(self) -> None:
        self._stack.close()


class RunningService:
    def __init__(self, endpoint: str, bundle: Sequence[Frame]) -> None:
        addresses.require_service(endpoint)
        self.endpoint = endpoint
        self.bundle = bundle
        self._absent_seconds = 0.0

    def after_silence(self, seconds: float) -> None:
        is_there = addresses.is_listening(self.endpoint)
        self._absent_seconds = 0 if is_there else self._absent_seconds + seconds
        if self._absent_seconds >= PATIENCE_SECONDS:
            raise ServiceError(
                f"The service at {self.endpoint} has been gone for {PATIENCE_SECONDS} s. Start it "
                "again with `feedline serve`, and resume from loader.state_dict()."
            )

    def after_answer(self) -> None:
        self._absent_seconds = 0

    def close(self) -> None:
        pass
