"""A machine's share of a service: it starts a job process for each job of the coordinator."""

import contextlib
import logging
import os
import socket
from typing import NoReturn

from feedline.protocol import messages
from feedline.protocol.errors import ServiceError
from feedline.protocol.sockets import Link, LinkLost
from feedline.workers.supervisor import JobProcess

_log = logging.getLogger("feedline")
_CHECK_SECONDS = 0.25


def run_pool(endpoint: str, processes: int) -> NoReturn:
    """Serve the coordinator at `endpoint`, whenever there is one, until interrupted."""
    while True:
        jobs: dict[str, JobProcess] = {}
        try:
            with contextlib.closing(Link(endpoint)) as link:
                _serve(link, endpoint, processes, jobs)
        except LinkLost:
            _log.info("The coordinator has gone. Waiting for it to return.")
        finally:
            for job in jobs.values():
                job.stop()


def _serve(link: Link, endpoint: str, processes: int, jobs: dict[str, JobProcess]) -> NoReturn:
    link.send(messages.PoolReady(socket.gethostname(), os.getpid(), processes))
    while True:
        match link.receive(_CHECK_SECONDS):
            case messages.StartJob(name), frames:
                if name not in jobs:
                    jobs[name] = JobProcess(endpoint, name, frames, processes)
                del frames  # they may hold a whole data set
            case messages.StopJob(name), _ if name in jobs:
                jobs.pop(name).stop()
        for name, job in list(jobs.items()):
            try:
                if news := job.revive():
                    _log.warning("%s", news)
            except ServiceError as error:
                link.send(messages.JobFailed(name, str(error)))
                jobs.pop(name).stop()
