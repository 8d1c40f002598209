"""`Pipe.preview`, and the views of a sample."""

import io
import sys
import types

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import feedline as fl
from feedline import vision
from feedline.cli.preview import preview
from feedline.transforms import Normalize

COLOUR, OTHER = (200, 120, 40), (30, 160, 90)


def filled(side, colour=COLOUR):
    return np.full((side, side, 3), colour, np.uint8)


def area(shown, colour=COLOUR):
    return int((np.asarray(shown.picture) == colour).all(2).sum())


IMAGES = fl.source([(filled(40), 7), (filled(40), 8)])
LARGE, SMALL, TENSOR = vision.CenterCrop(32), vision.CenterCrop(16), vision.ToTensor()
ONE, ANOTHER = Normalize((0.2, 0.4, 0.6), 0.3), Normalize(0.5, (0.5, 0.6, 0.7))
CAMERAS = fl.source([{"top": filled(32), "wrist": filled(16), "state": np.ones(4)}] * 2)
FORMS = {
    "bytes": IMAGES.map(vision.Views([LARGE, SMALL])),
    "normalized after": IMAGES.map(vision.Views([LARGE, SMALL])).map(TENSOR).map(ONE),
    "each its own": IMAGES.map(vision.Views([[LARGE, TENSOR, ONE], [SMALL, TENSOR, ANOTHER]])),
    "only one": IMAGES.map(vision.Views([[LARGE, TENSOR], [SMALL, TENSOR, ONE]])),
    "in a field": IMAGES.map(lambda pair: {"photo": pair[0]}).map(
        vision.Views([[LARGE, TENSOR, ONE], [SMALL, TENSOR, ANOTHER]]), input_col="photo"
    ),
    "cameras": CAMERAS.map(TENSOR, input_col=["top", "wrist"])
    .map(ONE, input_col=["top"])
    .map(ANOTHER, input_col=["wrist"])
    .map(Normalize(0, 2), input_col=["state"]),
}


@pytest.mark.parametrize("is_collated", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_all_views_are_drawn_in_their_colours_on_one_scale(form, is_collated):
    pipe = FORMS[form].batch(2).collate() if is_collated else FORMS[form]
    assert area(pipe.preview()) == 2 * (192**2 + 96**2)


def test_a_list_of_views_is_drawn():
    assert area(fl.source([([filled(32), filled(16)], 1)]).preview()) == 192**2 + 96**2


def test_a_second_view_with_channels_first_is_no_mask():
    pair = filled(8).transpose(2, 0, 1), filled(8, OTHER).transpose(2, 0, 1)
    shown = fl.source([pair]).preview()
    assert area(shown) == area(shown, OTHER) == 192**2


def test_each_cameras_clip_is_drawn():
    sample = {"top": np.stack([filled(32)] * 2), "wrist": np.stack([filled(16, OTHER)] * 3)}
    shown = fl.source([sample]).batch(1).collate().preview()
    # Each frame's number covers a corner.
    assert area(shown) == pytest.approx(2 * 128**2, rel=0.02)
    assert area(shown, OTHER) == pytest.approx(3 * 64**2, rel=0.06)


def test_a_notebook_a_file_and_the_command_get_one_picture(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (5, 20, 20, 3), np.uint8)
    pipe = fl.source(noise).map(vision.RandomCrop(8))
    shown = pipe.preview(2, seed=3)
    shown.save(tmp_path / "method.png")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "drawn", types.SimpleNamespace(pipe=pipe))
    options = ["--count", "2", "--seed", "3", "-o", str(tmp_path / "command.png")]
    assert CliRunner().invoke(preview, ["drawn:pipe", *options]).exit_code == 0
    for file in tmp_path / "method.png", tmp_path / "command.png", io.BytesIO(shown._repr_png_()):
        assert np.array_equal(Image.open(file), shown.picture)
    assert repr(shown) == "<Preview of 2 images>"
    assert not np.array_equal(pipe.preview(2).picture, shown.picture)


def test_other_data_is_a_table_of_plain_text(tmp_path):
    shown = fl.source([{"[red]a\x1b": "<b>[bold]x[/b] :smile:"}]).repeat().preview(1)
    assert shown._repr_png_() is None
    assert repr(shown).splitlines() == [r"[red]a\x1b", "'<b>[bold]x[/b] :smile:'"]
    shown.save(tmp_path / "table.txt")
    assert (tmp_path / "table.txt").read_text() == f"{shown!r}\n"
    with pytest.raises(fl.ArgumentError, match=r"no images.*\.txt"):
        shown.save(tmp_path / "table.png")


def test_an_empty_pipe_says_so():
    assert repr(IMAGES.take(0).preview()) == "No samples."


@pytest.mark.parametrize("count", [0, 1025, "all"])
def test_a_wrong_count_is_refused(count):
    with pytest.raises(fl.ArgumentError, match="preview: count"):
        IMAGES.preview(count)
