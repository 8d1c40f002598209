"""What `SequenceState` accepts from an operation that a user has written."""

import numpy as np
import pytest

import feedline as fl
from feedline.graph.sequence import SequenceOp


class WithDetail(SequenceOp):
    name = "with_detail"

    def __init__(self, source, detail):
        super().__init__(source)
        self.detail = detail

    def stream(self, state):
        while item := (yield state.input()):
            yield state.assembled([item], self.detail)

    def assemble(self, members, detail):
        return (members[0].value, detail), members[0].origin


def with_detail(detail):
    return fl.Pipe(WithDetail(fl.source(range(2))._node, detail))


@pytest.mark.parametrize("detail", [0, np.int32(7), 2**64 - 1])
def test_a_detail_reaches_assemble_as_a_resume_would_give_it(detail):
    outputs = list(with_detail(detail))
    assert outputs == [(0, detail), (1, detail)] and type(outputs[0][1]) is int


@pytest.mark.parametrize("detail", [1.5, -1, "3", None, 2**64])
def test_a_detail_that_a_state_would_not_keep_is_refused(detail):
    with pytest.raises(fl.ArgumentError, match=r"with_detail: the detail of state\.assembled"):
        list(with_detail(detail))
