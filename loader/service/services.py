"""The kinds of service that a loader uses: one of its own, and one that is running."""

import contextlib
import logging
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from feedline.coordinator.job import PATIENCE_SECONDS
from feedline.coordinator.server import serve_one_loader
from feedline.protocol import addresses, messages, sockets
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame
from feedline.workers.pool_size import PoolSize
from feedline.workers.processes import Child

_log = logging.getLogger("feedline")
_NOTICE_SECONDS = 2
_RETRY_SECONDS = 0.1


class OwnCoordinator(ABC):
    """A service whose coordinator runs beside the trainer, and ends with it."""

    bundle: Sequence[Frame] = ()

    def __init__(self, kind: type[Child]) -> None:
        """The coordinator is started as a `kind`."""
        self._stack = contextlib.ExitStack()
        self._children: list[Child] = []
        try:
            parent = addresses.temporary_folder("feedline-12345678/socket")
            folder = tempfile.mkdtemp(prefix="feedline-", dir=parent)
            self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self.endpoint = addresses.endpoint_at(Path(folder, "socket"))
            endpoints = self.endpoint, *self._outer_endpoints(folder)
            self._adopt(kind("coordinator", serve_one_loader, folder, *endpoints))
            self._start_workers()
        except BaseException:
            self.close()
            raise

    def _outer_endpoints(self, folder: str) -> list[Endpoint]:
        """Where it listens for other machines. `folder` is private, and goes with the service."""
        return []

    @abstractmethod
    def _start_workers(self) -> None: ...

    def _adopt(self, child: Child) -> None:
        self._stack.callback(child.stop)
        self._children.append(child)

    def after_silence(self, seconds: float, is_connected: bool) -> None:
        for child in self._children:
            if news := child.revive():
                _log.warning("%s", news)

    def after_answer(self) -> None:
        for child in self._children:
            child.did_work()

    def close(self) -> None:
        self._stack.close()


class EmbeddedService(OwnCoordinator):
    """A loader's default: a coordinator and a job process that are the trainer's children."""

    def __init__(
        self, start_job: Callable[[Endpoint, PoolSize], Child], kind: type[Child], workers: int
    ) -> None:
        self._start_job = start_job
        self._pool_size = PoolSize.of(workers)
        super().__init__(kind)

    def _start_workers(self) -> None:
        self._stack.callback(self._pool_size.close)
        self._adopt(self._start_job(self.endpoint, self._pool_size))

    def scale(self, workers: int) -> None:
        self._pool_size.set(workers)


def _wait_for_service(endpoint: Endpoint, require_open: Callable[[], None]) -> None:
    """It may have been started at the same moment as the trainer."""
    waited, has_told, looked_at = 0.0, False, time.monotonic()
    while not addresses.is_listening(endpoint):
        require_open()
        # No more than one try can take, so that time spent suspended doesn't count.
        now = time.monotonic()
        waited += min(now - looked_at, addresses.CONNECT_SECONDS + _RETRY_SECONDS)
        looked_at = now
        if waited >= PATIENCE_SECONDS:
            raise ServiceError(
                f"No Feedline service is running at {endpoint}, and none came in "
                f"{PATIENCE_SECONDS} s. Start one with `feedline serve`, and use the address that "
                "it prints."
            )
        if waited >= _NOTICE_SECONDS and not has_told:
            has_told = True
            _log.warning(
                "No service is at %s yet. Waiting up to %d s for `feedline serve` to start one.",
                endpoint,
                PATIENCE_SECONDS,
            )
        time.sleep(_RETRY_SECONDS)


class RunningService:
    """A service that was started with `feedline serve`, and that a loader only connects to."""

    def __init__(
        self, endpoint: Endpoint, bundle: Sequence[Frame], require_open: Callable[[], None]
    ) -> None:
        """`require_open` raises if another thread has closed the loader."""
        _wait_for_service(endpoint, require_open)
        sockets.ask(endpoint, messages.AskStatus())
        self.endpoint = endpoint
        self.bundle = bundle
        self._absent_seconds = 0.0

    def after_silence(self, seconds: float, is_connected: bool) -> None:
        self._absent_seconds = 0 if is_connected else self._absent_seconds + seconds
        if self._absent_seconds >= PATIENCE_SECONDS:
            raise ServiceError(
                f"The service at {self.endpoint} has been silent for {PATIENCE_SECONDS} s. Start "
                "it again with `feedline serve`, and resume from loader.state_dict()."
            )

    def after_answer(self) -> None:
        self._absent_seconds = 0

    def scale(self, workers: int) -> None:
        raise ServiceError("A running service is resized with `feedline scale N`.")

    def close(self) -> None:
        pass
