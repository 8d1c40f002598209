"""All transforms find a sample's data and target by the same names."""

import numpy as np
import pytest
from support import frozen

import feedline as fl
from feedline import vision

IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
FLIP = vision.RandomHorizontalFlip(1)


def batches(data, target):
    pipe = fl.source([{target: n, data: IMAGE // (n + 1)} for n in range(2)])
    return pipe.map(FLIP).batch(2).collate()


@pytest.mark.parametrize(("data", "target"), [("image", "label"), ("pixel_values", "labels")])
def test_usual_names_are_found(data, target):
    def values(*names):
        pipe = batches(*names).map(vision.CutMix(1, 2))
        (batch,) = fl.Loader(pipe, workers=0, seed=0)
        return frozen([batch[name] for name in names])

    assert values(data, target) == values("data", "target")


@pytest.mark.slow
def test_torchvision_and_the_device_find_them_too():
    from torchvision.transforms import v2

    flip = vision.Torchvision(v2.RandomHorizontalFlip(1))
    assert frozen(flip.apply({"img": IMAGE})) == frozen(FLIP.apply({"img": IMAGE}))
    options = {"output": "torch", "on_device": vision.NormalizeOnDevice(0, 1)}
    (batch,) = fl.Loader(batches("img", "cls"), workers=0, **options)
    assert batch["img"].shape == (2, 3, 6, 8)


def test_data_is_taken_whatever_else_there_is():
    result = FLIP.apply({"image": "a.jpg", "data": IMAGE})
    assert frozen(result) == frozen({"image": "a.jpg", "data": IMAGE[:, ::-1]})


def test_two_usual_names_are_refused_and_never_skipped():
    pipe = fl.source([{"image": IMAGE, "audio": np.zeros(9)}]).map(FLIP)
    with pytest.raises(fl.SampleError, match=r"\['image', 'audio'\] is the data.*input_col"):
        list(fl.Loader(pipe, workers=0, on_error="skip"))
    pipe = fl.source([{"image": IMAGE, "label": 0, "cls": 1}]).batch(1).collate()
    with pytest.raises(fl.SampleError, match=r"\['label', 'cls'\] is the target"):
        list(pipe.map(vision.CutMix(1, 2)))
