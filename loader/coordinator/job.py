"""Who belongs to one job, and what happens when they come, go, die or fall silent."""

from collections.abc import Iterator, Sequence
from itertools import count
from operator import add
from typing import Any

from feedline.coordinator.client import ClientState
from feedline.coordinator.dispatcher import Dispatcher, WorkerRecord
from feedline.coordinator.sequencers import Sequencers
from feedline.protocol import messages
from feedline.protocol.messages import NOWHERE, SEQUENCER, Frame, Message, Sender
from feedline.protocol.totals import Totals

_MOST_DEATHS_A_WORKER = 8
PATIENCE_SECONDS = 60
SILENT_SECONDS = 8


class JobState:
    """The coordinator's record of one job: its clients and their lanes, and its workers.

    It is made by the first message that names the job, since workers may connect before a client.
    """

    def __init__(
        self,
        name: str,
        send: Sender,
        jobs_by_peer: "dict[bytes, JobState]",
        task_numbers: Iterator[int],
    ) -> None:
        """It keeps its own entries in `jobs_by_peer` current."""
        self.name = name
        # The first loader's message, which describes the job.
        self.opening: messages.OpenJob | None = None
        self.loaders: dict[bytes, ClientState] = {}
        # All peers that have lanes: the loaders and the sequencers.
        self.clients: dict[bytes, ClientState] = {}
        self.dispatcher = Dispatcher(send, task_numbers)
        self.workers = self.dispatcher.workers.connected
        self.sequencers = Sequencers(send, task_numbers)
        # The latest worker or sequencer of each pool and number, connected or not.
        self._seats: dict[tuple[int, int], WorkerRecord] = {}
        self._send = send
        self._jobs_by_peer = jobs_by_peer
        self._client_numbers = count()
        self.clock = 0.0
        self._failure: str | None = None
        self._deaths_in_a_row = self._sequencer_deaths = 0
        self._seconds_without_workers = 0.0
        self._retries = 0
        self._totals = Totals()
        # By pool, the bytes that its caches hold and those that they may.
        self._caches: dict[int, tuple[int, int]] = {}

    def add_loader(self, peer: bytes, opening: messages.OpenJob) -> None:
        self.opening = self.opening or opening
        self.loaders[peer] = self._add_client(peer, opening.arena, opening)
        if self._failure:
            self._send(peer, messages.JobFailed(self.name, self._failure), ())

    def _add_client(self, peer: bytes, arena: str, opening: messages.OpenJob | None) -> ClientState:
        self._jobs_by_peer[peer] = self
        number = next(self._client_numbers)
        self.clients[peer] = ClientState(peer, number, arena, opening, self.clock)
        return self.clients[peer]

    def _lose_client(self, peer: bytes) -> None:
        client = self.clients.pop(peer)
        del self._jobs_by_peer[peer]
        self._close_lanes_of(client)
        if not self.loaders.pop(peer, None):
            self._retries += self.sequencers.remove(peer)
            for loader in self.loaders.values():
                loader.slots.forget(peer)
        for worker in (*self.workers, *self.sequencers.connected) if self.loaders else ():
            self._send(worker, messages.ClientLeft(client.arena), ())

    def _close_lanes_of(self, client: ClientState) -> None:
        numbers = [number for group in client.groups.values() for number in group.lanes]
        numbers += [lane.number for lane in self.sequencers.lanes.values() if lane.client is client]
        for number in numbers:
            self.close_lane(number)

    def _tell_loaders(self, message: Message) -> None:
        for peer in self.loaders:
            self._send(peer, message, ())

    def fail(self, reason: str) -> None:
        self._failure = reason
        for client in self.clients.values():
            self._close_lanes_of(client)
        self._tell_loaders(messages.JobFailed(self.name, reason))

    def taken(self, client: ClientState, message: messages.Taken) -> None:
        for slot in message.slots:
            client.slots.release(slot)
        number = client.lane_number(message.lane)
        self._server_of(number).taken(number)

    def note_progress(self, client: ClientState, now: messages.Progress) -> None:
        """Add to the job's totals. Its loaders' work adds up, and their times are averaged."""
        then, client.progress = client.progress.totals, now
        if then.elapsed:  # the first report has the start in it, or an earlier coordinator's time
            added, loaders = now.totals.since(then), len(self.loaders)
            added = added._replace(elapsed=added.elapsed / loaders, waited=added.waited / loaders)
            self._totals = Totals._make(map(add, self._totals, added))

    def demand_on(self, pool: int) -> messages.Demand:
        others = sum(worker.ready.pool != pool for worker in self.workers.values())
        return messages.Demand(self.name, others, self._totals)

    def pool_parts(self) -> messages.PoolParts | None:
        """None unless the pool's size is left to the loaders."""
        if not (parts := [each.pool_part for each in self.loaders.values() if each.pool_part]):
            return None
        ceiling = max(part.ceiling for part in parts)
        fixed = sum(part.workers for part in parts if not part.ceiling)
        workers = fixed + min(sum(part.workers for part in parts if part.ceiling), ceiling)
        return messages.PoolParts(min(workers, messages.MOST_PROCESSES), ceiling > 0, len(parts))

    def close_lane(self, number: int) -> None:
        self._server_of(number).close_lane(number)

    def _server_of(self, lane: int) -> Dispatcher | Sequencers:
        return self.dispatcher if lane in self.dispatcher.lanes else self.sequencers

    def add_worker(self, peer: bytes, ready: messages.WorkerReady) -> None:
        if not self._vacate((ready.pool, ready.number), ready.at):
            return
        self._seconds_without_workers = 0
        worker = self._seats[ready.pool, ready.number] = WorkerRecord(peer, ready, self.clock)
        if ready.number == SEQUENCER:
            self._add_client(peer, ready.arena, None)
            self.sequencers.add(worker)
        else:
            self._jobs_by_peer[peer] = self
            self.dispatcher.add_worker(worker)

    def result(self, peer: bytes, result: messages.Result, frames: Sequence[Frame]) -> None:
        if peer in self.sequencers.connected:
            if self.sequencers.result(peer, result, frames):
                self._sequencer_deaths = 0
        elif self.dispatcher.result(peer, result, frames):
            self.workers[peer].heard_at, self._deaths_in_a_row = self.clock, 0
            self._caches[self.workers[peer].ready.pool] = result.cached, result.cache_room

    def let_go(self, peer: bytes) -> None:
        self.workers[peer].is_leaving = True
        self.dispatcher.workers.refile(self.workers[peer])

    def dismiss(self, peer: bytes) -> None:
        self.lose(peer)
        self._send(peer, messages.Leaving(), ())

    def lose(self, peer: bytes) -> None:
        """A worker's tasks go to others. Its slots stay out of use until it is known to be gone."""
        if peer in self.clients:
            self._lose_client(peer)
            return
        del self._jobs_by_peer[peer]
        for client in self.clients.values():
            client.slots.forget(peer)
        tasks = self.dispatcher.remove_worker(peer)
        self._deaths_in_a_row += bool(tasks)
        self._retries += tasks

    def _vacate(self, seat: tuple[int, int], at: int) -> bool:
        """The worker that had this pool and number before time `at` has ended: free its slots.

        Returns False if the message is stale, since a later worker has the seat already.
        """
        if worker := self._seats.get(seat):
            if worker.ready.at >= at:
                return False
            if self._is_connected(worker):
                self.dismiss(worker.peer)
            for slots, slot in self._seats.pop(seat).slots:
                slots.free(slot, worker.peer)
        return True

    def _is_connected(self, worker: WorkerRecord) -> bool:
        peers = self.sequencers.connected if worker.ready.number == SEQUENCER else self.workers
        return peers.get(worker.peer) is worker

    def worker_exited(self, death: messages.WorkerExited) -> None:
        self._vacate((death.pool, death.number), death.at)
        kind = "Sequencer" if death.number == SEQUENCER else "Worker"
        ended = f"{kind} {death.pid} on {death.host} {death.reason}"
        self._tell_loaders(messages.Notice(f"{ended}. Another takes its place."))
        group = self.dispatcher.lanes.get(death.lane) if death.site != NOWHERE else None
        if group and group.lanes[death.lane].blame(death):
            self._deaths_in_a_row = 0
        self._sequencer_deaths += death.number == SEQUENCER
        if self._sequencer_deaths >= _MOST_DEATHS_A_WORKER:
            deaths = f"{self._sequencer_deaths} sequencers died in a row without making a step"
        elif self._deaths_in_a_row >= _MOST_DEATHS_A_WORKER * self.dispatcher.workers.largest_size:
            deaths = f"{self._deaths_in_a_row} workers died in a row without finishing a task"
        else:
            return
        self.fail(
            f"{deaths}. The last: {ended}. Check the machine's memory, or run the pipe with "
            f"workers=0.\n{death.stack}".rstrip()
        )

    def give_up_on(self, pool: messages.PoolReady) -> None:
        """Give the tasks of a silent pool's workers to others.

        A frozen machine's connections stay open, and its own supervisor can't end its workers.
        """
        for number in [number for owner, number in self._seats if owner == pool.pool]:
            worker = self._seats.get((pool.pool, number))
            if not worker or not self._is_connected(worker):
                continue
            heard_at = (self.clients[worker.peer] if number == SEQUENCER else worker).heard_at
            if self.clock - heard_at >= SILENT_SECONDS:
                if worker.tasks:
                    news = f"Worker {worker.ready.pid} on {pool.host} and its pool are silent."
                    self._tell_loaders(messages.Notice(f"{news} Its work goes to others."))
                self.dismiss(worker.peer)
        self.dispatcher.dispatch()

    def pass_time(self, seconds: float) -> None:
        self.clock += seconds
        lacks_workers = not self.workers and self.dispatcher.has_pending_work
        if not lacks_workers and (self.sequencers.connected or not self.sequencers.lanes):
            return
        self._seconds_without_workers += seconds
        if self._seconds_without_workers >= PATIENCE_SECONDS:
            self._seconds_without_workers = 0
            self.fail(
                f"No worker has taken up the job for {PATIENCE_SECONDS} s. Start some with "
                "`feedline worker`, and see `feedline status`."
            )

    @property
    def shown_name(self) -> str:
        return (self.opening and self.opening.share) or self.name

    def report(self) -> dict[str, Any]:
        assert self.opening
        pools = {worker.ready.pool for worker in self.workers.values()} & self._caches.keys()
        return {
            "name": self.shown_name,
            "graph": self.opening.graph,
            "workers": _processes(self.workers),
            "sequencers": _processes(self.sequencers.connected),
            "clients": [client.report() for client in self.loaders.values()],
            "cached": sum(self._caches[pool][0] for pool in pools),
            "cache_room": sum(self._caches[pool][1] for pool in pools),
            "tasks": self.dispatcher.tasks_done,
            "bytes": self.dispatcher.bytes_sent,
            "retries": self._retries,
        }


def _processes(workers: dict[bytes, WorkerRecord]) -> list[dict[str, Any]]:
    return [{"host": worker.ready.host, "pid": worker.ready.pid} for worker in workers.values()]
