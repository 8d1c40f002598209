"""The two ends of a connection: the coordinator's hub, and the link that each peer has to it."""

from collections.abc import Sequence
from typing import Any

import zmq

from feedline.protocol import messages
from feedline.protocol.errors import ProtocolError
from feedline.protocol.messages import Frame, Message

# Plain ints, because pyzmq's flag enums cost microseconds to combine.
_MORE, _NO_WAIT = int(zmq.SNDMORE), int(zmq.NOBLOCK)


class LinkLost(Exception):
    """The coordinator is gone, with all that it knew. Start again on a new link."""


class _Socket:
    def __init__(self, kind: int) -> None:
        # Its own context, since one that came through a fork silently sends nothing.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = self._context.socket(kind)
        # Credit bounds what is in flight; at a high-water mark ZeroMQ would drop or block.
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.linger = 0
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._watched = [(self._socket, zmq.POLLIN), (self._monitor, zmq.POLLIN)]

    def _send(self, frames: Sequence[Frame]) -> None:
        send = self._socket.send
        for frame in frames[:-1]:
            send(frame, _MORE, copy=False)
        send(frames[-1], copy=False)

    def _receive(self, seconds: float) -> tuple[list[Any], bool]:
        """The frames of one message or none, and whether a peer has gone."""
        ready = [socket for socket, _ in zmq.zmq_poll(self._watched, int(seconds * 1000))]
        frames = []
        if self._socket in ready:
            frames.append(self._socket.recv(_NO_WAIT, copy=False))
            while frames[-1].more:
                frames.append(self._socket.recv(_NO_WAIT, copy=False))
        if lost := self._monitor in ready:
            self._monitor.recv_multipart()
        return frames, lost

    def close(self, flush_seconds: float = 0) -> None:
        if not self._context.closed:
            # The I/O thread would block for ever on an event for a monitor that has closed.
            self._socket.disable_monitor()
            self._context.destroy(linger=int(flush_seconds * 1000))


class Link(_Socket):
    """Messages wait in it until the coordinator is there."""

    def __init__(self, endpoint: str) -> None:
        super().__init__(zmq.DEALER)
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = 5, 100
        self._socket.connect(endpoint)

    def send(self, message: Message, frames: Sequence[Frame] = ()) -> None:
        self._send([messages.encode(message), *frames])

    def receive(self, seconds: float) -> tuple[Message, list[Frame]] | None:
        frames, lost = self._receive(seconds)
        if lost:
            raise LinkLost
        if not frames:
            return None
        message = messages.decode(frames[0].bytes)
        if isinstance(message, messages.Refused):
            raise ProtocolError(message.reason)
        return message, frames[1:]


class Hub(_Socket):
    def __init__(self, endpoint: str) -> None:
        super().__init__(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.bind(endpoint)

    def send(self, peer: bytes, message: Message, frames: Sequence[Frame] = ()) -> bool:
        """Whether the peer was still there."""
        try:
            self._send([peer, messages.encode(message), *frames])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def receive(self, seconds: float) -> tuple[tuple[bytes, Message, list[Frame]] | None, bool]:
        """A peer with its message and frames, or None; and whether some peer has gone."""
        frames, lost = self._receive(seconds)
        if len(frames) < 2:
            return None, lost
        try:
            return (frames[0].bytes, messages.decode(frames[1].bytes), frames[2:]), lost
        except ProtocolError as error:
            self.send(frames[0].bytes, messages.Refused(str(error)))
            return None, lost
