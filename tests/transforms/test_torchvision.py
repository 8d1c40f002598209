"""`vision.Torchvision`. All are slow, since importing torchvision takes seconds."""

import random

import numpy as np
import pytest
from example_pipes import check_same_bytes
from PIL import Image
from support import frozen

import feedline as fl
from feedline import transforms, vision
from feedline.errors import ArgumentError, SampleError
from feedline.vision import Torchvision

pytestmark = pytest.mark.slow
IMAGE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
MASK = IMAGE[..., 0].copy()
ALL = {"mask": "mask", "boxes": "boxes", "labels": "labels"}


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def v2():
    from torchvision.transforms import v2

    return v2


def applied(transform, sample, **options):
    (result,) = fl.source([sample]).map(transform, **options)
    return result


def test_draws_depend_only_on_the_sample_and_the_epoch(v2):
    def noise(image):
        return image + random.randrange(3)

    pipe = fl.source([fl.Example(IMAGE, n) for n in range(12)])
    for step in v2.RandAugment(), v2.TrivialAugmentWide(), v2.RandomErasing(1), v2.Lambda(noise):
        pipe = pipe.map(Torchvision(step))
    first, second = check_same_bytes(pipe)
    assert len({data[3] for _, (data, _) in first + second}) == 24


def test_two_transforms_draw_apart(v2):
    flip = Torchvision(v2.RandomHorizontalFlip())
    results = fl.source([IMAGE] * 20).map(flip).map(flip)
    assert {np.array_equal(image, IMAGE) for image in results} == {True, False}


def test_the_trainers_generator_and_threads_are_left_alone(v2, torch):
    threads, seen = torch.get_num_threads(), []
    note = v2.Lambda(lambda image: seen.append(torch.get_num_threads()) or image)
    torch.set_num_threads(2)
    try:
        state = torch.get_rng_state()
        applied(Torchvision(v2.Compose([v2.RandAugment(), note])), IMAGE)
        Torchvision(v2.RandAugment())(IMAGE)
        assert torch.equal(torch.get_rng_state(), state)
        assert (set(seen), torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "image",
    [IMAGE, MASK, IMAGE[..., :1], IMAGE[::-1], IMAGE / 255, np.stack([IMAGE, IMAGE // 2])],
)
def test_images_keep_their_layout(v2, image):
    result = applied(Torchvision(v2.RandomHorizontalFlip(1)), image)
    assert frozen(result) == frozen(np.flip(image, 2 if image.ndim == 4 else 1))


def test_results_equal_torchvisions_own(v2, torch):
    steps = [v2.Resize(9), v2.RandomEqualize(1), v2.ToDtype(torch.float32, scale=True)]
    for count in 2, 3:
        recipe = v2.Compose(steps[:count])
        expected = recipe(torch.tensor(IMAGE).permute(2, 0, 1)).permute(1, 2, 0).numpy()
        assert frozen(applied(Torchvision(recipe), Image.fromarray(IMAGE))) == frozen(expected)


def test_a_transform_in_place_leaves_the_source_alone(v2):
    image = IMAGE.copy()
    assert (applied(Torchvision(v2.RandomErasing(1, inplace=True)), image) != IMAGE).any()
    assert np.array_equal(image, IMAGE)


@pytest.mark.parametrize(
    ("mask", "axis"),
    [
        (MASK, 1),
        (MASK > 99, 1),
        (MASK.astype(np.uint16) * 257, 1),
        (np.stack([MASK] * 5), 2),
        (IMAGE.copy(), 1),
        (np.empty((0, 12, 16), np.uint8), 2),
    ],
)
def test_masks_keep_their_values_and_layout(v2, mask, axis):
    recipe = v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize((12, 32))])
    _, result = applied(Torchvision(recipe, mask=1), (IMAGE, mask))
    assert frozen(result) == frozen(np.flip(mask, axis).repeat(2, axis))


def test_an_image_and_its_mask_share_their_draws(v2):
    recipe = v2.Compose([v2.RandomCrop(8), v2.RandomVerticalFlip()])
    pipe = fl.source([fl.Example(IMAGE, MASK)] * 8).map(Torchvision(recipe, mask="target"))
    assert all(np.array_equal(sample.data[..., 0], sample.target) for sample in pipe)


@pytest.mark.parametrize("labels", [[7, 8], ["cat", "dog"]])
def test_a_box_takes_its_label_and_mask_with_it(v2, labels):
    recipe = v2.Compose([v2.CenterCrop(8), v2.Resize(4), v2.SanitizeBoundingBoxes()])
    masks = np.stack([MASK * 0, MASK * 0 + 1])
    target = {"boxes": [[0, 0, 3, 3], [5, 3, 9, 9]], "labels": labels, "mask": masks, "id": 5}
    transform = Torchvision(recipe, **ALL)
    for result in applied(transform, {"image": IMAGE, **target}), transform((IMAGE, target))[1]:
        assert result["boxes"].tolist() == [[0.5, 0.5, 2.5, 3.5]]
        assert (list(result["labels"]), result["id"]) == (labels[1:], 5)
        assert np.array_equal(result["mask"], np.ones((1, 4, 4)))


def test_a_mask_of_classes_loses_no_rows_with_a_box(v2):
    boxes = [[0, 0, 0, 0]] + [[0, 0, 4, 4]] * (len(MASK) - 1)
    transform = Torchvision(v2.SanitizeBoundingBoxes(labels_getter=None), mask=1, boxes=2)
    _, mask, kept = applied(transform, (IMAGE, MASK, boxes))
    assert (frozen(mask), len(kept)) == (frozen(MASK), len(MASK) - 1)


@pytest.mark.parametrize("boxes", [0, 1, 3])
@pytest.mark.parametrize("mask", [MASK, IMAGE[..., :1], IMAGE], ids=["HW", "HW1", "HW3"])
def test_a_mask_keeps_as_many_rows_or_channels_as_there_are_boxes(v2, mask, boxes):
    rows = max(boxes, 1)
    recipe = v2.Compose([v2.CenterCrop((rows, 16)), v2.SanitizeBoundingBoxes(labels_getter=None)])
    given = [[0, 0, 0, 0], [0, 0, 16, 12], [0, 0, 16, 12]][:boxes]
    _, result, kept = applied(Torchvision(recipe, mask=1, boxes=2), (IMAGE, mask, given))
    top = round((12 - rows) / 2)
    assert (frozen(result), len(kept)) == (frozen(mask[top : top + rows]), rows - 1)


def test_a_mask_that_is_lost_with_the_last_box_is_explained(v2):
    steps = [v2.SanitizeBoundingBoxes(size, labels_getter=None) for size in (1, 5)]
    transform = Torchvision(v2.Compose(steps), mask=1, boxes=2)
    with pytest.raises(SampleError, match=r"its own vision\.Torchvision"):
        applied(transform, (IMAGE, MASK, [[0, 0, 0, 0], [0, 0, 2, 2]]))


@pytest.mark.parametrize(("named", "left"), [("mask", "boxes"), ("boxes", "mask")])
def test_a_mask_or_boxes_that_are_not_named_are_refused(v2, named, left):
    sample = {"image": IMAGE, "mask": MASK, "boxes": [[0, 0, 1, 1]]}
    with pytest.raises(SampleError, match=f"field '{left}' as it is"):
        applied(Torchvision(v2.RandomHorizontalFlip(), **{named: named}), sample)


def test_rand_augment_beside_a_mask_is_refused(v2):
    with pytest.raises(SampleError, match="no longer fits"):
        applied(Torchvision(v2.RandAugment()), (IMAGE, MASK))


def test_an_image_may_have_no_objects(v2):
    recipe = v2.Compose([v2.Resize((6, 8)), v2.SanitizeBoundingBoxes()])
    result = applied(Torchvision(recipe, **ALL), {"image": IMAGE} | dict.fromkeys(ALL, ()))
    assert [result[name].shape for name in ALL] == [(0, 6, 8), (0, 4), (0,)]
    assert result["labels"].dtype == np.int64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": MASK[:5]}, r"mask has shape \(5, 16\)"),
        ({"mask": b"png"}, "Decode it first"),
        ({"image": b"jpeg"}, r"Put vision\.Decode"),
        ({"boxes": [1, 2, 3, 4]}, "rows of x1"),
        ({"labels": [1, 2]}, "1 boxes, but labels"),
        ({"boxes": None}, "no field 'boxes'"),
    ],
)
def test_a_bad_sample_is_explained(v2, change, message):
    sample = {"image": IMAGE, "mask": MASK, "boxes": [[0, 0, 1, 1]], "labels": [1]} | change
    sample = {key: value for key, value in sample.items() if value is not None}
    with pytest.raises(SampleError, match=message):
        applied(Torchvision(v2.Identity(), **ALL), sample)


def test_bad_arguments_are_refused(v2):
    with pytest.raises(ArgumentError, match="Pass an instance"):
        Torchvision(v2.RandAugment)
    with pytest.raises(ArgumentError, match="one field's key"):
        Torchvision(v2.Identity(), mask=["a", "b"])
    with pytest.raises(SampleError, match="one tensor for each field"):
        applied(Torchvision(v2.FiveCrop(4)), IMAGE)


def test_a_mask_that_is_not_named_is_refused(v2):
    with pytest.raises(SampleError, match="mask="):
        applied(Torchvision(v2.Compose([v2.RandomCrop(4)])), (IMAGE, MASK))
    applied(Torchvision(v2.ColorJitter(0.5)), (IMAGE, MASK))


def test_listed_fields_get_one_draw(v2):
    crop, sample = v2.RandomCrop(4), {"a": IMAGE, "b": MASK, "c": [[0, 0, 1, 1]]}
    for transform in crop, Torchvision(crop), Torchvision(crop, image="a", mask="b"):
        result = applied(transform, sample, input_col=["a", "b"])
        assert result["a"].shape == (4, 4, 3) and result["c"] == sample["c"]
        assert frozen(result["a"][..., 0]) == frozen(result["b"])


def test_a_bare_v2_transform_draws_the_same_in_workers(v2, service):
    pipe = fl.source([(IMAGE, 1)] * 8).map(v2.RandomCrop(4)).batch(4).collate()
    alone = list(fl.Loader(pipe, workers=0))
    assert len({image.tobytes() for images, _ in alone for image in images}) > 4
    with fl.Loader(pipe, address=service) as loader:
        assert frozen(list(loader)) == frozen(alone)


def test_a_bare_v2_transform_changes_arrays(v2, torch):
    flip, flipped = v2.RandomHorizontalFlip(1), frozen(IMAGE[:, ::-1])
    for image in (
        applied(flip, IMAGE),
        applied(flip, fl.Example(IMAGE, torch.tensor(1))).data,
        applied(flip, {"a": IMAGE}, input_col="a")["a"],
        applied(transforms.Compose(flip), {"a": IMAGE}, input_col="a")["a"],
        applied(transforms.Compose(flip, vision.CenterCrop((12, 16))), IMAGE),
        applied(transforms.TensorLambda(flip), (IMAGE, 1))[0],
        fl.source([IMAGE]).batch(1).map_each(flip)[0][0],
    ):
        assert frozen(image) == flipped
    with pytest.raises(SampleError, match="mask="):
        applied(flip, (IMAGE, MASK))
    with pytest.raises(ArgumentError, match=r"NumPy images.*vision\.Torchvision"):
        transforms.Compose(flip)(IMAGE)
    applied(v2.Compose([v2.ToImage(), flip]), IMAGE)
    applied(flip, (Image.fromarray(IMAGE), np.eye(3)))
    applied(flip, torch.ones(3, 4, 4))
