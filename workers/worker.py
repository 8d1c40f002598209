"""The loop of one worker process."""

import contextlib
import signal
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from feedline.protocol import messages
from feedline.protocol.addresses import Endpoint
from feedline.protocol.codec import Codec
from feedline.protocol.errors import FeedlineWarning, ProtocolError
from feedline.protocol.messages import Frame, Message
from feedline.protocol.payload import detached
from feedline.protocol.slots import ClientArenas
from feedline.protocol.sockets import Link, LinkLost, check_sizes
from feedline.protocol.timing import Timing
from feedline.workers import lifetime
from feedline.workers.job import LANE, LEAVE, TASK_EDGES, Job, TaskResources
from feedline.workers.lifetime import WAKE
from feedline.workers.pool_size import CLOSE, PoolSize

_CHECK_SECONDS = 0.25
# How long a task may go on after its loader was closed.
_LAST_TASK_SECONDS = 1


class RelayedWarnings:
    """Once it is made, it collects this process's FeedlineWarnings. Others print as before."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._show_other = warnings.showwarning
        warnings.showwarning = self._show

    def _show(self, message: Any, category: type[Warning], *place: Any, **named: Any) -> None:
        if category is FeedlineWarning:
            self._texts.append(str(message))
        else:
            self._show_other(message, category, *place, **named)

    def collect(self) -> list[str]:
        texts, self._texts = self._texts, []
        return texts


class Inbox:
    """A link's messages in their order, among which a task under way may look for the next."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._early: deque[tuple[Message, list[Frame]]] = deque()
        self._error: Exception | None = None

    def receive(self, seconds: float) -> tuple[Message, list[Frame]] | None:
        if self._error:
            raise self._error
        return self._early.popleft() if self._early else self._link.receive(seconds)

    def next_task(self) -> messages.Task | None:
        """It never waits. An error of the link is none of the task's, and is left to `receive`."""
        try:
            while not self._error and (received := self._link.receive(0)):
                self._early.append(received)
        except (LinkLost, ProtocolError) as error:
            self._error = error
        return next((each for each, _ in self._early if isinstance(each, messages.Task)), None)


class _Closed(BaseException):
    """Raised inside the user's code when the loader has closed, so that it releases its locks."""


@dataclass
class Worker:
    """Takes one job's tasks from the coordinator, does them in turn, and sends the results."""

    ready: messages.WorkerReady
    job: Job
    codec: Codec
    pool_size: PoolSize
    call_marker: "memoryview[int]"

    def __post_init__(self) -> None:
        self._label = f"worker {self.ready.pid} on {self.ready.host}"
        self._warnings = RelayedWarnings()
        self._arenas = ClientArenas()
        self._lanes: set[int] = set()
        self._is_busy = self._has_cleanup = False
        self._closed_at: float | None = None

    def serve(self, endpoint: Endpoint) -> None:
        """Work until asked to leave."""
        with contextlib.suppress(_Closed):
            sys.unraisablehook = partial(self._heed_again, sys.unraisablehook)
            signal.signal(WAKE, self._heed_closing)
            self._connect_and_work(endpoint)
            self._close()
        self._forget_lanes()

    def _forget_lanes(self) -> None:
        while self._lanes:
            self.job.forget(self._lanes.pop())

    def _heed_closing(self, *_: object) -> None:
        """The supervisor repeats its signal until this process has ended."""
        if self.call_marker[LEAVE] and self.pool_size.get() == CLOSE:
            self._closed_at = self._closed_at or time.monotonic()
            if not self._is_busy or time.monotonic() - self._closed_at > _LAST_TASK_SECONDS:
                self._close()

    def _heed_again(self, usual_hook: Callable[[Any], object], unraisable: Any) -> None:
        """An exception can't leave a finalizer, so one that the signal met there is lost."""
        if unraisable.exc_type is _Closed:
            signal.signal(WAKE, self._heed_closing)
        else:
            usual_hook(unraisable)

    def _close(self) -> NoReturn:
        # Not the default action, about which Python complains if a signal is already under way.
        signal.signal(WAKE, lambda *_: None)
        raise _Closed

    def _connect_and_work(self, endpoint: Endpoint) -> None:
        while not self.call_marker[LEAVE]:
            with contextlib.closing(Link(endpoint)) as link:
                try:
                    self._work(link)
                except LinkLost:
                    time.sleep(0 if link.was_admitted else _CHECK_SECONDS)

    def _work(self, link: Link) -> None:
        # A new coordinator gives the lanes' numbers to other lanes.
        self._is_busy = True
        self._forget_lanes()
        self._is_busy, self._arenas = False, ClientArenas()
        link.send(self.ready._replace(at=time.monotonic_ns()))
        is_leaving, inbox = False, Inbox(link)
        while True:
            if self.call_marker[LEAVE] and not is_leaving:
                is_leaving = True
                link.send(messages.Leaving())
            match inbox.receive(_CHECK_SECONDS):
                case messages.Task() as task, frames:
                    self._is_busy = True
                    answer = self._answer(task, frames, inbox)
                    self._is_busy = False
                    if self._closed_at:
                        self._close()
                    if not self._has_cleanup and lifetime.may_have_cleanup():
                        self._has_cleanup = True
                        self.pool_size.note_cleanup()
                    self.call_marker[TASK_EDGES] += 1
                    link.send(*answer)
                case messages.CloseLane(lane), _:
                    self._is_busy = True
                    self._lanes.discard(lane)
                    self.job.forget(lane)
                    self._is_busy = False
                case messages.ClientLeft(arena), _:
                    self._arenas.forget(arena)
                case messages.Leaving(), _:
                    return

    def _answer(
        self, task: messages.Task, frames: Sequence[Frame], inbox: Inbox
    ) -> tuple[Message, list[Frame]]:
        writer = self._arenas.writer(task.arena, task.slot)
        resources = TaskResources(
            self.call_marker, task.fatal, writer, self.codec, self.ready.number, inbox.next_task
        )
        self._lanes.add(task.lane)
        self.call_marker[LANE], began = task.lane, time.perf_counter()
        self.call_marker[TASK_EDGES] += 1
        try:
            outputs, position, skip, cached, room = self.job.perform(task, frames, resources)
            check_sizes(outputs)
            outputs = detached(outputs, writer)
            pieces = writer.pieces() if writer else []
        except ProtocolError as error:
            return messages.JobFailed(self.ready.job, str(error)), []
        except Exception:
            reason = f"A worker on {self.ready.host} failed:\n{traceback.format_exc()}"
            return messages.JobFailed(self.ready.job, reason), []
        seconds = time.perf_counter() - began
        began, warned = time.time() - seconds, self._warnings.collect()
        timing = Timing(self._label, began, seconds, resources.seconds, warned).to_bytes()
        slot_bytes = writer.size if writer else 0
        result = messages.Result(
            task.number, position, skip, slot_bytes, seconds, timing, cached, room
        )
        return result._replace(
            pieces=len(pieces), reads_ahead=resources.reads_ahead
        ), outputs + pieces
