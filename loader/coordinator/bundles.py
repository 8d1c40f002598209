"""Getting a job's bundle from its clients to the pools."""

from collections.abc import Collection, Sequence

from feedline.protocol import messages
from feedline.protocol.messages import Frame, Sender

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
