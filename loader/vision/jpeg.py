"""Ordinary JPEGs through OpenCV, which can stop decoding after the rows that a crop needs."""

import struct
from typing import NamedTuple

import numpy as np

from feedline.vision.images import Image, opencv

_BASELINE, _FRAMES = 0xC0, {0xC0, 0xC1, 0xC2}
_SCAN, _RESTARTS, _EXIF = 0xDA, 0xDD, 0xE1
_END = b"\xff\xd9"
# A row's colours are interpolated from the next row of colour samples, which stands for two.
_MARGIN_ROWS = 2


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    # Where the height is stored, and where the pixels begin.
    height_at: int
    scan_at: int
    # Whether the pixels are stored once, from top to bottom, and need no turning.
    is_top_down: bool


def read_header(data: bytes) -> Header | None:
    """None for anything unusual. Pillow would take twenty times as long to tell."""
    offset = 2 if data.startswith(b"\xff\xd8") else len(data)
    frame, markers = None, set()
    while offset + 10 <= len(data) and data[offset] == 0xFF:
        marker, length, first, height, width, channels = struct.unpack_from(
            ">xBHBHHB", data, offset
        )
        if marker == _SCAN and frame:
            is_plain = _BASELINE in markers and markers.isdisjoint((_RESTARTS, _EXIF))
            return Header(*frame, offset + 2 + length, is_plain and first == frame[2])
        if marker in _FRAMES:
            frame = height, width, channels, offset + 5
        markers.add(marker)
        offset += 2 + length
    return None


def is_whole(data: bytes, header: Header) -> bool:
    """Whether the file isn't truncated. An end marker before the pixels is only a thumbnail's."""
    return data.rfind(_END) >= header.scan_at


def decoded(data: bytes | bytearray, flags: int) -> Image | None:
    image: Image | None = opencv().imdecode(np.frombuffer(data, np.uint8), flags)
    return image


def top_rows(data: bytes, header: Header, rows: int) -> Image | None:
    """An RGB image whose first `rows` are the file's. None if the whole file must be decoded."""
    if (rows := rows + _MARGIN_ROWS) >= header.height:
        return None
    # Without its end marker, or libjpeg would complain of the bytes left over.
    scan = np.frombuffer(data, np.uint8, offset=header.scan_at)
    end = int(((scan[:-1] == _END[0]) & (scan[1:] == _END[1])).argmax())  # `find` is slow
    shorter = bytearray(memoryview(data)[: header.scan_at + end])
    shorter += bytes(64)
    struct.pack_into(">H", shorter, header.height_at, rows)
    return decoded(shorter, opencv().IMREAD_COLOR_RGB)
