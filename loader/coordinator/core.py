"""The coordinator's core: events in, messages out. It has no socket and no clock."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from feedline.coordinator.client import ClientState
from feedline.coordinator.job import SILENT_SECONDS, JobState
from feedline.protocol import messages
from feedline.protocol.messages import Frame, Message, Sender

_FIRST_WAIT_SECONDS = 2.0


class BundleRelay:
    """An unshared job's bundle comes with its client, and is kept for pools that join later.

    A shared job's is fetched from one client when a pool needs it, and isn't kept. So it is sent
    and stored once, however many clients there are.
    """

    def __init__(
        self, job: str, send: Sender, loaders: Collection[bytes], kept: Sequence[Frame] | None
    ) -> None:
        """`loaders` stays current. `kept` is None for a shared job."""
        self._job = job
        self._send = send
        self._loaders = loaders
        self._kept = kept
        self._waiting_pools: list[bytes] = []
        self._asked: list[bytes] = []
        self._seconds_left = 0.0

    def start_in(self, pool: bytes) -> None:
        if self._kept is None:
            self._waiting_pools.append(pool)
            self.pass_time(0)
        elif self._kept:
            self._send(pool, messages.StartJob(self._job), self._kept)

    def arrived(self, frames: Sequence[Frame]) -> None:
        for pool in self._waiting_pools:
            self._send(pool, messages.StartJob(self._job), frames)
        self._waiting_pools, self._asked, self._seconds_left = [], [], 0

    def pass_time(self, seconds: float) -> None:
        """The client that was asked may be stopped, or in a long step. Then ask twice as many."""
        self._seconds_left -= seconds
        if self._waiting_pools and self._seconds_left <= 0:
            # The latest to come are the most likely to be waiting for a batch.
            others = [peer for peer in self._loaders if peer not in self._asked][::-1]
            for peer in others[: len(self._asked) + 1]:
                self._asked.append(peer)
                self._send(peer, messages.Bundle(), ())
                self._seconds_left = _FIRST_WAIT_SECONDS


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
        self._pools: dict[bytes, messages.PoolReady] = {}
        self._usage: dict[bytes, messages.Usage] = {}
        self._silences: dict[bytes, float] = {}
        self._bundles: dict[str, BundleRelay] = {}
        # The job of each client, worker and sequencer.
        self._jobs_by_peer: dict[bytes, JobState] = {}
        self._outbox: list[Send] = []

    @property
    def peers(self) -> list[bytes]:
        return [*self._pools, *self._jobs_by_peer]

    def handle(self, event: Received | PeerLost | TimePassed) -> list[Send]:
        if isinstance(event, Received):
            self._receive(*event)
        elif isinstance(event, PeerLost):
            self._lose(event.peer)
        else:
            self._pass_time(event.seconds)
        outbox, self._outbox = self._outbox, []
        return outbox

    def _pass_time(self, seconds: float) -> None:
        for job in self.jobs.values():
            job.pass_time(seconds)
        for bundle in self._bundles.values():
            bundle.pass_time(seconds)
        for peer, pool in self._pools.items():
            self._silences[peer] = self._silences.get(peer, 0) + seconds
            for job in self.jobs.values() if self._silences[peer] > SILENT_SECONDS else ():
                job.give_up_on(pool)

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
        elif peer in self._pools:
            self._silences[peer] = 0
            if isinstance(message, messages.PoolReady):
                self._pools[peer] = message
            elif isinstance(message, messages.Usage):
                self._usage[peer] = message
        else:
            self._from_newcomer(peer, message, frames)

    def _from_worker(
        self, job: JobState, peer: bytes, message: Message, frames: Sequence[Frame]
    ) -> None:
        if isinstance(message, messages.Result):
            job.result(peer, message, frames)
            if not (worker := job.workers[peer]).has_answered:
                worker.has_answered = True
                for pool, known in self._pools.items():
                    if known.pool == worker.ready.pool:
                        self._send(pool, messages.JobWorks(job.name))
        elif isinstance(message, messages.Leaving):
            job.let_go(peer)
        if job.workers[peer].is_leaving and not job.workers[peer].tasks:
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
                job.request(client, message, frames)
            case messages.Result() if not client.opening:
                job.result(client.peer, message, frames)
            case messages.Waiting(lane):
                job.dispatcher.waiting(client.lane_number(lane))
            case messages.CloseLane(lane):
                job.close_lane(client.lane_number(lane))
            case messages.Progress():
                client.progress = message
            case messages.Bundle() if client.opening:
                self._bundles[job.name].arrived(frames)
            case messages.Probe():
                self._send(client.peer, message)
            case messages.Leaving():
                return self._lose(client.peer)
        return job.dispatcher.dispatch()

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
                self._pools[peer] = message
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
                    if (known.host, known.pid) == (host, pid):
                        self._send(pool, message)
                self._send(peer, messages.Status(self.report()))
            case messages.Probe() | messages.Leaving():
                self._send(peer, messages.Leaving())
            case messages.AskStatus():
                self._send(peer, messages.Status(self.report()))

    def _job(self, name: str) -> JobState:
        if name not in self.jobs:
            self.jobs[name] = JobState(name, self._send, self._jobs_by_peer)
        return self.jobs[name]

    def _carry_on(self, job: JobState) -> None:
        job.dispatcher.dispatch()
        if not job.workers and not job.clients:
            del self.jobs[job.name]

    def _lose(self, peer: bytes) -> None:
        self._pools.pop(peer, None)
        self._usage.pop(peer, None)
        self._silences.pop(peer, None)
        if not (job := self._jobs_by_peer.get(peer)):
            return
        job.lose(peer)
        if job.opening and not job.loaders:
            for other in [*job.workers, *job.clients]:
                job.dismiss(other)
            del self._bundles[job.name]
            for pool in self._pools:
                self._send(pool, messages.StopJob(job.name))
        self._carry_on(job)

    def _usage_of(self, pool: bytes) -> dict[str, Any]:
        (jobs,) = self._usage.get(pool, ((),))
        return {
            self.jobs[name].shown_name: {"cpus": cpus, "memory": memory}
            for name, cpus, memory in jobs
            if name in self.jobs
        }

    def report(self) -> dict[str, Any]:
        """What `feedline status` shows.

        The pools' CPU and memory figures are their answers to the previous report. This call asks
        them again, for the next one.
        """
        for pool in self._pools:
            self._send(pool, messages.AskStatus())
        return {
            "pools": [
                {
                    "host": pool.host,
                    "pid": pool.pid,
                    "processes": pool.processes,
                    "usage": self._usage_of(peer),
                }
                for peer, pool in self._pools.items()
            ],
            "jobs": [job.report() for job in self.jobs.values() if job.loaders],
        }
