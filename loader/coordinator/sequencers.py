"""Passing a job's lanes of steps to its sequencers, and their parts back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from feedline.coordinator.client import ClientState
from feedline.coordinator.dispatcher import WorkerRecord
from feedline.protocol import messages
from feedline.protocol.messages import SEQUENCER_PARTS, Frame, Request, Sender

# With only this many, counting the one that is being made, the client is about to run out.
_FEW_PARTS = 2


@dataclass
class SequencerLane:
    """It has one task at a time, since only the sequencer knows how many steps fill a part."""

    number: int
    client: ClientState
    request: Request
    # Where the client stands. They go with the first task alone.
    frames: Sequence[Frame]
    sequencer: bytes | None = None
    position: int = 0
    # The parts that the client hasn't taken, with the one that is being made.
    parts: int = 0
    has_task: bool = False


class Sequencers:
    """Every pool has one. The lanes of one stream all go to the same, which makes it once.

    A sequencer's tasks aren't retried, since another would replay the stream from the lane's start.
    Its clients are told instead, and open new lanes from where they are.
    """

    def __init__(self, send: Sender, task_numbers: Iterator[int]) -> None:
        self.connected: dict[bytes, WorkerRecord] = {}
        self.lanes: dict[int, SequencerLane] = {}
        self._send = send
        self._task_numbers = task_numbers
        self._tasks: dict[tuple[bytes, int], tuple[SequencerLane, int]] = {}

    def add(self, sequencer: WorkerRecord) -> None:
        self.connected[sequencer.peer] = sequencer
        for lane in self.lanes.values():
            self._give_task(lane)

    def remove(self, peer: bytes) -> int:
        """Returns how many lanes were lost. Their slots stay lent until its seat is vacated."""
        tasks = [self._tasks.pop(key) for key in list(self._tasks) if key[0] == peer]
        self.connected.pop(peer).slots = tuple((lane.client.slots, slot) for lane, slot in tasks)
        lost = [lane for lane in self.lanes.values() if lane.sequencer == peer]
        for lane in lost:
            del self.lanes[lane.number]
            self._send(lane.client.peer, messages.LaneLost(lane.request.lane), ())
        return len(lost)

    def request(self, client: ClientState, request: Request, frames: Sequence[Frame]) -> None:
        number = client.lane_number(request.lane)
        # An unknown lane that is past its start was lost, which the client will hear.
        if number in self.lanes or not request.start:
            lane = self.lanes.setdefault(number, SequencerLane(number, client, request, frames))
            lane.request = request
            self._give_task(lane)

    def taken(self, number: int) -> None:
        if lane := self.lanes.get(number):
            lane.parts -= 1
            if lane.sequencer and lane.has_task and lane.parts == _FEW_PARTS:
                self._send(lane.sequencer, messages.Waiting(number), ())
            self._give_task(lane)

    def close_lane(self, number: int) -> None:
        if (lane := self.lanes.pop(number, None)) and lane.sequencer:
            self._send(lane.sequencer, messages.CloseLane(number), ())

    def result(self, peer: bytes, result: messages.Result, frames: Sequence[Frame]) -> bool:
        """Whether it brought a client steps. A lane's first part only says that it is open."""
        if not (task := self._tasks.pop((peer, result.task), None)):
            return False
        lane, slot = task
        is_open = self.lanes.get(lane.number) is lane
        slot = lane.client.slots.settle(slot, peer, bool(result.slot_bytes) and is_open)
        if not is_open:
            return False
        start, lane.position, lane.has_task = lane.position, result.position, False
        part = messages.Part(
            lane=lane.request.lane,
            start=start,
            skip=0,
            position=result.position,
            next_skip=0,
            slot=slot,
            slot_bytes=result.slot_bytes,
            task_size=1,
            tasks=1,
            timing=result.timing,
            pieces=result.pieces,
        )
        self._send(lane.client.peer, part, frames)
        self._give_task(lane)
        return start > 0

    def _give_task(self, lane: SequencerLane) -> None:
        request = lane.request
        has_credit = lane.parts < min(request.prefetch or SEQUENCER_PARTS, SEQUENCER_PARTS)
        if not self.connected or not has_credit or lane.has_task or lane.position >= request.stop:
            return
        lane.sequencer = peer = lane.sequencer or self._sequencer_of(request.stream)
        slot, number = lane.client.slots.lend(peer), next(self._task_numbers)
        self._tasks[peer, number] = lane, slot
        task = messages.Task(
            lane=lane.number,
            stage=request.stage,
            start=lane.position,
            stop=lane.position + 1,
            skip=0,
            spec=request.spec,
            arena=lane.client.arena,
            slot=slot,
            fatal=(),
            number=number,
            is_urgent=lane.parts < _FEW_PARTS,
        )
        self._send(peer, task, lane.frames)
        lane.parts, lane.has_task, lane.frames = lane.parts + 1, True, ()

    def _sequencer_of(self, stream: int) -> bytes:
        """The one that has this stream already, or else the one with the fewest."""
        lanes = self.lanes.values()
        placed = {lane.request.stream: lane.sequencer for lane in lanes if lane.sequencer}
        streams = Counter(placed.values())
        return placed.get(stream) or min(self.connected, key=streams.__getitem__)
