"""Mapped arrays are copied by mapping their files again."""

import os
import shutil
import time

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.columns.values import safe_copy
from feedline.protocol import private_mappings
from feedline.protocol.codec import Codec

VOLUME = np.arange(1 << 20, dtype=np.float32).reshape(64, 128, 128)


def settle_files():
    time.sleep(2 * private_mappings.CLOCK_TICK_SECONDS)
    private_mappings.begin_job()


@pytest.fixture(autouse=True)
def in_job_process(monkeypatch):
    monkeypatch.setattr(private_mappings, "_began", time.time())


@pytest.fixture
def path(tmp_path):
    np.save(path := tmp_path / "volume.npy", VOLUME)
    settle_files()
    return path


def is_mapped(array):
    return not array.flags.owndata


@pytest.mark.parametrize("view", [lambda a: a, np.asarray, lambda a: a[21:].T])
def test_each_copy_is_a_mapping_with_writes_of_its_own(path, view):
    given = view(np.load(path, "r"))
    first = safe_copy(given)
    second = safe_copy(first)
    first[1] = -1
    third = safe_copy(first)
    first[2] = -1
    assert list(map(is_mapped, (first, second, third))) == [True, True, False]
    assert {type(first), type(second), type(third)} == {type(given)}
    expected = view(VOLUME.copy())
    np.testing.assert_array_equal(second, expected)
    expected[1] = -1
    np.testing.assert_array_equal(third, expected)
    np.testing.assert_array_equal(np.load(path), VOLUME)


def replace(path):
    np.save(other := path.with_name("other.npy"), -VOLUME)
    other.replace(path)
    settle_files()


@pytest.mark.parametrize(
    ("mode", "change"), [("r", os.unlink), ("r", replace), ("r", os.utime), ("r+", str), ("c", str)]
)
def test_an_array_that_its_file_may_not_keep_is_really_copied(path, mode, change):
    given = np.load(path, mode)
    given.flags.writeable = False
    change(path)
    copy = safe_copy(given)
    assert not is_mapped(copy)
    np.testing.assert_array_equal(copy, VOLUME)


def test_a_scratch_file_whose_time_was_kept_gives_each_of_its_contents(tmp_path):
    def staged(count):
        for number in range(count):
            np.save(stored := tmp_path / "stored.npy", VOLUME[:16] + number)
            os.utime(stored, (0, 0))
            yield np.load(shutil.copy2(stored, tmp_path / "scratch.npy"), "r")

    pipe = fl.source([4]).flat_map(staged).shuffle(4)
    assert sorted(volume[0, 0, 0] for volume in pipe) == [0, 1, 2, 3]


def test_a_scratch_file_is_really_copied_however_long_ago_it_was_written(path, monkeypatch):
    writer = np.load(path, "r+")
    writer[0] = 1  # further writes to these pages leave the file's times alone
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    copy = safe_copy(np.load(path, "r"))
    writer[0] = 2
    assert copy[0, 0, 0] == 1


def test_the_trainer_may_save_what_it_was_given_over_its_file(path, monkeypatch):
    monkeypatch.undo()
    (volume,) = fl.Loader(fl.source([np.load(path, "r")]), workers=0)
    volume[0] = -1
    np.save(path, volume)
    np.testing.assert_array_equal(np.load(path)[1:], VOLUME[1:])


def test_a_copy_holds_no_descriptor(path):
    copy = safe_copy(np.load(path, "r"))
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    assert is_mapped(copy) and copy[1, 2, 3] == VOLUME[1, 2, 3]


def test_a_copy_travels_as_its_place_until_it_is_written_to(path):
    copy, codec = safe_copy(np.load(path, "r")), Codec(on_one_machine=True)
    codec.enter_job_process()
    for is_written in False, True:
        frames = codec.encode(copy[5:], sends_places=True)
        assert (sum(map(len, frames)) > 500) == is_written
        np.testing.assert_array_equal(codec.decode(frames), copy[5:])
        copy[7, 0, 0] = -1


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_may_write_to_the_mapping_that_it_is_given(path, workers, monkeypatch):
    monkeypatch.undo()

    def bumped(volume):
        volume[0, 0] += 1
        return float(volume[0, 0, 0]), is_mapped(volume)

    volumes = fl.source([np.load(path, "r")] * 4)
    for pipe in volumes, volumes.filter(lambda _: True).skip(0).shuffle(2):
        with fl.Loader(pipe.map(bumped).batch(4), workers=workers) as loader:
            assert list(loader) == [[(1, bool(workers))] * 4]
