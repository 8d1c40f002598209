"""The coordinator's process: a socket and a clock around its core."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from feedline.coordinator.state import Coordinator, PeerLost, Received, TimePassed
from feedline.protocol import addresses, messages
from feedline.protocol.sockets import Hub

_TICK_SECONDS = 0.1
# ZeroMQ says that a peer has gone but not which, and needs a moment before sending to it fails.
_PROBE_TICKS = 3


class Server:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._hub = Hub(endpoint)
        self._core = Coordinator()

    def run(self, each_tick: Callable[[], None] = lambda: None) -> NoReturn:
        probes, next_tick = 0, time.monotonic()
        while True:
            received, someone_left = self._hub.receive(_TICK_SECONDS)
            if received:
                self._handle(Received(*received))
            if someone_left:
                probes = _PROBE_TICKS
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                # Ticks are counted, so that time spent suspended doesn't run out anyone's patience.
                self._handle(TimePassed(_TICK_SECONDS))
                each_tick()
                if probes:
                    probes -= 1
                    self._probe()

    def _probe(self) -> None:
        for peer in self._core.peers:
            if not self._hub.send(peer, messages.Probe()):
                self._handle(PeerLost(peer))

    def _handle(self, event: Received | PeerLost | TimePassed) -> None:
        outbox = deque(self._core.handle(event))
        while outbox:
            send = outbox.popleft()
            if not self._hub.send(*send):
                outbox += self._core.handle(PeerLost(send.peer))

    def close(self) -> None:
        self._hub.close()
        addresses.path_of(self._endpoint).unlink(missing_ok=True)


def serve_one_loader(endpoint: str) -> None:
    """Run an embedded coordinator. It removes its folder, which a killed trainer can't."""
    try:
        with contextlib.closing(Server(endpoint)) as server:
            server.run()
    except SystemExit:
        addresses.path_of(endpoint).parent.rmdir()
        raise
