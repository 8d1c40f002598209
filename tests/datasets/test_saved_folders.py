"""A saved folder as a source: its origins, its states, remote folders, and damage."""

import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from remote_stores import serving_folder
from saved_folders import assert_same, write_elements, write_pipe

import feedline as fl
from feedline.columns.kinds import Ragged
from feedline.datasets import Arrow, TextLines
from feedline.datasets.saved import source as saved_source
from feedline.datasets.saved.manifest import MANIFEST, read_manifest, write_manifest

DOCUMENTS = [np.arange(n, 2 * n, dtype=np.int32) for n in range(12)]


@pytest.fixture
def folder(tmp_path):
    write_elements(tmp_path / "saved", DOCUMENTS)
    return tmp_path / "saved"


def origins_of(pipe):
    loader = fl.Loader(pipe.batch(3), workers=0)
    return [list(map(tuple, row)) for _ in loader for row in loader.info.origins]


def edit_manifest(folder, **changes):
    content = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(content | changes))


def test_shuffled_documents_are_one_ragged_column(folder):
    column = Arrow(folder)._node._data._read_stacked(np.array([9, 0, 5, 2]))
    assert type(column) is Ragged
    assert_same(list(column), [DOCUMENTS[n] for n in (9, 0, 5, 2)])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_epoch_is_that_of_the_same_documents_in_memory(folder, workers):
    def epoch(source):
        train, _ = source.random_split([0.75, 0.25])
        pipe = train.shuffle().pack(8, eos=0).batch(2).collate()
        return [batch["tokens"].tolist() for batch in fl.Loader(pipe, workers=workers)]

    assert epoch(Arrow(folder)) == epoch(fl.source(DOCUMENTS)) != []


def test_origins_are_those_from_before_saving(tmp_path):
    (tmp_path / "a.txt").write_text("a\nbb\nccc\n")
    (tmp_path / "b.txt").write_text("dddd\ne\n")
    inputs = {"files": TextLines(tmp_path / "*.txt"), "list": fl.source(["xx", "y", "zzz"])}
    mixed = fl.mix(inputs, {"files": 1, "list": 1}).map(lambda text: np.ones(len(text), np.uint8))
    for number, pipe in enumerate([mixed, mixed.pack(4)]):
        saved, expected = Arrow(write_pipe(tmp_path / f"{number}", pipe)), origins_of(pipe)
        assert {origin[0] for row in expected for origin in row} == {"files", "list"}
        assert origins_of(saved) == expected
        assert origins_of(Arrow(write_pipe(tmp_path / f"{number}b", saved))) == expected
    assert max(map(len, expected)) > 1
    nested = [[(f"all/{name}", *rest) for name, *rest in row] for row in expected]
    assert origins_of(fl.mix({"all": saved}, {"all": 1})) == nested


@pytest.mark.slow
def test_a_remote_folder_has_random_access_and_opens_files_at_first_use(tmp_path):
    elements = [{"ids": ids, "text": "x" * n or None} for n, ids in enumerate(DOCUMENTS)]
    write_elements(tmp_path / "saved", elements)
    with serving_folder(tmp_path) as server:
        source = Arrow(f"{server.url}/saved")
        assert len(source) == 12
        assert_same(source[5], elements[5])
        assert ["00000" in str(server.requests), "00001" in str(server.requests)] == [False, True]
        assert_same(list(source.shuffle()), list(fl.source(elements).shuffle()))
        assert origins_of(source) == [[(None, None, n)] for n in range(12)]
        os.remove(tmp_path / "saved/00000.arrow")
        with pytest.raises(fl.SampleError, match=r"00000\.arrow is missing"):
            Arrow(f"{server.url}/saved")[0]


def test_columns_are_chosen_from_dicts(tmp_path, folder):
    path = write_elements(tmp_path / "dicts", [{"a": 1, "b": 2, "c": 3}])
    assert_same(list(Arrow(path, ["c", "a"])), [{"c": 3, "a": 1}])
    with pytest.raises(fl.DataError, match=r"not \['d'\]"):
        Arrow(path, ["d"])
    with pytest.raises(fl.ArgumentError, match="no dicts"):
        Arrow(folder, ["a"])


def test_a_folder_without_elements_is_empty(tmp_path):
    assert list(Arrow(write_elements(tmp_path, []))) == []


def test_a_state_goes_on_in_a_copy_and_refuses_other_content(tmp_path, folder):
    def loader(path):
        return fl.Loader(Arrow(path).shuffle().batch(4), workers=0)

    steps = iter(first := loader(folder))
    next(steps)
    state, rest = first.state_dict(), list(steps)
    (moved := loader(shutil.copytree(folder, tmp_path / "copy"))).load_state_dict(state)
    assert_same(list(moved), rest)
    other = write_elements(tmp_path / "other", [ids + 1 for ids in DOCUMENTS])
    sizes = [[entry.bytes for entry in read_manifest(str(f)).files] for f in (folder, other)]
    assert sizes[0] == sizes[1]
    with pytest.raises(fl.StateError, match="other files"):
        loader(other).load_state_dict(state)


def test_an_unfinished_folder_is_refused(folder):
    with pytest.raises(fl.DataError, match="opened as a whole"):
        Arrow(folder / "*.arrow")
    os.remove(folder / MANIFEST)
    for path in folder, folder / "*.arrow":
        with pytest.raises(fl.DataError, match="unfinished save"):
            Arrow(path)


def test_a_save_without_a_file_so_far_is_refused(tmp_path):
    (tmp_path / ".unfinished.json").write_text("{}")
    with pytest.raises(fl.DataError, match="unfinished save"):
        Arrow(tmp_path)


def test_a_missing_or_cut_file_is_refused_at_once(folder):
    os.truncate(folder / "00002.arrow", 100)
    with pytest.raises(fl.DataError, match=r"00002\.arrow has 100 bytes, and was saved with"):
        Arrow(folder)
    os.remove(folder / "00001.arrow")
    with pytest.raises(fl.DataError, match=r"00001\.arrow is missing"):
        Arrow(folder)


def test_a_file_that_is_cut_after_its_first_use_is_refused(folder):
    (source := Arrow(folder))[11]
    os.truncate(folder / "00002.arrow", 0)
    with pytest.raises(fl.SampleError, match=r"00002\.arrow has shrunk"):
        source[11]


def test_a_swapped_file_is_refused_whatever_on_error_says(tmp_path, folder):
    write_elements(tmp_path / "other", [ids + 1 for ids in DOCUMENTS])
    shutil.copy(tmp_path / "other/00001.arrow", folder)
    with pytest.raises(fl.FeedlineError, match=r"00001\.arrow is another file"):
        list(fl.Loader(Arrow(folder).batch(2), workers=0, on_error="skip"))


@pytest.mark.parametrize("offset", [-1, 1 << 40, (1 << 63) - 1, -(1 << 63)])
def test_a_damaged_offset_is_never_followed(folder, offset):
    data, offsets = (folder / "00001.arrow").read_bytes(), np.array([0, 4, 9, 15, 22])
    assert offsets.tobytes() in data
    damaged = np.array([0, 4, offset, 15, 22])
    (folder / "00001.arrow").write_bytes(data.replace(offsets.tobytes(), damaged.tobytes()))
    for row in 5, 6:
        with pytest.raises(fl.SampleError, match=r"00001\.arrow is damaged"):
            Arrow(folder)[row]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "files": None}, "version 2 of the format.* Upgrade Feedline"),
        ({"format": "other"}, "is damaged"),
        ({"rows": 13}, "don't add up"),
        ({"structure": {"type": "pickle"}}, "is damaged"),
        ({"files": [{"name": "../a", "rows": 12, "bytes": 1, "checksum": 1}]}, "its own folder"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(folder, changes, message):
    edit_manifest(folder, **changes)
    with pytest.raises(fl.DataError, match=message):
        Arrow(folder)


def test_a_failed_write_leaves_the_folder_as_it_was(folder, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        write_elements(folder, DOCUMENTS[::-1])
    with pytest.raises(OSError, match="No space"):
        write_manifest(str(folder), read_manifest(str(folder))._replace(fingerprint="new"))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_only_so_many_files_stay_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_source, "_FILES_KEPT", 3)
    source = Arrow(write_elements(tmp_path, DOCUMENTS, rows_a_file=1))
    for number, document in enumerate(DOCUMENTS):
        assert_same(source[number], document)
        with open("/proc/self/maps") as maps:
            assert 1 <= maps.read().count(str(tmp_path)) <= 4


def test_opening_takes_no_memory_for_a_row(folder):
    files = [entry._replace(rows=10**8) for entry in read_manifest(str(folder)).files]
    write_manifest(str(folder), read_manifest(str(folder))._replace(files=files))
    tracemalloc.start()
    try:
        assert len(Arrow(folder).shuffle()) == 3 * 10**8
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
