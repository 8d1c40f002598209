"""The two ends of a connection: the coordinator's hub, and the link that each peer has to it."""

import contextlib
import hmac
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import zmq
from zmq.utils import z85

from feedline.protocol import addresses, messages
from feedline.protocol.addresses import Endpoint, read_key
from feedline.protocol.errors import ProtocolError, ServiceError
from feedline.protocol.messages import Frame, Message
from feedline.protocol.pieces import LONGEST_FRAME, check_size

# Plain ints, because pyzmq's flag enums cost microseconds to combine.
_MORE, _HAS_MORE, _READABLE = int(zmq.SNDMORE), int(zmq.RCVMORE), int(zmq.POLLIN)
# The kernel watches TCP peers. ZeroMQ's own heartbeats would queue behind long frames.
_SILENT_PEER_SECONDS = 8
_ANSWER_SECONDS = 5
_HANDSHAKE_TRIES = 5
_CIPHER_THREADS = 8
# A message's frames are copied into it if they are this small, and neighbours share a frame. Each
# frame costs two calls, an encryption and often a system call.
_SMALL_FRAMES_BYTES = 8 << 10
_MOST_MEMBERS, _FULL_FRAME_BYTES = 256, 1 << 20
# The hub reads at most so many before its answers to them leave.
_MOST_AT_ONCE = 256
# Without pyzmq's wrapper, which is for other kinds of socket and costs as much as the call.
_send_frame: Any = zmq.backend.Socket.send


class LinkLost(Exception):
    """The coordinator is gone, with all that it knew. Start again on a new link."""


# An encoded message, and those of its frames that are too large to travel within it.
_Encoded = tuple[bytes, Sequence[Frame]]


def _packed(queue: Sequence[_Encoded]) -> Iterator[Sequence[Frame]]:
    """The same order in as few of ZeroMQ's messages as may be. Large frames end one."""
    members: list[bytes] = []
    size = 0
    for member, frames in queue:
        size += len(member)
        if members and (size > _FULL_FRAME_BYTES or len(members) == _MOST_MEMBERS):
            yield [messages.joined(members)]
            members, size = [], len(member)
        members.append(member)
        if frames:
            yield [messages.joined(members), *frames]
            members, size = [], 0
    if members:
        yield [messages.joined(members)]


class _Socket:
    """A ZeroMQ socket that also reports disconnections. The base of `Link` and `Hub`."""

    def __init__(self, kind: int, threads: int = 1) -> None:
        # Its own context, since one that came through a fork silently sends nothing.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(threads)
        # Only `_poll` waits. On any socket of this context, a call that would block raises Again.
        self._context.sndtimeo = self._context.rcvtimeo = 0
        self._socket = self._context.socket(kind)
        # Credit bounds what is in flight; at a high-water mark ZeroMQ would drop or block.
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.linger = 0
        self._socket.maxmsgsize = LONGEST_FRAME + 1024
        self._socket.tcp_keepalive = self._socket.tcp_keepalive_intvl = 1
        self._socket.tcp_keepalive_idle = self._socket.tcp_keepalive_cnt = _SILENT_PEER_SECONDS // 2
        self._socket.tcp_maxrt = _SILENT_PEER_SECONDS * 1000
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._monitor = self._socket.get_monitor_socket(events)
        self._watched = [(self._socket, _READABLE), (self._monitor, _READABLE)]
        self._encode = messages.member_encoder()
        self.was_admitted = False

    def _encoded(self, message: Message, frames: Sequence[Frame]) -> _Encoded:
        if frames and sum(map(len, frames)) <= _SMALL_FRAMES_BYTES:
            return self._encode(message, [*map(bytes, frames)]), ()
        return self._encode(message, ()), frames

    def _send(self, frames: Sequence[Frame]) -> None:
        for frame in frames[:-1]:
            _send_frame(self._socket, frame, _MORE, False)
        _send_frame(self._socket, frames[-1], 0, False)

    def _poll(self, seconds: float) -> list[Any]:
        return [ready for ready, _ in zmq.zmq_poll(self._watched, int(seconds * 1000))]

    def _receive(self) -> list[tuple[Message, list[Frame]]]:
        """The messages in the next frame. The frames that follow it belong to the last."""
        # As bytes, since a Ctrl-C that arrives while pyzmq frees one of its frames is lost.
        head = self._socket.recv()
        frames: list[Frame] = []
        has_more = self._socket.get(_HAS_MORE)
        while has_more:
            frames.append(last := self._socket.recv(0, False))
            has_more = last.more
        received = messages.decode(head)
        received[-1][1].extend(frames)
        return received

    def _has_lost_peer(self, ready: list[Any]) -> bool:
        if self._monitor not in ready:
            return False
        # pyzmq's own parser would import asyncio, which slows every process's start.
        event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
        lost = event == zmq.EVENT_DISCONNECTED
        self.was_admitted |= not lost
        return lost

    def close(self, flush_seconds: float = 0) -> None:
        if not self._context.closed:
            # Behind a full queue of events the I/O thread waits, holding the monitor's lock.
            with contextlib.suppress(zmq.Again):
                while True:
                    self._monitor.recv()
            # It would also block for ever on an event for a monitor that has closed.
            self._socket.disable_monitor()
            self._context.destroy(linger=int(flush_seconds * 1000))


class Link(_Socket):
    """The connection of a client, pool or worker to the coordinator.

    Messages wait in it until the coordinator is there.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        key = None if endpoint.path else read_key(endpoint.key or "")
        super().__init__(zmq.DEALER)
        self._unread: deque[tuple[Message, list[Frame]]] = deque()
        if key:
            self._socket.ipv6 = addresses.is_ipv6_only(endpoint.host_and_port[0])
            self._socket.curve_serverkey = key.server_public
            self._socket.curve_publickey = key.peer_public
            self._socket.curve_secretkey = key.peer_secret
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = 5, 500 if key else 25
        self._socket.connect_timeout = 2000
        self._socket.connect(endpoint.url)

    def send(self, message: Message, frames: Sequence[Frame] = ()) -> None:
        """If the link is lost the message is too, and `receive` says so."""
        check_sizes(frames)
        try:
            for packed in _packed([self._encoded(message, frames)]):
                self._send(packed)
        except zmq.Again:  # after a refused handshake ZeroMQ has no queue, and never reconnects
            pass

    def receive(self, seconds: float) -> tuple[Message, list[Frame]] | None:
        """A message, or None after `seconds` or sooner."""
        lost = False
        if not self._unread:
            ready = self._poll(seconds)
            lost = self._has_lost_peer(ready)
            if self._socket in ready:
                self._unread += self._receive()
        received = self._unread.popleft() if self._unread else None
        if received and isinstance(received[0], messages.Refused):
            raise ProtocolError(received[0].reason)
        if lost:
            self._unread.clear()
            raise LinkLost
        return received


def check_sizes(frames: Sequence[Frame]) -> None:
    if frames:
        check_size(max(map(len, frames)))


def ask(endpoint: Endpoint, question: Message) -> Message:
    """One message to a running coordinator, and its answer."""
    addresses.require_listening(endpoint)
    deadline = time.monotonic() + _ANSWER_SECONDS
    for _ in range(_HANDSHAKE_TRIES):
        with contextlib.closing(Link(endpoint)) as link, contextlib.suppress(LinkLost):
            link.send(question)
            while time.monotonic() < deadline:
                if answer := link.receive(0.25):
                    return answer[0]
            raise ServiceError(
                f"What listens at {endpoint} doesn't answer. Is it `feedline serve`?"
            )
    addresses.require_listening(endpoint)  # it may have ended meanwhile
    raise refusal(endpoint)


def fetch_report(endpoint: Endpoint) -> dict[str, Any]:
    answer = ask(endpoint, messages.AskStatus())
    assert isinstance(answer, messages.Status)
    return answer.report


def refusal(endpoint: Endpoint) -> ServiceError:
    return ServiceError(
        f"The service at {endpoint} ends the connection at once, so the key {endpoint.key} is "
        "probably not its key. Use a copy of the file that `feedline serve` was given."
    )


def _interface(host: str) -> tuple[str, bool]:
    """The host as `bind` takes it, which is never by name, and whether that needs IPv6."""
    if host == "*":
        return host, socket.has_dualstack_ipv6()
    if addresses.is_ipv6_only(host):
        return f"[{socket.getaddrinfo(host, None)[0][4][0]}]", True
    return socket.gethostbyname(host), False


class Hub(_Socket):
    """The coordinator's socket, to which all clients, pools and workers connect."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        # Each connection is encrypted in one thread. With several threads, a large transfer delays
        # fewer of the other connections.
        is_local = all(endpoint.path for endpoint in endpoints)
        super().__init__(zmq.ROUTER, 1 if is_local else _CIPHER_THREADS)
        self._socket.router_mandatory = True
        self.unread: deque[tuple[bytes, Message, list[Frame]]] = deque()
        self._posted: defaultdict[bytes, list[_Encoded]] = defaultdict(list)
        self._gate: zmq.Socket[bytes] | None = None
        # As bound, with a port of 0 filled in.
        self.endpoints: list[Endpoint] = []
        try:
            # Each `bind` takes the options as they are then, so the local sockets come first.
            for endpoint in sorted(endpoints, key=lambda endpoint: endpoint.path is None):
                self.endpoints.append(self._bind(endpoint))
        except BaseException:
            self.close()
            raise

    def _bind(self, endpoint: Endpoint) -> Endpoint:
        try:
            if endpoint.path:
                self._socket.bind(endpoint.url)
                return endpoint
            self._require_key(endpoint)
            host, port = endpoint.host_and_port
            interface, self._socket.ipv6 = _interface(host)
            self._socket.bind(f"tcp://{interface}:{port or '*'}")
        except (zmq.ZMQError, OSError) as error:
            raise ServiceError(
                f"Can't listen at {endpoint}: {error}. Choose another address."
            ) from None
        bound_port = self._socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        return endpoint._replace(url=f"{endpoint.url.rpartition(':')[0]}:{bound_port}")

    def _require_key(self, endpoint: Endpoint) -> None:
        key = read_key(endpoint.key or "")
        self._admitted_key = z85.decode(key.peer_public)
        if self._gate is None:
            self._gate = self._context.socket(zmq.REP)
            self._gate.bind("inproc://zeromq.zap.01")
            self._watched.append((self._gate, _READABLE))
        self._socket.curve_secretkey, self._socket.curve_server = key.server_secret, True
        # Without both of these, CURVE admits anyone if the gate is missing.
        self._socket.zap_domain, self._socket.zap_enforce_domain = b"feedline", 1

    def _answer_gate(self, gate: "zmq.Socket[bytes]") -> None:
        version, request, _, _, _, mechanism, *credentials = gate.recv_multipart()
        admits = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], self._admitted_key)
        gate.send_multipart([version, request, b"200" if admits else b"400", b"", b"", b""])

    def post(self, peer: bytes, message: Message, frames: Sequence[Frame] = ()) -> None:
        """The message leaves at the next `flush`, with all others for that peer."""
        self._posted[peer].append(self._encoded(message, frames))

    def flush(self) -> list[bytes]:
        """Send what was posted. Returns the peers that turned out to have gone."""
        posted, self._posted, gone = self._posted, defaultdict(list), []
        for peer, queue in posted.items():
            try:
                for packed in _packed(queue):
                    _send_frame(self._socket, peer, _MORE)
                    self._send(packed)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                    raise
                gone.append(peer)
        return gone

    def receive(self, seconds: float) -> tuple[tuple[bytes, Message, list[Frame]] | None, bool]:
        """A peer with its message and frames, or None; and whether some peer has gone.

        Messages that were waiting with it stay in `unread`, for the next calls.
        """
        lost = False
        if not self.unread:
            ready = self._poll(seconds)
            if self._gate is not None and self._gate in ready:
                with contextlib.suppress(zmq.Again):
                    self._answer_gate(self._gate)
            if self._socket in ready:
                self._read_waiting()
            lost = self._has_lost_peer(ready)
        return self.unread.popleft() if self.unread else None, lost

    def _read_waiting(self) -> None:
        for _ in range(_MOST_AT_ONCE):
            try:
                peer = self._socket.recv()
            except zmq.Again:
                return
            try:
                for message, frames in self._receive():
                    self.unread.append((peer, message, frames))
            except ProtocolError as error:
                self.post(peer, messages.Refused(str(error)))
