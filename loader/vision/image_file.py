"""An image file's pixels through Pillow, and through OpenCV where Pillow would lose bits.

Of its metadata only the orientation counts. A file whose metadata is broken is read without it.
"""

import io
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.vision.images import GREY_WEIGHTS, Image, decoded, opencv, opened, pillow

# Above a 150-megapixel photograph, and below what Pillow takes for a decompression bomb.
MOST_PIXELS = 175_000_000

_WIDTH, _HEIGHT, _BITS, _COLOURS, _CHANNELS, _PLANES = 256, 257, 258, 262, 277, 284  # TIFF's tags
_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # by colour type
_GREY_WEIGHTS = np.array(GREY_WEIGHTS, np.float32)
ORIENTATION = 0x0112
PNG = b"\x89PNG\r\n\x1a\n"
TIFF = b"II*\0", b"MM\0*"

# Pillow's transpositions that make each EXIF orientation upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SCAN, _COMMENT, _APPLICATIONS = 0xDA, 0xFE, range(0xE0, 0xF0)
# The segments that tell a JPEG's colour space, with their least lengths.
_COLOUR_SPACES = {b"JFIF\0": 14, b"Adobe": 12}
# The tags that give a TIFF's size, samples, palette, compression and strips or tiles.
_PIXEL_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320}
_PIXEL_TAGS |= {322, 323, 324, 325, 338, 339, 347, *range(512, 533)}


def check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise DataError(
            f"the image has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}. Scale it "
            "down or cut it into tiles."
        )


class ImageFile:
    """A decoded file. `before_load` is given the Pillow image when only its header is read."""

    def __init__(self, data: bytes, before_load: Callable[[Any], None] | None = None) -> None:
        self._data, self._before_load = data, before_load
        self._image: Any = None  # stays so for a TIFF that only OpenCV can read
        # The value of white in a PNM file, which Pillow scales to the whole range.
        self._white: int | None = None
        try:
            self._load(data)
        except DataError:
            raise
        except Exception as error:
            is_unknown = isinstance(error, pillow().UnidentifiedImageError)
            if not self._load_without_metadata() and not (is_unknown and _is_deep_tiff(data)):
                raise
        self.orientation = 1 if self._image is None else _orientation(self._image)

    def _load(self, data: bytes) -> None:
        image = opened(data)
        if self._before_load:
            self._before_load(image)
        if image.format == "PPM" and image.mode != "1" and image.tile[0][0].startswith("ppm"):
            self._white = image.tile[0][3][-1]
        image.load()
        self._image = image

    def _load_without_metadata(self) -> bool:
        tried = self._data
        for keeps_orientation in (True, False):
            if (data := _stripped(self._data, keeps_orientation)) != tried:
                try:
                    self._load(tried := data)
                except DataError:
                    raise
                except Exception:  # the caller raises the whole file's error
                    continue
                return True
        return False

    def converted(self, mode: str, turns: bool) -> Any:
        """A Pillow image in one of the modes with 8 bits."""
        if (image := self._image) is None:
            raise DataError(
                'the TIFF has samples of over 8 bits that only "unchanged" can give. Use '
                'vision.Decode(mode="unchanged") or imagehandler("unchanged").'
            )
        if image.mode == "F" or (image.mode == "I" and not _fits_16_bits(image)):
            raise DataError(
                f"the image has {'floats' if image.mode == 'F' else 'integers beyond 16 bits'}, "
                'and nothing says which value is white. Use vision.Decode(mode="unchanged") or '
                'imagehandler("unchanged"), and scale it with a map.'
            )
        if image.mode.startswith("I"):  # Pillow would clip 16 bits instead of scaling them
            image = pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")
        image = image if image.mode == mode else image.convert(mode)  # which always copies
        return _upright(image, self.orientation if turns else 1)

    def unchanged(self, turns: bool) -> Image:
        """The stored samples, or a palette's indices, as HW or HWC."""
        image = self._image
        if self._has_deep_channels():
            pixels = self._with_opencv()
        elif image.mode == "1":  # OpenCV takes no booleans
            pixels = np.asarray(image).astype(np.uint8)
        elif image.format == "PPM" and image.mode != "F":
            kind, pixels = np.uint16 if image.mode == "I" else np.uint8, np.asarray(image)
            if self._white:
                pixels = np.rint(pixels * (self._white / np.iinfo(kind).max))
            pixels = pixels.astype(kind)
        else:
            pixels = np.asarray(image)
        if turns:
            pixels = pixels.swapaxes(0, 1) if self.orientation > 4 else pixels
            down = -1 if self.orientation in (3, 4, 7, 8) else 1
            pixels = pixels[::down, :: -1 if self.orientation in (2, 3, 6, 7) else 1]
        return np.array(pixels, pixels.dtype.newbyteorder("="), order="C")

    def floats(self, mode: str, turns: bool) -> Image | None:
        """float32 with 1 for white, where `converted` would lose bits. Floats keep their values."""
        if self._has_deep_channels():
            if self._image is not None and not _suits_opencv(self._data):
                return None
        elif not self._image.mode.startswith(("I", "F")):
            return None
        stored = self.unchanged(turns)
        pixels = np.atleast_3d(stored).astype(np.float32)
        if stored.dtype.kind != "f":
            pixels /= self._white or 65535
        channels = pixels.shape[2]
        colours = pixels[..., : 1 if channels < 3 else 3]
        if mode == "L":
            return colours[..., 0] if channels < 3 else (colours * _GREY_WEIGHTS).sum(2)
        result = np.ones((*pixels.shape[:2], len(mode)), np.float32)
        result[..., :3] = colours
        if mode == "RGBA" and channels in (2, 4):
            result[..., 3] = pixels[..., -1]
        return result

    def _has_deep_channels(self) -> bool:
        """Whether Pillow has cut the samples to 8 bits, as it does if a pixel has several."""
        if (image := self._image) is None:
            return True
        if len(image.getbands()) == 1:
            return False
        if image.format == "PNG":
            return self._data[24] == 16
        return _is_deep_tiff(self._data) or (self._white or 0) > 255

    def _with_opencv(self) -> Image:
        pixels = None
        if _suits_opencv(self._data):
            data = _stripped(self._data, keeps_orientation=True)
            pixels = decoded(data, opencv().IMREAD_UNCHANGED)
        if pixels is None or pixels.itemsize == 1:
            raise DataError(
                "the image's samples of over 8 bits can't be decoded. If the file is whole, save "
                "it as grey, RGB or RGBA with the channels interleaved."
            )
        if pixels.ndim == 3:
            # OpenCV gives BGR or BGRA, also for grey with alpha or for one transparent colour.
            channels = pixels.shape[2]
            if self._data.startswith(PNG):
                channels = _PNG_CHANNELS[self._data[25]]
            pixels = pixels[..., [0, 3] if channels == 2 else [2, 1, 0, 3][:channels]]
        return pixels


def _fits_16_bits(image: Any) -> bool:
    least, most = image.getextrema()
    return bool(least >= 0 and most <= 65535)


def _tiff_tags(data: bytes) -> dict[int, Any]:
    """The tags that describe a TIFF's pixels. Empty for any other file."""
    if not data.startswith(TIFF):
        return {}
    try:
        tags = pillow("TiffImagePlugin").ImageFileDirectory_v2(data[:8])
        file = io.BytesIO(_stripped(data, keeps_orientation=False))
        file.seek(tags.next)
        tags.load(file)
        return dict(tags)
    except Exception:  # Pillow's parser raises many kinds
        return {}


def _is_deep_tiff(data: bytes) -> bool:
    """Whether it has float64 samples, or several of over 8 bits in a pixel."""
    tags = _tiff_tags(data)
    height, width, bits = tags.get(_HEIGHT), tags.get(_WIDTH), tags.get(_BITS, (1,))[0]
    if not (isinstance(height, int) and isinstance(width, int) and isinstance(bits, int)):
        return False
    if is_deep := bits == 64 or (bits > 8 and tags.get(_CHANNELS, 1) != 1):
        check_size(height, width)
    return is_deep


def _suits_opencv(data: bytes) -> bool:
    """False for TIFFs in planes or other colour spaces, of which it would give wrong values."""
    tags = _tiff_tags(data)
    layout = tags.get(_COLOURS), tags.get(_CHANNELS, 1), tags.get(_PLANES, 1)
    return not tags or layout in ((1, 1, 1), (2, 3, 1), (2, 4, 1))


def _orientation(image: Any) -> int:
    """The EXIF orientation of a loaded Pillow image. It is 1, upright, if it can't be read."""
    try:
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
            # Like OpenCV, which decodes these as RGB, take no orientation from XMP.
            exif = pillow().Exif()
            exif.load(image.info.get("exif", b""))
        else:
            exif = image.getexif()
        found = exif.get(ORIENTATION)
        return int(found) if found in _TURNS else 1
    except Exception:  # Pillow's parser raises many kinds
        return 1


def _upright(image: Any, orientation: int) -> Any:
    """A Pillow image, turned. `exif_transpose` would also write the EXIF anew, which can fail."""
    if orientation == 1:
        return image
    turned = image.transpose(pillow().Transpose[_TURNS[orientation]])
    for name in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):
        turned.info.pop(name, None)  # or the next reader would turn it again
    return turned


def _stripped(data: bytes, keeps_orientation: bool) -> bytes:
    """A PNG, JPEG or TIFF without its metadata. Any other file is returned as it is."""
    if data.startswith(PNG):
        return _stripped_png(data, keeps_orientation)
    if data.startswith(b"\xff\xd8"):
        return _stripped_jpeg(data, keeps_orientation)
    return _stripped_tiff(data, keeps_orientation) if data.startswith(TIFF) else data


def _stripped_png(data: bytes, keeps_exif: bool) -> bytes:
    kept, start = [PNG], len(PNG)
    while start + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        chunk = data[start : start + length + 12]
        start += len(chunk)
        if name == b"eXIf":
            is_kept = keeps_exif and zlib.crc32(chunk[4:-4]).to_bytes(4, "big") == chunk[-4:]
        else:  # an optional chunk's name begins in lower case
            is_kept = not name[:1].islower() or name == b"tRNS"
        if is_kept:
            kept.append(chunk)
    return b"".join(kept)


def _stripped_jpeg(data: bytes, keeps_exif: bool) -> bytes:
    kept, start = [data[:2]], 2
    while start + 4 <= len(data) and data[start] == 0xFF and data[start + 1] not in (_SCAN, 0xFF):
        marker, length = struct.unpack_from(">xBH", data, start)
        segment = data[start : start + 2 + length]
        start += len(segment)
        name = segment[4:9]
        is_metadata = marker == _COMMENT or marker in _APPLICATIONS
        is_colour_space = name in _COLOUR_SPACES and length - 2 >= _COLOUR_SPACES[name]
        if not is_metadata or is_colour_space or (keeps_exif and name == b"Exif\0"):
            kept.append(segment)
    return b"".join([*kept, data[start:]])


def _stripped_tiff(data: bytes, keeps_orientation: bool) -> bytes:
    order: Any = "little" if data.startswith(b"II") else "big"
    start = int.from_bytes(data[4:8], order)
    end = start + 2 + 12 * int.from_bytes(data[start : start + 2], order)
    if end > len(data):
        return data
    tags = _PIXEL_TAGS | {ORIENTATION} if keeps_orientation else _PIXEL_TAGS
    entries = [data[at : at + 12] for at in range(start + 2, end, 12)]
    kept = [entry for entry in entries if int.from_bytes(entry[:2], order) in tags]
    # The directory keeps its length, since the entries point to places in the file.
    directory = b"".join([len(kept).to_bytes(2, order), *kept]).ljust(end - start, b"\0")
    return data[:start] + directory + data[end:]
