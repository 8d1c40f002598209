"""Choosing and starting the service that will do a loader's work: its own, or a running one."""

import contextlib
import hashlib
import logging
import os
import secrets
import shutil
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from feedline import arguments
from feedline.coordinator.job import PATIENCE_SECONDS
from feedline.coordinator.server import serve_one_loader
from feedline.errors import ArgumentError
from feedline.fingerprint import of_pipes
from feedline.graph.contexts import Runtime
from feedline.plan.job import PipeJob
from feedline.plan.plan import Plan
from feedline.protocol import addresses, sockets, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame, OpenJob, PoolPart
from feedline.protocol.totals import Totals
from feedline.service import Service
from feedline.service.sequencer import SequencedPipeJob, SharedSequencedJob
from feedline.service.session import Session
from feedline.service.shared import SharedService, launcher_run
from feedline.stream.lane import Executor, Meter
from feedline.stream.local import LocalExecutor
from feedline.workers import bundle, import_path, pickling
from feedline.workers.inheritance import Inheritance
from feedline.workers.job import Job
from feedline.workers.job_process import ForkedJobProcess, JobProcess
from feedline.workers.local_sizing import LocalSizing
from feedline.workers.pool_size import PoolSize
from feedline.workers.processes import Child, ForkedChild
from feedline.workers.sizing import Limit, most_for

_log = logging.getLogger("feedline")
_NOTICE_SECONDS = 2
_RETRY_SECONDS = 0.1
# Beyond this a default costs more memory than most pipes win in speed.
_MOST_DEFAULT_WORKERS = 32


class OwnCoordinator(Service, ABC):
    """A service whose coordinator runs beside the trainer, and ends with it."""

    def __init__(self, kind: type[Child]) -> None:
        """The coordinator is started as a `kind`."""
        self._stack = contextlib.ExitStack()
        self._children: list[Child] = []
        try:
            parent = addresses.temporary_folder("feedline-12345678/socket")
            folder = tempfile.mkdtemp(prefix="feedline-", dir=parent)
            self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
            super().__init__(addresses.endpoint_at(Path(folder, "socket")))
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
            child.revive()

    def after_answer(self) -> None:
        for child in self._children:
            child.did_work()

    def close(self) -> None:
        self._stack.close()


class EmbeddedService(OwnCoordinator):
    """A loader's default: a coordinator and a job process that are the trainer's children."""

    def __init__(
        self,
        start_job: Callable[[Endpoint, PoolSize], Child],
        kind: type[Child],
        workers: int,
        most: int,
    ) -> None:
        self._start_job = start_job
        self._pool_size = PoolSize.of(workers)
        self._sizing = LocalSizing(self._pool_size, most)
        # `scale` and `close` may come from another thread, and what they set must stand.
        self._resizing = threading.RLock()
        self._is_closed = False
        super().__init__(kind)

    def _start_workers(self) -> None:
        self._stack.callback(self._pool_size.close)
        self._adopt(self._start_job(self.endpoint, self._pool_size))

    def follow(self, totals: Totals) -> Limit | None:
        with self._resizing:
            if not self._is_closed:
                self._sizing.follow(totals)
            return self._sizing.sizer.limit

    def scale(self, workers: int) -> None:
        with self._resizing:
            self._pool_size.set(workers)
            self._sizing = LocalSizing(self._pool_size, workers)

    def close(self) -> None:
        with self._resizing:
            self._is_closed = True
        super().close()


class DefaultSharedService(Service):
    """A shared service that nobody asked for, so its failure only brings back a loader's own.

    The loader adds to its pool the workers that it would have had alone.
    """

    def __init__(self, opening: OpenJob, workers: int | None, bundle: Sequence[Frame]) -> None:
        # Copied, since a later service must get the arrays as they are now, like its forerunner.
        self.bundle, self._job = [bytes(frame) for frame in bundle], opening.job
        ceiling = 0 if workers else default_workers(True)
        self._part = PoolPart(workers or default_workers(False), ceiling)
        self.pool_part = self._part
        size = self._part.workers, not workers
        self._service: Service = SharedService(opening.share, *size, self.bundle, is_whole=False)
        super().__init__(self._service.endpoint)

    def after_silence(self, seconds: float, is_connected: bool) -> None:
        try:
            self._service.after_silence(seconds, is_connected)
        except (OSError, ServiceError) as error:
            if not self.pool_part:
                raise
            _log.debug("The shared service has failed, so this loader starts its own: %s", error)
            self._go_alone()

    def _go_alone(self) -> None:
        self._service.close()
        workers, is_auto = self._part
        self._service = EmbeddedService(
            lambda at, count: JobProcess(at, self._job, self.bundle, count),
            Child,
            workers,
            most_for(workers) if is_auto else workers,
        )
        self.endpoint, self.pool_part = self._service.endpoint, None

    def after_answer(self) -> None:
        self._service.after_answer()

    def follow(self, totals: Totals) -> Limit | None:
        return self._service.follow(totals)

    def scale(self, workers: int) -> None:
        self._part = PoolPart(workers)
        if self.pool_part:
            self.pool_part = self._part
        else:
            self._service.scale(workers)

    def close(self) -> None:
        self._service.close()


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
            text = "No service is at %s yet. Waiting up to %d s for `feedline serve` to start one."
            _log.warning(text, endpoint, PATIENCE_SECONDS)
        time.sleep(_RETRY_SECONDS)


class RunningService(Service):
    """A service that was started with `feedline serve`, and that a loader only connects to."""

    def __init__(
        self, endpoint: Endpoint, bundle: Sequence[Frame], require_open: Callable[[], None]
    ) -> None:
        """`require_open` raises if another thread has closed the loader."""
        _wait_for_service(endpoint, require_open)
        sockets.fetch_report(endpoint)
        super().__init__(endpoint)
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


class Cluster(Protocol):
    """What `Loader(cluster=...)` takes. `feedline.ray.Cluster` is the one that there is."""

    def _start(self, bundle: Sequence[Frame]) -> Service: ...


class Placement(NamedTuple):
    """A loader's arguments on where its work is done. With an `endpoint`, in a running service."""

    workers: int | None
    endpoint: Endpoint | None
    forks: bool
    modules: Sequence[str | ModuleType] = ()
    cluster: Cluster | None = None
    share: str | bool = False
    # The job of the host's ranks that a loader joins although it was given no `share`.
    default_job: str = ""

    @property
    def has_own_interpreters(self) -> bool:
        return not (self.workers == 0 or self.endpoint or self.forks or self.cluster)

    @property
    def is_shared(self) -> bool:
        """`share=True` names the ranks of a launcher's run, so without one it shares nothing."""
        is_named = bool(self.share and (self.share is not True or launcher_run()))
        return is_named and self.workers != 0

    @classmethod
    def checked(
        cls,
        workers: int | None,
        address: str | None,
        start_method: str | None,
        key: Any = None,
        modules: Any = (),
        cluster: Cluster | None = None,
        share: str | bool | None = None,
    ) -> "Placement":
        workers = arguments.optional_integer("Loader: workers", workers)
        arguments.choice("Loader: start_method", start_method, (None, "spawn", "fork"))
        is_embedded = workers is not None or start_method is not None
        if cluster is not None and (is_embedded or address is not None):
            raise ArgumentError(
                "Loader: with cluster, leave out workers, address and start_method."
            )
        if not isinstance(share, str | bool | None) or share == "":
            raise ArgumentError(f"Loader: share must be a name or True, not {share!r}.")
        if share and (cluster is not None or start_method == "fork"):
            raise ArgumentError(
                'Loader: share can\'t be used with cluster or start_method="fork", whose workers '
                "belong to one loader. Leave it out, or use a running service through address."
            )
        if address is not None and is_embedded:
            raise ArgumentError(
                "Loader: workers and start_method are for the loader's own service, and address "
                "names another. Give only one; a running service is sized with `feedline worker`."
            )
        if address is None and not is_embedded and cluster is None:
            address = os.environ.get("FEEDLINE_ADDRESS") or None
        if not isinstance(address, str | None):
            raise ArgumentError(
                f'Loader: address must be a string, such as "local", not {address!r}.'
            )
        endpoint = None if address is None else addresses.resolve(address, key)
        modules = tuple(modules) if isinstance(modules, list | tuple | set) else (modules,)
        return cls(workers, endpoint, start_method == "fork", modules, cluster, share or False)


def launch(
    plan: Plan,
    runtime: Runtime,
    placement: Placement,
    meter: Meter,
    require_open: Callable[[], None],
    feeds_gpu: bool,
) -> Executor:
    """`runtime` is this process's own, which forked workers inherit."""
    runtime.open_stores()
    if placement.workers == 0 or placement.forks:
        runtime.guards.back_up()
    if placement.workers == 0:
        return LocalExecutor(plan, runtime, meter)
    settings = plan.settings
    parts = [(operation.label, node) for node, operation in plan.graph.operations.items()]

    def open_job(opening: OpenJob) -> Session:
        opening = opening._replace(rank=settings.rank, world_size=settings.world_size)
        kind, has_sequencer = PipeJob, plan.needs_sequencer(bool(opening.share), feeds_gpu)
        if has_sequencer:
            kind = SharedSequencedJob if opening.share else SequencedPipeJob
        job = kind(plan.graph, settings.timeout, runtime)
        session = start(job, parts, placement, require_open, opening)
        session.meter, session.has_sequencer = meter, has_sequencer
        return session

    if name := placement.default_job:
        try:
            return open_job(OpenJob(name, share=f"run-{name}"))
        except Exception as error:  # a job of its own raises again what isn't due to sharing
            _log.debug("This loader shares no job: %s", error)
    return open_job(_shared_job(plan, placement.share) if placement.is_shared else _new_job())


def _new_job() -> OpenJob:
    return OpenJob(secrets.token_hex(6))


def _shared_job(plan: Plan, share: str | bool) -> OpenJob:
    """Pools know a job by a name that its pipe is part of, so no worker can be another pipe's."""
    fingerprint = of_pipes.fingerprint(plan.graph, plan.settings.timeout)
    owner = (share if isinstance(share, str) else launcher_run()).encode(errors="surrogatepass")
    name = hashlib.blake2b(owner + b"\0" + fingerprint, digest_size=8).hexdigest()
    shown = share if isinstance(share, str) else f"run-{name}"
    return OpenJob(name, share=shown, fingerprint=fingerprint)


def start(
    job: Job,
    parts: Sequence[tuple[str, object]],
    placement: Placement,
    require_open: Callable[[], None] = lambda: None,
    opening: OpenJob | None = None,
) -> Session:
    """`parts` are the job's pieces with their labels, inputs first."""
    opening = (opening or _new_job())._replace(graph=tuple(label for label, _ in parts))
    name, workers = opening.job, placement.workers or default_workers(placement.is_shared)
    most = placement.workers or most_for(workers)
    service: Service
    if placement.forks:
        codec = Codec.for_forks()
        service = EmbeddedService(
            lambda at, count: ForkedJobProcess(at, name, job, codec, count),
            ForkedChild,
            workers,
            most,
        )
    else:
        is_local = not (placement.cluster or placement.endpoint)
        is_own = is_local and not opening.share
        shared = Inheritance(for_own_workers=is_own)
        archive = partial(import_path.archive, placement.modules)
        pack = cache(lambda: _pack(job, parts, archive(), shared, is_local))
        # A loader's own processes start while the job is packed.
        frames: Any = (lambda: pack().frames) if is_own else pack().frames
        if placement.cluster:
            service = placement.cluster._start(frames)
        elif placement.endpoint:
            service = RunningService(placement.endpoint, frames, require_open)
        elif opening.share and placement.default_job:
            sockets.check_sizes(frames)
            service = DefaultSharedService(opening, placement.workers, frames)
        elif opening.share:
            service = SharedService(opening.share, workers, most > workers, frames)
        else:
            service = EmbeddedService(
                lambda at, count: JobProcess(at, name, frames, count, shared), Child, workers, most
            )
        codec = pack().codec
    try:
        return Session(opening, codec, service)
    except BaseException:
        service.close()
        raise


def default_workers(is_shared: bool = False) -> int:
    """This rank's part of the CPUs, or all ranks'; of many, each training loop is left one."""
    ranks = system.local_ranks()
    of_all = min(len(system.affinity()) * ranks // system.sharing_cpus(), system.cpu_quota())
    cpus = of_all // ranks
    each = min(max(cpus - (cpus > 4), 1), _MOST_DEFAULT_WORKERS)
    return min(each * ranks, of_all) if is_shared else each


def _pack(
    job: Job,
    parts: Sequence[tuple[str, object]],
    modules: bytes,
    shared: Inheritance,
    is_local: bool,
) -> bundle.Bundle:
    try:
        return bundle.pack(job, modules, shared, [part for _, part in parts], is_local)
    except Exception as error:
        found = ((label, pickling.find(part, shared.for_own_workers)) for label, part in parts)
        label, path = next((each for each in found if each[1] is not None), ("The pipe", ""))
        raise ArgumentError(
            f"{label} can't be sent to the workers{f' because of {path}' if path else ''}: "
            f"{str(error).rstrip('.')}. Open that object in each worker with feedline.per_worker, "
            f"or {'' if shared.for_own_workers else 'in place of the service '}pass "
            'start_method="fork" (to a DataLoader, multiprocessing_context="fork") or workers=0.'
        ) from error
