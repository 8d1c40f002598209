"""The registries, their entry points, and `feedline list`."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest

import feedline as fl
from feedline.registry import Registry, batchify, datasets


def options(
    shape: tuple[int, int, int] = (1, 1, 1),
    means: "Sequence[float]" = (),
    flag: bool = False,
    count: int | None = 1,
    scale: float = 1,
    path: str | os.PathLike[str] = "",
    mode: Literal["a", 2] = "a",
    untyped=0.5,
    unresolved: "Elsewhere" = 1,  # noqa: F821
):
    return locals()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("shape", "(3, 28, 28)", (3, 28, 28)),
        ("shape", " [3,28,28]", (3, 28, 28)),
        ("means", "[0.5, 1]", [0.5, 1]),
        ("flag", "True", True),
        ("flag", "false", False),
        ("flag", "0", False),
        ("count", "-3", -3),
        ("count", "None", None),
        ("scale", "1e-3", 0.001),
        ("path", "2024", "2024"),
        ("path", "None", "None"),
        ("mode", "2", 2),
        ("untyped", "2", 2.0),
        ("unresolved", "2", 2),
    ],
)
def test_strings_are_converted_from_the_signature(name, text, value):
    got = Registry("test", options).create("options", **{name: text})[name]
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("shape", "(3, 28)"),
        ("shape", "(3, 28, 2.5)"),
        ("shape", "(3, 28"),
        ("means", "list(range(3))"),
        ("flag", "maybe"),
        ("count", "1.5"),
        ("scale", ""),
    ],
)
def test_a_string_that_does_not_fit_is_refused(name, text):
    with pytest.raises(fl.ArgumentError, match=f"options: {name} must be"):
        Registry("test", options).create("options", **{name: text})


def test_mistakes_get_a_suggestion():
    with pytest.raises(fl.ArgumentError, match=r"no entry 'mnst'\. Did you mean 'MNIST'"):
        datasets.create("mnst")
    with pytest.raises(fl.ArgumentError, match=r"argument 'trian'\. Did you mean 'train'"):
        datasets.create("MNIST", root=".", trian="True")
    with pytest.raises(fl.ArgumentError, match="MNIST needs the argument 'root'"):
        datasets.create("MNIST")
    with pytest.raises(fl.ArgumentError, match=r"needs the argument 'data'\. Did you mean it by"):
        fl.registry.iterators.create("NDArrayIter", dat=np.arange(3))


def test_register():
    table = Registry("test")

    @table.register("Named")
    class Named:
        def __init__(self, name: int):
            self.name = name

    assert table.create("Named", name="4").name == 4
    with pytest.raises(fl.ArgumentError, match="already"):
        table.register("Named")(options)
    with pytest.raises(fl.ArgumentError, match="takes a name"):
        table.register(options)


def test_mxnet_datasets_compose(service):
    images = datasets.create("NDArrayDataset", arr=np.arange(8).reshape(4, 2))
    pairs = datasets.create("GroupDataset", datasets=[images, np.arange(4) * 10])
    triples = datasets.create("GroupDataset", datasets=[pairs, list("abcd")])
    chosen = datasets.create("IndexedDataset", base=triples, indices="[3, 0]")

    def transformed(function, **named):
        return datasets.create("LazyTransformDataset", cached_op=function, dataset=chosen, **named)

    assert list(transformed(lambda image: image.sum())) == [(13, 30, "d"), (1, 0, "a")]
    assert transformed(lambda image, label: (label, image[0]))[0] == (30, 6, "d")
    pipe = transformed(lambda name, image: name * int(image[1]), transform_indices="(2, 0)")
    with fl.Loader(pipe, address=service) as loader:
        assert list(loader) == [("ddddddd", 30), ("a", 0)]
    with pytest.raises(fl.SampleError, match="transform_indices"):
        list(transformed(abs, transform_indices=[3]))
    with pytest.raises(fl.ArgumentError, match=r"\[4, 2\]"):
        datasets.create("GroupDataset", datasets=[images, chosen])


def test_batchify_under_both_names():
    pads = (
        batchify.create("PadBatchify", pad_val="-1", dtype="4", round_to="4"),
        batchify.create("Pad", val="-1", dtype="int32", round_to="4"),
    )
    stacks = batchify.create("StackBatchify", use_shared_mem="0"), batchify.create("Stack")
    for name, pad, stack in zip(("GroupBatchify", "Group"), pads, stacks, strict=True):
        tokens, labels = batchify.create(name, functions=[pad, stack])([([1], 0), ([2, 3], 1)])
        assert (tokens.tolist(), tokens.dtype) == ([[1, -1, -1, -1], [2, 3, -1, -1]], np.int32)
        assert labels.tolist() == [0, 1]


def test_mxnets_entries_take_a_list_for_fields_and_round_every_axis():
    data, labels = batchify.create("StackBatchify")([[np.zeros(2), np.ones(2)]] * 3)
    assert (data.tolist(), labels.tolist()) == ([[0, 0]] * 3, [[1, 1]] * 3)
    assert batchify.create("PadBatchify", round_to=4)([np.ones((5, 3))]).shape == (1, 8, 4)


@pytest.fixture
def plugins(tmp_path):
    """A folder with two installed packages."""
    (tmp_path / "counting.py").write_text(
        "import feedline\n"
        "def count(stop: int, step=1):\n"
        "    'Counts [up].'\n"
        "    return feedline.source(range(0, stop, step))\n"
    )
    offers = {
        "counting": "Count = counting:count\nBroken = absent_module:thing\nTwice = counting:count",
        "rival": "Twice = rival:count",
    }
    for package, entries in offers.items():
        folder = tmp_path / f"{package}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[feedline.datasets]\n{entries}\n")
    yield tmp_path
    sys.modules.pop("counting", None)


def test_packages_add_entries(plugins, monkeypatch):
    monkeypatch.syspath_prepend(plugins)
    assert "Count" in datasets.names()
    assert "Count" not in batchify.names()
    assert "counting" not in sys.modules
    assert list(datasets.create("Count", stop="6", step="2")) == [0, 2, 4]
    with pytest.raises(fl.FeedlineError, match="can't be loaded from absent_module:thing"):
        datasets.create("Broken")
    with pytest.raises(fl.FeedlineError, match="counting:count, rival:count"):
        datasets.create("Twice")


def test_list_command(plugins):
    def listed(*arguments):
        path = os.pathsep.join(filter(None, [str(plugins), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "feedline.cli", "list", *arguments]
        return subprocess.check_output(command, text=True, env={**os.environ, "PYTHONPATH": path})

    text = listed()
    assert "  Count(stop, step=1)\n      Counts [up].\n" in text
    signatures = "MNIST(root, train=True)", "Stack()", "NDArrayIter(data, "
    for expected in (*signatures, "absent_module"):
        assert expected in text
    report = json.loads(listed("iterators", "--json"))
    assert list(report) == ["iterators"]
    assert "batch_size=128" in report["iterators"]["MNISTIter"]["arguments"]
