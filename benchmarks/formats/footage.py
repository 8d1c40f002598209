"""Video files that are made from photographs, and kept between runs."""

import hashlib
import inspect
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from benchmarks.kept_files import CACHE, write_once

# Kinetics' usual size.
RATE, HEIGHT, WIDTH = 30, 256, 340
ORIGINALS = 4


def write_footage(path: Path, photo_file: Path, frames: int, **options: str) -> None:
    """H.264 in which the camera circles over a photograph. `options` are the encoder's."""
    photo = Image.open(photo_file).convert("RGB").resize((WIDTH + 160, HEIGHT + 120))
    with av.open(path, "w") as file:
        options |= {"preset": "veryfast"}
        stream = file.add_stream("libx264", RATE, options, height=HEIGHT, width=WIDTH)
        for time in np.arange(frames) / RATE:
            left, top = 80 + 80 * np.cos(time), 60 + 60 * np.sin(time)
            box = left, top, left + WIDTH, top + HEIGHT
            view = photo.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, box)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(view))))
        file.mux(stream.encode())


def link_kept(folder: Path, write: Any, photo_folder: Path) -> None:
    """Fills `folder` with links to what `write(a_folder, photos)` made, in any run."""
    photos = sorted(photo_folder.rglob("*.jpg"))[:ORIGINALS]
    inputs = [*photos, Path(__file__), Path(inspect.getfile(write))]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:12]
    for file in write_once(CACHE / f"video-{key}", write, photos).iterdir():
        (folder / file.name).symlink_to(file)
