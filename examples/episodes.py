"""Imitation learning on a robot's episodes: `python examples/episodes.py`.

The data is generated in LeRobot's layout. Parquet files have a row for each time step, and each
camera has a few long MP4 files that hold many episodes. A second table says in which file, and at
what time, each episode begins. A sample is what the robot has just seen, and what it did next.
"""

import tempfile
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from feedline import video

CAMERAS = {"observation.images.top": (96, 128), "observation.images.wrist": (64, 64)}
FPS, OBSERVED, HORIZON = 30, 2, 16  # a window has HORIZON steps, of which the first are seen


def training_pipe(root: Path, batch_size: int = 8) -> fl.Pipe:
    # The rows are small beside the videos. In memory they have random access, so the shuffle is
    # a full one, of all windows.
    steps = fl.source(pq.read_table(root / "data"))
    pipe = (
        steps.window(HORIZON, within=itemgetter("episode_index"), pad=True)
        .shuffle()
        .collate()  # each window's rows, as one array a column
        .map(partial(to_sample, starts=episode_starts(root)))
    )
    for camera in CAMERAS:
        pipe = pipe.map(video.Frames(), input_col=camera)  # (path, timestamps) to (T, H, W, 3)
    return pipe.batch(batch_size).collate()


def episode_starts(root: Path) -> dict[tuple[int, str], tuple[str, float]]:
    """For each episode and camera: the video file, and the time in it of the episode's start."""
    starts = {}
    for episode in pq.read_table(root / "meta" / "episodes").to_pylist():
        for camera in CAMERAS:
            chunk, file, start = (
                episode[f"videos/{camera}/{name}"]
                for name in ("chunk_index", "file_index", "from_timestamp")
            )
            path = root / "videos" / camera / f"chunk-{chunk:03}" / f"file-{file:03}.mp4"
            starts[episode["episode_index"], camera] = str(path), start
    return starts


def to_sample(window: dict[str, Any], starts: dict[tuple[int, str], Any]) -> dict[str, Any]:
    frame = window["frame_index"]
    sample = {
        "index": window["index"][0],
        "observation.state": window["observation.state"][:OBSERVED],
        "action": window["action"],
        # Padding repeats the episode's last row, which the loss should count only once.
        "action_is_pad": frame < frame[0] + np.arange(HORIZON),
    }
    for camera in CAMERAS:
        path, start = starts[window["episode_index"][0], camera]
        # The sum would be float32 too, which hours into a file is off by up to a millisecond.
        sample[camera] = path, start + window["timestamp"][:OBSERVED].astype(np.float64)
    return sample


def write_episodes(root: Path, lengths: tuple[int, ...] = (20, 9, 31, 14, 26, 20)) -> Path:
    """Three episodes a video file. The state is the position of a dot, which the cameras see."""
    rng, rows, episodes = np.random.default_rng(0), list[dict[str, Any]](), []
    for first in range(0, len(lengths), 3):
        file, begin = first // 3, len(rows)
        for episode, length in enumerate(lengths[first : first + 3], first):
            place = {"chunk_index": 0, "file_index": file}
            place["from_timestamp"] = (len(rows) - begin) / FPS
            places = {f"videos/{c}/{name}": place[name] for c in CAMERAS for name in place}
            episodes.append({"episode_index": episode, "length": length} | places)
            way = rng.uniform(0.1, 0.9, (length + 1, 2)).astype(np.float32)
            for frame in range(length):
                row = {"index": len(rows), "episode_index": episode, "frame_index": frame}
                row |= {"timestamp": np.float32(frame / FPS), "observation.state": way[frame]}
                rows.append(row | {"action": way[frame + 1] - way[frame]})
        for camera, size in CAMERAS.items():
            path = new_file(root / "videos" / camera, f"file-{file:03}.mp4")
            write_video(path, size, [row["observation.state"] for row in rows[begin:]])
    for folder, table in ("data", rows), ("meta/episodes", episodes):
        pq.write_table(pa.Table.from_pylist(table), new_file(root / folder, "file-000.parquet"))
    return root


def new_file(folder: Path, name: str) -> Path:
    (folder / "chunk-000").mkdir(parents=True, exist_ok=True)
    return folder / "chunk-000" / name


def write_video(path: Path, size: tuple[int, int], dots: list[np.ndarray]) -> None:
    with av.open(path, "w") as file:
        stream = file.add_stream("h264", rate=FPS, height=size[0], width=size[1], gop_size=2)
        for dot in dots:
            picture, (y, x) = np.full((*size, 3), 40, np.uint8), (dot * size).astype(int)
            picture[y - 4 : y + 4, x - 4 : x + 4] = 255
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        file.mux(stream.encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pipe = training_pipe(write_episodes(Path(scratch)))
        with fl.Loader(pipe, seed=0) as loader:
            for epoch in range(2):
                masks = np.concatenate([~batch["action_is_pad"] for batch in loader])
                print(f"Epoch {epoch}: {len(masks)} windows, {masks.sum()} actions")
