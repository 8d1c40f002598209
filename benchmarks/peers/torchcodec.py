"""torchcodec, with a decoder kept open for each file."""

import threading
from pathlib import Path
from typing import Any

import torch


class KeptDecoders(threading.local):
    """Each thread has its own, since a decoder has a position."""

    def __init__(self) -> None:
        from torchcodec.decoders import VideoDecoder

        # Its copies of frames would start threads that spin on the decoders' cores.
        torch.set_num_threads(1)
        self._open = VideoDecoder
        self._decoders: dict[Path | str, Any] = {}

    def __getitem__(self, path: Path | str) -> Any:
        if path not in self._decoders:
            # "approximate" trusts the header, which is right here, and doesn't scan the file.
            self._decoders[path] = self._open(path, dimension_order="NHWC", seek_mode="approximate")
        return self._decoders[path]
