"""Decoders that need no container, and are kept between samples."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from feedline.video.demuxing import pyav
from feedline.video.recent import Recent

# A decoder holds up to 16 frames, at 1.5 bytes a pixel. The least weight allows 8 decoders.
_MOST_BYTES, _LEAST_BYTES, _BYTES_A_PIXEL = 128 << 20, 16 << 20, 24
# For codecs whose packets may change later decoding: the byte of the extradata that has the width
# of a unit's length, the first bytes of slices and delimiters, and the mask for those bytes.
_PLAIN_UNITS = {
    "h264": (4, frozenset([1, 5, 9]), 0x1F),
    "hevc": (21, frozenset(2 * kind for kind in (*range(22), 35)), 0x7E),
}


class Setup(NamedTuple):
    """What a container tells a decoder, under PyAV's names."""

    name: str
    extradata: bytes | None
    width: int
    height: int
    reorder_depth: int
    colorspace: int
    color_range: int
    color_primaries: int
    color_trc: int

    @classmethod
    def of(cls, codec: Any) -> Self:
        return cls(*(getattr(codec, name) for name in cls._fields))


class Decoder:
    def __init__(self, setup: Setup) -> None:
        # Setting one up costs more than converting a frame does.
        self.converter = pyav().video.reformatter.VideoReformatter()
        self.start_afresh(setup)

    def start_afresh(self, setup: Setup) -> None:
        self.codec = pyav().CodecContext.create(setup.name, "r")
        for name, value in zip(setup._fields[1:], setup[1:], strict=True):
            setattr(self.codec, name, value)
        # Whether it would decode as a new one does, so that no result depends on earlier samples.
        self.is_as_new = True
        self._length_width = 0
        if setup.name in _PLAIN_UNITS:
            at, self._plain, self._mask = _PLAIN_UNITS[setup.name]
            extradata = self.codec.extradata or b""
            self.is_as_new = len(extradata) > at and extradata[0] == 1
            self._length_width = self.is_as_new and (extradata[at] & 3) + 1

    def packet(self, data: bytes, tick: int) -> Any:
        """The packet to give it. Parameter sets and messages in one outlast a flush."""
        at, width = 0, self._length_width
        while width and self.is_as_new and at + width < len(data):
            self.is_as_new = data[at + width] & self._mask in self._plain
            at += width + int.from_bytes(data[at : at + width])
        # Decoders read past a packet's end, and only one of FFmpeg's own is padded for that.
        packet = pyav().Packet(len(data))
        packet.update(data)
        packet.pts = tick
        return packet


_idle = Recent[Decoder](_MOST_BYTES)


@contextlib.contextmanager
def borrowed(setup: Setup, open_gop: bool) -> Iterator[Decoder]:
    """One that has raised an error isn't used again. `open_gop` is among its fixed options."""
    decoder = _idle.take((setup, open_gop)) or Decoder(setup)
    yield decoder
    codec = decoder.codec
    codec.skip_frame = "DEFAULT"
    nbytes = max(codec.width * codec.height * _BYTES_A_PIXEL, _LEAST_BYTES)
    if not decoder.is_as_new:
        decoder.start_afresh(setup)
    _idle.put((setup, open_gop), decoder, nbytes)
