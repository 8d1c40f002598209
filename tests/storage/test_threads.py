"""The threads in which a process waits for remote files."""

import os

import pytest

from feedline.storage import threads


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_the_turns_that_its_parent_holds():
    with (turns := threads.Turns(1)):
        assert not turns.acquire(blocking=False)
        if not (child := os.fork()):
            os._exit(not turns.acquire(blocking=False))
        assert os.waitpid(child, 0)[1] == 0
