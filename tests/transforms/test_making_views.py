"""`vision.Views`, and what later transforms do with its tuples."""

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline import transforms, vision

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
MASK = IMAGE[..., 0].astype(np.int64)
NORMALIZE = transforms.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
TWINS = vision.Views([[], []])
# How a sample holds its image, and map's options.
FORMS = [
    (lambda x: x, {}),
    (lambda x: (x, 7), {}),
    (lambda x: fl.Example(x, 7), {}),
    (lambda x: {"label": 7, "image": x}, {}),
    (lambda x: {"label": 7, "photo": x}, {"input_col": "photo"}),
]


def read(pipe, **options):
    return list(fl.Loader(pipe, **{"workers": 0, "seed": 0} | options))


def test_each_view_has_its_own_draws():
    crop = vision.RandomCrop(8)
    entries = [crop, [crop], transforms.Compose(crop, vision.Resize(4))]
    samples = read(fl.source([(IMAGE, 7)] * 6).map(vision.Views(entries)))
    assert {tuple(map(len, views)) for views, _ in samples} == {(8, 8, 4)}
    assert len({view.tobytes() for views, _ in samples for view in views}) > 15


@pytest.mark.parametrize(("form", "options"), FORMS)
def test_later_transforms_change_each_view(form, options):
    pipe = fl.source([form(IMAGE)] * 2).map(vision.Views([[], vision.CenterCrop(8)]), **options)
    for transform in (vision.RandomHorizontalFlip(1), vision.ToTensor(), NORMALIZE):
        pipe = pipe.map(transform, **options)
    views = IMAGE, vision.CenterCrop(8)(IMAGE)
    sample = form(tuple(NORMALIZE(vision.ToTensor()(view[:, ::-1])) for view in views))
    expected = fl.source([sample] * 2)
    assert leaves(read(pipe)) == leaves(read(expected))
    assert leaves(read(pipe.batch(2).collate())) == leaves(read(expected.batch(2).collate()))


def leaves(value):
    value = list(value.values()) if isinstance(value, dict) else value
    return list(map(leaves, value)) if isinstance(value, tuple | list) else frozen(value)


@pytest.mark.parametrize(
    "later",
    [vision.RandomHorizontalFlip(), transforms.RandomApply([vision.RandomGrayscale(1)])],
    ids=repr,
)
@pytest.mark.parametrize("form", [lambda x: (x, 7), lambda x: {0: 7, "image": x}])
def test_later_random_transforms_draw_for_each_view(later, form):
    samples = read(fl.source([form(IMAGE)] * 100).map(TWINS).map(later))
    views = [each["image"] if isinstance(each, dict) else each[0] for each in samples]
    assert 30 < sum(np.array_equal(*pair) for pair in views) < 70


@pytest.mark.slow
def test_a_later_torchvision_transform_draws_for_each_view():
    from torchvision.transforms import v2

    pipe = fl.source([(IMAGE, 7)] * 40).map(TWINS).map(v2.RandomHorizontalFlip())
    assert 8 < sum(np.array_equal(*views) for views, _ in read(pipe)) < 32


def test_masks_get_views_too_or_are_refused():
    source, both = fl.source([{"image": IMAGE, "mask": MASK}] * 5), ["image", "mask"]
    crops = vision.Views([vision.RandomCrop(12)] * 2)
    for sample in read(source.map(crops, input_col=both).map(vision.RandomCrop(6), input_col=both)):
        assert np.array_equal(np.array(sample["image"])[..., 0], sample["mask"])
        assert not np.array_equal(*sample["mask"])
    for pipe in source.map(crops), source.map(TWINS).map(vision.RandomCrop(6)):
        with pytest.raises(fl.SampleError, match="would leave the field 'mask'"):
            read(pipe)


def test_a_function_that_works_in_place_changes_only_its_view():
    def blank(image):
        image[:] = 0
        return image

    first, second = vision.Views([blank, []])(IMAGE.copy())
    assert (first.max(), frozen(second)) == (0, frozen(IMAGE))


@pytest.mark.slow
def test_views_stay_views_between_processes():
    pipe = fl.source([(IMAGE, n) for n in range(6)]).map(TWINS).filter(bool).skip(0)
    pipe = pipe.shuffle(3).map(vision.RandomCrop(8)).batch(3).collate()
    assert frozen(read(pipe, workers=2)) == frozen(read(pipe))


@pytest.mark.parametrize("change", [vision.RandomCrop(8), vision.Views([vision.RandomCrop(8)] * 2)])
def test_a_cached_image_is_found_by_its_name(change):
    pipe = fl.source([{"label": 7, "image": IMAGE}] * 2)
    cached, plain = (p.map(change).batch(2).collate() for p in (pipe.cache(), pipe))
    first, second = fl.Loader(cached, workers=0, seed=0), fl.Loader(plain, workers=0, seed=0)
    for _ in range(2):
        assert frozen(list(first)) == frozen(list(second))


@pytest.mark.slow
@pytest.mark.parametrize("form", [form for form, options in FORMS if not options])
def test_views_are_normalized_on_the_device(form):
    pipe = fl.source([form(IMAGE)]).map(TWINS).batch(1).collate()
    on_device = vision.NormalizeOnDevice(NORMALIZE.mean, NORMALIZE.stddev)
    (batch,) = read(pipe, output="torch", device="cpu", on_device=on_device)
    views = batch["image"] if isinstance(batch, dict) else batch[0]
    for view in views if isinstance(views, tuple) else batch:
        np.testing.assert_allclose(view[0], NORMALIZE(vision.ToTensor()(IMAGE)), atol=1e-5)


@pytest.mark.parametrize("entries", [[], vision.Resize(4), [vision.MixUp()]])
def test_wrong_entries_are_refused(entries):
    with pytest.raises(fl.ArgumentError, match="Views"):
        vision.Views(entries)


def test_a_bare_key_does_not_leave_a_mask_beside_views():
    pipe = fl.source([{"image": IMAGE, "mask": MASK}]).map(TWINS, input_col="image")
    with pytest.raises(fl.SampleError, match="would leave the field 'mask'"):
        read(pipe.map(vision.RandomCrop(6), input_col="image"))


@pytest.mark.parametrize("options", [{}, {"input_col": ["image", "mask"]}])
def test_a_later_function_that_works_in_place_changes_each_view_once(options):
    def halve(sample):
        for view in sample["image"]:
            view //= 2
        return sample

    pipe = fl.source([0]).map(lambda _: {"image": IMAGE.copy(), "mask": MASK})
    (sample,) = read(pipe.map(TWINS, **options).map(halve))
    assert np.array_equal(sample["image"], [IMAGE // 2] * 2)
