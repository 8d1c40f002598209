"""A sequencer's connection to the coordinator, which brings it both parts and tasks."""

import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence

from feedline.protocol import messages
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ProtocolError
from feedline.protocol.messages import Frame
from feedline.service.session import Session

Inbox = deque[tuple[messages.Message, list[Frame]]]
_FOR_INBOX = messages.Task, messages.Waiting, messages.CloseLane, messages.ClientLeft


class _OthersService:
    """The service as a sequencer sees it: whoever started it looks after it."""

    bundle: Sequence[Frame] = ()

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def after_silence(self, seconds: float, is_connected: bool) -> None:
        pass

    def after_answer(self) -> None:
        pass

    def scale(self, workers: int) -> None:
        pass

    def close(self) -> None:
        pass


class SequencerSession(Session):
    """It puts tasks in an inbox, and has them served while it waits for a part."""

    def __init__(
        self,
        endpoint: Endpoint,
        ready: messages.WorkerReady,
        codec: Codec,
        inbox: Inbox,
        serve: Callable[[], None],
    ) -> None:
        # It grows with each message, so that a caller can tell whether any came meanwhile.
        self.news = 0
        self._ready = ready
        self._inbox = inbox
        self._serve = serve
        super().__init__(messages.OpenJob(ready.job, (), ""), codec, _OthersService(endpoint))

    def _introduce(self) -> None:
        self.news += 1
        self._inbox.clear()
        self._inbox.append((messages.Leaving(), []))
        self.send(self._ready._replace(at=time.monotonic_ns(), arena=self.slots.locator))

    @property
    def has_reconnected(self) -> bool:
        """If so, tasks that are still open are an earlier coordinator's, and get no answer."""
        return bool(self._inbox and isinstance(self._inbox[0][0], messages.Leaving))

    def wait(self, awaited: messages.Request, deadline: float | None = None) -> None:
        """With a deadline it returns at once."""
        self._announce(awaited)
        if deadline is None:
            self._serve()

    def receive_for(self, seconds: float) -> None:
        with self._noting_faults():
            if self._is_torn:
                self._reconnect()
            elif received := self.link.receive(seconds):
                self._take_in(received)
        self.collect(at_once=True)

    def report_failure(self, error: Exception) -> None:
        trace = "".join(traceback.format_exception(error))
        reason = f"The sequencer on {socket.gethostname()} failed:\n{trace}"
        reason = str(error) if isinstance(error, ProtocolError) else reason
        self.send(messages.JobFailed(self._ready.job, reason))

    def _take_in(self, received: tuple[messages.Message, list[Frame]] | None) -> None:
        self.news += 1
        match received:
            case order, frames if isinstance(order, _FOR_INBOX):
                self._inbox.append((order, frames))
            case _:
                super()._take_in(received)
