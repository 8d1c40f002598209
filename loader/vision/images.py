"""What all image transforms need: the libraries, and checks of images and arguments."""

import functools
import io
import numbers
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from feedline import arguments, lazy
from feedline.errors import ArgumentError
from feedline.transforms.base import is_file_struct
from feedline.transforms.companions import MOST_CHANNELS, has_bands

Image = NDArray[Any]
Size = int | tuple[int, int] | list[int]
Method = TypeVar("Method", bound=Callable[..., Any])

GREY_WEIGHTS = 0.299, 0.587, 0.114
# A file with one of these is an image, whatever is in it and whether or not Pillow is installed.
EXTENSIONS = (
    *("jpg", "jpeg", "jfif", "jpe", "mpo", "png", "apng", "webp", "bmp", "gif", "tif", "tiff"),
    *("ppm", "pgm", "pbm", "pnm", "pfm", "avif", "jp2", "j2k", "j2c", "jpc", "jpf", "jpx", "qoi"),
)
# Pillow runs Ghostscript for EPS, which IPTC may hold, and only recognizes the others.
_UNREAD_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}


@functools.cache
def opencv() -> Any:
    return lazy.require("cv2", "vision")


@functools.cache
def pillow(module: str = "Image") -> Any:
    return lazy.require(f"PIL.{module}", "vision")


@functools.cache
def _has_pillow() -> bool:
    """The first call also loads its plugins."""
    try:
        pillow().preinit()  # so that the usual formats are tried first
    except lazy.MissingExtraError:
        return False
    pillow().init()
    return True


@functools.lru_cache(1)
def _readable(extension_count: int) -> tuple[tuple[str, ...], frozenset[str]]:
    """The count is the cache's key, since a plugin such as pillow-heif may come at any time."""
    formats = [name for name in pillow().ID if name not in _UNREAD_FORMATS]
    formats.sort(key=lambda name: pillow().OPEN[name][1] is None)  # without a signature, it is slow
    endings = frozenset(end[1:] for end, name in pillow().EXTENSION.items() if name in formats)
    return tuple(formats), endings


def readable_extensions() -> frozenset[str]:
    return _readable(len(pillow().EXTENSION))[1] if _has_pillow() else frozenset()


def opened(data: bytes) -> Any:
    """A Pillow image of which only the header is read."""
    formats = _readable(len(pillow().EXTENSION))[0] if _has_pillow() else ()
    return pillow().open(io.BytesIO(data), formats=formats)


def is_image_file(data: bytes) -> bool:
    """Whether it begins like one."""
    if not _has_pillow():
        return False
    try:
        opened(data)
    except Exception as error:  # any other than this one is from the reader of a damaged image
        return not isinstance(error, pillow().UnidentifiedImageError)
    return True


def decoded(data: bytes | bytearray, flags: int) -> Image | None:
    image: Image | None = opencv().imdecode(np.frombuffer(data, np.uint8), flags)
    return image


def as_image(value: Any) -> Image:
    """An HW or HWC array, or a Pillow image as one."""
    if type(value) is not np.ndarray:
        if isinstance(value, bytes | bytearray | memoryview) or is_file_struct(value):
            raise TypeError("it needs an image, not encoded bytes. Put vision.Decode() before it.")
        first: Any = value[0] if isinstance(value, tuple) and value else None
        begins_with_image = hasattr(first, "__array_interface__") and np.ndim(first) > 1
        if isinstance(value, dict) or begins_with_image:
            raise TypeError("it needs an image. For a whole sample, call transform.apply(sample).")
        if getattr(value, "mode", None) in ("P", "CMYK", "1"):
            value = value.convert("RGB")
        value = np.asarray(value)
    if not value.size or not (
        value.ndim == 2 or (value.ndim == 3 and _ends_in_channels(value.shape))
    ):
        raise TypeError(
            f"it needs one image as (height, width, channels), not the shape {value.shape}. "
            + _layout_remedy(value)
        )
    image: Image = value
    return image


def _ends_in_channels(shape: tuple[int, ...]) -> bool:
    return shape[-1] <= MOST_CHANNELS or has_bands(shape)


def _layout_remedy(array: Image) -> str:
    if is_channels_first(array):
        return (
            "Its channels come first. If decode() made it, pass that vision.Decode() as a handler; "
            "otherwise transpose it, or apply this earlier."
        )
    if array.ndim > 3:
        return "If that is a batch, or a clip with its channels first, apply this earlier."
    remedy = "Check that it is given the sample's image, or name the field with input_col."
    if array.ndim == 3 and array.size:
        remedy += " Over 4 channels come last, and are fewer than either side unless it is square."
    return remedy


def is_channels_first(value: Any) -> bool:
    """Whether it is CHW. One that is at most 4 wide can't be told from HWC, and counts as that."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) == 3 and 0 < shape[0] <= MOST_CHANNELS < shape[2] and shape[1] > 0


def channels_last(image: Any) -> Any:
    """A CHW image as HWC, and anything else as it is."""
    return np.moveaxis(np.asarray(image), 0, 2).copy() if is_channels_first(image) else image


def keeping_layout(method: Method) -> Method:
    """Lets a method for HWC images take a CHW one, such as `decode` gives, and return CHW."""

    @functools.wraps(method)
    def either(self: Any, image: Any, /, *rest: Any) -> Any:
        if not is_channels_first(image):
            return method(self, image, *rest)
        return np.moveaxis(method(self, channels_last(image), *rest), 2, 0).copy()

    return cast(Method, either)


def shaped_like(result: Image, image: Image) -> Image:
    """OpenCV drops a channel axis of length one."""
    return result[..., None] if result.ndim < image.ndim else result


def placed(image: Image, out: Image | None) -> Image:
    """The image, written to `out` if there is one."""
    if out is None:
        return image
    out[...] = image
    return out


def height_and_width(name: str, size: Size) -> tuple[int, int]:
    sides = list(size) if isinstance(size, tuple | list) else [size]
    if len(sides) not in (1, 2):
        raise ArgumentError(f"{name} must be one number or (height, width), not {size!r}.")
    return arguments.integer(name, sides[0], 1), arguments.integer(name, sides[-1], 1)


def number(name: str, value: Any, low: float = 0, high: float = np.inf) -> float:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ArgumentError(
            f"{name} must be a number from {low} to {high}, not {reprlib.repr(value)}."
        )
    return float(value)


def interval(name: str, value: Any, low: float, high: float = np.inf) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentError(f"{name} must be (least, most), not {reprlib.repr(value)}.")
    least = number(name, value[0], low, high)
    return least, number(name, value[1], least, high)


def filter_name(owner: str, interpolation: Any, nearest: str) -> str:
    """OpenCV's name for it. Its resizing and its warping have different ones for `nearest`."""
    names = dict.fromkeys(["nearest", "nearest-exact"], nearest)
    names |= {"bilinear": "INTER_LINEAR", "bicubic": "INTER_CUBIC"}
    chosen = getattr(interpolation, "value", interpolation)  # torchvision's enum
    return names[arguments.choice(f"{owner}: interpolation", chosen, list(names))]


def as_image_or_clip(value: Any) -> Image:
    shape: Any = getattr(value, "shape", ())
    if type(value) is np.ndarray and len(shape) == 3 and shape[2] <= MOST_CHANNELS and value.size:
        return value
    is_clip = len(shape) == 4 and _ends_in_channels(shape) and all(shape)
    return np.asarray(value) if is_clip else as_image(value)


def frame_size(image: Image) -> tuple[int, int]:
    shape = image.shape
    return (shape[1], shape[2]) if len(shape) == 4 else (shape[0], shape[1])


def each_frame(change: Callable[..., Image], image: Image, *arguments: Any) -> Image:
    """`change(image, *arguments)`, or for a clip that of each frame."""
    if image.ndim < 4:
        return change(image, *arguments)
    return np.stack([change(frame, *arguments) for frame in image])


def in_channel_groups(change: Callable[..., Image], image: Image, *arguments: Any) -> Image:
    """`change(image, *arguments)`, for as many channels at a time as all of OpenCV takes."""
    if image.shape[2:] <= (MOST_CHANNELS,):
        return shaped_like(change(image, *arguments), image)
    starts = range(0, image.shape[2], MOST_CHANNELS)
    return np.dstack([change(image[..., n : n + MOST_CHANNELS], *arguments) for n in starts])


def window(image: Image, top: int, left: int, height: int, width: int) -> Image:
    rows, columns = slice(top, top + height), slice(left, left + width)
    return image[:, rows, columns] if image.ndim == 4 else image[rows, columns]
