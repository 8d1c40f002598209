"""Workers as Ray actors: `fl.Loader(pipe, cluster=feedline.ray.Cluster(workers=32))`."""

import contextlib
import socket
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feedline import arguments, lazy
from feedline.errors import ArgumentError
from feedline.protocol import addresses, sockets
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame
from feedline.protocol.totals import Totals
from feedline.service.launch import OwnCoordinator
from feedline.workers.pool import PoolActor
from feedline.workers.processes import Child
from feedline.workers.sizing import Limit, Room, Sizer

__all__ = ["Cluster"]


class Cluster:
    """Workers in the Ray cluster that `ray.init` has joined, for `Loader(cluster=...)`.

    They run in actors, which Ray places and restarts. `loader.scale(n)` adds and removes actors.

    Args:
        workers: The number of processes. With a pair `(least, most)`, actors are added while they
            help a trainer that waits, and idle ones are removed.
        resources: What Ray reserves for each worker. By default one CPU.
        workers_per_actor: The workers of one actor share a copy of the pipe and its cache.
        runtime_env: Ray's, for the actors.

    Examples:
        >>> from feedline.ray import Cluster
        >>> cluster = Cluster(workers=64, workers_per_actor=8)  # doctest: +SKIP
        >>> loader = fl.Loader(fl.source(range(1000)).batch(8), cluster=cluster)  # doctest: +SKIP

    Notes:
        The coordinator runs beside the trainer, with a key made for the job. That key reaches the
        actors through Ray, so it is as private as your Ray cluster. Ray runs actors at a low
        priority (nice 15).
    """

    def __init__(
        self,
        workers: int | tuple[int, int],
        resources: Mapping[str, float] | None = None,
        *,
        workers_per_actor: int = 1,
        runtime_env: Mapping[str, Any] | None = None,
    ) -> None:
        lazy.require("ray", "ray")
        bounds = workers if isinstance(workers, tuple | list) else (workers, workers)
        if len(bounds) != 2:
            raise ArgumentError(
                f"Cluster: workers must be a number or a pair (least, most), not {workers!r}."
            )
        self._least = arguments.integer("Cluster: workers", bounds[0], 1)
        self._most = arguments.integer("Cluster: the most workers", bounds[1], self._least)
        self._per_actor = arguments.integer("Cluster: workers_per_actor", workers_per_actor, 1)
        if not isinstance(resources, Mapping | None):
            raise ArgumentError('Cluster: resources must be a dict, such as {"CPU": 2}.')
        self._resources = {"CPU": 1, **(resources or {})}
        self._runtime_env = runtime_env

    def _start(self, bundle: Sequence[Frame]) -> "_RayService":
        return _RayService(self, bundle)


class _RayService(OwnCoordinator):
    def __init__(self, cluster: Cluster, bundle: Sequence[Frame]) -> None:
        self._ray = lazy.require("ray", "ray")
        if not self._ray.is_initialized():
            raise ServiceError("Ray isn't running here. Call ray.init() before the first batch.")
        self._cluster = cluster
        self.bundle = bundle
        self._sizer = Sizer(cluster._least, cluster._most)
        # `scale` and `close` may come from another thread, and what they set must stand.
        self._resizing = threading.RLock()
        # Each with its number of workers, and the call that shows whether it started.
        self._actors: list[tuple[Any, int, Any]] = []
        super().__init__(Child)

    def _outer_endpoints(self, folder: str) -> list[Endpoint]:
        host, key = self._ray.util.get_node_ip_address(), Path(folder, "key")
        addresses.write_key(key)
        # Chosen here, so that a coordinator that is started again has the same port.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as listener:
            port = listener.getsockname()[1]
        self._url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        self._key = key.read_bytes()
        return [Endpoint(self._url, str(key))]

    def _start_workers(self) -> None:
        self._stack.callback(self.scale, 0)
        self._resize(self._sizer.size)

    def after_silence(self, seconds: float, is_connected: bool) -> None:
        super().after_silence(seconds, is_connected)
        answered, _ = self._ray.wait([check for _, _, check in self._actors], timeout=0)
        try:
            self._ray.get(answered)
        except self._ray.exceptions.RayError as error:
            raise ServiceError(f"Ray can't start the workers: {error}") from None

    def follow(self, totals: Totals) -> Limit | None:
        with self._resizing:
            sizer = self._sizer
            if self._actors and (window := sizer.window(totals)):
                running = self._running() if sizer.size > sizer.least else sizer.size
                # Ray starts an actor only where its resources are free, so it minds the room.
                self._resize(sizer.decide(window, Room(), running))
            return sizer.limit

    def _running(self) -> int:
        with contextlib.suppress(ServiceError):  # the coordinator will be started again
            return sum(len(job["workers"]) for job in sockets.fetch_report(self.endpoint)["jobs"])
        return 0

    def scale(self, workers: int) -> None:
        with self._resizing:
            self._sizer = Sizer(workers, workers)
            self._resize(workers)

    def _resize(self, workers: int) -> None:
        each = self._cluster._per_actor
        sizes = [min(each, workers - first) for first in range(0, workers, each)]
        while [size for _, size, _ in self._actors] != sizes[: len(self._actors)]:
            actor, _, _ = self._actors.pop()
            if self._ray.is_initialized():
                self._ray.kill(actor)
        self._actors += map(self._actor, sizes[len(self._actors) :])

    def _actor(self, workers: int) -> tuple[Any, int, Any]:
        wanted = {name: amount * workers for name, amount in self._cluster._resources.items()}
        options = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
        reserved = {option: wanted.pop(name) for option, name in options.items() if name in wanted}
        kind = self._ray.remote(PoolActor).options(
            **reserved,
            resources=wanted,
            runtime_env=self._cluster._runtime_env,
            max_restarts=-1,
            max_task_retries=-1,
        )
        actor = kind.remote(self._url, self._key, workers)
        return actor, workers, actor.check.remote()
