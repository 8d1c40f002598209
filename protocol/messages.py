"""Every message between clients, the coordinator, pools and workers.

On the wire messages travel in one msgpack array: the version, then for each its name, its fields
and its frames. Frames hold jobs and samples, and are passed on by the coordinator unopened.
"""

import struct
import typing
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgpack

from feedline.protocol.errors import ProtocolError
from feedline.protocol.totals import Totals

VERSION = 5
LONGEST_MESSAGE = 16 << 20
LONGEST_LIST = 1 << 14
NO_SLOT = -1
# The site on a call marker while the worker is in no call.
NOWHERE = 0
# The bit in a site that says that many calls are in flight. The key is then the oldest one's.
OVERLAPPED = 1 << 40
MOST_PROCESSES = 4096
# A sequencer's number among its pool's workers.
SEQUENCER = -1
# How many parts a sequencer makes for a lane ahead of its client.
SEQUENCER_PARTS = 4
# How much of its latest steps a worker keeps, while several clients read the same stream.
KEPT_BYTES = 128 << 20
# A task ends once its outputs reach this size. The limit is lower for stages before the split,
# since the client holds parts of several such stages at once.
STEP_PART_BYTES, ELEMENT_PART_BYTES = 32 << 20, 2 << 20

# A buffer, or ZeroMQ's frame around one.
Frame = Any
# A call that ends its process: its site and key on the call marker, what happens, and the stack.
KnownCrash = tuple[int, int, str, str]


class OpenJob(NamedTuple):
    """Client to coordinator. A job lasts as long as any of its clients is connected.

    Its bundle follows, unless the client starts the workers itself or the job is shared.
    """

    job: str
    graph: tuple[str, ...] = ()
    arena: str = ""
    # A random number, by which a client that connects anew replaces its old connection.
    client: int = 0
    # For a shared job: the user's name for it, and the description of its pipe.
    share: str = ""
    fingerprint: bytes = b""
    # For `feedline status`. The rank is -1 if it is unknown.
    rank: int = -1
    world_size: int = 0
    host: str = ""
    pid: int = 0


class PoolPart(NamedTuple):
    """Client to coordinator: the workers that it adds to a pool which its clients' parts make up.

    With a `ceiling` the pool sizes itself, and all such parts together start with at most so many.
    """

    workers: int
    ceiling: int = 0


class PoolParts(NamedTuple):
    """Coordinator to pool: the sum of the clients' parts, and how many clients gave one."""

    processes: int
    is_auto: bool
    ranks: int


class OtherPipe(NamedTuple):
    """Coordinator to client: the name to be shared belongs to a job with this fingerprint."""

    fingerprint: bytes


class Bundle(NamedTuple):
    """Coordinator to a client of a shared job, which sends it back with the job's bundle."""


class Progress(NamedTuple):
    """Client to coordinator: its epoch, its steps in it, and its totals since it started."""

    epoch: int
    step: int
    totals: Totals


class ClientLeft(NamedTuple):
    """Coordinator to workers, so that they let go of that client's arena."""

    arena: str


class Request(NamedTuple):
    """Client to coordinator: work for the positions from `start` to `stop` in a lane.

    A lane is a sequence of positions whose results the client takes in order. Only workers read
    `spec` and the frames that follow. The first `skip` outputs of `start` aren't wanted.
    """

    lane: int
    stage: int
    start: int
    stop: int
    skip: int
    spec: bytes
    # Lanes with lower numbers are served first.
    priority: int = 0
    # The most positions to keep ready, or 0 to leave that to the coordinator.
    prefetch: int = 0
    # The number of the one worker that may do the lane's work, or -1 for any.
    worker: int = -1
    # True for a stage before the split. A pipe may have thousands, so they share one memory budget.
    has_elements: bool = False
    # How many sources a task may read. Each costs some time, however little is read from it.
    sources: int = 1
    # A client's lanes with the same group share a budget. Groups are served in turn.
    group: int = 0
    # True for a lane of steps that a sequencer makes. Each of its positions is one part.
    to_sequencer: bool = False
    # Unless it is 0, lanes with the same `stream` have the same outputs for the same epoch and
    # step. The lane's position 0 is step `first_step`.
    stream: int = 0
    epoch: int = 0
    first_step: int = 0
    # The positions that a task needs to have all of its concurrent calls in flight.
    fewest: int = 1


class Waiting(NamedTuple):
    """Client to coordinator: it can't go on without this lane's next part."""

    lane: int


class Taken(NamedTuple):
    """Client to coordinator: one more part is out of the lane, and these slots are free."""

    lane: int
    slots: tuple[int, ...]


class ClearSlots(NamedTuple):
    """Coordinator to client: free the memory of these unused slots, and return them in `Taken`."""

    slots: tuple[int, ...]


class CloseLane(NamedTuple):
    """Client to coordinator, and on to the workers that hold unfinished work for the lane."""

    lane: int


class LaneLost(NamedTuple):
    """Coordinator to client: the lane's sequencer has gone. Open a new lane from where you are."""

    lane: int


class Part(NamedTuple):
    """Coordinator to client: the outputs from (`start`, `skip`) to (`position`, `next_skip`)."""

    lane: int
    start: int
    skip: int
    position: int
    next_skip: int
    slot: int
    slot_bytes: int
    # Advice: the positions that make a good task, and how many tasks keep all workers busy.
    task_size: int
    tasks: int
    timing: bytes
    # Advice too: how large a request's frames may be.
    request_bytes: int = ELEMENT_PART_BYTES
    # So many of the last frames are the slot's contents, which the client is to put there.
    pieces: int = 0


class Notice(NamedTuple):
    """Coordinator to client: a line for its log."""

    text: str


class JobFailed(NamedTuple):
    """Supervisor or pool to coordinator, and on to the client."""

    job: str
    reason: str


class PoolReady(NamedTuple):
    """Pool to coordinator, when it connects and when its size changes.

    `pool` is a random number, since containers may share both host name and process id.
    """

    host: str
    pid: int
    processes: int
    pool: int
    # Whether `processes` is only what each job starts with. Such a pool is sent `Demand`.
    is_auto: bool = False


class Demand(NamedTuple):
    """Coordinator to pool: the totals of a job's `Progress`, and its workers in other pools."""

    job: str
    others: int
    totals: Totals


class Scale(NamedTuple):
    """Anyone to coordinator, which answers with `Status`; and on to the pool."""

    processes: int
    host: str
    pid: int


class Leaving(NamedTuple):
    """Worker to coordinator: send no more tasks. Client to coordinator: the job is over.

    From the coordinator it means that the peer has been let go: it may exit, or connect anew.
    """


class StartJob(NamedTuple):
    """Coordinator to pool. The job's bundle follows."""

    job: str


class JobWorks(NamedTuple):
    """Coordinator to pool: a new worker has done a task, so the job's process is sound."""

    job: str


class StopJob(NamedTuple):
    """Coordinator to pool: the job's client has gone, so end the job's process."""

    job: str


class WorkerReady(NamedTuple):
    """Worker to coordinator: it can take the job's tasks.

    A worker that replaces a dead one has the same `pool` and `number`, and a later `at`, which is a
    time by that machine's clock.
    """

    job: str
    host: str
    pid: int
    pool: int
    number: int
    at: int
    # A sequencer is a client of the workers too, and so has an arena.
    arena: str = ""


class WorkerExited(NamedTuple):
    """Supervisor to coordinator. `lane`, `site` and `key` are the worker's call marker."""

    job: str
    host: str
    pid: int
    pool: int
    number: int
    at: int
    reason: str
    lane: int = 0
    site: int = NOWHERE
    key: int = 0
    was_stuck: bool = False
    stack: str = ""


class Task(NamedTuple):
    """Coordinator to worker: a range of a request. The request's frames follow."""

    lane: int
    stage: int
    start: int
    stop: int
    skip: int
    spec: bytes
    arena: str
    slot: int
    fatal: tuple[KnownCrash, ...]
    number: int = 0
    # Once its outputs weigh this much, the worker answers with what it has.
    part_bytes: int = STEP_PART_BYTES
    # Whether another client reads the same stream, so that the worker should keep these steps.
    is_wanted_again: bool = False
    # For a sequencer: whether the client is about to run out of parts. `Waiting` says so later.
    is_urgent: bool = True


class Result(NamedTuple):
    """Worker to coordinator: how far it got in its oldest task. The outputs follow."""

    task: int
    position: int
    skip: int
    slot_bytes: int
    seconds: float
    timing: bytes = b""
    # The bytes that the job's caches on that host hold, and those that they may.
    cached: int = 0
    cache_room: int = 0
    # So many of the last frames are the slot's contents, if the worker can't reach the slot.
    pieces: int = 0
    # Whether the task's reads waited, so that the worker would begin those of a second task.
    reads_ahead: bool = False


class AskStatus(NamedTuple):
    """Anyone to coordinator, and on to the pools."""


class Status(NamedTuple):
    """Coordinator to whoever sent `AskStatus` or `Scale`: its pools, jobs and workers."""

    report: dict[str, Any]


class Usage(NamedTuple):
    """Pool to coordinator, in answer to `AskStatus`: each job's name, CPUs in use and bytes."""

    jobs: tuple[tuple[str, float, int], ...]


class Probe(NamedTuple):
    """A sign of life. Pools send it often, and a client that sends it gets it back.

    The coordinator sends it to find who has gone, since sending to those fails.
    """


class Refused(NamedTuple):
    """Coordinator to a peer whose message it couldn't read."""

    reason: str


# Any of the named tuples above.
Message = tuple[Any, ...]
# Sends a message with its frames to the peer with this identity.
Sender = Callable[[bytes, Message, Sequence[Frame]], None]


def _is_record(annotation: Any) -> bool:
    """Whether it is a named tuple, which travels as a plain one."""
    return hasattr(annotation, "_fields")


def _checker(annotation: Any) -> Callable[[Any], bool]:
    """Whether a value has exactly this type."""
    if _is_record(annotation):
        return _fields_checker(annotation.__annotations__.values())
    kind, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is not tuple:
        return lambda value: type(value) is kind
    if members[-1] is not ...:
        return _fields_checker(members)
    if not typing.get_origin(members[0]):
        is_only_that = {members[0]}.issuperset
        return lambda value: type(value) is tuple and is_only_that(map(type, value))
    fits = _checker(members[0])
    return lambda value: type(value) is tuple and all(map(fits, value))


def _fields_checker(annotations: Collection[Any]) -> Callable[[Any], bool]:
    """Whether a value is a tuple of these types. Only the tuples within it cost a call each."""
    kinds = [tuple if _is_record(each) else typing.get_origin(each) or each for each in annotations]
    inner = [(n, _checker(each)) for n, each in enumerate(annotations) if kinds[n] is tuple]

    def check(value: Any) -> bool:
        if type(value) is not tuple or list(map(type, value)) != kinds:
            return False
        for number, fits in inner:  # noqa: SIM110 (a generator would slow every message)
            if not fits(value[number]):
                return False
        return True

    return check


def _builder(kind: Any) -> Callable[[tuple[Any, ...]], Message]:
    """Makes a named tuple of its checked fields, and the named tuples among them too."""
    inner = {n: _builder(f) for n, f in enumerate(kind.__annotations__.values()) if _is_record(f)}
    if not inner:
        return partial(tuple.__new__, kind)
    return lambda fields: kind(*(inner[n](f) if n in inner else f for n, f in enumerate(fields)))


# Every named tuple that this module defines is a message.
_KINDS = {
    kind.__name__: (_checker(kind), _builder(kind))
    for kind in list(globals().values())
    if _is_record(kind) and kind.__module__ == __name__
}
# The start of a msgpack array: its tag, its length, and a first item below 128.
_ARRAY_TAG, _array_start = 0xDC, struct.Struct(">BHB").pack
_MEMBER_LENGTH = 3
_are_bytes = _checker(tuple[bytes, ...])


def member_encoder() -> Callable[[Message, Sequence[bytes]], bytes]:
    """Encodes a message and its frames for `joined`. It is for one thread at a time."""
    pack: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack
    return lambda message, frames: pack((type(message).__name__, message, frames))


def joined(members: Sequence[bytes]) -> bytes:
    return _array_start(_ARRAY_TAG, 1 + len(members), VERSION) + b"".join(members)


def encode(message: Message, frames: Sequence[bytes] = ()) -> bytes:
    return joined([member_encoder()(message, frames)])


def decode(data: Frame) -> list[tuple[Message, list[Frame]]]:
    """At least one message, each with its frames."""
    if len(data) > LONGEST_MESSAGE:
        raise ProtocolError(f"A message of {len(data):,} bytes is over {LONGEST_MESSAGE:,}.")
    try:
        # Room for a list is made before its items are read.
        version, *members = msgpack.unpackb(
            data, use_list=False, max_array_len=LONGEST_LIST, max_map_len=LONGEST_LIST
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"The peer sent something that is no message: {error}") from None
    if version != VERSION:
        raise ProtocolError(
            f"One side speaks version {version!r:.20} of Feedline's protocol and the other "
            f"version {VERSION}. Install the same release of Feedline for both."
        )
    if not members:
        raise ProtocolError("The peer sent a version and no message.")
    return list(map(_checked, members))


def _checked(member: Any) -> tuple[Message, list[Frame]]:
    if type(member) is not tuple or len(member) != _MEMBER_LENGTH:
        raise ProtocolError("The peer sent something that is no message.")
    name, fields, frames = member
    if type(name) is not str or name not in _KINDS:
        raise ProtocolError(f"The peer sent the unknown message {name!r:.40}.")
    fits, build = _KINDS[name]
    if not fits(fields) or (frames != () and not _are_bytes(frames)):
        raise ProtocolError(f"The peer sent a {name} message with the wrong fields.")
    return build(fields), [*frames]
