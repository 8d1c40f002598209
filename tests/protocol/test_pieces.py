"""Slots that cross sockets in pieces, and small messages that share a frame."""

import contextlib
import sys

import numpy as np
import pytest
from real_processes import FEEDLINE, running, wait_until

import feedline as fl
from feedline.coordinator.server import Server
from feedline.protocol import addresses, messages, pieces, sockets
from feedline.protocol.slots import Arena, ClientArenas, address_of
from feedline.service.session import view_holding

WIDTH = pieces.PIECE_BYTES // 3 + 1


def sent(arenas, value):
    writer = arenas.writer("out of reach", 0)
    writer.place(np.full(WIDTH, value, np.int64))
    writer.detach()
    return writer.pieces()


def test_a_stand_in_slot_is_used_again_only_when_no_piece_is_held():
    arenas = ClientArenas()
    held = sent(arenas, 1)[1]
    address = address_of(sent(arenas, 2)[1])
    assert set(held.view(np.int64)) == {1}
    assert address_of(sent(arenas, 3)[1]) == address != address_of(held)


def test_pieces_land_in_their_slot():
    arena, parts = Arena.create(), sent(ClientArenas(), 7)
    assert len(parts) == 3 and pieces.land(arena.locator, 5, parts)
    assert set(arena.view(5, 8 * WIDTH).view(np.int64)) == {7}
    assert not pieces.land("out of reach", 5, parts)


@pytest.mark.slow
@pytest.mark.parametrize(("coordinator_shares", "is_streamed"), [(1, False), (0, False), (1, True)])
def test_batches_from_another_machine_lie_in_slots(key, coordinator_shares, is_streamed):
    pipe = fl.source(range(48)).map(lambda n: np.arange(WIDTH, dtype=np.int32) + n)
    pipe = pipe.filter(lambda _: True) if is_streamed else pipe
    pipe = pipe.batch(2).collate()
    serve = "serve", "--bind", "tcp://127.0.0.1:0", "--key", key, "--workers", "0"
    with running(*FEEDLINE, *serve, FEEDLINE_SHARED_MEMORY=coordinator_shares) as coordinator:
        address = coordinator.stdout.readline().split()[-1]
        work = "worker", "--connect", address, "--key", key, "--processes", "2"
        with (
            running(*FEEDLINE, *work, FEEDLINE_SHARED_MEMORY=0),
            fl.Loader(pipe, address=address, key=key, rank=0, world_size=2) as loader,
            fl.Loader(pipe, workers=0, rank=0, world_size=2) as plain,
        ):
            batches = list(loader)
            assert view_holding(address_of(batches[0])) is not None
            assert np.array_equal(batches, list(plain))


def test_posted_messages_keep_their_order_and_frames(private_folder):
    endpoint = addresses.endpoint_at(private_folder / "s")
    posted = [(messages.Waiting(n), [bytes(20_000 if n % 400 == 1 else n)]) for n in range(600)]
    # Together they are longer than a frame of messages may be.
    posted += [(messages.Notice("x" * (messages.LONGEST_MESSAGE // 2)), [])] * 2
    with (
        contextlib.closing(sockets.Hub([endpoint])) as hub,
        contextlib.closing(sockets.Link(endpoint)) as link,
    ):
        link.send(messages.Probe())
        wait_until(lambda: hub.unread.extend(filter(None, hub.receive(0.01)[:1])) or hub.unread)
        for message, frames in posted:
            hub.post(hub.unread[0][0], message, frames)
        hub.post(b"gone", messages.Probe())
        assert hub.flush() == [b"gone"]
        for expected in posted:
            while not (received := link.receive(1)):
                pass
            assert (received[0], list(map(bytes, received[1]))) == expected


@pytest.mark.timeout(30)
def test_an_interruption_within_a_finalizer_ends_the_server(private_folder, monkeypatch):
    class Interrupted:
        def __del__(self):
            raise SystemExit

    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    server = Server([addresses.endpoint_at(private_folder / "s")])
    with contextlib.closing(server), pytest.raises(SystemExit):
        server.run(Interrupted)
