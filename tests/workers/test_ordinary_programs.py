"""What a training script does besides loading neither restarts the workers nor is refused."""

import argparse
import dataclasses
import os

import numpy as np
import pytest

import feedline as fl

slow = pytest.mark.slow


@dataclasses.dataclass
class Options:
    scale: int = 2
    epoch: int = 0


class Scaled:
    def __init__(self, config):
        self.config = config

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index * self.config["data"]["scale"] + self.config.get("shift", 0)


def with_dicts():
    config = {"data": {"scale": 2, "seen": 0}, "rates": [0.1]}

    def train(epoch):
        config["data"]["seen"] += 3
        config["rates"].append(0.1)
        config[f"loss {epoch}"] = 1.0

    return fl.source(Scaled(config)), train, lambda: config["data"].update(scale=3)


def with_options(options):
    pipe = fl.source(range(3)).map(lambda n: n * options.scale + 0 * fl.context().epoch)
    return (
        pipe,
        lambda epoch: setattr(options, "epoch", epoch + 1),
        lambda: vars(options).update(scale=3),
    )


@slow
@pytest.mark.parametrize(
    "program",
    [
        with_dicts,
        lambda: with_options(Options()),
        lambda: with_options(argparse.Namespace(scale=2, epoch=0)),
    ],
)
def test_workers_restart_only_for_a_field_that_the_pipe_reads(program):
    pipe, train, change_scale = program()
    processes = set()
    with fl.Loader(pipe.map(lambda n: (n, os.getpid())), workers=1) as loader:
        for epoch in range(3):
            processes |= {process for _, process in loader}
            train(epoch)
        assert len(processes) == 1
        change_scale()
        assert [n for n, _ in loader] == [0, 3, 6]


def scale_of(config):
    return config["scale"]


def reading(config, inner):
    return {
        "passed on": lambda _: scale_of(config),
        "by a variable": lambda n: config[("scale", "other")[n]],
        "by get": lambda n: config.get("other" if n else "scale"),
        "by its values": lambda _: max(config.values()),
        "by another way too": lambda _: inner["other"] + inner["config"]["scale"],
        "by an alias": lambda _, alias=config: config["other"] + alias["scale"],
    }


@slow
@pytest.mark.parametrize("way", reading({}, {}))
def test_a_field_that_is_read_in_any_other_way_is_followed(way):
    config = {"scale": 2, "other": 0}
    pipe = fl.source([0]).map(reading(config, {"config": config, "other": 0})[way])
    with fl.Loader(pipe, workers=1) as loader:
        assert list(loader) == [2]
        config["scale"] = 3
        assert list(loader) == [3]


@slow
def test_a_look_at_a_sample_between_epochs_may_open_a_file(tmp_path):
    class Lazy:
        def __init__(this, path):
            this.path, this.file = path, None

        def __len__(this):
            return 3

        def __getitem__(this, index):
            if this.file is None:
                this.file = open(this.path, "rb")  # noqa: SIM115
            return os.pread(this.file.fileno(), 1, index)

    (tmp_path / "data").write_bytes(b"abc")
    data = Lazy(tmp_path / "data")
    with fl.Loader(fl.source(data), workers=1) as loader:
        for _ in range(2):
            assert list(loader) == [b"a", b"b", b"c"]
            assert data[0] == b"a"
    data.file.close()


def test_rows_are_not_copied_for_the_sake_of_a_dict_that_is_filled():
    rows = np.zeros((4, 3))

    def read(index):
        sample = {}
        sample["row"] = rows[index]
        return sample

    pipe = fl.source(range(4)).map(read).map(lambda sample: sample["row"].base is rows)
    assert next(iter(fl.Loader(pipe.batch(4).collate(), workers=0))).all()


def test_a_count_that_numpy_keeps_is_not_refused():
    counts = np.zeros(2, int)

    def counted(n):
        np.add.at(counts, n % 2, 1)
        return n

    assert list(fl.Loader(fl.source(range(4)).map(counted).batch(2), workers=0)) == [[0, 1], [2, 3]]
