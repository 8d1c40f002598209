"""Action recognition's training recipe: `python examples/video.py [FOLDER]`.

FOLDER holds a folder of MP4 files for each class. Without it, a few videos are generated.
"""

import sys
import tempfile
from pathlib import Path

import av
import numpy as np

import feedline as fl
from feedline import transforms, video, vision


def training_pipe(folder: Path) -> fl.Pipe:
    paths = sorted(folder.glob("*/*.mp4"))
    classes = sorted({path.parent.name for path in paths})
    return (
        fl.source(paths)
        .shuffle()
        .map(lambda path: (path, classes.index(path.parent.name)))
        .map(video.Clip(8, stride=2))  # given a path, it reads only what the clip needs
        .map(vision.RandomResizedCrop(112, scale=(0.5, 1.0)))  # one crop for all 8 frames
        .map(vision.RandomHorizontalFlip())
        .map(vision.ToTensor())
        .map(transforms.Normalize(0.45, 0.225))
        .batch(4)
        .collate()  # clips as (N, T, C, H, W), and labels
    )


def write_videos(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for number in range(12):
        name, step = [("rising", -2), ("falling", 2)][number % 2]
        (folder / name).mkdir(exist_ok=True)
        picture = rng.integers(0, 256, (8, 10, 3), np.uint8).repeat(16, 0).repeat(16, 1)
        with av.open(folder / name / f"{number}.mp4", "w") as file:
            stream = file.add_stream("h264", rate=25, height=128, width=160)
            for time in range(50):
                file.mux(
                    stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, step * time, 0)))
                )
            file.mux(stream.encode())
    (folder / "rising" / "failed download.mp4").touch()
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1]) if sys.argv[1:] else write_videos(Path(scratch))
        with fl.Loader(training_pipe(folder), seed=0, on_error="skip") as loader:
            for epoch in range(2):
                count = sum(len(labels) for clips, labels in loader)
                print(f"Epoch {epoch}: {count} clips, {len(loader.errors)} skipped")
