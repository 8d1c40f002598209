import inspect
import pickle

import numpy as np
import pytest

import feedline as fl
from feedline import audio, transforms, video, vision
from feedline.transforms import Lambda, RandomApply
from feedline.vision import ColorJitter, CutMix, RandomErasing, Resize, ToTensor, Views

NAMES = {
    kind.__name__: kind
    for kind in (Lambda, RandomApply, ColorJitter, CutMix, RandomErasing, Resize, ToTensor, Views)
}


@pytest.mark.parametrize(
    "call",
    [
        "ToTensor()",
        "Resize((4, 6), interpolation='nearest')",
        "CutMix(0.5, 10, p=0.25)",
        "Views([[Resize(8), RandomApply([ColorJitter(hue=0.1)], p=0.8)], Lambda(abs)])",
    ],
)
def test_a_transform_prints_as_it_was_written(call):
    assert repr(pickle.loads(pickle.dumps(eval(call, dict(NAMES))))) == call


def test_no_address_or_numpy_type_is_shown():
    class Own:
        def __call__(self, value):
            return value

    assert repr(RandomApply([Own(), lambda x: x], np.float64(0.5))) == (
        "RandomApply([Own, <lambda>], 0.5)"
    )


def test_the_arguments_of_a_users_class_are_not_kept():
    class Signed(transforms.Transform):
        def __init__(self, secret):
            pass

        def apply(self, example):
            return example

    assert (repr(Signed("key")), vars(Signed("key"))) == ("Signed()", {})


@pytest.mark.parametrize(
    ("kind", "first"), [(vision.Resize, "size"), (audio.Decode, "rate"), (video.Clip, "frames")]
)
def test_constructors_keep_their_signatures(kind, first):
    assert next(iter(inspect.signature(kind).parameters)) == first


@pytest.mark.slow
def test_how_the_arguments_were_written_leaves_a_saved_folder_valid(tmp_path):
    images = fl.source(np.zeros((2, 8, 8, 3), np.uint8))
    for resize in Resize(4), Resize(size=4, interpolation="bilinear"):
        assert len(images.map(resize).save(tmp_path / "saved", workers=0)) == 2
