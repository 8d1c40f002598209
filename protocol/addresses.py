"""Addresses of coordinators, and the checks that keep their sockets private."""

import os
import socket
import stat
import tempfile
from pathlib import Path

from feedline.protocol.errors import ServiceError

LOCAL = "local"
_SCHEME = "ipc://"
LONGEST_PATH = 103


def resolve(address: str) -> str:
    """The ZeroMQ endpoint for what a user wrote."""
    if address == LOCAL:
        return endpoint_at(Path(tempfile.gettempdir(), f"feedline-{os.getuid()}", "service"))
    if not address.startswith(_SCHEME) or address == _SCHEME:
        raise ServiceError(
            f'{address!r} is not the address of a service on this machine. Use "{LOCAL}", or the '
            f"{_SCHEME}PATH that `feedline serve` printed."
        )
    return endpoint_at(path_of(address).expanduser().absolute())


def endpoint_at(path: Path) -> str:
    if len(bytes(path)) > LONGEST_PATH:
        raise ServiceError(
            f"The socket path {path} is longer than {LONGEST_PATH} bytes. Choose a shorter one, as "
            f"{_SCHEME}PATH."
        )
    return f"{_SCHEME}{path}"


def path_of(endpoint: str) -> Path:
    return Path(endpoint.removeprefix(_SCHEME))


def is_listening(endpoint: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path_of(endpoint))) == 0


def require_private(endpoint: str) -> None:
    """Whoever reaches the socket, or puts another in its place, can run code as this user."""
    folder = path_of(endpoint).parent
    details = folder.lstat()
    if details.st_uid != os.getuid() or stat.S_IMODE(details.st_mode) & 0o077:
        raise ServiceError(
            f"Other users can enter {folder}, and access to a service equals a login. Keep the "
            "socket in a folder of your own with mode 700."
        )


def require_service(endpoint: str) -> None:
    if not is_listening(endpoint):
        raise ServiceError(
            f"No Feedline service is running at {endpoint}. Start one with `feedline serve`, and "
            "use the address that it prints."
        )
    require_private(endpoint)


def prepare(endpoint: str) -> None:
    """Make the socket's folder if there is none, and check that it is private."""
    folder = path_of(endpoint).parent
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ServiceError(f"Can't make a folder for the socket {endpoint}: {error}") from None
    require_private(endpoint)


def claim(endpoint: str) -> None:
    """Check that a coordinator may bind here. ZeroMQ would take over the path, whatever it is."""
    prepare(endpoint)
    path = path_of(endpoint)
    if is_listening(endpoint):
        raise ServiceError(f"A service is running at {endpoint} already. Use it, or stop it first.")
    if path.exists() and not path.is_socket():
        raise ServiceError(f"{path} exists and is not a socket. Choose another path.")
