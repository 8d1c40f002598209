"""Transforms of arrays and images. A small image shows the fixed cost of a call."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, WIDE_FIELDS, batches, lists_of, samples, stacked
from feedline import transforms, vision
from feedline.vision.images import opencv

MEAN, STDDEV = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CLASSES = 100
rng = np.random.default_rng(0)


def side_of(given: Input) -> int:
    return 256 if given.shape == "large" else 32


def pictures(given: Input) -> list[Any]:
    """Smooth enough to compress and resize as photographs do."""
    side, coarse = side_of(given), rng.integers(0, 256, (given.count, 4, 4, 3), np.uint8)
    return [opencv().resize(each, (side, side)) for each in coarse]


def _labelled(images: list[Any]) -> list[tuple[Any, int]]:
    return [(image, number % CLASSES) for number, image in enumerate(images)]


def _mapped(data: list[Any], transform: Any, **columns: Any) -> Callable[[], fl.Pipe]:
    return lambda: fl.source(data).map(transform, **columns).batch(BATCH_SIZE).collate()


def on_data(data: list[Any], transform: Any, plain: Callable[[Any], Any], **options: Any) -> Work:
    """`transform` on pairs of an array and a label, beside `plain` on each array."""
    pairs = _labelled(data)
    return Work(
        _mapped(pairs, transform),
        lambda: batches((plain(each), label) for each, label in pairs),
        **options,
    )


def _drawn(given: Input, transform: Any, plain: Callable[[Any], Any]) -> Work:
    return on_data(pictures(given), transform, plain, same_values=False)


def _doubled(array: Any) -> Any:
    return array * 2


@case("Normalize of features", small=1000)
def normalize(given: Input) -> Work:
    mean, stddev = rng.random((2, 16), np.float32) + 1
    data = [sample["x"] for sample in samples(given)]
    return on_data(data, transforms.Normalize(mean, stddev), lambda x: (x - mean) / stddev)


@case("Compose, Lambda and TensorLambda", small=500)
def compose(given: Input) -> Work:
    steps = transforms.TensorLambda(_doubled), transforms.Lambda(lambda pair: (-pair[0], pair[1]))
    data = [sample["x"] for sample in samples(given)]
    return on_data(data, transforms.Compose(*steps), lambda x: -_doubled(x))


@case("BatchLambda and transforms.Stack", small=2000)
def batch_lambda(given: Input) -> Work:
    data = samples(given)
    steps = transforms.Compose(transforms.BatchLambda(lambda rows: rows[::-1]), transforms.Stack())
    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE).map(steps),
        lambda: (stacked(rows[::-1]) for rows in lists_of(data)),
    )


def _mirrored(image: Any) -> Any:
    return opencv().flip(image, 1)


def _maybe_mirrored(image: Any) -> Any:
    return _mirrored(image) if rng.random() < 0.5 else image


@case("RandomApply and RandomChoice", small=300)
def by_chance(given: Input) -> Work:
    flips = [vision.RandomHorizontalFlip(1), vision.RandomVerticalFlip(1)]

    def plain(image: Any) -> Any:
        return opencv().flip(image, int(rng.integers(2))) if rng.random() < 0.8 else image

    return _drawn(given, transforms.RandomApply(transforms.RandomChoice(flips), 0.8), plain)


@case("RandomHorizontalFlip", small=500)
def horizontal_flip(given: Input) -> Work:
    return _drawn(given, vision.RandomHorizontalFlip(), _maybe_mirrored)


@case("RandomHorizontalFlip in a dict", small=400, wide=128)
def flip_in_dict(given: Input) -> Work:
    fields = {f"field{n}": n / 2 for n in range(WIDE_FIELDS if given.shape == "wide" else 0)}
    data = [{"image": image, "label": 3, **fields} for image in pictures(given)]
    return Work(
        _mapped(data, vision.RandomHorizontalFlip()),
        lambda: batches(each | {"image": _maybe_mirrored(each["image"])} for each in data),
        same_values=False,
    )


@case("RandomVerticalFlip", small=500)
def vertical_flip(given: Input) -> Work:
    return _drawn(
        given, vision.RandomVerticalFlip(), lambda x: x[::-1] if rng.random() < 0.5 else x
    )


@case("Resize", small=300, large=32)
def resize(given: Input) -> Work:
    cv2, side = opencv(), 96 if given.shape == "large" else 40
    method = cv2.INTER_AREA if given.shape == "large" else cv2.INTER_LINEAR
    return on_data(
        pictures(given),
        vision.Resize(side),
        lambda x: cv2.resize(x, (side, side), interpolation=method),
        tolerance=2,
    )


@case("CenterCrop", small=500)
def center_crop(given: Input) -> Work:
    return on_data(pictures(given), vision.CenterCrop(28), lambda x: x[2:30, 2:30])


@case("RandomCrop with padding", small=300)
def random_crop(given: Input) -> Work:
    cv2 = opencv()

    def plain(image: Any) -> Any:
        top, left = rng.integers(9), rng.integers(9)
        padded = cv2.copyMakeBorder(image, 4, 4, 4, 4, cv2.BORDER_CONSTANT)
        return padded[top : top + 32, left : left + 32]

    return _drawn(given, vision.RandomCrop(32, padding=4), plain)


def _random_box(side: int, least_area: float, most_area: float) -> tuple[slice, slice]:
    share, shape, down, across = rng.random(4).tolist()
    area = side * side * (least_area + (most_area - least_area) * share)
    ratio = 0.75 * (16 / 9) ** shape
    height, width = (min(round(math.sqrt(area * each)), side) for each in (ratio, 1 / ratio))
    top, left = int(down * (side - height + 1)), int(across * (side - width + 1))
    return slice(top, top + height), slice(left, left + width)


def _resized_crop(image: Any, side: int) -> Any:
    return opencv().resize(image[_random_box(len(image), 0.08, 1)], (side, side))


@case("RandomResizedCrop", small=300, large=32)
def resized_crop(given: Input) -> Work:
    side = side_of(given) * 7 // 8
    return _drawn(given, vision.RandomResizedCrop(side), lambda x: _resized_crop(x, side))


@case("RandomResizedCrop with a mask", small=128, large=16)
def crop_with_mask(given: Input) -> Work:
    cv2, size = opencv(), (side_of(given) * 7 // 8,) * 2
    data = [{"image": image, "mask": image[..., 0] // 32} for image in pictures(given)]

    def plain(sample: dict[str, Any]) -> dict[str, Any]:
        box = _random_box(side_of(given), 0.08, 1)
        mask = cv2.resize(sample["mask"][box], size, interpolation=cv2.INTER_NEAREST_EXACT)
        return {"image": cv2.resize(sample["image"][box], size), "mask": mask}

    pipe = _mapped(data, vision.RandomResizedCrop(size[0]), input_col=["image", "mask"])
    return Work(pipe, lambda: batches(map(plain, data)), same_values=False)


@case("Views", small=128)
def views(given: Input) -> Work:
    transform = vision.Views([vision.RandomResizedCrop(24)] * 2)
    return _drawn(given, transform, lambda x: (_resized_crop(x, 24), _resized_crop(x, 24)))


def _grey(image: Any) -> Any:
    cv2 = opencv()
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _blend(image: Any, other: Any, factor: float) -> Any:
    return opencv().addWeighted(image, factor, other, 1 - factor, 0)


def _contrast(image: Any, factor: float) -> Any:
    return opencv().addWeighted(image, factor, image, 0, (1 - factor) * opencv().mean(image)[1])


@case("ColorJitter", small=100, large=16)
def color_jitter(given: Input) -> Work:
    cv2 = opencv()

    def plain(image: Any) -> Any:
        brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3).tolist()
        image = _contrast(cv2.convertScaleAbs(image, alpha=brightness), contrast)
        hsv = cv2.cvtColor(_blend(image, _grey(image), saturation), cv2.COLOR_RGB2HSV_FULL)
        hsv[..., 0] += int(rng.uniform(-25, 25)) % 256
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)

    return _drawn(given, vision.ColorJitter(0.4, 0.4, 0.4, 0.1), plain)


@case("GaussianBlur", small=200)
def blur(given: Input) -> Work:
    cv2 = opencv()
    return _drawn(
        given, vision.GaussianBlur(5), lambda x: cv2.GaussianBlur(x, (5, 5), rng.uniform(0.1, 2))
    )


@case("RandomGrayscale", small=500)
def grayscale(given: Input) -> Work:
    transform = vision.RandomGrayscale(0.5)
    return _drawn(given, transform, lambda x: _grey(x) if rng.random() < 0.5 else x)


def _solarized(image: Any) -> Any:
    return np.where(image < 128, image, 255 - image)


@case("RandomSolarize", small=500)
def solarize(given: Input) -> Work:
    transform = vision.RandomSolarize(128)
    return _drawn(given, transform, lambda x: _solarized(x) if rng.random() < 0.5 else x)


@case("RandomErasing", small=400)
def erasing(given: Input) -> Work:
    def plain(image: Any) -> Any:
        if rng.random() < 0.5:
            image = image.copy()
            image[_random_box(len(image), 0.02, 0.33)] = 0
        return image

    return _drawn(given, vision.RandomErasing(), plain)


def _augmented(image: Any, operations: int) -> Any:
    """So many of RandAugment's fourteen operations, of which five move the pixels."""
    cv2, side = opencv(), len(image)
    for choice in rng.integers(14, size=operations).tolist():
        if choice < 5:
            matrix = np.array([[1, 0.1 * (choice % 2), choice], [0.1 * (choice > 2), 1, 0]])
            image = cv2.warpAffine(image, matrix, (side, side), flags=cv2.INTER_NEAREST)
        elif choice < 7:
            image = _contrast(image, 1.3) if choice == 5 else cv2.convertScaleAbs(image, alpha=1.3)
        elif choice < 9:
            image = _blend(image, _grey(image) if choice == 7 else cv2.blur(image, (3, 3)), 1.3)
        elif choice < 11:
            image = image & 0xFC if choice == 9 else _solarized(image)
        elif choice == 11:
            planes = [cv2.normalize(c, None, 0, 255, cv2.NORM_MINMAX) for c in cv2.split(image)]
            image = cv2.merge(planes)
        elif choice == 12:
            image = cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(image)])
    return image


@case("RandAugment", small=128, large=16)
def rand_augment(given: Input) -> Work:
    return _drawn(given, vision.RandAugment(), lambda x: _augmented(x, 2))


@case("TrivialAugmentWide", small=200)
def trivial_augment(given: Input) -> Work:
    return _drawn(given, vision.TrivialAugmentWide(), lambda x: _augmented(x, 1))


def _normalized(image: Any) -> Any:
    planes = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32) / 255
    return (planes - MEAN[:, None, None]) / STDDEV[:, None, None]


@case("ToTensor and Normalize", small=256, large=16)
def to_tensor(given: Input) -> Work:
    steps = transforms.Compose(vision.ToTensor(), transforms.Normalize(MEAN, STDDEV))
    return on_data(pictures(given), steps, _normalized)


def _mixed(given: Input, mixer: Any, mix: Callable[[Any, float], Any]) -> Work:
    data = _labelled([_normalized(image) for image in pictures(given)])
    one_hot = np.eye(CLASSES, dtype=np.float32)

    def plain(batch: tuple[Any, Any]) -> tuple[Any, Any]:
        share, labels = rng.beta(1, 1), one_hot[batch[1]]
        return mix(batch[0], share), labels * share + np.roll(labels, 1, 0) * (1 - share)

    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE).collate().map(mixer),
        lambda: map(plain, batches(data)),
        same_values=False,
    )


@case("MixUp", small=512)
def mix_up(given: Input) -> Work:
    mixer = vision.MixUp(num_classes=CLASSES)
    return _mixed(given, mixer, lambda x, share: x * share + np.roll(x, 1, 0) * (1 - share))


@case("CutMix", small=512)
def cut_mix(given: Input) -> Work:
    def paste(images: Any, share: float) -> Any:
        box = (..., *_random_box(images.shape[-1], 1 - share, 1 - share))
        images[box] = np.roll(images[box], 1, 0)
        return images

    return _mixed(given, vision.CutMix(num_classes=CLASSES), paste)


@case("NormalizeOnDevice, on the CPU", small=256)
def normalize_on_device(given: Input) -> Work:
    import torch

    torch.set_num_threads(1)  # idle threads spin, which would count against the plain code
    data, on_device = pictures(given), vision.NormalizeOnDevice(MEAN, STDDEV)
    mean, stddev = torch.from_numpy(MEAN), torch.from_numpy(STDDEV)

    def plain(images: Any) -> Any:
        return ((torch.from_numpy(images) / 255 - mean) / stddev).permute(0, 3, 1, 2)

    def finish(images: Any) -> Any:
        return on_device(torch.from_numpy(images))

    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE).collate().map(finish),
        lambda: map(plain, batches(data)),
    )


@case("Albumentations", small=64)
def albumentations(given: Input) -> Work:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import asks PyPI for a newer release
    import albumentations as library

    theirs = library.Compose([library.RandomCrop(28, 28), library.HorizontalFlip()])
    return _drawn(given, vision.Albumentations(theirs), lambda x: theirs(image=x)["image"])


@case("Torchvision", small=64)
def torchvision(given: Input) -> Work:
    import torch
    from torchvision.transforms import v2

    theirs = v2.Compose([v2.RandomCrop(28), v2.RandomHorizontalFlip()])

    def plain(image: Any) -> Any:
        return theirs(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()

    return _drawn(given, vision.Torchvision(theirs), plain)
