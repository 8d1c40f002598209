"""What the trainer sets, before an epoch or between two, is what the workers see."""

import argparse
import importlib
import multiprocessing
import os
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
from marks import one_quick
from scripts import run_script

import feedline as fl

OPTIONS = """
import enum, functools, threading
from random import random
import numpy as np

SIZE = 224
LIMITS = {"low": 0, "lock": threading.Lock()}
DEFAULTS = {"scale": 1}
NOTHING = object()
DATABASE = None
_handle = None
rng = np.random.default_rng()

class Mode(enum.Enum):
    FAST = 1

class Config:
    depth = 1
    rng = np.random.default_rng(0)

    @property
    def width(self):
        return SIZE

def size(_=None):
    return SIZE

@functools.lru_cache
def cached_size():
    return SIZE

def scale(options=DEFAULTS, other=NOTHING):
    return options["scale"], other is NOTHING

def low():
    with LIMITS["lock"]:
        return LIMITS["low"]

def handle():
    global _handle
    _handle = _handle or threading.Lock()
    return _handle.locked()

def query(_):
    return DATABASE.locked()

def noise():
    return rng.random() + random()

def step():
    return "old"
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        names.append(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def options(write_module):
    write_module("my_options", OPTIONS)
    return importlib.import_module("my_options")


def epoch_of(pipe, **arguments):
    with fl.Loader(pipe, **arguments) as loader:
        return list(loader)


@pytest.mark.slow
def test_a_module_with_a_stand_in_for_a_missing_import_reaches_the_workers(write_module):
    text = """
        class Missing:
            def __getattr__(self, name):
                raise ImportError("Install the library first.")

            def __call__(self):
                return self.load()

        library = Missing()

        def double(n):
            return library.double(n) if n < 0 else 2 * n
        """
    write_module("my_optional", text)
    double = importlib.import_module("my_optional").double
    assert epoch_of(fl.source([1, 2]).map(double), workers=1) == [2, 4]


@pytest.mark.slow
def test_settings_in_the_users_modules_reach_the_workers(options, service):
    options.SIZE, options.Config.depth, options.EXTRA = 384, 5, options.Mode.FAST
    options.LIMITS["low"], options.DEFAULTS["scale"] = 7, 3
    options.step = lambda: "new"
    options.handle()
    config, name = options.Config(), "EXTRA"

    def read(_):
        import my_options as late

        sizes = options.size(), options.cached_size(), config.width, late.SIZE
        others = options.low(), options.scale(), options.step(), options.handle()
        return *sizes, config.depth, *others, getattr(options, name).value

    expected = [(384, 384, 384, 384, 5, 7, (3, True), "new", False, 1)]
    for arguments in {"workers": 1}, {"address": service}, {"workers": 0}:
        assert epoch_of(fl.source([0]).map(read), **arguments) == expected


@pytest.mark.slow
def test_a_setting_reaches_a_module_that_a_function_imports_late(options):
    def read(_):
        from my_options import size

        return size()

    options.SIZE = 384
    assert epoch_of(fl.source([0]).map(read), workers=1) == [384]


@pytest.mark.slow
def test_a_setting_that_cannot_be_sent_is_named(options):
    options.DATABASE = threading.Lock()
    with pytest.raises(fl.FeedlineError, match=r"my_options\.DATABASE was set.*per_worker"):
        epoch_of(fl.source([0]).map(options.query), workers=1, on_error="skip")


@pytest.mark.slow
def test_the_scripts_patches_reach_the_workers(tmp_path):
    script = """
        import colorsys, fractions, functools, math, statistics, string, threading
        import feedline as fl

        median, floor, lock = statistics.median, math.floor, threading.Lock()
        statistics.mean = lambda values: -1
        statistics.median = functools.wraps(median)(lambda values: median(values) + 100)
        math.floor = lambda x: floor(x) if x != 2.5 else 200
        fractions.Fraction.__str__ = lambda self: "patched"
        colorsys._v = lambda *_: 9  # which only the library itself calls
        colorsys.rgb_to_yiq = lambda *_: lock  # which nothing calls
        string.Template.delimiter = "%"

        def read(_):
            import colorsys
            own = statistics.mean([1]), statistics.median([1]), math.floor(2.5), math.floor(1.5)
            return *own, str(fractions.Fraction(1)), colorsys.hls_to_rgb(0.5, 0.5, 0.5)[0]

        for workers in 0, 1:
            print(*fl.Loader(fl.source([0]).map(read), workers=workers))
    """
    assert run_script(tmp_path, script) == ["(-1, 101, 200, 1, 'patched', 9)"] * 2


@pytest.mark.slow
def test_a_scripts_global_may_change_between_epochs(tmp_path):
    script = """
        import os, feedline as fl

        class Data:
            epoch = 0
            def __len__(self): return 1
            def __getitem__(self, index): return size + self.epoch, os.getpid()

        loader, seen = fl.Loader(fl.source(Data()), workers=1), []
        for epoch, size in enumerate([1, 1, 2]):
            seen += loader
        print([size for size, _ in seen], len({pid for _, pid in seen}))
    """
    assert run_script(tmp_path, script) == ["[1, 1, 2] 2"]


class Data:
    epoch = 0

    def __init__(self):
        self.options = argparse.Namespace(size=1, step=0)
        self.labels = np.zeros(100_000, int)
        self.records = [{"label": 0} for _ in range(10_000)]
        self.paths = [f"{n}.jpg" for n in range(10_000)]
        self.steps = [abs]
        self.seen = {}

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.seen[index] = True
        data = int(self.labels[4321]), self.records[4321]["label"], self.paths[4321]
        return self.epoch, self.options.size, *data, len(self.steps), os.getenv("FEEDLINE_T_LEVEL")


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_change_takes_effect_in_the_next_epoch(start_method, monkeypatch):
    data = Data()
    changes = [
        lambda: data.set_epoch(1),
        lambda: setattr(data.options, "size", 2),
        lambda: data.labels.put(4321, 3),
        lambda: data.records[4321].update(label=4),
        lambda: data.paths.__setitem__(4321, "other.jpg"),
        lambda: data.steps.append(abs),
        lambda: monkeypatch.setenv("FEEDLINE_T_LEVEL", "5"),
    ]
    with fl.Loader(fl.source(data), workers=1, start_method=start_method) as loader:
        list(loader)
        for change in changes if start_method == "fork" else changes[:1]:
            change()
            assert list(loader) == [Data.__getitem__(copy_of(data), 0)] * 2


def copy_of(data):
    other = Data.__new__(Data)
    vars(other).update(vars(data), seen={})
    return other


@pytest.mark.slow
def test_a_change_reaches_a_running_service_and_an_array_source(service):
    numbers = np.arange(3)
    with fl.Loader(fl.source(numbers), address=service) as loader:
        assert list(loader) == [0, 1, 2]
        numbers[1] = 7
        assert list(loader) == [0, 7, 2]


@pytest.mark.slow
def test_an_unchanged_pipe_keeps_its_workers_and_what_they_made_ahead():
    data = Data()
    pipe = fl.source(data).map(lambda _: (os.getpid(), time.time()))
    with fl.Loader(pipe, workers=1, start_method="fork") as loader:
        (first, _), _ = loader
        data.options.step, data.options.size, data.unused = 1, 1, 1
        data.paths, data.labels = list(data.paths), data.labels.copy()
        time.sleep(0.5)
        asked_at = time.time()
        (pid, made_at), _ = loader
        assert pid == first and made_at < asked_at
        data.labels[4321] = 1
        assert next(iter(loader))[0] != first


@pytest.mark.slow
def test_what_was_made_ahead_is_dropped_when_shared_memory_changes():
    import torch

    level, switch = torch.zeros(1).share_memory_(), multiprocessing.Value("i", 0)
    pipe = fl.source(range(8)).batch(2).collate(lambda _: level.item() + switch.value)
    with fl.Loader(pipe, workers=1, start_method="fork") as loader:
        list(loader)
        time.sleep(0.2)
        level[0] = 1
        assert list(loader) == [1] * 4
        time.sleep(0.2)
        switch.value = 1
        assert list(loader) == [2] * 4


@pytest.mark.slow
def test_the_workers_own_writes_to_shared_memory_are_no_change():
    calls = multiprocessing.Value("i", 0)

    def count(_):
        calls.value += 1
        return os.getpid()

    with fl.Loader(fl.source([0]).map(count), workers=1, start_method="fork") as loader:
        assert len({*loader, *loader, *loader}) == 1


@pytest.mark.slow
def test_a_shared_job_names_what_has_changed(own_tmpdir):
    data = Data()
    with fl.Loader(fl.source(data), workers=1, share="trials") as loader:
        first = list(loader)
        assert data[0] == first[0]  # which fills its cache
        assert list(loader) == first
        data.set_epoch(1)
        with pytest.raises(fl.FeedlineError, match=r"Data\.epoch has changed.*context\(\)\.epoch"):
            list(loader)


@pytest.mark.slow
def test_a_change_to_a_data_frame_is_noticed():
    import pandas as pd

    frame = pd.DataFrame({"label": [0, 1], "path": ["a", "b"]})
    pipe = fl.source([1]).map(lambda row: (*frame.iloc[row].tolist(), os.getpid()))
    with fl.Loader(pipe, workers=1, start_method="fork") as loader:
        assert list(loader) == list(loader)
        frame.loc[1, "path"] = "c"
        assert next(iter(loader))[:2] == (1, "c")


def test_a_cache_forgets_what_was_made_before_a_change():
    data = Data()
    loader = fl.Loader(fl.source(data).cache(), workers=0)
    list(loader)
    data.options.size = 2
    assert [sample[1] for sample in loader] == [2, 2]


@pytest.mark.parametrize("workers", one_quick([0, 2]))
def test_generators_in_other_modules_are_seeded(options, write_module, workers):
    write_module("my_late_noise", "import random\nrng = random.Random(0)")
    own, parts = options.rng, [argparse.Namespace(rng=np.random.default_rng(0)) for _ in range(99)]

    def draw(n):
        import my_late_noise

        far = my_late_noise.rng.random(), parts[-1].rng.random()
        return options.noise(), own.random(), options.Config.rng.random(), *far

    pipe = fl.source(range(100)).map(draw).batch(5)
    draws = np.ravel(epoch_of(pipe, workers=workers)).tolist()
    assert len(set(draws)) == 500
    assert np.ravel(epoch_of(pipe, workers=0)).tolist() == draws


def test_a_generator_that_is_replaced_between_epochs_is_seeded(options):
    def second_epoch():
        loader = fl.Loader(fl.source(range(4)).map(lambda _: options.noise()), workers=0)
        list(loader)
        options.rng = np.random.default_rng()
        return list(loader)

    assert second_epoch() == second_epoch()
