"""Handlers for `Pipe.decode`, which turn the bytes of files into values."""

import io
import json
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from feedline import arguments, audio, video
from feedline.lazy import require
from feedline.ops.decode import ByExtension, Handler, extension
from feedline.transforms.base import is_decoder
from feedline.vision import Decode
from feedline.vision.image_file import ImageFile

__all__ = ["basichandlers", "extension", "handle_extension", "imagehandler"]

_NPY_VERSION_1 = b"\x93NUMPY\x01\x00"

_MODES = "l", "rgb", "rgba"
# Each spec's container, Pillow mode, and whether it keeps bytes.
_IMAGE_SPECS = {
    f"{kind}{mode}{bits}": (kind, mode.upper(), bool(bits))
    for kind in ("", "chw", "torch", "pil")
    for mode in _MODES
    for bits in (("",) if kind == "pil" else ("", "8"))
}
_IMAGE_SPECS |= {kind: _IMAGE_SPECS[f"{kind}rgb"] for kind in ("chw", "torch", "pil")}
_IMAGE_SPECS["unchanged"] = "", "unchanged", True


def handle_extension(extensions: str, fn: Callable[[bytes], Any]) -> Handler:
    """Makes a handler that calls `fn(data)` for these extensions, which spaces separate.

    The dict `{extensions: fn}` does the same.

    Examples:
        >>> from feedline.decoding import handle_extension
        >>> list(fl.source([("a.csv", b"1 2")]).decode(handle_extension("csv tsv", bytes.split)))
        [('a.csv', [b'1', b'2'])]
    """
    return ByExtension({extensions: fn})


def imagehandler(spec: str, apply_exif_orientation: bool = True) -> Handler:
    """Makes a handler of images.

    Args:
        spec: "l", "rgb" or "rgba" gives float32 in [0, 1], channels last, and the suffix "8" gives
            uint8. The prefix "chw" puts channels first, "torch" makes a tensor of that, and "pil"
            gives a Pillow image. A prefix alone means RGB. "unchanged" is
            `vision.Decode(mode="unchanged")`.
        apply_exif_orientation: Turns images upright, as in `vision.Decode`.

    Examples:
        >>> from feedline.decoding import imagehandler
        >>> list(fl.source([{"pgm": b"P5 2 1 255 ab"}]).decode(imagehandler("l8")))
        [{'pgm': array([[97, 98]], dtype=uint8)}]

    Notes:
        Floats keep an image's precision: 16-bit samples are divided by 65,535, and a file's floats
        keep their values, also outside [0, 1]. Only a colour TIFF in separate planes or as CMYK is
        cut to 8 bits.
    """
    arguments.choice("imagehandler: spec", spec, list(_IMAGE_SPECS))
    arguments.choice("imagehandler: apply_exif_orientation", apply_exif_orientation, (False, True))
    function = partial(_image, *_IMAGE_SPECS[spec], apply_exif_orientation)
    return ByExtension({Decode._extensions: function}, "image")


def _image(kind: str, mode: str, keeps_bytes: bool, turns: bool, data: bytes) -> Any:
    file = ImageFile(data)
    if mode == "unchanged":
        return file.unchanged(turns)
    if kind == "pil":
        return file.converted(mode, turns).copy()  # a plain image, which holds no file
    floats = None if keeps_bytes else file.floats(mode, turns)
    pixels = np.asarray(file.converted(mode, turns)) if floats is None else floats
    if kind:
        pixels = np.atleast_3d(pixels).transpose(2, 0, 1)
    pixels = np.array(pixels, np.uint8 if keeps_bytes else np.float32, order="C")
    if not keeps_bytes and floats is None:
        pixels /= 255
    return require("torch", "torch").from_numpy(pixels) if kind == "torch" else pixels


def _integer(data: bytes) -> int | bytes:
    if not data.strip():
        raise ValueError("it is empty")
    try:
        return int(data)
    except ValueError:  # an id or a class may be a name
        return data


def _array(data: bytes) -> Any:
    length_end = 10 if data.startswith(_NPY_VERSION_1) else 12
    start = length_end + int.from_bytes(data[8:length_end], "little")
    shape, is_fortran, dtype, size = _array_header(data[:start])
    if size > len(data) - start and not dtype.hasobject:  # NumPy would allocate before it reads
        raise ValueError(
            f"its shape {shape} needs {size:,} bytes, and the limit is the {len(data) - start:,} "
            "that it holds. Replace or remove it."
        )
    if dtype.kind in "biufc":
        return np.ndarray(shape, dtype, data, start, order="F" if is_fortran else "C").copy("K")
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


@lru_cache(4096)  # NumPy takes far longer over a header than over a sample's numbers
def _array_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The shape, whether the order is Fortran's, the dtype, and the bytes of data."""
    formats, file = np.lib.format, io.BytesIO(header)
    is_first = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape {shape} is negative. Replace or remove it.")
    return shape, is_fortran, dtype, math.prod(shape) * dtype.itemsize


def _torch_object(data: bytes) -> Any:
    return require("torch", "torch").load(io.BytesIO(data), "cpu", weights_only=False)


basichandlers: Handler = ByExtension(
    {
        "txt text transcript": bytes.decode,
        "cls cls2 class count index inx id": _integer,
        "json jsn": json.loads,
        "npy": _array,
    }
)
_KINDS = {Decode: "image", audio.Decode: "sound", video.Clip: "video"}
_PICKLES = {"pickle pyd": pickle.loads, "pt": _torch_object}


def chosen_handlers(given: Sequence[Any], allow_pickle: bool) -> list[Handler]:
    """The handlers that these arguments of `Pipe.decode` stand for."""
    arguments.choice("decode: allow_pickle", allow_pickle, (False, True))
    given = given or [basichandlers, imagehandler("chw")]
    return [*map(_as_handler, [*given, *([_PICKLES] if allow_pickle else [])])]


def _as_handler(given: Any) -> Handler:
    if is_decoder(given):
        kind = next((kind for cls, kind in _KINDS.items() if isinstance(given, cls)), None)
        return ByExtension({given._extensions: given}, kind)
    if isinstance(given, Mapping):
        return ByExtension(given)
    handler: Handler = arguments.function("decode: a handler that is no dict", given)
    return handler
