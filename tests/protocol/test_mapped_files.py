"""Mapped arrays that travel between a job's stages as their places in files."""

import os
import shutil
import time

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ProtocolError
from feedline.protocol.mapped_files import Place

VOLUME = np.arange(1 << 19, dtype=np.float32).reshape(64, 64, 128)


@pytest.fixture
def path(tmp_path):
    np.save(path := tmp_path / "volume.npy", VOLUME)
    return path


def in_job(on_one_machine=True):
    codec = Codec(on_one_machine=on_one_machine)
    codec.enter_job_process()
    return codec


def size(frames):
    return sum(map(len, frames))


def replace(path):
    np.save(other := path.with_name("other.npy"), -VOLUME)
    other.replace(path)


@pytest.mark.parametrize(
    "view", [lambda a: a, np.asarray, lambda a: a[::-1, 3:].T, lambda a: a[20:].view(np.uint8)]
)
def test_a_place_passes_through_the_trainer_and_is_mapped_again(path, view):
    array, worker, trainer = view(np.load(path, "r")), in_job(), Codec(on_one_machine=True)
    passing = trainer.decode(worker.encode({"x": array}, sends_places=True))
    assert type(passing["x"]) is Place
    found = worker.decode(frames := trainer.encode(passing))["x"]
    assert size(frames) < 500
    assert (type(found), found.strides) == (type(array), array.strides)
    assert not found.flags.writeable
    np.testing.assert_array_equal(found, array)
    assert size(worker.encode(found, sends_places=True)) < 500  # as from the sequencer


def test_a_job_on_several_machines_neither_sends_nor_maps_places(path):
    array, remote = np.load(path, "r"), in_job(on_one_machine=False)
    assert size(remote.encode(array, sends_places=True)) > array.nbytes
    assert type(remote.decode(in_job().encode(array, sends_places=True))) is Place


@pytest.mark.parametrize(
    ("mode", "before_job"), [("r", os.unlink), ("r", replace), ("r+", str), ("c", str)]
)
def test_the_contents_travel_if_the_file_may_not_have_them(path, mode, before_job):
    array = np.load(path, mode)
    array.flags.writeable = False
    before_job(path)
    codec = in_job()
    frames = codec.encode(array, sends_places=True)
    assert size(frames) > array.nbytes
    np.testing.assert_array_equal(codec.decode(frames), VOLUME)


def test_the_contents_of_a_file_that_the_pipe_wrote_travel(path):
    codec = in_job()
    os.utime(path, ns=(time.time_ns(),) * 2)
    frames = codec.encode(np.load(path, "r"), sends_places=True)
    path.unlink()
    np.testing.assert_array_equal(codec.decode(frames), VOLUME)


@pytest.mark.parametrize("change", [os.unlink, replace])
def test_a_file_that_changes_on_the_way_is_named(path, change):
    codec = in_job()
    frames = codec.encode(np.load(path, "r"), sends_places=True)
    kept = codec.decode(frames)
    change(path)
    with pytest.raises(ProtocolError, match=r"^\S+volume.npy was mapped .* numpy.array"):
        codec.decode(frames)
    np.testing.assert_array_equal(kept, VOLUME)


def test_arrays_that_were_mapped_again_hold_no_descriptor(path):
    codec = in_job()
    frames = codec.encode(np.load(path, "r"), sends_places=True)
    kept = codec.decode(frames)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    assert kept[1, 2, 3] == VOLUME[1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [0, 3], ids=["through the trainer", "through the sequencer"])
@pytest.mark.parametrize("crops", [True, False])
def test_volumes_reach_the_trainer_whole_only_if_it_needs_them_or_they_were_copied(
    path, buffer, crops
):
    pipe = fl.source([path] * 6).map(lambda path: np.load(path, "r")).filter(np.any)
    if buffer:
        pipe = pipe.map(lambda volume: volume).take(5).shuffle(buffer)
    if crops:
        pipe = pipe.random_map(lambda volume, rng: volume[rng.integers(64), :2])
    pipe = pipe.batch(2).collate()
    with fl.Loader(pipe, workers=0, seed=0) as here, fl.Loader(pipe, workers=1, seed=0) as loader:
        np.testing.assert_equal(list(loader), list(here))
        # A buffer holds copies, which have no place in the file.
        assert (loader._executor.meter.bytes < VOLUME.nbytes) == (crops and not buffer)


def test_a_buffer_keeps_each_of_the_contents_of_a_scratch_file(path):
    def staged(count):
        for number in range(count):
            np.save(path, VOLUME + number)
            os.utime(path, (0, 0))  # which the scratch file takes on
            yield np.load(shutil.copy2(path, path.with_name("scratch.npy")), "r")

    pipe = fl.source([4]).flat_map(staged).shuffle(4)
    assert sorted(volume[0, 0, 0] for volume in pipe) == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_function_may_change_its_sample_and_save_it_over_its_file(path, workers):
    def cleared(volume):
        volume[0] = 0
        if not (saved := path.with_name("saved")).exists():  # a worker also begins the next epoch
            saved.touch()
            np.save(path, volume)
        return 0

    os.utime(path, (0, 0))
    pipe = fl.source([np.load(path, "r")]).map(cleared).batch(1)
    with fl.Loader(pipe, workers=workers) as loader:
        assert list(loader) == [[0]]
    np.testing.assert_array_equal(np.load(path)[1:], VOLUME[1:])
