"""What the command line chooses."""

from pathlib import Path
from typing import NamedTuple


class Sizes(NamedTuple):
    batch_size: int
    # Links to photographs. With `cache`, each takes about half a megabyte.
    photos: int
    documents: int
    # For each process: more than the processor's caches hold.
    copied_bytes: int


SIZES = {
    "cuda": Sizes(batch_size=256, photos=36 * 256, documents=2400, copied_bytes=256 << 20),
    "cpu": Sizes(batch_size=2, photos=16, documents=200, copied_bytes=8 << 20),
}


class Options(NamedTuple):
    device: str
    photo_folder: Path
    rounds: int
    # The least time of one measurement.
    seconds: float

    @property
    def sizes(self) -> Sizes:
        return SIZES[self.device]
