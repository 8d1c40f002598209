"""A machine's share of a service: it starts a job process for each job of the coordinator."""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from typing import NamedTuple

from feedline.protocol import addresses, messages, sockets, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.protocol.sockets import Link, LinkLost
from feedline.workers.job_process import JobProcess
from feedline.workers.lifetime import WAKE
from feedline.workers.local_sizing import LocalSizing
from feedline.workers.pool_size import DRAIN, PoolSize
from feedline.workers.sizing import most_for

_log = logging.getLogger("feedline")
_CHECK_SECONDS = 0.25
_MOST_REFUSALS = 8
# Adding up memory takes milliseconds for each process, so it is done only on request.
_USAGE_SECONDS = 0.5


class _Job(NamedTuple):
    process: JobProcess
    size: PoolSize
    sizing: LocalSizing


class Pool:
    """What `feedline worker` runs: one job process for each job, each with `processes` workers.

    With `is_auto` that is only the start, and each job gets more while they help its trainers.
    """

    def __init__(self, endpoint: Endpoint, processes: int, is_auto: bool = False) -> None:
        self._endpoint = endpoint
        self._processes, self._is_auto = processes, is_auto
        self._number = secrets.randbits(64)
        self._is_draining = False
        self._ranks = 0
        self._jobs: dict[str, _Job] = {}
        self._next_usage = self._next_sign_of_life = 0.0

    def drain(self) -> None:
        """Make `run` return once the workers have done their tasks. Safe in a signal handler."""
        self._is_draining = True

    def _resize_jobs(self, workers: int) -> None:
        for job in self._jobs.values():
            job.size.set(workers)

    def _start_job(self, name: str, frames: list[messages.Frame]) -> None:
        size = PoolSize.of(self._processes, self._number)
        size.note_ranks(self._ranks)
        process = JobProcess(self._endpoint, name, frames, size)
        self._jobs[name] = _Job(process, size, LocalSizing(size, most_for(self._processes)))

    def _take_parts(self, parts: messages.PoolParts) -> None:
        self._processes, self._is_auto, self._ranks = parts
        for name, job in self._jobs.items():
            job.size.note_ranks(parts.ranks)
            job.size.set(parts.processes)
            self._jobs[name] = job._replace(sizing=LocalSizing(job.size, most_for(parts.processes)))

    def _stop_job(self, name: str) -> None:
        job = self._jobs.pop(name)
        job.process.stop()
        job.size.close()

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
                for name in list(self._jobs):
                    self._stop_job(name)
                link.close()

    def _introduce(self, link: Link) -> None:
        who = socket.gethostname(), os.getpid()
        link.send(messages.PoolReady(*who, self._processes, self._number, self._is_auto))

    def _serve(self, link: Link) -> None:
        self._introduce(link)
        while not self._is_draining or any(job.process.is_running for job in self._jobs.values()):
            if self._is_draining:
                self._resize_jobs(DRAIN)
            self._obey(link)
            if link.was_admitted and time.monotonic() >= self._next_sign_of_life:
                self._next_sign_of_life = time.monotonic() + 1
                link.send(messages.Probe())
            for name, job in [] if self._is_draining else list(self._jobs.items()):
                try:
                    job.process.revive()
                except ServiceError as error:
                    link.send(messages.JobFailed(name, f"On {socket.gethostname()}: {error}"))
                    self._stop_job(name)

    def _obey(self, link: Link) -> None:
        match link.receive(_CHECK_SECONDS):
            case messages.StartJob(job), frames if job not in self._jobs and not self._is_draining:
                _log.info("Starting job %s.", job)
                self._start_job(job, frames)
            case messages.JobWorks(name), _ if name in self._jobs:
                self._jobs[name].process.did_work()
            case messages.Demand(name, others, totals), _ if name in self._jobs:
                if self._is_auto and not self._is_draining:
                    self._jobs[name].sizing.follow(totals, others)
            case messages.StopJob(name), _ if name in self._jobs:
                _log.info("Job %s has ended.", name)
                self._stop_job(name)
            case messages.AskStatus(), _ if time.monotonic() >= self._next_usage:
                jobs = [(name, *job.process.usage()) for name, job in self._jobs.items()]
                link.send(messages.Usage(tuple(jobs)))
                self._next_usage = time.monotonic() + _USAGE_SECONDS
            case messages.PoolParts() as parts, _ if not self._is_draining:
                self._take_parts(parts)
                self._introduce(link)
            case messages.Scale(processes), _ if not self._is_draining:
                self._processes, self._is_auto = processes, False
                self._resize_jobs(processes)
                self._introduce(link)


def run_pool(endpoint: Endpoint, processes: int, is_auto: bool = False) -> None:
    """The body of a pool's process. On `WAKE` it ends its jobs and exits."""
    signal.signal(WAKE, lambda *_: sys.exit())
    Pool(Endpoint(*endpoint), processes, is_auto).run()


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
