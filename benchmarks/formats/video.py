"""Video: a random clip from each H.264 file, cropped."""

import contextlib
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch.utils.data import DataLoader

import feedline as fl
from benchmarks.contenders import FEEDLINE, Over, feedline_loader
from benchmarks.formats.footage import HEIGHT, ORIGINALS, RATE, WIDTH, link_kept, write_footage
from benchmarks.peers.epochs import Epochs, index_batches
from benchmarks.peers.spdl import open_spdl
from benchmarks.peers.torch_batches import open_torch_batches
from benchmarks.peers.torchcodec import KeptDecoders
from benchmarks.workload import WORKERS, Batch, Contender, OpenLoader, Setup, Workload
from feedline import video, vision

FILES, SECONDS, BATCH = 64, 10, 4
FRAMES, CROP = 16, 224
_BATCHES_AHEAD = 8


def write_videos(folder: Path, photo_folder: Path) -> None:
    link_kept(folder, _write, photo_folder)


def _write(folder: Path, photos: list[Path]) -> None:
    """There are B-frames, and a key frame every 2 s."""
    for number, photo in enumerate(photos):
        write_footage(folder / f"{number}.mp4", photo, SECONDS * RATE, g=str(2 * RATE))
    for number in range(ORIGINALS, FILES):
        os.link(folder / f"{number % ORIGINALS}.mp4", folder / f"{number}.mp4")


class Clips:
    """The peers' data set. It seeks by the header's frame rate and count, which are right here.

    With `skips` the decoder leaves out the frames that the clip doesn't need, as Feedline's does.
    """

    def __init__(self, setup: Setup, skips: bool = False) -> None:
        assert setup.format_folder
        self.paths = [setup.format_folder / f"{number}.mp4" for number in range(FILES)]
        self._random, self._skips = setup.shuffle, skips

    def __len__(self) -> int:
        return FILES

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        top, left = self._start(HEIGHT - CROP), self._start(WIDTH - CROP)
        frames = [frame[top : top + CROP, left : left + CROP] for frame in self.frames(index)]
        return np.stack(frames), index

    def frames(self, index: int) -> list[np.ndarray]:
        with av.open(self.paths[index]) as file:
            stream = file.streams.video[0]
            stream.thread_count = 1
            first = int(
                self._start(stream.frames - FRAMES) / stream.average_rate / stream.time_base
            )
            file.seek(first, stream=stream)

            def decoded() -> Iterator[Any]:
                for packet in file.demux(stream):
                    if self._skips and packet.size:
                        skip = "NONREF" if packet.pts < first else "DEFAULT"
                        stream.codec_context.skip_frame = skip
                    yield from (frame for frame in packet.decode() if frame.pts >= first)

            converter = av.video.reformatter.VideoReformatter()
            return [
                converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                for frame in islice(decoded(), FRAMES)
            ]

    def _start(self, room: int) -> int:
        # torch seeds this generator in each worker.
        return int(torch.randint(room + 1, ())) if self._random else room // 2


class TorchcodecClips(Clips):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._decoders = KeptDecoders()

    def read_many(self, indices: Any, empty: Any = np.empty) -> tuple[Any, Any]:
        batch = empty((len(indices), FRAMES, CROP, CROP, 3), np.dtype(np.uint8))
        for index, clip in zip(indices, np.asarray(batch), strict=True):
            decoder = self._decoders[self.paths[index]]
            first = self._start(len(decoder) - FRAMES)
            top, left = self._start(HEIGHT - CROP), self._start(WIDTH - CROP)
            frames = decoder[first : first + FRAMES].numpy()
            clip[...] = frames[:, top : top + CROP, left : left + CROP]
        return batch, indices


def open_feedline(setup: Setup) -> OpenLoader:
    files = fl.source([(str(path), label) for label, path in enumerate(Clips(setup).paths)])
    pipe = (
        (files.shuffle() if setup.shuffle else files)
        .map(video.Clip(FRAMES, random=setup.shuffle))
        .map(vision.RandomCrop(CROP) if setup.shuffle else vision.CenterCrop(CROP))
    )
    return feedline_loader(pipe, BATCH)


def open_torch(setup: Setup) -> OpenLoader:
    clips: Any = Clips(setup)
    loader = DataLoader(
        clips,
        # Endless, so that the workers don't run dry between epochs.
        batch_sampler=(batch.tolist() for batch in index_batches(FILES, BATCH, setup.shuffle)),
        num_workers=WORKERS,
        prefetch_factor=_BATCHES_AHEAD // WORKERS,
        multiprocessing_context="fork",
    )
    return contextlib.nullcontext(Epochs(lambda: iter(loader), FILES, BATCH))


def open_spdl_threads(setup: Setup) -> OpenLoader:
    """In threads, since PyAV releases the GIL."""
    return open_spdl(Clips, BATCH, setup, threads=WORKERS)


def _only_decode(clips: Clips, indices: np.ndarray) -> Batch:
    for index in indices:
        clips.frames(index)
    return (indices,)


@contextlib.contextmanager
def open_bare(setup: Setup) -> Iterator[Any]:
    """Decodes to RGB and drops the frames. Only the check of its data has them cropped."""
    clips = Clips(setup, skips=True)
    if not setup.shuffle:
        yield [
            [np.stack(field) for field in zip(*map(clips.__getitem__, range(BATCH)), strict=True)]
        ]
        return
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:

        def start() -> Iterator[Batch]:
            waiting: deque[Any] = deque()
            for indices in index_batches(FILES, BATCH, True):
                waiting.append(pool.apply_async(_only_decode, (clips, indices)))
                if len(waiting) == _BATCHES_AHEAD:
                    yield waiting.popleft().get()

        yield Epochs(start, FILES, BATCH)


VIDEO = Workload(
    "video",
    f"{FRAMES} frames from {SECONDS} s of H.264 at {WIDTH} x {HEIGHT}, cropped to {CROP}",
    Contender(FEEDLINE, open_feedline),
    (
        Contender(f"torch, {WORKERS} workers, PyAV", open_torch, 1.6),
        Contender(f"SPDL, threads={WORKERS}, PyAV", open_spdl_threads, 1.6),
        Contender(
            f"torch, {WORKERS} workers, torchcodec",
            partial(open_torch_batches, TorchcodecClips, BATCH),
            1.6,
        ),
        Over(TorchcodecClips, BATCH).spdl(1.6, ", torchcodec", threads=WORKERS),
        Contender(f"PyAV alone, {WORKERS} processes", open_bare, 0.9),
    ),
    pixel_tolerance=0,
)
