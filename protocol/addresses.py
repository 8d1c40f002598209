"""Addresses of coordinators, and the checks and key files that keep strangers from them."""

import contextlib
import errno
import hashlib
import json
import os
import re
import socket
import stat
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import zmq

from feedline.protocol.errors import ServiceError

_KEY_FORMAT, _LONGEST_KEY_FILE = 1, 4096
LOCAL = "local"
LONGEST_PATH = 103
_IPC = "ipc://"
_TCP = re.compile(r"tcp://(\[[0-9A-Fa-f:.]+\]|[\w.*-]+):(\d{1,5})")
CONNECT_SECONDS = 2
_SHARED = "share-"
_LONGEST_SHARED_PATH = "feedline-4294967295-99/share-0123456789abcdef"


class Key(NamedTuple):
    """Two CURVE key pairs, in Z85: the coordinator's, and the one that all its peers share."""

    server_secret: bytes
    server_public: bytes
    peer_secret: bytes
    peer_public: bytes


def write_key(path: str | Path) -> None:
    secrets = {name: zmq.curve_keypair()[1].decode() for name in ("server", "peer")}
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise ServiceError(
            f"Can't write the key {path}: {error.strerror}. Choose another path."
        ) from None
    with open(descriptor, "w") as file:
        print(json.dumps({"format": _KEY_FORMAT, **secrets}), file=file)


def read_key(path: str | Path) -> Key:
    remedy = "Make one with `feedline keygen FILE`, and copy it to every machine."
    try:
        with open(path, "rb") as file:
            content = json.loads(file.read(_LONGEST_KEY_FILE))
            mode = os.fstat(file.fileno()).st_mode
        if content["format"] != _KEY_FORMAT:
            raise ServiceError(f"The key {path} is from a later release. Upgrade Feedline.")
        server, peer = content["server"].encode(), content["peer"].encode()
        key = Key(server, zmq.curve_public(server), peer, zmq.curve_public(peer))
    except OSError as error:
        raise ServiceError(f"Can't read the key {path}: {error.strerror}. {remedy}") from None
    except (ValueError, KeyError, TypeError, AttributeError, zmq.ZMQError):
        raise ServiceError(f"{path} is not a Feedline key. {remedy}") from None
    # The group may, since that is how Kubernetes gives a secret to a container's user.
    if mode & (stat.S_IROTH | stat.S_IWOTH):
        raise ServiceError(
            f"Every user can read or write the key {path}, and it equals a login. Run `chmod 600 "
            f"{path}`, or make a new key if someone may have copied it."
        )
    return key


class Endpoint(NamedTuple):
    """ZeroMQ's name for a socket, and for TCP the path of its key file."""

    url: str
    key: str | None = None

    def __str__(self) -> str:
        return self.url

    @property
    def path(self) -> Path | None:
        return Path(self.url.removeprefix(_IPC)) if self.url.startswith(_IPC) else None

    @property
    def host_and_port(self) -> tuple[str, int]:
        host, _, port = self.url.removeprefix("tcp://").rpartition(":")
        return host.strip("[]"), int(port)


def resolve(address: str, key: str | os.PathLike[str] | None = None) -> Endpoint:
    """The endpoint for what a user wrote."""
    if address == LOCAL:
        return endpoint_at(Path(tempfile.gettempdir(), f"feedline-{os.getuid()}", "service"))
    if address.startswith(_IPC) and address != _IPC:
        return endpoint_at(Path(address.removeprefix(_IPC)).expanduser().absolute())
    if not (match := _TCP.fullmatch(address)) or int(match[2]) > 65535:
        raise ServiceError(
            f'{address!r} is not the address of a service. Use "{LOCAL}", {_IPC}PATH or '
            "tcp://HOST:PORT, as `feedline serve` prints it."
        )
    if not (key := key or os.environ.get("FEEDLINE_KEY")):
        raise ServiceError(
            f"{address} needs a key, since access to a service equals a login. Make one with "
            "`feedline keygen FILE`, and give it to every side as --key, key= or FEEDLINE_KEY."
        )
    path = Path(key).expanduser().absolute()
    read_key(path)
    return Endpoint(address, str(path))


def shared_endpoint(name: str) -> Endpoint:
    """Where this user's loaders with this `share` name meet."""
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return endpoint_at(private_folder() / f"{_SHARED}{digest}")


def private_folder(parent: str | None = None) -> Path:
    """A folder that this user's processes share, and nobody else can enter.

    It lies in `parent`, or else among the temporary files.
    """
    first = Path(parent, f"feedline-{os.getuid()}") if parent else _user_folder()
    # Another user may have made a folder with this user's name for it.
    for number in count():
        folder = Path(f"{first}{f'-{number}' if number else ''}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
            if not _is_private(folder):
                folder.rmdir()
                raise PermissionError(errno.EPERM, "its file system keeps nothing private", first)
        if _is_private(folder):
            break
    return folder


def shared_endpoints() -> list[Endpoint]:
    """Those of this user's shared jobs on this host."""
    first = _user_folder()
    sockets = sorted(first.parent.glob(f"{first.name}*/{_SHARED}*"))
    endpoints = [endpoint_at(p) for p in sockets if _is_private(p.parent) and p.is_socket()]
    return list(filter(is_listening, endpoints))


def temporary_folder(inner: str) -> Path:
    """The user's, unless a socket's path would be too long at `inner` within it."""
    usual = Path(tempfile.gettempdir())
    return usual if len(bytes(usual / inner)) <= LONGEST_PATH else Path("/tmp")


def _user_folder() -> Path:
    return temporary_folder(_LONGEST_SHARED_PATH) / f"feedline-{os.getuid()}"


def _is_private(folder: Path) -> bool:
    details = folder.lstat()
    return details.st_uid == os.getuid() and not stat.S_IMODE(details.st_mode) & 0o077


def endpoint_at(path: Path) -> Endpoint:
    if len(bytes(path)) > LONGEST_PATH:
        raise ServiceError(
            f"The socket path {path} is longer than {LONGEST_PATH} bytes. Choose a shorter one, as "
            f"{_IPC}PATH."
        )
    return Endpoint(f"{_IPC}{path}")


def is_ipv6_only(host: str) -> bool:
    """ZeroMQ tries one family of addresses, and IPv4 is the one for a host that has both."""
    try:
        return all(family == socket.AF_INET6 for family, *_ in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):  # the name isn't known yet, or is none
        return False


def is_listening(endpoint: Endpoint) -> bool:
    """Whether something takes a connection and keeps it, even if it is frozen."""
    try:
        with _connection(endpoint) as probe, contextlib.suppress(TimeoutError):
            # ZeroMQ speaks first. A forwarder with nothing behind it accepts, and then closes.
            return bool(probe.recv(1))
    except BlockingIOError:  # a local socket's backlog is full
        return True
    except (OSError, UnicodeError):
        return False
    return True


@contextlib.contextmanager
def _connection(endpoint: Endpoint) -> Iterator[socket.socket]:
    if endpoint.path is None:
        with socket.create_connection(endpoint.host_and_port, CONNECT_SECONDS) as connection:
            yield connection
        return
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(CONNECT_SECONDS)
        connection.connect(str(endpoint.path))
        yield connection


def require_private(endpoint: Endpoint) -> None:
    """Whoever reaches a local socket, or puts another in its place, can run code as this user."""
    if endpoint.path and not _is_private(endpoint.path.parent):
        raise ServiceError(
            f"Other users can enter {endpoint.path.parent}, and access to a service equals a "
            "login. Keep the socket in a folder of your own with mode 700."
        )


def require_listening(endpoint: Endpoint) -> None:
    if not is_listening(endpoint):
        raise ServiceError(
            f"No Feedline service is running at {endpoint}. Start one with `feedline serve`, and "
            "use the address that it prints."
        )
    require_private(endpoint)


def prepare(endpoint: Endpoint) -> None:
    """Make a local socket's folder if there is none, and check that it is private."""
    try:
        if endpoint.path:
            endpoint.path.parent.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ServiceError(f"Can't make a folder for the socket {endpoint}: {error}") from None
    require_private(endpoint)


def claim(endpoint: Endpoint) -> None:
    """Check that a coordinator may bind here. ZeroMQ would take over a path, whatever it is."""
    prepare(endpoint)
    if endpoint.path is None:
        return
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        # EAGAIN is a full backlog, as of a frozen service.
        is_taken = probe.connect_ex(str(endpoint.path)) in (0, errno.EAGAIN)
    if is_taken:
        raise ServiceError(f"A service is running at {endpoint} already. Use it, or stop it first.")
    if endpoint.path.exists() and not endpoint.path.is_socket():
        raise ServiceError(f"{endpoint.path} exists and is not a socket. Choose another path.")
