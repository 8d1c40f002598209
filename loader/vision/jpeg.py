"""A JPEG's header, and an area of its pixels.

OpenCV decodes only whole files, so it is given a smaller file that is cut out of the real one.
"""

import re
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.vision.image_file import check_size
from feedline.vision.images import Image, decoded, opencv, window

# Top, left, height and width.
Box = tuple[int, int, int, int]
Offsets = NDArray[np.intp]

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


class Tiles(NamedTuple):
    """The runs of blocks between restart markers, each of which depends on no other."""

    block_height: int
    block_width: int
    # Each tile's first byte in the file and the byte after its marker, by row and column.
    starts: Offsets
    ends: Offsets


class Areas:
    """Decodes areas of one file, to the RGB pixels that they have in the whole image."""

    def __init__(self, data: bytes, header: Header, tiles: Tiles | None) -> None:
        self._data, self._header, self._tiles = data, header, tiles
        self.shape = header.height, header.width, 3

    def decoded(self, box: Box) -> Image | None:
        """None if the whole file must be decoded."""
        data, header, (top, left, height, _) = self._data, self._header, box
        if self._tiles:
            file, part = _tiles_around(data, header, self._tiles, box)
        elif (rows := top + height + _MARGIN_ROWS) < header.height:
            file, part = _without_end(data, header), (0, 0, rows, header.width)
        else:
            return None
        struct.pack_into(">HH", file, header.height_at, *part[2:])
        image = decoded(file, opencv().IMREAD_COLOR_RGB)
        return None if image is None else window(image, top - part[0], left - part[1], *box[2:])


def areas_of(data: bytes) -> Areas | None:
    """None for a file that can only be decoded whole."""
    header = opencv_header(data)
    if not header or not header.is_top_down:
        return None
    if header.has_exif and any(tag.search(data, 0, header.scan_at) for tag in _TURNED):
        return None
    if not header.restart_interval:
        return Areas(data, header, None)
    return Areas(data, header, tiles) if (tiles := _tiles_of(data, header)) else None


def _without_end(data: bytes, header: Header) -> bytearray:
    """With its end marker, libjpeg would complain of the bytes that a shorter image leaves over."""
    scan = np.frombuffer(data, np.uint8, offset=header.scan_at)
    end = int(((scan[:-1] == _END[0]) & (scan[1:] == _END[1])).argmax())  # `find` is slow
    return bytearray().join((memoryview(data)[: header.scan_at + end], bytes(64)))


def _tiles_of(data: bytes, header: Header) -> Tiles | None:
    """None unless they form a grid, and every marker is as it should be."""
    block_height, block_width = _block_size(data, header)
    if not block_height or not block_width:
        return None
    across, rest = divmod(-(-header.width // block_width), header.restart_interval)
    if rest:
        return None
    count = across * -(-header.height // block_height)
    scan = np.frombuffer(data, np.uint8, offset=header.scan_at)
    # Among the pixels, a zero follows each 0xFF that begins no marker.
    found = ((scan[:-1] == 0xFF) & (scan[1:] != 0)).nonzero()[0][:count]
    if len(found) < count or scan[1:][found].tobytes() != _markers(count):
        return None
    edges = np.concatenate(([header.scan_at], found + (header.scan_at + 2)))
    starts, ends = edges[:-1].reshape(-1, across), edges[1:].reshape(-1, across)
    return Tiles(block_height, block_width, starts, ends)


def _block_size(data: bytes, header: Header) -> tuple[int, int]:
    """An MCU's height and width."""
    if header.channels == 1:
        return 8, 8
    samplings = data[header.height_at + 6 : header.height_at + 5 + 3 * header.channels : 3]
    down = max([both & 15 for both in samplings], default=0)
    return 8 * down, 8 * (max(samplings, default=0) >> 4)


def _tiles_around(data: bytes, header: Header, tiles: Tiles, box: Box) -> tuple[bytearray, Box]:
    """A file of the tiles that the box touches, and their part of the image."""
    top, left, height, width = box
    tile_height, tile_width = tiles.block_height, tiles.block_width * header.restart_interval
    # Subsampled colours are interpolated from their neighbours, so those are decoded too.
    above, beside = int(tiles.block_height > 8), int(tiles.block_width > 8)
    rows = _covering(top - above, top + height + above, tile_height)
    start = min(left - beside, header.width - _LEAST_WIDTH)
    columns = _covering(start, left + width + beside, tile_width)

    ends, view = tiles.ends[rows, columns], memoryview(data)
    pieces, moves, length = [view[: header.scan_at]], [], header.scan_at
    spans = zip(tiles.starts[rows, columns.start].tolist(), ends[:, -1].tolist(), strict=True)
    for start, end in spans:
        pieces.append(view[start:end])
        moves.append(length - start - 1)
        length += end - start
    file = bytearray().join(pieces)
    # Each tile ends with its marker, and the markers must count up from the first again.
    numbers_at = (ends + np.array(moves)[:, None]).ravel()
    np.frombuffer(file, np.uint8)[numbers_at] = np.frombuffer(_markers(ends.size), np.uint8)

    top, left = rows.start * tile_height, columns.start * tile_width
    bottom = min(rows.stop * tile_height, header.height)
    right = min(columns.stop * tile_width, header.width)
    return file, (top, left, bottom - top, right - left)


def _covering(start: int, stop: int, size: int) -> slice:
    """The tiles that hold these pixels, along one axis."""
    return slice(max(start // size, 0), -(-stop // size))


def _markers(count: int) -> bytes:
    """The second byte of the marker after each of so many tiles."""
    return (_RESTART_CYCLE * (count // len(_RESTART_CYCLE) + 1))[: count - 1] + _END[1:]
