"""`feedline preview` of masks, boxes, clips and sound."""

import sys
import types

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import feedline as fl
from feedline import batchify, transforms, vision
from feedline.batchify import AsList, Group, Pad
from feedline.cli.preview import preview

GREY = [100, 100, 100]
BLUE = [0x1F, 0x5F, 0xA8]


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """What the command says, and the picture without its margin, if there is one."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(pipe, *options):
        monkeypatch.setitem(sys.modules, "drawn", types.SimpleNamespace(pipe=pipe))
        path = tmp_path / "out.png"
        result = CliRunner().invoke(preview, ["drawn:pipe", "-o", str(path), *options])
        assert result.exit_code == 0, (result.output, result.exception)
        return result.output, np.asarray(Image.open(path))[6:, 6:] if path.exists() else None

    return run


def scene(height=32, width=32, objects=1):
    mask = np.zeros((height, width), np.uint8)
    mask[2:6, 20:26] = objects
    return {
        "mask": mask,
        "image": np.full((height, width, 3), GREY, np.uint8),
        "boxes": np.array([[4, 10, 16, 20]] * objects, np.float32).reshape(-1, 4),
        "labels": np.ones(objects, int),
    }


def as_tuple(sample):
    return tuple(sample[name] for name in ("image", "mask", "boxes", "labels"))


SCENES = fl.source([scene(), scene(24, 30, 0), scene(32, 28, 2)])
NORMALIZED = SCENES.map(vision.ToTensor(), input_col="image").map(
    transforms.Normalize((0.2, 0.4, 0.6), 0.3), input_col="image"
)
FORMS = {
    "dicts": SCENES,
    "tuples": SCENES.map(as_tuple),
    "normalized": NORMALIZED,
    "ragged": SCENES.batch(3).collate(Group(dict.fromkeys(scene(), AsList()))),
    "padded": SCENES.map(as_tuple)
    .batch(3)
    .collate(Group([Pad(), Pad(255), Pad(-1), Pad(return_lengths=True)])),
    "zipped": NORMALIZED.map(lambda s: (s["image"], {k: s[k] for k in s if k != "image"}))
    .batch(3)
    .collate(lambda samples: tuple(zip(*samples, strict=True))),
    "objects": SCENES.map(lambda s: s | {"mask": np.stack([s["mask"] > 0, s["mask"] > 9])}),
    "shares": SCENES.map(lambda s: s | {"boxes": (s["boxes"] / 32).tolist()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_and_boxes_lie_where_they_belong(draw, form):
    said, picture = draw(FORMS[form])
    assert said.startswith("Drew 3 images")
    marked = (picture[:320, :320] != GREY).any(2)
    assert marked[20:60, 200:260].all() and marked[:80, 170:].sum() == 40 * 60
    assert marked[100:200, [40, 160]].all() and marked[[100, 200], 40:160].all()
    assert not marked[103:198, 43:158].any() and not marked[202:].any()
    assert picture[88:99, 41:50].max(2).min() < 90  # the label's ink


def test_marks_that_do_not_fit_get_a_warning(draw):
    wrong = scene() | {"mask": np.ones((40, 48), np.uint8), "boxes": np.array([[9, 9, 4, 4]])}
    said, _ = draw(fl.source([scene(), wrong]))
    assert "Picture 2: its mask has the size (40, 48)" in said and "left, top, right" in said
    assert "Picture 1" not in said


def test_a_mask_of_the_padding_is_no_segmentation(draw):
    pipe = SCENES.map(lambda sample: sample["image"]).batch(3)
    _, picture = draw(pipe.collate(Pad(axes=(0, 1), return_mask=True)))
    assert (picture[:192, :192] == GREY).all()


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)])
def test_a_clip_is_a_strip_from_its_first_frame_to_its_last(draw, axes):
    clip = np.zeros((15, 8, 8, 3), np.uint8)
    clip[..., 0] = np.arange(15)[:, None, None]
    pipe = fl.source([(clip.transpose(axes), 1), (clip[:6].transpose(axes), 2)])
    said, picture = draw(pipe.batch(2).collate(Group([AsList(), batchify.Stack()])))
    assert "Drew 2 clips" in said
    assert picture[100, 64::130].tolist() == [[n, 0, 0] for n in range(0, 15, 2)]
    assert picture[250, 64::130, 0].tolist() == [0, 1, 2, 3, 4, 5, 255, 255]


def test_sounds_are_drawn_on_one_scale(draw):
    loud = np.tile(np.float32([1, -1]), 4000)
    pipe = fl.source([loud, loud[:4000] / 2]).batch(2).collate(Pad(return_lengths=True))
    said, picture = draw(pipe)
    heights = [(half == BLUE).all(2).sum(0)[[100, 400]].tolist() for half in np.split(picture, 2)]
    assert "Drew 2 sounds" in said and heights == [[93, 93], [47, 1]]


@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_each_channel_has_its_waveform(draw, turn):
    stereo = np.stack([np.tile([0.5, -0.5], 500), np.full(1000, np.nan)])
    _, picture = draw(fl.source([{"audio": turn(stereo)}, {"audio": np.zeros(0)}]))
    column = (picture[:96, 100] == BLUE).all(1)
    assert (column[:48].sum(), column[48:].sum()) == (45, 1)


def test_embeddings_and_tokens_are_no_sound(draw):
    said, picture = draw(fl.source([{"vector": np.ones(768), "tokens": np.arange(8192)}]))
    assert picture is None and "vector" in said


def test_a_loader_brings_its_settings(draw):
    pipe = fl.source(range(40)).shuffle().map(lambda n: n * (n % 3) // (n % 3)).batch(4)
    settings = {"rank": 1, "world_size": 2, "on_error": "replace", "workers": 0}
    for options, seed in ([], 7), (["--seed", "0"], 0):
        named, same = fl.Loader(pipe, seed=7, **settings), fl.Loader(pipe, seed=seed, **settings)
        for loader in named, same:
            loader.set_epoch(3)
        said, _ = draw(named, *options)
        assert "skipped or replaced" in said
        assert said.split()[-16:] == [str(n) for batch in same for n in batch][:16]
