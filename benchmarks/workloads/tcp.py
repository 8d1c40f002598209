"""Workers that are reached over encrypted TCP, through a coordinator beside the trainer."""

import contextlib
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import zmq

import feedline as fl
from benchmarks.isolation import feedline_command
from benchmarks.photo_recipe import cropped_photos
from benchmarks.user_datasets import LargeImages
from benchmarks.workload import WORKERS, Batch, Contender, OpenLoader, Setup, Workload
from feedline.protocol import addresses

BATCH_SIZE = 64
COLUMNS = "MB/s", "CPU s/GB", "Trainer µs/batch", "PSS MB"
_BATCHES_AHEAD = 2


@contextlib.contextmanager
def open_over_tcp(make_pipe: Callable[[Setup], fl.Pipe], setup: Setup) -> Iterator[fl.Loader]:
    with tempfile.TemporaryDirectory() as folder:
        addresses.write_key(key := Path(folder, "key"))
        binds = "--bind", f"ipc://{folder}/socket", "--bind", "tcp://127.0.0.1:0"
        with feedline_command("serve", *binds, "--key", key, "--workers", 0) as output:
            local, tcp = (output.readline().split()[-1] for _ in range(2))
            with (
                feedline_command(
                    "worker", "--connect", tcp, "--key", key, "--processes", WORKERS, is_remote=True
                ),
                fl.Loader(make_pipe(setup).batch(BATCH_SIZE).collate(), address=local) as loader,
            ):
                yield loader


def open_embedded(make_pipe: Callable[[Setup], fl.Pipe], setup: Setup) -> OpenLoader:
    return fl.Loader(make_pipe(setup).batch(BATCH_SIZE).collate(), workers=WORKERS)


def large_images(setup: Setup) -> fl.Pipe:
    pipe = fl.source(LargeImages(setup))
    return pipe.shuffle() if setup.shuffle else pipe


class BareSocket:
    """One CURVE socket, whose sender has its batches ready and does nothing else."""

    def __init__(self, setup: Setup) -> None:
        self._images, self._shuffle = LargeImages(setup).images, setup.shuffle

    def __enter__(self) -> "BareSocket":
        public, secret = zmq.curve_keypair()
        self._socket = zmq.Context().socket(zmq.PAIR)
        self._socket.curve_secretkey, self._socket.curve_server = secret, True
        port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._sender = multiprocessing.get_context("fork").Process(
            target=self._send, args=(public, port)
        )
        self._sender.start()
        for _ in range(_BATCHES_AHEAD):
            self._socket.send(b"")
        return self

    def _send(self, server_key: bytes, port: int) -> None:
        socket, rng = zmq.Context().socket(zmq.PAIR), np.random.default_rng(0)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = server_key
        socket.connect(f"tcp://127.0.0.1:{port}")
        starts = np.arange(0, len(self._images), BATCH_SIZE)
        while True:
            for start in rng.permutation(starts) if self._shuffle else starts:
                socket.recv()
                labels = np.arange(start, start + BATCH_SIZE)
                socket.send_multipart([self._images[start:][:BATCH_SIZE], labels], copy=False)

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(len(self._images) // BATCH_SIZE):
            images, labels = self._socket.recv_multipart(copy=False)
            self._socket.send(b"")
            shape = BATCH_SIZE, *self._images.shape[1:]
            yield np.frombuffer(images, np.float32).reshape(shape), np.frombuffer(labels, np.int64)

    def __exit__(self, *exception: object) -> None:
        self._sender.kill()
        self._sender.join()
        self._socket.context.destroy(linger=0)


_OVER_TCP = f"Feedline, {WORKERS} workers, TCP"
TCP = (
    Workload(
        "tcp-large",
        "large, over encrypted TCP on loopback",
        feedline=Contender(_OVER_TCP, partial(open_over_tcp, large_images)),
        peers=(Contender("one bare CURVE socket", BareSocket, 0.8),),
        columns=COLUMNS,
    ),
    Workload(
        "tcp-photos",
        "photos as uint8, over encrypted TCP on loopback",
        feedline=Contender(_OVER_TCP, partial(open_over_tcp, cropped_photos)),
        peers=(Contender("Feedline, shared memory", partial(open_embedded, cropped_photos)),),
        pixel_tolerance=0,
        columns=COLUMNS,
    ),
)
