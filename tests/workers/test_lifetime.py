import os

import psutil
import pytest

from feedline.workers import lifetime


def test_a_refused_fork_leaves_no_descriptor_open(monkeypatch):
    def refuse():
        raise BlockingIOError("no more processes")

    monkeypatch.setattr(os, "fork", refuse)
    before = psutil.Process().num_fds()
    with pytest.raises(BlockingIOError):
        lifetime.fork(lambda _: 0)
    assert psutil.Process().num_fds() <= before
