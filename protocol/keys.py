"""Key files. One file serves a whole service: whoever has it may run code on its workers."""

import json
import os
import stat
from pathlib import Path
from typing import NamedTuple

import zmq

from feedline.protocol.errors import ServiceError

FORMAT = 1
_LONGEST_FILE = 4096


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
        print(json.dumps({"format": FORMAT, **secrets}), file=file)


def read_key(path: str | Path) -> Key:
    remedy = "Make one with `feedline keygen FILE`, and copy it to every machine."
    try:
        with open(path, "rb") as file:
            content = json.loads(file.read(_LONGEST_FILE))
            mode = os.fstat(file.fileno()).st_mode
        if content["format"] != FORMAT:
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
