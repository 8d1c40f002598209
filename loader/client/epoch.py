"""One epoch's steps, asked for ahead and handed out in order."""

from collections import deque
from collections.abc import Iterator
from functools import partial

from feedline.client.lane import Executor
from feedline.pipes.run import Run
from feedline.plan.order import Order, StackedSteps, Step
from feedline.plan.plan import Plan
from feedline.plan.spans import Place, Span, spans


class Epoch:
    def __init__(
        self, plan: Plan, executor: Executor, number: int, place: Place, urgency: int = 0
    ) -> None:
        """Go on from `place` in epoch `number`. Epochs with a lower `urgency` are served first."""
        self.number = number
        self._plan = plan
        self._run = plan.run(number)
        self._lane = executor.open_lane(plan.last_stage, urgency * (plan.last_stage + 1))
        self._unasked: Iterator[Span] | None = spans(plan.counting, self._one_pass, 0, place)
        self._asked: deque[Span] = deque()
        self._done_in_span = 0
        self._ready: deque[Step] = deque()
        self._ask()

    @property
    def is_nearly_done(self) -> bool:
        """Whether the workers are about to run out of work."""
        return self._unasked is None and self._lane.wants_more

    def next(self) -> tuple[Step, Place] | None:
        """The next step and the place after it."""
        if not self._ready:
            self._ask()
            if not self._lane.outstanding:
                return None
            steps = self._lane.receive()
            self._ready += steps.unstacked() if isinstance(steps, StackedSteps) else steps
        self._done_in_span += 1
        place = self._asked[0].place_after(self._done_in_span)
        if self._done_in_span == self._asked[0].steps:
            self._asked.popleft()
            self._done_in_span = 0
        return self._ready.popleft(), place

    def close(self) -> None:
        self._lane.close()
        self._unasked = None
        self._ready.clear()

    def _ask(self) -> None:
        # One span more than is wanted, so that the end is known before the workers get there.
        while self._unasked and (self._lane.wants_more or len(self._asked) < 2):
            if (span := next(self._unasked, None)) is None:
                self._unasked = None
            else:
                self._asked.append(span)
                self._lane.ask(Order(self.number, span.lap, span.first), span.steps)

    def _one_pass(self, lap: int, place: Place) -> Iterator[Span]:
        return _indexed_pass(self._plan, self._run, lap, place)


def _indexed_pass(plan: Plan, run: Run, lap: int, place: Place) -> Iterator[Span]:
    end = plan.samples_in_pass(run)
    assert end is not None
    if steps := plan.steps_for(max(end - place.samples, 0)):
        yield Span(lap, place.samples, end, plan.stride, steps)


def place_after(plan: Plan, epoch: int, steps: int) -> Place:
    """Where this rank of a pipe with random access is after so many steps, or at its end."""
    place = Place()
    for span in spans(plan.counting, partial(_indexed_pass, plan, plan.run(epoch)), 0, place):
        if steps <= 0:
            break
        place = span.place_after(min(steps, span.steps))
        steps -= span.steps
    return place
