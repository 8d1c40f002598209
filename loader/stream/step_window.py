"""Making each whole step once, for all the ranks that ask a sequencer for it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from feedline.graph.reader import Pending
from feedline.plan.plan import Plan
from feedline.plan.step_ranges import EpochPosition
from feedline.stream.whole_steps import Ending, WholeStep, WholeSteps

# What a step's own objects take, beside its data.
_STEP_BYTES = 2000
# However large the steps are, ranks that train together can be this far apart.
_FEWEST_STEPS = 8
_WHILE_BUSY = Pending(lambda deadline: None)


class Place(NamedTuple):
    """A point in an epoch. The position has its save point, so equal places save equal states."""

    settings: bytes
    epoch: int
    position: EpochPosition

    def after(self, step: WholeStep) -> "Place":
        return tuple.__new__(Place, (self.settings, self.epoch, step.position))


@dataclass(eq=False)
class Producer:
    """Makes the steps that follow `start`, and has come to `place`."""

    steps: WholeSteps
    start: Place
    place: Place
    # What it waited for when last asked. It isn't asked again until there is news.
    pending: Pending | None = None
    failure: Ending | None = None

    @property
    def is_nearly_done(self) -> bool:
        return self.steps.is_nearly_done


@dataclass
class WindowReader:
    """One lane's place in the window, and the producer on which its next steps depend."""

    plan: Plan
    start: Place
    place: Place
    producer: Producer | None = None

    @classmethod
    def at(cls, plan: Plan, epoch: int, position: EpochPosition) -> "WindowReader":
        start = Place(plan.for_all_ranks.encoded_settings, epoch, position)
        return cls(plan.for_all_ranks, start, start)


class _Entry(NamedTuple):
    step: WholeStep | Ending
    size: int
    producer: Producer


class StepWindow:
    """The latest steps of every stream, by the place before each.

    It is only a cache. A reader that is outside it gets a producer of its own, which resumes from
    that reader's position. So no rank waits for another, and none can get other steps.
    """

    def __init__(
        self, most_bytes: int, open_steps: Callable[[Plan, int, EpochPosition], WholeSteps]
    ) -> None:
        self.most_bytes = most_bytes
        self._open_steps = open_steps
        self._entries: OrderedDict[Place, _Entry] = OrderedDict()
        self._bytes = 0
        self._producers: dict[Producer, None] = {}  # ordered, so that a simulation repeats
        self._by_place: dict[Place, Producer] = {}

    def prepare(self, reader: WindowReader) -> None:
        """Have workers begin on what the reader will need."""
        if reader.place not in self._entries:
            self._producer_for(reader)

    def next(self, reader: WindowReader) -> tuple[WholeStep | Ending, int] | Pending:
        """The reader's next step and its size in bytes, or the ending."""
        if not (entry := self._entries.get(reader.place)):
            producer = self._producer_for(reader)
            if isinstance(found := producer.pending or self._produce(producer), Pending):
                return found
            entry = found
        reader.producer = entry.producer
        if isinstance(entry.step, WholeStep):
            reader.place = reader.place.after(entry.step)
        return entry.step, entry.size

    def has_step(self, reader: WindowReader) -> bool:
        return reader.place in self._entries

    def pending(self) -> list[Pending]:
        return [producer.pending for producer in self._producers if producer.pending]

    def note_news(self) -> None:
        for producer in self._producers:
            if producer.pending is not _WHILE_BUSY:
                producer.pending = None

    def keep_only(self, readers: Iterable[WindowReader]) -> None:
        """Close the producers that none of these readers follows."""
        followed = {reader.producer for reader in readers}
        for producer in list(self._producers):
            if producer not in followed and producer.pending is not _WHILE_BUSY:
                self._close(producer)

    def _producer_for(self, reader: WindowReader) -> Producer:
        place, own = reader.place, reader.producer
        # An error may not recur, so a reader that began elsewhere gets a try of its own.
        if own and own.failure and own.place == place and own.start in (reader.start, place):
            return own
        if not (producer := self._by_place.get(place)):
            steps = self._open_steps(reader.plan, place.epoch, place.position)
            producer = self._by_place[place] = Producer(steps, place, place)
            self._producers[producer] = None
            reader.start = place
        reader.producer = producer
        return producer

    def _produce(self, producer: Producer) -> _Entry | Pending:
        if producer.failure:
            return _Entry(producer.failure, 0, producer)
        # While a resume refills its buffers, other readers are served from within `poll`.
        producer.pending = _WHILE_BUSY
        step = producer.steps.poll()
        producer.pending = step if isinstance(step, Pending) else None
        if isinstance(step, Pending):
            return step
        place = producer.place
        if isinstance(step, Ending):
            self._close(producer)
            if step.error is not None:  # it isn't kept, since a later try may get past it
                producer.failure = step
                return _Entry(step, 0, producer)
            return self._keep(place, _Entry(step, _STEP_BYTES, producer))
        del self._by_place[place]
        producer.place = place.after(step)
        if self._by_place.setdefault(producer.place, producer) is not producer:
            self._close(producer)  # it has caught up with another
        return self._keep(place, _Entry(step, step.weigh() + _STEP_BYTES, producer))

    def _keep(self, place: Place, entry: _Entry) -> _Entry:
        if self.most_bytes and self._entries.setdefault(place, entry) is entry:
            self._bytes += entry.size
            while self._bytes > self.most_bytes and len(self._entries) > _FEWEST_STEPS:
                self._bytes -= self._entries.popitem(last=False)[1].size
        return entry

    def _close(self, producer: Producer) -> None:
        producer.steps.close()
        producer.pending = None
        self._producers.pop(producer, None)
        if self._by_place.get(producer.place) is producer:
            del self._by_place[producer.place]
