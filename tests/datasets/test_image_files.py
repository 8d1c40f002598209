"""ImageFolder, ImageList, IDX and Npy."""

import os
import random

import numpy as np
import pytest
from PIL import Image
from real_processes import descendants, wait_until

import feedline as fl
from feedline import datasets, vision
from feedline.datasets.arrays.array_files import write_idx


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def test_hidden_files_and_letter_case_shift_no_label(tmp_path):
    images = ["cat/1.JPG", "cat/2.png", "cat/deep/0.Jpeg", "dog [old]/a.jpg"]
    others = [".cache/x.jpg", "__MACOSX/cat/1.jpg", "cat/._1.JPG", "cat/.ipynb_checkpoints/1.jpg"]
    tree(tmp_path, *images[::-1], *others, "README.txt", "cat/Thumbs.db")
    (tmp_path / "cat/loop").symlink_to(tmp_path / "cat")
    folder = datasets.ImageFolder(tmp_path)
    assert folder.classes == ["cat", "dog [old]"]
    assert list(folder) == list(zip(map(str.encode, images), [0, 0, 0, 1], strict=True))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "can't be read"),
        (["a.jpg"], "a.jpg is in no class's folder"),
        (["a/1.jpg", "b/notes.txt"], "b holds no image"),
        (["notes.txt"], "root holds no image"),
    ],
)
def test_a_folder_of_another_shape_is_refused(tmp_path, names, cause):
    with pytest.raises(fl.DataError, match=cause):
        datasets.ImageFolder(tree(tmp_path / "root", *names))


def test_a_damaged_image_is_named_by_its_path(tmp_path, service):
    tree(tmp_path, "a/2.jpg")
    Image.new("RGB", (4, 4)).save(tmp_path / "a/1.jpg")
    pipe = datasets.ImageFolder(tmp_path).map(vision.Decode()).shuffle().batch(2)
    with fl.Loader(pipe, address=service) as loader, pytest.raises(fl.SampleError) as caught:
        list(loader)
    assert str(tmp_path / "a/2.jpg") in str(caught.value)


@pytest.mark.slow
def test_a_large_folder_costs_the_same_memory_with_more_workers(tmp_path):
    for name, count in (("small", 2000), ("large", 200_000)):
        for number in range(count):
            folder = f"{tmp_path}/{name}/class{number // 1000}"
            if number % 1000 == 0:
                os.makedirs(folder)
                open(first := f"{folder}/first.jpg", "w").close()
            else:
                os.link(first, f"{folder}/a-rather-long-file-name-{number:09}.jpg")

    def proportional_size(folder, workers):
        before = descendants()
        with fl.Loader(folder.shuffle().take(40_000).batch(500), workers=workers) as loader:
            assert sum(map(len, loader)) == min(len(folder), 40_000)
            wait_until(lambda: len(descendants() - before) == 2 + workers)
            return sum(process.memory_full_info().pss for process in descendants() - before)

    small = datasets.ImageFolder(tmp_path / "small").repeat(20)
    large = datasets.ImageFolder(tmp_path / "large")
    costs = [proportional_size(large, n) - proportional_size(small, n) for n in (1, 8)]
    print("The index costs, with 1 and 8 workers:", costs)
    # The index is 12 MB, so a copy for each worker would add 84 MB.
    assert costs[1] < costs[0] + (25 << 20)


def test_a_list_of_paths(tmp_path):
    tree(tmp_path, "a.jpg", "b.jpg")
    named = datasets.ImageList(["b.jpg", tmp_path / "a.jpg"], ["dog", "cat"], root=tmp_path)
    assert (list(named), named.classes) == ([(b"b.jpg", 1), (b"a.jpg", 0)], ["cat", "dog"])
    with pytest.raises(fl.ArgumentError, match="give 1 labels"):
        datasets.ImageList(["a.jpg"], [1, 2])


def test_a_lst_file_as_windows_saves_it(tmp_path):
    tree(tmp_path, "x/a b.jpg", "c.jpg")
    (tmp_path / "all.lst").write_bytes(b"\xef\xbb\xbf7\t3.000000\tx/a b.jpg\r\n\r\n9\t1\tc.jpg")
    assert list(datasets.ImageList(tmp_path / "all.lst")) == [(b"x/a b.jpg", 3), (b"c.jpg", 1)]
    (tmp_path / "all.lst").write_text("0\t1\t0.5\tc.jpg\n")
    assert datasets.ImageList(tmp_path / "all.lst")[0].target.tolist() == [1, 0.5]


@pytest.mark.parametrize("line", ["1 2 b.jpg", "id\tlabel\tpath", "1\t2\t3\tb.jpg", "1\tb.jpg"])
def test_a_bad_line_in_a_lst_file_is_named(tmp_path, line):
    (tmp_path / "all.lst").write_text(f"0\t1\ta.jpg\n{line}\n")
    images = datasets.ImageList(tmp_path / "all.lst")
    with pytest.raises(fl.DataError, match=r"all\.lst, line 2: .* tabs"):
        images[1]


@pytest.mark.parametrize("name", ["IDX", "Npy"])
def test_array_files_are_read_by_row_in_workers(tmp_path, service, name):
    array, path = np.arange(60, dtype=np.int16).reshape(10, 2, 3), tmp_path / "a.npy"
    (write_idx if name == "IDX" else np.save)(path, array)
    rows = fl.registry.datasets.create(name, path=str(path))
    with fl.Loader(rows.shuffle().batch(4).collate(), address=service) as loader:
        assert [(batch == array[loader.info.index]).all() for batch in loader] == [True] * 3


@pytest.mark.parametrize("name", ["IDX", "Npy"])
def test_damaged_array_files_give_data_errors(tmp_path, name):
    path, rng, refused = tmp_path / "a.npy", random.Random(0), 0
    (write_idx if name == "IDX" else np.save)(path, np.zeros((5, 3), np.uint8))
    original = path.read_bytes()
    for _ in range(500):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data[: rng.choice([len(data), rng.randrange(len(data))])])
        try:
            getattr(datasets, name)(path)
        except fl.DataError as error:
            assert "a.npy" in str(error)
            refused += 1
    assert refused > 250
