"""A job's connection to a service. It has no thread: it acts only when a batch is wanted.

A part that arrives in shared memory holds its slot until the last array in it is freed.
"""

import contextlib
import copy
import logging
import os
import secrets
import socket
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from feedline.errors import ArgumentError, FeedlineError, FeedlineWarning
from feedline.fingerprint import of_pipes
from feedline.protocol import messages
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import NO_SLOT, Frame
from feedline.protocol.payload import aligned_copy, aligned_empty, join
from feedline.protocol.pieces import may_share_memory, split_off
from feedline.protocol.slots import Arena, Bytes, address_of, make_private
from feedline.protocol.sockets import Link, LinkLost, check_sizes
from feedline.protocol.timing import Timing
from feedline.service import Service
from feedline.stream.lane import Lane, LaneOptions, Meter

# A user who holds more slots than this is collecting batches, so further ones are copied to
# ordinary memory.
_MOST_HELD = 16

_log = logging.getLogger("feedline")
_SILENCE_SECONDS = 0.25
# Looking for parts takes a system call, so a fast trainer doesn't do it for every step.
_COLLECT_SECONDS = 0.001
_MOST_LABELS = 200
CLOSED = "This loader is closed. Make a new one, and load its state there."

# The views of slots that this process holds, of all its loaders.
# No callback of a view's weak references may be Python code, in which a Ctrl-C would be lost.
_shared: dict[int, weakref.ref[Bytes]] = {}


def _copy_before_fork() -> None:
    """Give each batch in a slot private memory, before the trainer forks.

    Otherwise the child would see the slot's next batch, and its writes would reach this process.
    """
    for view in _shared.copy().values():
        if (memory := view()) is not None and _shared.pop(id(memory), None) is not None:
            make_private(memory)


os.register_at_fork(before=_copy_before_fork)


def view_holding(address: int) -> Bytes | None:
    """The part in a slot that this address lies in."""
    for view in _shared.copy().values():
        if (memory := view()) is not None and 0 <= address - address_of(memory) < len(memory):
            return memory
    return None


class HeldSlots:
    """Reads results from a job's slots, and collects the slots that workers may use again."""

    def __init__(self) -> None:
        self._arena: Arena | None = None
        try:
            self._arena = Arena.create()
        except OSError as error:
            message = f"Shared memory can't be had ({error}), so batches travel over sockets."
            warnings.warn(message, FeedlineWarning, stacklevel=1)
        self.locator = self._arena.locator if self._arena else ""
        self._held = 0
        self._views: dict[int, weakref.ref[Bytes]] = {}
        # Views die on any thread and at any moment, so each only enters its slot here.
        self._freed: dict[int, object] = {}

    def read(self, slot: int, size: int, pieces: Sequence[Frame] = ()) -> Bytes:
        """`pieces` are the slot's contents, if neither worker nor coordinator could reach it."""
        if pieces and not (self._arena and may_share_memory()):
            self.discard(slot)
            return join(pieces, aligned_empty(size))
        assert self._arena
        memory = self._arena.view(slot, size)
        if pieces:
            join(pieces, memory)
        _shared[id(memory)] = weakref.ref(memory, partial(_shared.pop, id(memory)))
        self._views[slot] = weakref.ref(memory, partial(self._freed.setdefault, slot))
        self._held += 1
        return memory if self._held - len(self._freed) <= _MOST_HELD else aligned_copy(memory)

    def discard(self, slot: int) -> None:
        if slot != NO_SLOT:
            self._held += 1
            self._freed[slot] = None

    def clear(self, slots: Sequence[int]) -> None:
        for slot in slots:
            if self._arena:
                self._arena.clear(slot)
            self.discard(slot)

    def collect_freed(self) -> tuple[int, ...]:
        # One at a time, since another thread may add a slot meanwhile.
        latest_first = [self._freed.popitem()[0] for _ in range(len(self._freed))]
        self._held -= len(latest_first)
        return tuple(reversed(latest_first))


class Session:
    """The executor that has workers do the tasks. After a fault it reconnects and asks again."""

    def __init__(self, opening: messages.OpenJob, codec: Codec, service: Service) -> None:
        self.codec = codec
        self.meter = Meter()
        self.results_taken = 0
        self.has_sequencer = False
        self.lanes: dict[int, _RemoteLane] = {}
        self._labels = opening.graph
        self._opening = opening._replace(
            graph=opening.graph[:_MOST_LABELS],
            client=secrets.randbits(63),
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        self.service = service
        self._numbers = count()
        self._failure: FeedlineError | None = None
        self._warned: set[str] = set()
        # `close` may come from another thread, and a ZeroMQ socket bears only one at a time.
        self._lock = threading.RLock()
        self._is_closed = False
        self._collected_at = 0.0
        self._connect()

    @property
    def is_shared(self) -> bool:
        return bool(self._opening.share)

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, FeedlineWarning, stacklevel=1)

    def _connect(self) -> None:
        # A new arena too: workers that the last coordinator knew may still write to the old one.
        self._endpoint = self.service.endpoint
        self.link, self.slots = Link(self._endpoint), HeldSlots()
        self._is_torn, self._has_heard = False, True
        # For each group, the lane that the coordinator knows it to wait for.
        self._awaited: dict[int, int] = {}
        self._introduce()
        for lane in self.lanes.values():
            lane.ask_again()

    def _introduce(self) -> None:
        opening = self._opening._replace(arena=self.slots.locator)
        self.send(opening, () if opening.share else self.service.bundle)
        if self.service.pool_part:
            self.send(self.service.pool_part)

    def scale(self, workers: int) -> None:
        self.service.scale(workers)
        if self.service.pool_part:
            self.send(self.service.pool_part)

    def send(self, message: messages.Message, frames: Sequence[Frame] = ()) -> None:
        self._require_owner()
        # After an interruption, as by Ctrl-C, half a message may be in the link. `wait` mends it.
        with self._lock:
            if not self._is_torn:
                self._is_torn = True
                self.link.send(message, frames)
                self._is_torn = False

    def report_taken(self, lane: messages.Request) -> None:
        self.end_wait(lane)  # the coordinator too takes this for the end of the wait
        self.send(messages.Taken(lane.lane, self.slots.collect_freed()))

    def end_wait(self, lane: messages.Request) -> None:
        if self._awaited.get(lane.group) == lane.lane:
            del self._awaited[lane.group]

    def encoded(self, stage: int, inputs: Any) -> Sequence[Frame]:
        try:
            frames = self.codec.encode(inputs, sends_places=True)
            check_sizes(frames)
            return frames
        except Exception as error:
            label = self._labels[min(stage, len(self._labels) - 1)] if self._labels else "a worker"
            raise FeedlineError(
                f"The elements on their way to {label} can't be sent to another process "
                f"({error}). Make the operation before it yield plain data, or pass workers=0."
            ) from error

    def _require_owner(self) -> None:
        if os.getpid() != self._opening.pid:
            raise ServiceError(
                "This loader was started before this process was forked, and works only in the "
                "parent. Make a new Loader here."
            )

    def open_lane(self, stage: int, options: LaneOptions) -> Lane:
        request = messages.Request(next(self._numbers), stage, 0, 0, 0, b"", *options)
        self.lanes[request.lane] = lane = _RemoteLane(self, request)
        return lane

    def wait(self, awaited: messages.Request, deadline: float | None = None) -> None:
        """Take in one message, or look after the service if none comes."""
        self._require_owner()
        if self._failure:
            raise copy.copy(self._failure)
        if not self._is_closed:  # asked first, so that `close` gets its turn at the lock
            with self._lock:
                if not self._is_closed:
                    began = time.perf_counter()
                    self._wait(awaited)
                    return self.meter.add_wait(time.perf_counter() - began)
        raise FeedlineError(CLOSED)

    def collect(self, at_once: bool = False) -> None:
        if (now := time.perf_counter()) - self._collected_at < _COLLECT_SECONDS and not at_once:
            return
        self._collected_at = now
        self._require_owner()
        with self._lock, self._noting_faults():
            while not self._is_torn and (received := self.link.receive(0)):
                self._take_in(received)

    def _wait(self, awaited: messages.Request) -> None:
        with self._noting_faults():
            if self._is_torn or self._endpoint != self.service.endpoint:
                return self._reconnect()
            self._announce(awaited)
            return self._take_in(self.link.receive(_SILENCE_SECONDS))

    def _reconnect(self) -> None:
        self.link.close()
        self._connect()

    def _announce(self, awaited: messages.Request) -> None:
        is_news = self._awaited.get(awaited.group) != awaited.lane
        if awaited.has_elements and not awaited.to_sequencer and is_news:
            self._awaited[awaited.group] = awaited.lane
            self.send(messages.Waiting(awaited.lane))

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except LinkLost:
            self._is_torn = True
            if not self.link.was_admitted:  # as by a service with another key
                time.sleep(_SILENCE_SECONDS)
                self.service.after_silence(_SILENCE_SECONDS, False)
        except BaseException:
            self._is_torn = True
            raise

    def _take_in(self, received: tuple[messages.Message, list[Frame]] | None) -> None:
        had_heard, self._has_heard = self._has_heard, received is not None
        match received:
            case messages.Part() as part, frames:
                self.service.after_answer()
                lane = self.lanes.get(part.lane)
                if lane and (part.start, part.skip) >= (lane.position, lane.skip):
                    lane.arrived[part.start, part.skip] = part, frames
                elif not lane:
                    self.slots.discard(part.slot)
            case messages.ClearSlots(slots), _:
                self.slots.clear(slots)
            case messages.Notice(text), _:
                _log.warning("%s", text)
            case messages.JobFailed(_, reason), _:
                self._failure = ServiceError(reason)
            case messages.OtherPipe(theirs), _:
                share, ours = self._opening.share, self._opening.fingerprint
                self._failure = ArgumentError(of_pipes.refusal(share, theirs, ours))
            case messages.Bundle() as request, _:
                self.send(request, self.service.bundle)
            case messages.LaneLost(number), _ if number in self.lanes:
                self.lanes[number].is_lost = True
            case messages.Leaving(), _:
                raise LinkLost
            case None:
                self.service.after_silence(_SILENCE_SECONDS, self.link.was_admitted and had_heard)
                # The answer tells a slow task from a frozen coordinator.
                self.send(messages.Probe())

    def close(self) -> None:
        if os.getpid() != self._opening.pid:  # a fork, which must leave its parent's job alone
            self.lanes.clear()
            return
        self._is_closed = True
        with self._lock:
            self.lanes.clear()
            try:
                # Closing the link isn't enough, since a fork of the trainer may hold it open.
                self.send(messages.Leaving())
                self.link.close(_SILENCE_SECONDS)
            finally:
                self._is_torn = True  # so nothing more is sent
                self.service.close()
                self.__dict__.pop("slots", None)


class _RemoteLane(Lane):
    """A lane whose tasks workers do. Parts may arrive in any order, and are taken in order."""

    def __init__(self, session: Session, template: messages.Request) -> None:
        super().__init__()
        self.arrived: dict[tuple[int, int], tuple[messages.Part, list[Frame]]] = {}
        self._session = session
        self._template = template
        # Kept until they are answered, in case the coordinator is replaced.
        self._requests: deque[tuple[messages.Request, Sequence[Frame]]] = deque()

    def _request(self, start: int, spec: bytes, inputs: Any) -> None:
        request = self._template._replace(start=start, stop=self.asked, spec=spec)
        frames = [] if inputs is None else self._session.encoded(request.stage, inputs)
        self._requests.append((request, frames))
        if not self.is_lost:
            self._send(request, frames)

    def _send(self, request: messages.Request, frames: Sequence[Frame]) -> None:
        if request.start <= self.position:
            request = request._replace(start=self.position, skip=self.skip)
        self._session.send(request, frames)

    def ask_again(self) -> None:
        self.arrived.clear()
        self.is_lost = self._template.to_sequencer
        for request, frames in () if self.is_lost else self._requests:
            self._send(request, frames)

    @property
    def has_part(self) -> bool:
        return (self.position, self.skip) in self.arrived

    def poll(self) -> bool:
        if not self.has_part:
            self._session.collect()
        return self.has_part

    def wait(self, deadline: float | None = None) -> None:
        if not self.has_part and not self.is_lost:
            self._session.wait(self._template, deadline)
            self._session.collect(at_once=True)

    def receive(self, timeout: float | None = None) -> Any:
        session, began = self._session, time.perf_counter()
        while not self.has_part:
            if timeout and time.perf_counter() - began > timeout:
                raise TimeoutError
            session.wait(self._template)
        arrived_at = time.perf_counter()
        part, frames = self.arrived.pop((self.position, self.skip))
        self.position, self.skip = part.position, part.next_skip
        self.task_size, self.tasks = part.task_size, part.tasks
        self.request_bytes = part.request_bytes
        if prefetch := self._template.prefetch:
            self.tasks = max(prefetch // self.task_size, 1)
        while self._requests and self.position >= self._requests[0][0].stop:
            self._requests.popleft()
        frames, pieces = split_off(frames, part.pieces)
        has_slot = part.slot != NO_SLOT
        memory = session.slots.read(part.slot, part.slot_bytes, pieces) if has_slot else None
        session.report_taken(self._template)
        outputs, meter = session.codec.decode(frames, memory), session.meter
        meter.add_task(timing := Timing.from_bytes(part.timing))
        for text in timing.warnings:
            session.warn_once(text)
        session.results_taken += 1
        meter.bytes += part.slot_bytes + sum(map(len, frames))
        meter.decoding += time.perf_counter() - arrived_at
        return outputs

    def close(self) -> None:
        if self._session.lanes.pop(self._template.lane, None):
            self._session.end_wait(self._template)
            self._session.send(messages.CloseLane(self._template.lane))
            for part, _ in self.arrived.values():
                self._session.slots.discard(part.slot)
        self.arrived.clear()
        self._requests.clear()
