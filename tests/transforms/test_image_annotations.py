"""Built-in transforms beside masks and boxes, and inside a user's function."""

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline import transforms, vision

IMAGE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
MASK = IMAGE[..., 0] % 3
GEOMETRIC = [
    vision.RandomHorizontalFlip(),
    vision.RandomCrop(8),
    vision.CenterCrop(8),
    vision.RandomResizedCrop(8),
    vision.Resize(8),
]
BOXES = np.array([[0.0, 0, 4, 8]])


@pytest.mark.parametrize("transform", GEOMETRIC, ids=repr)
@pytest.mark.parametrize(
    "sample",
    [
        (IMAGE, MASK),
        (IMAGE.transpose(2, 0, 1), MASK),
        {"data": IMAGE, "instances": np.stack([MASK] * 2)},
        fl.Example(IMAGE, {"boxes": [[0, 0, 4, 4]]}),
        (IMAGE, BOXES),
        (IMAGE, 3, [[0, 0, 4, 4]]),
        (IMAGE, [{"bbox": [0, 0, 4, 4]}] * 20),
        {"data": IMAGE, "keypoints": np.ones((17, 2))},
    ],
)
def test_leaving_a_mask_or_boxes_behind_is_refused(transform, sample):
    with pytest.raises(fl.SampleError, match=r"input_col=\[.*vision\.Torchvision.*To leave it"):
        list(fl.source([sample]).map(transform))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("keeps_access", [True, False])
def test_such_a_sample_is_not_left_out_as_a_bad_one(on_error, keeps_access):
    pipe = fl.source([(IMAGE, None), (IMAGE, BOXES)]).map(GEOMETRIC[0])
    pipe = pipe if keeps_access else pipe.filter(bool)
    with pytest.raises(fl.SampleError, match="would leave the field 1"):
        list(fl.Loader(pipe.batch(2), workers=0, on_error=on_error))


def test_input_col_says_that_only_the_image_is_meant():
    flip, sample = vision.RandomHorizontalFlip(1), {"image": IMAGE, "mask": MASK}
    assert frozen(fl.source([(IMAGE, MASK)]).map(flip, 0)[0]) == frozen((IMAGE[:, ::-1], MASK))
    flipped = fl.source([sample]).map(flip, ["image"])[0]
    assert frozen(flipped) == frozen(sample | {"image": IMAGE[:, ::-1]})
    assert list(fl.source([sample]).map(flip, "image", "view")[0]) == ["image", "mask", "view"]


@pytest.mark.parametrize("transform", [GEOMETRIC[0], transforms.Compose(GEOMETRIC)], ids=repr)
def test_a_key_that_only_finds_the_image_says_nothing_of_the_mask(transform):
    pipe = fl.source([{"image": IMAGE, "mask": MASK}])
    list(pipe.map(transforms.Compose([vision.Resize(8)]), input_col="image"))
    with pytest.raises(fl.SampleError, match=r"'mask'.*input_col=\['image'\]"):
        list(pipe.map(transform, input_col="image"))


PADDED = vision.RandomCrop(14, padding=2)


@pytest.mark.parametrize(
    "transform", [*GEOMETRIC, PADDED, transforms.Compose(GEOMETRIC[:4:3])], ids=repr
)
def test_listed_fields_move_with_one_draw(transform):
    # Blocks of one class, so that interpolation makes other values only at their edges.
    mask = (np.arange(12).reshape(3, 4) * 20).repeat(4, 0).repeat(4, 1)
    image = np.dstack([mask.astype(np.uint8)] * 3)
    fields = {"mask": mask, "left": image, "right": image, "objects": np.stack([mask > 90] * 5)}
    pipe = fl.source([fields | {"id": 7}] * 6).map(transform, input_col=list(fields))
    for each in pipe:
        assert list(each) == [*fields, "id"]
        assert frozen(each["left"]) == frozen(each["right"])
        assert each["mask"].dtype == np.int64 and not (each["mask"] % 20).any()
        assert np.abs(each["left"][..., 0] - each["mask"]).mean() < 15
        assert frozen(each["objects"]) == frozen(np.stack([each["mask"] > 90] * 5))
    assert frozen(list(pipe)) == frozen(list(pipe))


def test_the_image_gets_the_draw_that_it_would_get_alone():
    crop = vision.RandomResizedCrop(8)
    pairs = fl.source([(IMAGE, MASK * 100, 7)] * 6).map(crop, input_col=[0, 1])
    ((images, masks, _),) = pairs.batch(6).collate()
    assert frozen(list(images)) == frozen(list(fl.source([IMAGE] * 6).map(crop)))
    assert set(masks.ravel()) == {0, 100, 200}


def test_a_clips_masks_move_with_its_frames():
    clip = np.stack([IMAGE] * 5)
    pipe = fl.source([(clip, clip[..., 0])]).map(vision.RandomCrop(8), input_col=[0, 1])
    ((frames, masks),) = pipe
    assert frozen(frames[..., 0]) == frozen(masks)


@pytest.mark.slow
def test_workers_give_the_same_draws_for_composed_steps_on_fields(service):
    samples = fl.source([{"image": IMAGE, "depth": MASK}] * 8)
    for columns in ["image"], ["image", "depth"]:
        pipe = samples.map(transforms.Compose(GEOMETRIC), input_col=columns).batch(4)
        with fl.Loader(pipe, address=service) as loader:
            assert frozen(list(loader)) == frozen(list(fl.Loader(pipe, workers=0)))


@pytest.mark.parametrize(
    ("transform", "sample", "message"),
    [
        (GEOMETRIC[0], (IMAGE, BOXES), "holds coordinates.*boxes=1"),
        (vision.RandomCrop(4), (IMAGE, MASK[:6]), "Put Resize before it"),
        (vision.Resize(8), (MASK, MASK + 1), "second grey image or a mask"),
        (vision.ColorJitter(0.5), (IMAGE, MASK), "would change the classes"),
    ],
)
def test_fields_that_can_not_change_together_are_refused(transform, sample, message):
    with pytest.raises(fl.SampleError, match=message):
        list(fl.source([sample]).map(transform, input_col=[0, 1]))


@pytest.mark.slow
def test_albumentations_moves_a_mask_or_refuses():
    import albumentations as a

    pairs = fl.source([(IMAGE, IMAGE[..., 0].copy())] * 4)
    crop = vision.Albumentations(a.Compose([a.RandomCrop(8, 8)]))
    with pytest.raises(fl.SampleError, match="would leave the field 1"):
        list(pairs.map(crop))
    assert all(np.array_equal(image[..., 0], mask) for image, mask in pairs.map(crop, [0, 1]))
    assert frozen(pairs.map(vision.Albumentations(a.GaussNoise(p=1)))[0][1]) == frozen(pairs[0][1])


def test_mixing_refuses_to_leave_masks_behind():
    batch = {"data": np.stack([IMAGE] * 2), "target": np.arange(2), "mask": np.stack([MASK] * 2)}
    with pytest.raises(fl.SampleError, match=r"'mask'.*input_col=\['data', 'target'\]"):
        list(fl.source([batch]).map(vision.CutMix(1.0, 2)))
    (mixed,) = fl.source([batch]).map(vision.CutMix(1.0, 2), input_col=["data", "target"])
    assert [field.shape for field in mixed.values()] == [(2, 12, 16, 3), (2, 2), (2, 12, 16)]


def test_a_mask_of_int32_that_has_the_size_needs_no_interpolation():
    mask = MASK.astype(np.int32)
    assert frozen(vision.Resize(mask.shape, "bicubic")(mask)) == frozen(mask)


def test_other_samples_are_taken():
    for target in (3, "cat", np.eye(5), {"tokens": [1, 2]}):
        list(fl.source([(IMAGE, target)]).map(vision.RandomCrop(8)))
    list(fl.source([(IMAGE, MASK)]).map(vision.ColorJitter(0.5)).map(vision.ToTensor()))


def test_a_crop_in_a_function_repeats_and_can_follow_the_epoch():
    def crop(example):
        return vision.RandomResizedCrop(4 + 2 * fl.context().epoch).apply(example)

    def epochs(workers):
        pipe = fl.source([(IMAGE, 1)] * 8).map(crop).batch(4).collate()
        with fl.Loader(pipe, workers=workers, seed=0) as loader:
            return [np.concatenate([images for images, _ in loader]) for _ in range(2)]

    state = frozen(np.random.get_state())
    first, second = epochs(0)
    assert frozen(np.random.get_state()) == state
    assert (first.shape, second.shape) == ((8, 4, 4, 3), (8, 6, 6, 3))
    assert len({image.tobytes() for image in first}) == 8
    assert frozen(epochs(2)) == frozen([first, second])


@pytest.mark.parametrize("sample", [fl.Example(IMAGE, 1), {"data": IMAGE}])
def test_calling_on_a_whole_sample_names_apply(sample):
    with pytest.raises(TypeError, match=r"transform\.apply\(sample\)"):
        vision.RandomCrop(4)(sample)
