"""The coordinator's core: events in, messages out. It has no socket and no clock."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from feedline.coordinator.client import ClientState
from feedline.coordinator.job import SILENT_SECONDS, JobState
from feedline.protocol import messages
from feedline.protocol.messages import Frame, Message, Sender

_FIRST_WAIT_SECONDS = 2.0


@dataclass
class BundleRelay:
    """An unshared job's bundle comes with its client, and is kept for pools that join later.

    A shared job's is fetched from one client when a pool needs it, and isn't kept. So it is sent
    and stored once, however many clients there are.
    """

    job: str
    send: Sender
    loaders: Collection[bytes]  # the job keeps it current
    kept: Sequence[Frame] | None  # None for a shared job
    waiting_pools: list[bytes] = field(default_factory=list)
    asked: list[bytes] = field(default_factory=list)
    seconds_left: float = 0.0

    def start_in(self, pool: bytes) -> None:
        if self.kept is None:
            self.waiting_pools.append(pool)
            self.pass_time(0)
        elif self.kept:
            self.send(pool, messages.StartJob(self.job), self.kept)

    def arrived(self, frames: Sequence[Frame]) -> None:
        for pool in self.waiting_pools:
            self.send(pool, messages.StartJob(self.job), frames)
        self.waiting_pools, self.asked, self.seconds_left = [], [], 0

    def pass_time(self, seconds: float) -> None:
        """The client that was asked may be stopped, or in a long step. Then ask twice as many."""
        self.seconds_left -= seconds
        if self.waiting_pools and self.seconds_left <= 0:
            # The latest to come are the most likely to be waiting for a batch.
            others = [peer for peer in self.loaders if peer not in self.asked][::-1]
            for peer in others[: len(self.asked) + 1]:
                self.asked.append(peer)
                self.send(peer, messages.Bundle(), ())
                self.seconds_left = _FIRST_WAIT_SECONDS


@dataclass
class _Pool:
    ready: messages.PoolReady
    # Its latest `Usage`.
    usage: tuple[tuple[str, float, int], ...] = ()
    silent_seconds: float = 0.0


class Received(NamedTuple):
    """An event: `peer`, a client, pool or worker, has sent a message."""

    peer: bytes
    message: Message
    frames: Sequence[Frame] = ()


class PeerLost(NamedTuple):
    """An event: the connection to `peer` has ended."""

    peer: bytes


class TimePassed(NamedTuple):
    """An event: a tick of the server's clock, which is how the core learns of time."""

    seconds: float


class Send(NamedTuple):
    """What the core asks of the server: send this message to `peer`."""

    peer: bytes
    message: Message
    frames: Sequence[Frame] = ()


class Coordinator:
    """Knows the service's jobs, pools and workers, and passes each message to its job.

    Messages from a peer that hasn't introduced itself, or has been given up, are ignored.
    """

    def __init__(self) -> None:
        self.jobs: dict[str, JobState] = {}
        self._pools: dict[bytes, _Pool] = {}
        self._bundles: dict[str, BundleRelay] = {}
        # The job of each client, worker and sequencer.
        self._jobs_by_peer: dict[bytes, JobState] = {}
        # One count for all jobs, so that a late result can't answer a later job of the same name.
        self._task_numbers = count()
        self._outbox: list[Send] = []
        # The jobs that may have tasks to give out, since a worker or credit has come free.
        self._due: dict[JobState, None] = {}

    @property
    def peers(self) -> list[bytes]:
        return [*self._pools, *self._jobs_by_peer]

    def handle(
        self, event: Received | PeerLost | TimePassed, more_follow: bool = False
    ) -> list[Send]:
        """If `more_follow` at once, the tasks that this event allows may wait for the last of them.

        One search for work then serves many events.
        """
        if isinstance(event, Received):
            self._receive(*event)
        elif isinstance(event, PeerLost):
            self._lose(event.peer)
        else:
            self._pass_time(event.seconds)
        while self._due and not more_follow:
            self._due.popitem()[0].dispatcher.dispatch()
        outbox, self._outbox = self._outbox, []
        return outbox

    def _pass_time(self, seconds: float) -> None:
        for job in self.jobs.values():
            job.pass_time(seconds)
        for bundle in self._bundles.values():
            bundle.pass_time(seconds)
        for pool in self._pools.values():
            pool.silent_seconds += seconds
            for job in self.jobs.values() if pool.silent_seconds > SILENT_SECONDS else ():
                job.give_up_on(pool.ready)

    def _send(self, peer: bytes, message: Message, frames: Sequence[Frame] = ()) -> None:
        self._outbox.append(Send(peer, message, frames))

    def _receive(self, peer: bytes, message: Message, frames: Sequence[Frame]) -> None:
        job = self._jobs_by_peer.get(peer)
        if isinstance(message, messages.JobFailed):
            if job := self.jobs.get(message.job):
                job.fail(message.reason)
        elif job and peer in job.clients:
            self._from_client(job, job.clients[peer], message, frames)
        elif job:
            self._from_worker(job, peer, message, frames)
        elif pool := self._pools.get(peer):
            pool.silent_seconds = 0
            if isinstance(message, messages.PoolReady):
                pool.ready = message
            elif isinstance(message, messages.Usage):
                pool.usage = message.jobs
        else:
            self._from_newcomer(peer, message, frames)

    def _from_worker(
        self, job: JobState, peer: bytes, message: Message, frames: Sequence[Frame]
    ) -> None:
        worker = job.workers[peer]
        if isinstance(message, messages.Result):
            job.result(peer, message, frames)
            if not worker.has_answered:
                worker.has_answered = True
                for pool, known in self._pools.items():
                    if known.ready.pool == worker.ready.pool:
                        self._send(pool, messages.JobWorks(job.name))
        elif isinstance(message, messages.Leaving):
            job.let_go(peer)
        if worker.is_leaving and not worker.tasks:
            job.dismiss(peer)
        self._carry_on(job)

    def _from_client(
        self, job: JobState, client: ClientState, message: Message, frames: Sequence[Frame]
    ) -> None:
        client.heard_at = job.clock
        match message:
            case messages.Taken():
                job.taken(client, message)
            case messages.Request():
                server = job.sequencers if message.to_sequencer else job.dispatcher
                server.request(client, message, frames)
                job.dispatcher.dispatch()  # at once, so that a senseless request fails its sender
            case messages.Result() if not client.opening:
                job.result(client.peer, message, frames)
            case messages.Waiting(lane):
                job.dispatcher.waiting(client.lane_number(lane))
            case messages.CloseLane(lane):
                job.close_lane(client.lane_number(lane))
            case messages.Progress():
                if unused := client.slots.sweep():
                    self._send(client.peer, messages.ClearSlots(unused))
                job.note_progress(client, message)
                for peer, pool in self._pools.items():
                    if pool.ready.is_auto:
                        self._send(peer, job.demand_on(pool.ready.pool))
            case messages.PoolPart(workers) if workers > 0:
                client.pool_part = message
                self._send_parts(job, self._pools)
            case messages.Bundle() if client.opening:
                self._bundles[job.name].arrived(frames)
            case messages.Probe():
                self._send(client.peer, message)
            case messages.Leaving():
                return self._lose(client.peer)
        return self._carry_on(job)

    def _send_parts(self, job: JobState, pools: Collection[bytes]) -> None:
        if parts := job.pool_parts():
            for pool in pools:
                self._send(pool, parts)

    def _open_job(self, peer: bytes, opening: messages.OpenJob, bundle: Sequence[Frame]) -> None:
        for job in self.jobs.values() if opening.share else ():
            if job.opening and job.opening.share == opening.share and job.name != opening.job:
                self._send(peer, messages.OtherPipe(job.opening.fingerprint))
                return
        for earlier in list(self._job(opening.job).loaders.values()):
            if earlier.opening and earlier.opening.client == opening.client:
                self._lose(earlier.peer)
        job = self._job(opening.job)
        job.add_loader(peer, opening)
        if job.name not in self._bundles:
            kept = None if opening.share else bundle
            self._bundles[job.name] = BundleRelay(job.name, self._send, job.loaders, kept)
            for pool in self._pools:
                self._bundles[job.name].start_in(pool)

    def _from_newcomer(self, peer: bytes, message: Message, frames: Sequence[Frame]) -> None:
        match message:
            case messages.OpenJob():
                self._open_job(peer, message, frames)
            case messages.PoolReady():
                self._pools[peer] = _Pool(message)
                for job in self.jobs.values():
                    self._send_parts(job, [peer])
                for bundle in self._bundles.values():
                    bundle.start_in(peer)
            case messages.WorkerReady(name):
                self._job(name).add_worker(peer, message)
                self._carry_on(self.jobs[name])
            case messages.WorkerExited(name) if name in self.jobs:
                self.jobs[name].worker_exited(message)
                self._carry_on(self.jobs[name])
            case messages.Scale(processes, host, pid) if 0 <= processes <= messages.MOST_PROCESSES:
                for pool, known in self._pools.items():
                    if (known.ready.host, known.ready.pid) == (host, pid):
                        self._send(pool, message)
                self._send(peer, messages.Status(self.report()))
            case messages.Probe() | messages.Leaving():
                self._send(peer, messages.Leaving())
            case messages.AskStatus():
                self._send(peer, messages.Status(self.report()))

    def _job(self, name: str) -> JobState:
        if name not in self.jobs:
            self.jobs[name] = JobState(name, self._send, self._jobs_by_peer, self._task_numbers)
        return self.jobs[name]

    def _carry_on(self, job: JobState) -> None:
        self._due[job] = None
        if not job.workers and not job.clients:
            del self.jobs[job.name]

    def _lose(self, peer: bytes) -> None:
        self._pools.pop(peer, None)
        if not (job := self._jobs_by_peer.get(peer)):
            return
        was_loader = peer in job.loaders
        job.lose(peer)
        if was_loader:
            self._send_parts(job, self._pools)
        if job.opening and not job.loaders:
            for other in [*job.workers, *job.clients]:
                job.dismiss(other)
            del self._bundles[job.name]
            for pool in self._pools:
                self._send(pool, messages.StopJob(job.name))
        self._carry_on(job)

    def _pool_report(self, pool: _Pool) -> dict[str, Any]:
        usage = {
            self.jobs[name].shown_name: {"cpus": cpus, "memory": memory}
            for name, cpus, memory in pool.usage
            if name in self.jobs
        }
        ready = pool.ready
        size = {"processes": ready.processes, "auto": ready.is_auto}
        return {"host": ready.host, "pid": ready.pid, **size, "usage": usage}

    def report(self) -> dict[str, Any]:
        """What `feedline status` shows.

        The pools' CPU and memory figures are their answers to the previous report. This call asks
        them again, for the next one.
        """
        for pool in self._pools:
            self._send(pool, messages.AskStatus())
        return {
            "pools": [self._pool_report(pool) for pool in self._pools.values()],
            "jobs": [job.report() for job in self.jobs.values() if job.loaders],
        }
