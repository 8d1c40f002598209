"""`feedline preview`."""

import subprocess

import numpy as np
import pytest
from PIL import Image
from real_processes import FEEDLINE

PIPES = """
import numpy as np
import feedline as fl
from feedline import transforms, vision

colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)]
raw = fl.source([(np.full((20, 20, 3), colour, np.uint8), n) for n, colour in enumerate(colours)])
listed = raw.batch(3)
rows = fl.source([{"text": "[bold]a[/b]", "n": n} for n in range(3)]).batch(2).collate()
sounds = fl.source([b"RIFF1234WAVE"])
steering = fl.source([{"a\\x1b]0;title": 1}])
number = 5

def normalized():
    return raw.map(vision.ToTensor()).map(transforms.Normalize((.1, .5, .9), .2)).batch(4).collate()
"""


@pytest.fixture
def preview(tmp_path):
    (tmp_path / "mine.py").write_text(PIPES)
    return lambda *arguments: subprocess.run(
        [*FEEDLINE, "preview", *arguments], cwd=tmp_path, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", ["mine:raw", "mine:listed", "mine.py:normalized"])
def test_draws_each_image_in_its_colours_with_a_label(preview, tmp_path, name):
    assert "Drew 4 images" in preview(name, "-o", "out.png").stdout
    grid = np.asarray(Image.open(tmp_path / "out.png"))
    middles = [grid[y, x].tolist() for y in (100, 320) for x in (100, 300)]
    assert middles == [[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0]]
    assert grid[200:218, :30].min() < 128


def test_prints_other_data_as_a_table(preview, tmp_path):
    lines = preview("mine:rows").stdout.splitlines()
    assert [line.split() for line in lines[::3]] == [["text", "n"], ["'[bold]a[/b]'", "2"]]
    assert "WAVE" in preview("mine:sounds").stdout
    assert not (tmp_path / "grid.png").exists()


@pytest.mark.slow
def test_a_field_name_cannot_steer_the_terminal(preview):
    assert preview("mine:steering").stdout.split() == [r"a\x1b]0;title", "1"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mine", "module:name"),
        ("x:y", "Can't import x"),
        ("mine:y", "'raw'"),
        ("mine:number", "int"),
    ],
)
def test_a_wrong_name_is_explained(preview, name, cause):
    result = preview(name)
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr
