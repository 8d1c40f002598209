"""A machine's share of a service: it starts a job process for each job of the coordinator."""

import logging
import os
import signal
import socket
import sys
import threading
import time

from feedline.protocol import addresses, messages, sockets, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.protocol.sockets import Link, LinkLost
from feedline.workers.job_process import JobProcess
from feedline.workers.lifetime import WAKE
from feedline.workers.pool_size import DRAIN, PoolSize

_log = logging.getLogger("feedline")
_CHECK_SECONDS = 0.25
_MOST_REFUSALS = 8
# Adding up memory takes milliseconds for each process, so it is done only on request.
_USAGE_SECONDS = 0.5


class Pool:
    """What `feedline worker` runs: one job process for each job, each with `processes` workers."""

    def __init__(self, endpoint: Endpoint, processes: int) -> None:
        self._endpoint = endpoint
        self._pool_size = PoolSize.of(processes)
        self._jobs: dict[str, JobProcess] = {}
        self._next_usage = self._next_sign_of_life = 0.0

    def drain(self) -> None:
        """Make `run` return once the workers have done their tasks. Safe in a signal handler."""
        self._pool_size.set(DRAIN)

    @property
    def _is_draining(self) -> bool:
        return self._pool_size.get() == DRAIN

    def run(self) -> None:
        """Serve the coordinator, whenever there is one."""
        refusals = 0
        while not self._is_draining:
            link = Link(self._endpoint)
            try:
                self._serve(link)
            except LinkLost:
                # A forwarder with no coordinator behind it ends the connection too.
                was_refused = not link.was_admitted and addresses.is_listening(self._endpoint)
                refusals = refusals + 1 if was_refused else 0
                if refusals >= _MOST_REFUSALS:
                    raise sockets.refusal(self._endpoint) from None
                if link.was_admitted:
                    _log.info("The coordinator has gone. Waiting for it to return.")
                time.sleep(_CHECK_SECONDS)
            finally:
                while self._jobs:
                    self._jobs.popitem()[1].stop()
                link.close()

    def _introduce(self, link: Link) -> None:
        count, pool = self._pool_size.get(), self._pool_size.pool
        link.send(messages.PoolReady(socket.gethostname(), os.getpid(), count, pool))

    def _serve(self, link: Link) -> None:
        self._introduce(link)
        while not self._is_draining or any(job.is_running for job in self._jobs.values()):
            self._obey(link)
            if link.was_admitted and time.monotonic() >= self._next_sign_of_life:
                self._next_sign_of_life = time.monotonic() + 1
                link.send(messages.Probe())
            for name, job in [] if self._is_draining else list(self._jobs.items()):
                try:
                    job.revive()
                except ServiceError as error:
                    link.send(messages.JobFailed(name, f"On {socket.gethostname()}: {error}"))
                    self._jobs.pop(name).stop()

    def _obey(self, link: Link) -> None:
        match link.receive(_CHECK_SECONDS):
            case messages.StartJob(job), frames if job not in self._jobs and not self._is_draining:
                _log.info("Starting job %s.", job)
                self._jobs[job] = JobProcess(self._endpoint, job, frames, self._pool_size)
            case messages.JobWorks(name), _ if name in self._jobs:
                self._jobs[name].did_work()
            case messages.StopJob(name), _ if name in self._jobs:
                _log.info("Job %s has ended.", name)
                self._jobs.pop(name).stop()
            case messages.AskStatus(), _ if time.monotonic() >= self._next_usage:
                jobs = [(name, *job.usage()) for name, job in self._jobs.items()]
                link.send(messages.Usage(tuple(jobs)))
                self._next_usage = time.monotonic() + _USAGE_SECONDS
            case messages.Scale(processes), _ if not self._is_draining:
                self._pool_size.set(processes)
                self._introduce(link)


def run_pool(endpoint: Endpoint, processes: int) -> None:
    """The body of a pool's process. On `WAKE` it ends its jobs and exits."""
    signal.signal(WAKE, lambda *_: sys.exit())
    Pool(Endpoint(*endpoint), processes).run()


class PoolActor:
    """It works from the moment it is made, so Ray's restart is all that it needs after a death."""

    def __init__(self, url: str, key: bytes, processes: int) -> None:
        # The key gets no name on disk, so a killed actor leaves no copy.
        descriptor = system.anonymous_file("feedline-key")
        os.fchmod(descriptor, 0o600)
        os.write(descriptor, key)
        pool = Pool(Endpoint(url, f"/proc/{os.getpid()}/fd/{descriptor}"), processes)
        threading.Thread(target=pool.run, daemon=True).start()

    def check(self) -> None:
        """Calling it raises if the actor could not be started."""
