"""RandAugment and TrivialAugmentWide, beside torchvision's."""

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import vision
from feedline.errors import ArgumentError

_rng = np.random.default_rng(0)
_smooth = Image.fromarray(_rng.integers(60, 200, (6, 8, 3), np.uint8)).resize((72, 56))
PICTURE = np.asarray(_smooth) + _rng.integers(0, 20, (56, 72, 3), np.uint8)
POLICIES = {"RandAugment": {"num_ops": 1}, "TrivialAugmentWide": {}}

MOVES = {
    "ShearX": (-0.97, 0.09, 0.3),
    "ShearY": (-0.3, 0.09, 0.97),
    "TranslateX": (-30.6, 7.9),
    "TranslateY": (-7.9, 30.6),
    "Rotate": (-134, 9, 30),
}
# The magnitudes, and by how many levels a pixel may differ.
CHANGES = {
    "Identity": ((0,), 0),
    "Brightness": ((-0.99, 0.27, 0.99), 1),
    "Color": ((-0.99, 0.27, 0.99), 2),
    "Contrast": ((-0.99, 0.27, 0.99), 2),
    "Sharpness": ((-0.99, 0.27, 0.99), 2),
    "Posterize": ((2, 7, 8), 0),
    "Solarize": ((0, 0.5, 0.7, 1), 0),
    "AutoContrast": ((0,), 1),
    "Equalize": ((0,), 0),
}


@pytest.fixture
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


def difference(v2, image, name, magnitude, **options):
    theirs = v2.RandAugment(**options)
    expected = theirs._apply_image_or_video_transform(
        v2.functional.to_image(image.copy()), name, magnitude, theirs.interpolation, theirs._fill
    )
    ours = vision.RandAugment(**options)._augmented(image, [(name, magnitude)])
    assert (ours.shape, ours.dtype) == (image.shape, np.uint8)
    return np.abs(ours.astype(int) - expected.permute(1, 2, 0).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_colours_is_torchvisions(v2, name):
    magnitudes, tolerance = CHANGES[name]
    black_and_white = np.where(PICTURE > 140, 255, PICTURE * (PICTURE > 120)).astype(np.uint8)
    flat, tiny = np.full_like(PICTURE, 7), PICTURE[:2, :1]
    for image in PICTURE, PICTURE[..., :1], PICTURE[::2, ::-1], black_and_white, flat, tiny:
        for magnitude in magnitudes:
            assert difference(v2, image, name, magnitude).max() <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", MOVES)
def test_a_move_is_torchvisions(v2, name):
    for magnitude in MOVES[name]:
        for image, fill in (PICTURE, None), (PICTURE, (9, 99, 199)), (PICTURE[..., :1], 128):
            # Where a source is midway between two pixels, either may be taken.
            assert difference(v2, image, name, magnitude, fill=fill).any(2).mean() < 0.03
        assert difference(v2, PICTURE, name, magnitude, interpolation="bilinear").max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ShearX", "ShearY", "Rotate"])
def test_a_bicubic_move_is_near_torchvisions_on_pillow_images(v2, name):
    theirs = v2.RandAugment(interpolation=v2.InterpolationMode.BICUBIC)
    for magnitude in MOVES[name]:
        expected = theirs._apply_image_or_video_transform(
            Image.fromarray(PICTURE), name, magnitude, theirs.interpolation, theirs._fill
        )
        policies = (vision.RandAugment(interpolation=each) for each in ("bicubic", "bilinear"))
        moved = (policy._augmented(PICTURE, [(name, magnitude)]) for policy in policies)
        cubic, linear = (np.abs(image.astype(int) - expected).mean() for image in moved)
        assert cubic < min(2, linear)


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_the_draws_are_distributed_as_torchvisions(v2, policy):
    import torch

    count, expected = 7000, []
    theirs, ours = (getattr(module, policy)(**POLICIES[policy]) for module in (v2, vision))

    def record(image, name, magnitude, **_):
        expected.append((name, magnitude))
        return image

    theirs._apply_image_or_video_transform = record
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for image in [torch.zeros((3, 56, 72), dtype=torch.uint8)] * count:
            theirs(image)
    rng = np.random.default_rng(0)
    drawn = [step for _ in range(count) for step in ours._steps(56, 72, rng)]
    for name in MOVES | CHANGES:
        own, other = (np.array([m for n, m in steps if n == name]) for steps in (drawn, expected))
        assert len(own) == pytest.approx(count / 14, rel=0.15)
        assert np.abs(own[:, None] - other).min(1).max() < 1e-4, "a magnitude that it never has"
        levels = np.unique(other) + 1e-4
        shares = [(values[:, None] < levels).mean(0) for values in (own, other)]
        assert np.abs(shares[0] - shares[1]).max() < 0.12, name


def results(sample, transform, count=30, **columns):
    return list(fl.source([sample] * count).map(transform, **columns))


@pytest.mark.parametrize("policy", [vision.RandAugment(3), vision.TrivialAugmentWide()])
def test_clips_and_other_layouts_get_the_draw_of_an_image(policy):
    before = PICTURE.copy()
    plain = results(PICTURE, policy)
    assert len({image.tobytes() for image in plain}) > 15
    clips = results(np.stack([PICTURE] * 2), policy)
    planar = results(PICTURE.transpose(2, 0, 1), policy)
    for image, clip, planes in zip(plain, clips, planar, strict=True):
        assert np.array_equal(clip, [image, image])
        assert np.array_equal(planes.transpose(1, 2, 0), image)
    assert {grey.shape for grey in results(PICTURE[..., 0], policy)} == {(56, 72)}
    assert np.array_equal(PICTURE, before)


def test_num_ops_counts_the_operations():
    assert np.array_equal(vision.RandAugment(0)(PICTURE), PICTURE)
    assert len(vision.RandAugment(5)._steps(8, 8, np.random.default_rng(0))) == 5


def test_a_mask_moves_with_its_image_and_keeps_its_classes():
    mask = np.random.default_rng(0).integers(2, size=(56, 72)) * 1000
    # Without grey between black and white, every change of colours leaves just two levels.
    image = np.repeat((mask > 0)[..., None], 3, 2).astype(np.uint8) * 255
    sample, moved = {"image": image, "mask": mask}, 0
    for result in results(sample, vision.TrivialAugmentWide(), 60, input_col=["image", "mask"]):
        assert set(np.unique(result["mask"])) == {0, 1000}
        if not np.array_equal(result["mask"], mask):
            moved += 1
            assert np.array_equal(result["image"][..., 0] > 0, result["mask"] > 0)
    assert moved > 10


@pytest.mark.parametrize("other", [np.zeros((56, 72), np.int64), np.zeros((2, 4))])
def test_masks_and_boxes_are_not_left_behind(other):
    with pytest.raises(fl.SampleError, match="RandAugment would leave the field 1"):
        results((PICTURE, other), vision.RandAugment())


def test_floats_are_refused_whatever_is_drawn():
    with pytest.raises(TypeError, match="put ToTensor after"):
        vision.RandAugment(0)(PICTURE.astype(np.float32))


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_ops": -1},
        {"magnitude": 31},
        {"num_magnitude_bins": 1},
        {"interpolation": "box"},
        {"fill": (1, 2)},
        {"fill": 256},
    ],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ArgumentError, match=f"RandAugment: {next(iter(wrong))}"):
        vision.RandAugment(**wrong)
