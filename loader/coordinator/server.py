"""The coordinator's process: a socket and a clock around its core."""

import contextlib
import logging
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from feedline.coordinator.core import Coordinator, PeerLost, Received, TimePassed
from feedline.protocol import messages, pieces, system
from feedline.protocol.addresses import Endpoint
from feedline.protocol.messages import NO_SLOT, Frame
from feedline.protocol.sockets import Hub

_log = logging.getLogger("feedline")
_TICK_SECONDS = 0.1
# ZeroMQ says that a peer has gone but not which, and needs a moment before sending to it fails.
_PROBE_TICKS = 3


def _is_large(message: messages.Message) -> bool:
    """Whether passing it on takes so long that no answer should wait for the next one too."""
    return type(message) is messages.Result and message.pieces > 1


class Server:
    """Turns messages, disconnections and time into events for the core, and sends its answers."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        system.keep_freed_memory()  # samples pass through here, in buffers that ZeroMQ allocates
        self._hub = Hub(endpoints)
        self.endpoints = self._hub.endpoints
        self._core = Coordinator()
        self.report = self._core.report
        self._interruption: BaseException | None = None

    @property
    def loader_pids(self) -> set[int]:
        loaders = (loader for job in self._core.jobs.values() for loader in job.loaders.values())
        return {loader.opening.pid for loader in loaders if loader.opening}

    def run(self, each_tick: Callable[[], None] = lambda: None) -> NoReturn:
        probes, next_tick = 0, time.monotonic()
        sys.unraisablehook = partial(self._note_interruption, sys.unraisablehook)
        while not self._interruption:
            received, someone_left = self._hub.receive(_TICK_SECONDS)
            # No answer waits for a message that has yet to come. But the further behind the
            # coordinator is, the more answers share a frame.
            more_follow = False
            if received:
                more_follow = bool(self._hub.unread) and not _is_large(received[1])
                self._receive(Received(*received), more_follow)
            if someone_left:
                probes = _PROBE_TICKS
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                # Time is counted in ticks, so that a suspended process doesn't time its peers out.
                self._handle(TimePassed(_TICK_SECONDS), more_follow)
                each_tick()
                if probes:
                    probes -= 1
                    for peer in self._core.peers:
                        self._hub.post(peer, messages.Probe())
            if not more_follow:
                self._flush()
        raise self._interruption

    def _note_interruption(self, usual_hook: Callable[[Any], object], unraisable: Any) -> None:
        """pyzmq runs signal handlers while it frees a frame, and no exception can leave there."""
        if isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            self._interruption = unraisable.exc_value
        else:
            usual_hook(unraisable)

    def _receive(self, event: Received, more_follow: bool) -> None:
        try:
            self._handle(event, more_follow)
        except Exception as error:  # one peer's nonsense must not end everyone's jobs
            _log.exception("Dropped a peer, whose %s made no sense.", type(event.message).__name__)
            self._hub.post(event.peer, messages.Refused(f"The coordinator failed: {error!r}"))
            self._handle(PeerLost(event.peer))

    def _flush(self) -> None:
        while gone := self._hub.flush():
            for peer in gone:
                self._handle(PeerLost(peer))

    def _handle(self, event: Received | PeerLost | TimePassed, more_follow: bool = False) -> None:
        for peer, message, frames in self._core.handle(event, more_follow):
            if type(message) is messages.Part and message.pieces:
                message, frames = self._landed(peer, message, frames)
            self._hub.post(peer, message, frames)

    def _landed(
        self, peer: bytes, part: messages.Part, frames: Sequence[Frame]
    ) -> tuple[messages.Part, Sequence[Frame]]:
        """The part without its pieces, if they can be written to the client's slot from here."""
        own, contents = pieces.split_off(frames, part.pieces)
        arena = next(
            job.clients[peer].arena for job in self._core.jobs.values() if peer in job.clients
        )
        if part.slot != NO_SLOT and pieces.land(arena, part.slot, contents):
            return part._replace(pieces=0), own
        return part, frames

    def close(self) -> None:
        self._hub.close()
        for endpoint in self.endpoints:
            if endpoint.path:
                endpoint.path.unlink(missing_ok=True)


def serve_one_loader(folder: str, *endpoints: Endpoint) -> None:
    """Run an embedded coordinator. It removes its folder, which a killed trainer can't."""
    try:
        with contextlib.closing(Server([Endpoint(*endpoint) for endpoint in endpoints])) as server:
            server.run()
    except SystemExit:
        shutil.rmtree(folder, ignore_errors=True)
        raise
