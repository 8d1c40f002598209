"""What all image transforms need: the libraries, and checks of images and arguments."""

import functools
import numbers
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from feedline import arguments, extras
from feedline.errors import ArgumentError

Image = NDArray[Any]
Size = int | tuple[int, int] | list[int]
Method = TypeVar("Method", bound=Callable[..., Any])

# Pillow's name of each format that `Decode` reads, and its extensions. Pillow knows more, but some
# of those run other programs, and some have no signature, so a damaged file would pass for one.
FORMATS = {
    "JPEG": "jpg jpeg jfif jpe mpo",
    "PNG": "png apng",
    "WEBP": "webp",
    "BMP": "bmp",
    "GIF": "gif",
    "TIFF": "tif tiff",
    "PPM": "ppm pgm pbm pnm pfm",
    "AVIF": "avif",
    "JPEG2000": "jp2 j2k j2c jpc jpf jpx",
    "QOI": "qoi",
}
EXTENSIONS = tuple(" ".join(FORMATS.values()).split())
# Images in other formats, which must not be passed over as if they were no images.
UNREAD_EXTENSIONS = (
    *("heic", "heif", "hif", "jxl", "jxr", "exr", "hdr", "psd", "tga", "pcx", "dds", "dib", "ico"),
    *("sgi", "ras", "xbm", "xpm", "pam", "svg", "eps", "dcm", "fits", "dng", "cr2", "cr3", "nef"),
    *("arw", "orf", "raf", "rw2", "avifs", "blp", "cur", "dcx", "icns", "msp", "pcd", "pxr", "fit"),
    *("rgb", "rgba", "bw", "wmf", "emf"),
)


@functools.cache
def opencv() -> Any:
    return extras.require("cv2", "vision")


@functools.cache
def readable_formats() -> tuple[str, ...]:
    """AVIF and JPEG 2000 depend on Pillow's version and on how it was built."""
    features = extras.require("PIL.features", "vision")
    built = {*features.get_supported_modules(), *features.get_supported_codecs()}
    needs = {"AVIF": "avif", "JPEG2000": "jpg_2000"}
    return tuple(name for name in FORMATS if name not in needs or needs[name] in built)


def as_image(value: Any) -> Image:
    """An HW or HWC array, or a Pillow image as one."""
    if type(value) is not np.ndarray:
        if isinstance(value, bytes | bytearray | memoryview):
            raise TypeError("it needs an image, not encoded bytes. Put vision.Decode() before it.")
        first: Any = value[0] if isinstance(value, tuple) and value else None
        if isinstance(value, dict) or (
            hasattr(first, "__array_interface__") and np.ndim(first) > 1
        ):
            raise TypeError("it needs an image. For a whole sample, call transform.apply(sample).")
        if getattr(value, "mode", None) in ("P", "CMYK", "1"):
            value = value.convert("RGB")
        value = np.asarray(value)
    if not value.size or not (value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= 4)):
        raise TypeError(
            f"it needs one image as (height, width, channels), not the shape {value.shape}. "
            + _layout_remedy(value)
        )
    image: Image = value
    return image


def _layout_remedy(array: Image) -> str:
    if is_channels_first(array):
        return (
            "Its channels come first. If decode() made it, pass that vision.Decode() as a handler; "
            "otherwise transpose it, or apply this earlier."
        )
    if array.ndim > 3:
        return "If that is a batch, or a clip with its channels first, apply this earlier."
    return "Check that it is given the sample's image, or name the field with input_col."


def is_channels_first(value: Any) -> bool:
    """Whether it is CHW. One that is at most 4 wide can't be told from HWC, and counts as that."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) == 3 and 0 < shape[0] <= 4 < shape[2] and shape[1] > 0


def is_cut_out(image: Image) -> bool:
    """Whether it keeps a larger image alive. A read-only one lies in `cache`, which does anyway."""
    return image.flags.writeable and not image.flags.forc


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
