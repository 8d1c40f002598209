"""A JPEG's header, and an area of its pixels.

OpenCV decodes only whole files, so it is given a smaller file that is cut out of the real one.
"""

import re
import struct
from typing import NamedTuple

import numpy as np

from feedline.vision.image_file import check_size
from feedline.vision.images import Image, decoded, opencv, window

# Top, left, height and width.
Box = tuple[int, int, int, int]

_BASELINE, _FRAMES = 0xC0, {0xC0, 0xC1, 0xC2}
_SCAN, _RESTARTS, _EXIF = 0xDA, 0xDD, 0xE1
_SEGMENT = struct.Struct(">xBHBHHB")
_END = b"\xff\xd9"
_RESTART_CYCLE = bytes(range(0xD0, 0xD8))
# EXIF's orientation, if it isn't upright, in both byte orders. A false match only costs time.
_TURNED = re.compile(b"(?s)\1\x12.{6}\0[\2-\x08]"), re.compile(b"(?s)\x12\1.{6}[\2-\x08]\0")
# A row's colours are interpolated from the next row of colour samples, which stands for two.
_MARGIN_ROWS = 2
# libjpeg doesn't interpolate the colours of a narrower image.
_LEAST_WIDTH = 5


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    # Where the height is stored, and where the pixels begin.
    height_at: int
    scan_at: int
    # Whether the pixels are stored once, from top to bottom.
    is_top_down: bool
    has_exif: bool
    # The blocks (MCUs) from one restart marker to the next, or 0 without markers.
    restart_interval: int


def opencv_header(data: bytes) -> Header | None:
    """None for what Pillow does better: other formats, CMYK, and saying what is wrong.

    Pillow would take twenty times as long to tell.
    """
    offset = 2 if data.startswith(b"\xff\xd8") else len(data)
    frame, markers, interval = None, set(), 0
    while offset + _SEGMENT.size <= len(data) and data[offset] == 0xFF:
        marker, length, first, height, width, channels = _SEGMENT.unpack_from(data, offset)
        if marker == _SCAN and frame:
            is_top_down = _BASELINE in markers and first == frame[2]
            header = Header(*frame, offset + 2 + length, is_top_down, _EXIF in markers, interval)
            check_size(header.height, header.width)
            is_ordinary = header.channels != 4 and header.height and header.width
            # An end marker before the pixels is only a thumbnail's, and the file is truncated.
            return header if is_ordinary and data.rfind(_END) >= header.scan_at else None
        if marker in _FRAMES:
            frame = height, width, channels, offset + 5
        elif marker == _RESTARTS:
            interval = int.from_bytes(data[offset + 4 : offset + 6], "big")
        markers.add(marker)
        offset += 2 + length
    return None


def can_be_cut(data: bytes, header: Header) -> bool:
    """Whether the pixels are stored in the order in which they are shown."""
    may_turn = header.has_exif and any(tag.search(data, 0, header.scan_at) for tag in _TURNED)
    return header.is_top_down and not may_turn


def area(data: bytes, header: Header, box: Box) -> Image | None:
    """The box's RGB pixels, as in the whole image. None if the whole file must be decoded."""
    top, left, height, width = box
    cut = _blocks_around if header.restart_interval else _rows_down_to
    if (part := cut(data, header, box)) is None:
        return None
    file, (first_row, first_column, rows, columns) = part
    struct.pack_into(">HH", file, header.height_at, rows, columns)
    if (image := decoded(file, opencv().IMREAD_COLOR_RGB)) is None:
        return None
    return window(image, top - first_row, left - first_column, height, width)


def _rows_down_to(data: bytes, header: Header, box: Box) -> tuple[bytearray, Box] | None:
    """A file that ends below the box, and the part of the image that it is to give."""
    if (rows := box[0] + box[2] + _MARGIN_ROWS) >= header.height:
        return None
    # Without its end marker, or libjpeg would complain of the bytes left over.
    scan = np.frombuffer(data, np.uint8, offset=header.scan_at)
    end = int(((scan[:-1] == _END[0]) & (scan[1:] == _END[1])).argmax())  # `find` is slow
    file = bytearray(memoryview(data)[: header.scan_at + end])
    file += bytes(64)
    return file, (0, 0, rows, header.width)


def _blocks_around(data: bytes, header: Header, box: Box) -> tuple[bytearray, Box] | None:
    """A file of the tiles that the box touches, and their part of the image.

    A tile is the blocks between two restart markers, which depend on no others.
    """
    block_height, block_width = _block_size(data, header)
    if not block_height or not block_width:
        return None
    across, rest = divmod(-(-header.width // block_width), header.restart_interval)
    down, tile_width = -(-header.height // block_height), block_width * header.restart_interval
    if rest or (edges := _tile_edges(data, header.scan_at, down * across)) is None:
        return None
    top, left, height, width = box
    # Subsampled colours are interpolated from their neighbours, so those are decoded too.
    above, beside = int(block_height > 8), int(block_width > 8)
    rows = _tiles(top - above, top + height + above, block_height, down)
    start = min(left - beside, header.width - _LEAST_WIDTH)
    columns = _tiles(start, left + width + beside, tile_width, across)

    starts = edges[:-1].reshape(down, across)[rows, columns.start]
    ends = edges[1:].reshape(down, across)[rows, columns]
    view, spans = memoryview(data), zip(starts.tolist(), ends[:, -1].tolist(), strict=True)
    file = bytearray().join([view[: header.scan_at], *[view[start:end] for start, end in spans]])
    # Each tile ends with its marker, and the markers must count up from the first again.
    moves = (ends[:, -1] - starts).cumsum() - ends[:, -1] + (header.scan_at - 1)
    np.frombuffer(file, np.uint8)[(ends + moves[:, None]).ravel()] = _markers(ends.size)

    top, left = rows.start * block_height, columns.start * tile_width
    bottom = min(rows.stop * block_height, header.height)
    right = min(columns.stop * tile_width, header.width)
    return file, (top, left, bottom - top, right - left)


def _block_size(data: bytes, header: Header) -> tuple[int, int]:
    """An MCU's height and width."""
    if header.channels == 1:
        return 8, 8
    samplings = data[header.height_at + 6 : header.height_at + 5 + 3 * header.channels : 3]
    down = max([both & 15 for both in samplings], default=0)
    return 8 * down, 8 * (max(samplings, default=0) >> 4)


def _tiles(start: int, stop: int, size: int, count: int) -> slice:
    """The tiles that hold these pixels, along one axis."""
    return slice(max(start // size, 0), min(-(-stop // size), count))


def _tile_edges(data: bytes, scan_at: int, tiles: int) -> Image | None:
    """Where each tile begins, and the last ends. None unless every marker is as it should be."""
    scan = np.frombuffer(data, np.uint8, offset=scan_at)
    # Among the pixels, a zero follows each 0xFF that begins no marker.
    found = ((scan[:-1] == 0xFF) & (scan[1:] != 0)).nonzero()[0][:tiles]
    if len(found) < tiles or scan[1:][found].tobytes() != _markers(tiles).tobytes():
        return None
    return np.concatenate(([scan_at], found + (scan_at + 2)))


def _markers(tiles: int) -> Image:
    """The second byte of the marker after each tile."""
    restarts = _RESTART_CYCLE * (tiles // len(_RESTART_CYCLE) + 1)
    return np.frombuffer(restarts[: tiles - 1] + _END[1:], np.uint8)
