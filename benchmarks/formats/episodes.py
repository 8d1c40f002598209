"""Robots' episodes as LeRobot stores them: rows in Parquet, and frames in long video files."""

import os
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from benchmarks.contenders import FEEDLINE, Over, feedline_loader
from benchmarks.formats.footage import HEIGHT, RATE, WIDTH, link_kept, write_footage
from benchmarks.peers.torch_batches import open_torch_batches
from benchmarks.peers.torchcodec import KeptDecoders
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload
from feedline import video

FILES, MINUTES, EPISODE_ROWS, JOINTS, BATCH = 4, 20, 600, 14, 32
# The stride keeps an epoch short. It is odd, so that only half of the frames are key frames.
WINDOW, STRIDE = 16, 75
# The rows of a window whose frames are decoded.
SEEN = [0, 3]
_FILE_ROWS = MINUTES * 60 * RATE


def write_episodes(folder: Path, photo_folder: Path) -> None:
    link_kept(folder, _write, photo_folder)


def _write(folder: Path, photos: list[Path]) -> None:
    # LeRobot's settings, but for the codec.
    write_footage(folder / "episode.mp4", photos[0], EPISODE_ROWS, g="2", crf="30")
    _repeat(folder / "episode.mp4", folder / "0.mp4", _FILE_ROWS // EPISODE_ROWS)
    for number in range(1, FILES):
        os.link(folder / "0.mp4", folder / f"{number}.mp4")
    rows, rng = np.arange(FILES * _FILE_ROWS), np.random.default_rng(0)
    columns = {
        "episode": rows // EPISODE_ROWS,
        "file": rows // _FILE_ROWS,
        "timestamp": rows % _FILE_ROWS / RATE,
    }
    for name in ("state", "action"):
        values = rng.standard_normal(len(rows) * JOINTS, np.float32)
        columns[name] = pa.FixedSizeListArray.from_arrays(values, JOINTS)
    pq.write_table(pa.table(columns), folder / "rows.parquet")


def _repeat(short: Path, long: Path, times: int) -> None:
    """Copies packets, which takes far less time than encoding them."""
    with av.open(long, "w") as output:
        for turn in range(times):
            with av.open(short) as file:
                source = file.streams.video[0]
                if not turn:
                    stream = output.add_stream_from_template(source)
                shift = turn * round(EPISODE_ROWS / (RATE * source.time_base))
                for packet in file.demux(source):
                    if packet.size:
                        packet.pts += shift
                        packet.dts += shift
                        packet.stream = stream
                        output.mux(packet)


def _sample(folder: Path, window: dict[str, Any]) -> tuple[Any, ...]:
    frames = f"{folder}/{window['file'][0]}.mp4", window["timestamp"][SEEN]
    return frames, window["state"][SEEN], window["action"]


def open_feedline(setup: Setup) -> OpenLoader:
    rows = fl.source(pq.read_table(setup.format_folder / "rows.parquet"))
    windows = rows.window(WINDOW, STRIDE, within=itemgetter("episode"))
    pipe = (
        (windows.shuffle() if setup.shuffle else windows)
        .collate()
        .map(partial(_sample, setup.format_folder))
        .map(video.Frames(), input_col=0)
    )
    return feedline_loader(pipe, BATCH)


class Windows:
    """The peers' data set, with the table in NumPy arrays."""

    def __init__(self, setup: Setup) -> None:
        table = pq.read_table(setup.format_folder / "rows.parquet")
        self._files, self._times = table["file"].to_numpy(), table["timestamp"].to_numpy()
        self._states, self._actions = (
            table[name].combine_chunks().flatten().to_numpy().reshape(-1, JOINTS)
            for name in ("state", "action")
        )
        self._folder, self._decoders = setup.format_folder, KeptDecoders()

    def __len__(self) -> int:
        return len(self._times) // STRIDE

    def read_many(self, indices: Any, empty: Any = np.empty) -> tuple[Any, ...]:
        windows = indices[:, None] * STRIDE + np.arange(WINDOW)
        frames = empty((len(indices), len(SEEN), HEIGHT, WIDTH, 3), np.dtype(np.uint8))
        for rows, out in zip(windows[:, SEEN], np.asarray(frames), strict=True):
            decoder = self._decoders[f"{self._folder}/{self._files[rows[0]]}.mp4"]
            numbers = [round(time * RATE) for time in self._times[rows]]
            out[...] = decoder.get_frames_at(numbers).data.numpy()
        return frames, self._states[windows[:, SEEN]], self._actions[windows]


EPISODES = Workload(
    "episodes",
    f"windows of {WINDOW} rows, with {len(SEEN)} frames from {MINUTES} minutes of H.264",
    Contender(FEEDLINE, open_feedline),
    (
        Contender(
            f"torch, {WORKERS} workers, torchcodec",
            partial(open_torch_batches, Windows, BATCH),
            1.5,
        ),
        Over(Windows, BATCH).spdl(None, ", torchcodec", threads=WORKERS),
    ),
    pixel_tolerance=0,
)
