"""MixUp and CutMix on bytes, with their options, and on the training device."""

from itertools import islice

import numpy as np
import pytest
from support import through_json

import feedline as fl
from feedline import vision
from feedline.transforms import RandomChoice

MIXERS = vision.MixUp, vision.CutMix
# Each image is filled with 80 times its label.
SAMPLES = [(np.full((8, 8, 3), n % 4 * 80, np.uint8), n % 4) for n in range(48)]
BATCHES = fl.source(SAMPLES).batch(4).collate()
EITHER = RandomChoice([vision.MixUp(0.8, 4), vision.CutMix(1, 4)])
PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 7, 3), dtype=np.uint8)


def check_labels_fit(images, labels):
    images, labels = np.asarray(images), np.asarray(labels)
    assert (images.dtype, labels.dtype) == (np.uint8, np.float32)
    assert np.allclose(images.mean((1, 2, 3)), labels @ np.arange(4) * 80, atol=0.501)


@pytest.mark.parametrize("mixer", MIXERS)
def test_bytes_stay_bytes(mixer):
    mixed = list(BATCHES.map(mixer(1, 4)))
    for batch in mixed:
        check_labels_fit(*batch)
    assert len({labels.tobytes() for _, labels in mixed}) > 5


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_are_blended_to_the_last_bit_as_whole_arrays_are(dtype):
    pixels = PIXELS.astype(dtype).transpose(0, 3, 1, 2)
    mixed, _ = vision.MixUp(1, 4)._draw((pixels, np.arange(4)), np.random.default_rng(1))
    share = float(np.random.default_rng(1).beta(1, 1))
    assert mixed.tobytes() == (np.roll(pixels, 1, 0) * (1 - share) + pixels * share).tobytes()


def test_a_choice_gives_mixup_or_cutmix_for_each_whole_batch():
    blends = 0
    for images, labels in fl.source(SAMPLES[:4] * 200).batch(4).collate().map(EITHER):
        check_labels_fit(images, labels)
        assert np.allclose(labels.diagonal(), labels[0, 0])
        blends += bool((images % 80).any())
    assert blends == pytest.approx(100, abs=20)


@pytest.mark.parametrize("names", [("data", "target"), ("image", "label")])
@pytest.mark.parametrize("mixer", MIXERS)
def test_fields_are_found_by_their_usual_names(mixer, names):
    samples = [{"id": 7, **dict(zip(names, sample, strict=True))} for sample in SAMPLES]
    mixed = fl.source(samples).batch(4).collate().map(mixer(1, 4))[0]
    assert list(mixed) == ["id", *names]
    check_labels_fit(*map(mixed.get, names))


def test_p_is_the_share_of_batches_that_are_mixed():
    batches = fl.source(SAMPLES[:2] * 200).batch(2).collate().map(vision.MixUp(9, 4, p=0.25))
    kept = [images for images, labels in batches if np.array_equal(labels, np.eye(4)[:2])]
    assert len(kept) == pytest.approx(150, abs=20)
    assert all((images[1] == 80).all() for images in kept)


@pytest.mark.parametrize("p", [0, 1])
@pytest.mark.parametrize("mixer", MIXERS)
def test_labels_are_smoothed_whether_or_not_the_batch_is_mixed(mixer, p):
    _, plain = BATCHES.map(mixer(1, 4, p=p))[0]
    _, smooth = BATCHES.map(mixer(1, 4, p=p, label_smoothing=0.1))[0]
    assert smooth.dtype == np.float32
    assert np.allclose(smooth, plain * 0.9 + 0.025)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("mixer", MIXERS)
def test_tensors_are_mixed_as_arrays_are(mixer, dtype):
    torch = pytest.importorskip("torch")
    batch, mix = (PIXELS.astype(dtype), np.arange(4)), mixer(9, 4, label_smoothing=0.1)
    arrays = mix._draw(batch, np.random.default_rng(0))
    tensors = mix._draw(tuple(map(torch.from_numpy, batch)), np.random.default_rng(0))
    for array, tensor in zip(arrays, tensors, strict=True):
        assert tensor.numpy().dtype == array.dtype
        assert np.allclose(tensor.numpy(), array, atol=1 if array.dtype == np.uint8 else 1e-4)
    assert np.array_equal(batch[0], PIXELS)


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
def test_no_value_is_read_back_from_the_device(mixer):
    torch = pytest.importorskip("torch")
    # Tensors on this device have no values, so reading one raises.
    images = torch.empty((4, 3, 8, 8), dtype=torch.bfloat16, device="meta")
    mixed, labels = mixer(1, 5)((images, torch.arange(4, device="meta")), torch.Generator())
    assert (mixed.dtype, labels.shape, labels.is_meta) == (torch.bfloat16, (4, 5), True)


@pytest.mark.slow
@pytest.mark.parametrize("mix", [*(mixer(1, 4) for mixer in MIXERS), EITHER], ids=repr)
def test_draws_on_the_device_are_keyed_and_resume(mix):
    pytest.importorskip("torch")

    def loader(seed=0):
        return fl.Loader(BATCHES, workers=0, seed=seed, output="torch", on_device=mix)

    def frozen(batches):
        return [tuple(field.numpy().tobytes() for field in batch) for batch in batches]

    for batch in loader():
        check_labels_fit(*batch)
    whole, stopped, resumed = loader(), loader(), loader()
    first, second = frozen(whole), frozen(whole)
    assert len(set(first)) > 5
    assert second != first != frozen(loader(seed=1))
    assert frozen(islice(stopped, 5)) == first[:5]
    resumed.load_state_dict(through_json(stopped))
    assert (frozen(resumed), frozen(resumed)) == (first[5:], second)


@pytest.mark.slow
def test_two_calls_with_one_generator_draw_differently():
    torch = pytest.importorskip("torch")
    mix, batch, generator = vision.MixUp(1, 4), (PIXELS, np.arange(4)), torch.Generator()
    assert not np.array_equal(mix(batch, generator)[1], mix(batch, generator)[1])
    with pytest.raises(TypeError, match="as one pair"):
        mix(*batch)


@pytest.mark.parametrize("mixer", MIXERS)
def test_masks_are_not_taken_for_labels(mixer):
    # As wide as there are classes, so that they can be compared with the classes' numbers.
    with pytest.raises(TypeError, match=r"labels of the shape \(4, 6, 7\)"):
        mixer(1, 7)((PIXELS, PIXELS[..., 0] % 7))
