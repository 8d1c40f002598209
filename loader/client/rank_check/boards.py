"""Where ranks leave notes for each other. No call waits for another rank."""

import atexit
import contextlib
import datetime
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from feedline import launchers
from feedline.fingerprint.digests import digest
from feedline.protocol import addresses
from feedline.service.shared import launcher_run

_CONNECT_SECONDS = 10
_PREFIX = "rank-"
# For each key that several processes write, which of them this is.
_seats: dict[tuple[int, str], int] = {}


class Board(ABC):
    """Its methods raise OSError or RuntimeError once it can't be reached."""

    # Whether the other ranks run now, so that their notes are worth a short wait.
    is_live = True
    # The ranks' notes are apart from those of other groups and runs.
    scope = ""

    @abstractmethod
    def put(self, key: str, note: bytes) -> None: ...

    @abstractmethod
    def get(self, key: str) -> list[bytes]:
        """The note of each process that writes this key, or none until all have."""


def board_for(rank: int, world_size: int, group: Any) -> Board | None:
    """The board of whatever has numbered these ranks, if anything has."""
    if distributed := launchers.running_distributed():
        members = distributed.get_process_group_ranks(group or distributed.group.WORLD)
        return _TorchStore(_group_store, digest(repr(members)), max(len(members) // world_size, 1))
    if (jax := launchers.running_jax()) and jax.process_count() == world_size:
        return _JaxStore()
    numbered = str(rank), str(world_size)
    if (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")) == numbered:
        return _TorchStore(_agent_store) if _agent_store() else _HostFiles()
    tasks = launchers.launchers_tasks()
    if tasks and (os.environ[tasks.number], os.environ[tasks.total]) == numbered:
        return _HostFiles()
    return None


class _TorchStore(Board):
    """With tensor parallelism, `copies` processes have each of the loader's ranks."""

    def __init__(self, find_store: Callable[[], Any], scope: str = "", copies: int = 1) -> None:
        # The store isn't kept, so that it ends with the process group.
        self._find_store, self.scope, self.copies = find_store, scope, copies

    def _store(self) -> Any:
        if not (store := self._find_store()):
            raise ConnectionError
        return store

    def _key(self, key: str, seat: int | str) -> str:
        # torchrun's store outlives the processes that it restarts.
        return f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{key}/{seat}"

    def put(self, key: str, note: bytes) -> None:
        if self.copies > 1 and (os.getpid(), key) not in _seats:
            _seats[os.getpid(), key] = self._store().add(self._key(key, "seats"), 1) - 1
        self._store().set(self._key(key, _seats.get((os.getpid(), key), 0)), note)

    def get(self, key: str) -> list[bytes]:
        store, keys = self._store(), [self._key(key, seat) for seat in range(self.copies)]
        return list(map(store.get, keys)) if store.check(keys) else []


def _group_store() -> Any:
    distributed = launchers.running_distributed()
    return distributed and distributed.distributed_c10d._get_default_store()


def _agent_store() -> Any:
    """torchrun's own, which is there without a process group."""
    is_served, run = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True", launcher_run()
    return _connected(run, os.getpid()) if is_served and run else None


@functools.cache
def _connected(run: str, pid: int) -> Any:
    """Each process needs a connection of its own."""
    try:
        from torch.distributed import TCPStore

        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return TCPStore(*address, timeout=datetime.timedelta(seconds=_CONNECT_SECONDS))
    except (ImportError, KeyError, RuntimeError):
        return None


class _JaxStore(Board):
    def _client(self) -> Any:
        state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
        if not hasattr(client := getattr(state, "client", None), "key_value_try_get_bytes"):
            raise ConnectionError
        return client

    def put(self, key: str, note: bytes) -> None:
        self._client().key_value_set_bytes(f"feedline/{key}", note, allow_overwrite=True)

    def get(self, key: str) -> list[bytes]:
        client = self._client()
        try:
            return [client.key_value_try_get_bytes(f"feedline/{key}")]
        except RuntimeError:  # there is no such key yet
            return []


class _HostFiles(Board):
    """Files in the user's private folder, for the ranks on this host.

    A note counts only while its writer lives, so one of an earlier run never does.
    """

    def __init__(self) -> None:
        run = launcher_run() + os.environ.get("PMIX_NAMESPACE", "")
        self.is_live = bool(run)
        self.scope = digest(run or repr((os.getppid(), sys.argv)))

    def _path(self, key: str) -> Path:
        socket = addresses.shared_endpoint("").path
        assert socket
        return socket.with_name(f"{_PREFIX}{digest(key)}")

    def put(self, key: str, note: bytes) -> None:
        path = self._path(key)
        _keep_tidy(path.parent, os.getpid())
        draft = path.with_name(f"{os.getpid()}-{path.name}")
        draft.write_bytes(b"%s\n%s" % (_writer(os.getpid()), note))
        draft.replace(path)

    def get(self, key: str) -> list[bytes]:
        return [found[1]] if (found := _read(self._path(key))) else []


def _writer(pid: int) -> bytes:
    return f"{pid} {psutil.Process(pid).create_time():.0f}".encode()


def _read(path: Path) -> tuple[int, bytes] | None:
    """The writer and its note, unless that process has ended."""
    with contextlib.suppress(FileNotFoundError, ValueError, psutil.Error):
        writer, _, note = path.read_bytes().partition(b"\n")
        if _writer(pid := int(writer.partition(b" ")[0])) == writer:
            return pid, note
    return None


@functools.cache
def _keep_tidy(folder: Path, pid: int) -> None:
    """Remove this process's notes at its exit, with any that killed ones have left."""

    @atexit.register
    def tidy() -> None:
        with contextlib.suppress(OSError):
            for path in folder.glob(f"{_PREFIX}*") if os.getpid() == pid else ():
                if not (found := _read(path)) or found[0] == pid:
                    path.unlink(missing_ok=True)
