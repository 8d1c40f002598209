"""RandAugment and TrivialAugmentWide: torchvision's fourteen operations, and how each draws."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline import arguments
from feedline.errors import ArgumentError
from feedline.transforms.base import Fields, RandomTransform, globally_seeded
from feedline.vision import color, images, together
from feedline.vision.images import Image, opencv

Fill = float | tuple[float, ...] | list[float] | None
# An operation's name and its magnitude, in torchvision's units.
Step = tuple[str, float]


def _scaled(image: Image, factor: float, offset: float) -> Image:
    """Faster than a look-up table, since it takes many pixels at a time."""
    scaled: Image = opencv().addWeighted(image, factor, image, 0, offset)
    return scaled


def _brightness(image: Image, change: float) -> Image:
    return _scaled(image, 1 + change, 0)


def _contrast(image: Image, change: float) -> Image:
    return _scaled(image, 1 + change, -change * color.mean_grey(image))


def _color(image: Image, change: float) -> Image:
    if image.ndim == 2:
        return image
    grey = color.grey(image)
    result: Image = opencv().addWeighted(image, 1 + change, grey, -change, 0, grey)
    return result


def _sharpness(image: Image, change: float) -> Image:
    # The smoothing counts each of 8 neighbours once and the pixel 5 times. A box filter is faster.
    cv2, weight = opencv(), -change * 9 / 13
    box = cv2.blur(image, (3, 3))
    result: Image = cv2.addWeighted(image, 1 - weight, box, weight, 0, box)
    # torchvision and Pillow leave the outermost pixels as they are.
    result[0], result[-1] = image[0], image[-1]
    result[:, 0], result[:, -1] = image[:, 0], image[:, -1]
    return result


def _posterize(image: Image, bits: float) -> Image:
    return image & np.uint8(256 - (256 >> int(bits)))


def _each_channel(change: Callable[[Image], Image], image: Image, _: float) -> Image:
    merged: Image = opencv().merge([change(channel) for channel in opencv().split(image)])
    return merged


def _stretched(channel: Image) -> Image:
    least, most = int(channel.min()), int(channel.max())
    if most - least in (0, 255):
        return channel
    return _scaled(channel, 255 / (most - least), -255 * least / (most - least))


def _equalized(channel: Image) -> Image:
    """As Pillow does it. OpenCV's own gives other levels where black or white is common."""
    cv2 = opencv()
    counts = cv2.calcHist([channel], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    darker = counts.cumsum() - counts
    if not (step := darker[counts.nonzero()[0][-1]] // 255):
        return channel
    table = np.minimum((darker + step // 2) // step, 255)
    equalized: Image = cv2.LUT(channel, table.astype(np.uint8))
    return equalized


def _rotation(degrees: float, rows: int, columns: int) -> Any:
    return opencv().getRotationMatrix2D(((columns - 1) / 2, (rows - 1) / 2), -degrees, 1)


# From a magnitude and a size, the matrix that takes a pixel of the result to its source. A shear
# holds the image's corner in place, which is half a pixel from the first pixel's middle.
_MOVES: dict[str, Callable[[float, int, int], Any]] = {
    "ShearX": lambda slope, *_: [[1, slope, slope / 2], [0, 1, 0]],
    "ShearY": lambda slope, *_: [[1, 0, 0], [slope, 1, slope / 2]],
    "TranslateX": lambda pixels, *_: [[1, 0, -int(pixels)], [0, 1, 0]],
    "TranslateY": lambda pixels, *_: [[1, 0, 0], [0, 1, -int(pixels)]],
    "Rotate": _rotation,
}
_CHANGES: dict[str, Callable[[Image, float], Image]] = {
    "Identity": lambda image, _: image,
    "Brightness": _brightness,
    "Color": _color,
    "Contrast": _contrast,
    "Sharpness": _sharpness,
    "Posterize": _posterize,
    "Solarize": lambda image, share: color.solarized(image, 255 * share),
    "AutoContrast": partial(_each_channel, _stretched),
    "Equalize": partial(_each_channel, _equalized),
}
# A draw is an index into these, so their order is a part of every stream.
_NAMES = (*_MOVES, *_CHANGES)


def _moved(image: Image, name: str, magnitude: float, method: str, fill: Any) -> Image:
    cv2, (rows, columns) = opencv(), image.shape[:2]
    matrix = np.array(_MOVES[name](magnitude, rows, columns), np.float64)
    # A shift is by whole pixels, which every filter only copies.
    flags = getattr(cv2, "INTER_NEAREST" if "Translate" in name else method) | cv2.WARP_INVERSE_MAP
    border = cv2.BORDER_CONSTANT
    moved: Image = cv2.warpAffine(image, matrix, (columns, rows), None, flags, border, fill)
    return moved


def _moved_numbers(steps: list[Step], numbers: Image) -> Image:
    for name, magnitude in steps:
        if name in _MOVES:
            # As four bytes, the numbers go the way that an image's pixels do, and round alike.
            as_pixels = numbers[..., None].view(np.uint8)
            numbers = _moved(as_pixels, name, magnitude, "INTER_NEAREST", 0).view(np.int32)[..., 0]
    return numbers


class _Strongest(NamedTuple):
    """The magnitudes of a policy's last bin."""

    shear: float
    across: float
    down: float
    degrees: float
    change: float
    lost_bits: int

    def step(self, choice: float, strength: float, side: float) -> Step:
        """The step for three numbers from 0 to 1."""
        name, sign = _NAMES[int(choice * len(_NAMES))], -1 if side < 0.5 else 1
        match name:
            case "ShearX" | "ShearY":
                return name, sign * strength * self.shear
            case "TranslateX" | "TranslateY":
                return name, sign * strength * (self.across if name[-1] == "X" else self.down)
            case "Rotate":
                return name, sign * strength * self.degrees
            case "Brightness" | "Color" | "Contrast" | "Sharpness":
                return name, sign * strength * self.change
            case "Posterize":
                return name, round(8 - strength * self.lost_bits)
            case "Solarize":
                return name, 1 - strength
        return name, 0


class _Policy(RandomTransform):
    """Applies the operations that `_steps` draws. Masks are moved, and keep their classes."""

    _moves_data = True

    def __init__(self, num_magnitude_bins: int, interpolation: Any, fill: Fill) -> None:
        name = type(self).__name__
        self._bins = arguments.integer(f"{name}: num_magnitude_bins", num_magnitude_bins, 2)
        self._filter = images.filter_name(name, interpolation, nearest="INTER_NEAREST")
        levels = list(fill) if isinstance(fill, tuple | list) else [0 if fill is None else fill]
        if len(levels) not in (1, 3):
            raise ArgumentError(f"{name}: fill must be one number or three, not {fill!r}.")
        self._fill = tuple(images.number(f"{name}: fill", level, 0, 255) for level in levels)

    @abstractmethod
    def _steps(self, rows: int, columns: int, rng: np.random.Generator) -> list[Step]: ...

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        image, masks = together.image_and_masks(self, fields, blends=True)
        together.check_one_size(self, fields, image)
        size = images.frame_size(images.as_image_or_clip(images.channels_last(image)))
        steps = self._steps(*size, rng or globally_seeded())
        mask_fill = self._fill[0] if len(self._fill) == 1 else 0
        return [
            together.moved_mask(partial(_moved_numbers, steps), value, image, mask_fill)
            if name in masks
            else self._augmented(value, steps)
            for name, value in fields.items()
        ]

    @images.keeping_layout
    def _draw(self, image: Any, rng: np.random.Generator) -> Image:
        image = images.as_image_or_clip(image)
        return self._augmented(image, self._steps(*images.frame_size(image), rng))

    @images.keeping_layout
    def _augmented(self, image: Any, steps: list[Step]) -> Image:
        return images.each_frame(self._augmented_frame, images.as_image_or_clip(image), steps)

    def _augmented_frame(self, frame: Image, steps: list[Step]) -> Image:
        if frame.dtype != np.uint8 or frame.shape[2:] not in ((), (1,), (3,)):
            raise TypeError(
                f"it needs a uint8 image in grey or RGB, not {frame.dtype} in the shape "
                f'{frame.shape}. Use vision.Decode with "RGB" or "L", and put ToTensor after this.'
            )
        result = frame[..., 0] if frame.shape[2:] == (1,) else frame
        for name, magnitude in steps:
            if name in _MOVES:
                result = _moved(result, name, magnitude, self._filter, (self._fill * 3)[:3])
            else:
                result = _CHANGES[name](result, magnitude)
        return images.shaped_like(result, frame)


class RandAugment(_Policy):
    """Applies `num_ops` operations at one `magnitude` to a uint8 image, grey or RGB.

    It has torchvision's fourteen operations, magnitudes and odds, not those of timm's
    `rand-m9-mstd0.5-inc1`. `fill` is the colour of what a shear, shift or rotation uncovers.

    Examples:
        >>> vision.RandAugment(2, magnitude=9)(np.zeros((32, 32, 3), np.uint8)).shape
        (32, 32, 3)

    Notes:
        | Operations | Difference from torchvision's on tensors |
        |---|---|
        | Posterize, solarize, equalize | None |
        | Brightness, autocontrast | At most 1 level |
        | Colour, contrast, sharpness | At most 2 levels |
        | Shears, shifts, rotation: "nearest" | Under 3% of pixels, between equally near sources |
        | The same: "bilinear", default `fill` | At most 1 level |

        "bicubic" is OpenCV's filter, and about seven times as slow as "bilinear". On average it is
        within 2 levels of torchvision's on Pillow images, but it blends the edge with `fill`.

        In a clip, contrast, autocontrast and equalize measure each frame, as torchvision's do.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Fill = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)
        self._count = arguments.integer("RandAugment: num_ops", num_ops)
        last = self._bins - 1
        self._strength = images.number("RandAugment: magnitude", magnitude, 0, last) / last

    def _steps(self, rows: int, columns: int, rng: np.random.Generator) -> list[Step]:
        strongest = _Strongest(0.3, 150 / 331 * columns, 150 / 331 * rows, 30, 0.9, 4)
        draws = rng.random((self._count, 2)).tolist()
        return [strongest.step(choice, self._strength, side) for choice, side in draws]


class TrivialAugmentWide(_Policy):
    """Applies one of `RandAugment`'s operations, at a random magnitude from a wider range.

    Examples:
        >>> vision.TrivialAugmentWide()(np.zeros((32, 32, 3), np.uint8)).shape
        (32, 32, 3)
    """

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Fill = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _steps(self, rows: int, columns: int, rng: np.random.Generator) -> list[Step]:
        choice, share, side = rng.random(3).tolist()
        strength = int(share * self._bins) / (self._bins - 1)
        return [_Strongest(0.99, 32, 32, 135, 0.99, 6).step(choice, strength, side)]
