"""A task under way may look for the next one, which changes nothing that the worker receives."""

import pytest

from feedline.protocol import messages
from feedline.protocol.sockets import LinkLost
from feedline.workers.worker import Inbox

TASK = messages.Task(0, 0, 0, 1, 0, b"", "", 0, ())


class ScriptedLink:
    def __init__(self, *events):
        self.events = list(events)

    def receive(self, seconds):
        event = self.events.pop(0) if self.events else None
        if isinstance(event, Exception):
            raise event
        return None if event is None else (event, [])


def test_messages_keep_their_order():
    sent = [messages.CloseLane(3), TASK, TASK._replace(start=1)]
    inbox = Inbox(ScriptedLink(None, *sent))
    assert [inbox.next_task() for _ in range(3)] == [None, TASK, TASK]
    assert [inbox.receive(0) for _ in range(4)] == [*((each, []) for each in sent), None]


def test_a_lost_link_is_raised_after_the_task_and_before_its_stale_tasks():
    inbox = Inbox(ScriptedLink(TASK, LinkLost()))
    inbox.next_task()
    with pytest.raises(LinkLost):
        inbox.receive(0)
