"""An error after `read_files` names the file, and not only the row that lists it."""

import pytest

import feedline as fl
from feedline import datasets, vision


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(20):
        (tmp_path / f"{n}.txt").write_text("x" if n == 13 else str(n))
    (tmp_path / "list.csv").write_text("path,n\n" + "".join(f"{n}.txt,{n}\n" for n in range(20)))
    return datasets.CSV("list.csv")


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_skipped_sample_is_listed_with_its_file(listed, workers):
    pipe = listed.shuffle().read_files("path").map(int, input_col="path").batch(4)
    with fl.Loader(pipe, workers=workers, on_error="skip") as loader:
        assert sum(map(len, loader)) == 19
        (bad,) = loader.errors
    assert bad.where.startswith("13.txt, from ") and "list.csv" in bad.where


def test_an_image_that_fails_under_a_crop_is_named(listed):
    files = fl.source([{"image": "13.txt"}]).read_files("image")
    with pytest.raises(fl.SampleError, match=r"sample 0, which names 13\.txt"):
        list(files.map(vision.Decode()).map(vision.RandomResizedCrop(4)).batch(1).collate())
