"""The embedded service. Functions are local, so that they reach the workers by value."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from real_processes import descendants, running, wait_until
from support import epoch_of, frozen

import feedline as fl
from feedline import transforms


def images(count=100):
    data = np.random.default_rng(0).random((count, 1, 32, 32), np.float32)
    return fl.source((data, np.arange(count)))


def built_ins():
    examples = images().map(lambda row: fl.Example(*row))
    return examples.shuffle().map(transforms.Normalize(0.5, 0.2)).batch(8).collate()


def global_draws():
    def draw(i):
        return {"i": i, "python": random.random(), "numpy": np.random.rand(2)}

    return fl.source(range(50)).map(draw).shuffle().batch(4).collate()


def slow():
    return images(400).shuffle().map(lambda row: time.sleep(0.001) or row).batch(8).collate()


def epochs(pipe, count=3, **options):
    with fl.Loader(pipe, seed=3, **options) as loader:
        return [epoch_of(loader) for _ in range(count)]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (built_ins, {}),
        (global_draws, {"prefetch": 1}),
        (lambda: images(30).shuffle().random_map(lambda row, rng: (row, rng.random())), {}),
        (lambda: images().shuffle().batch(8).collate().repeat(3).skip(2).take(30), {}),
        (lambda: images().shuffle().batch(7).collate(), {"rank": 1, "world_size": 2}),
    ],
    ids=["built-ins", "global-draws", "unbatched", "repeat", "second-rank"],
)
def test_the_stream_is_the_same_at_any_worker_count(make, options):
    expected = epochs(make(), workers=0, **options)
    assert expected[0] != expected[1]
    for workers in (1, 3):
        assert epochs(make(), workers=workers, **options) == expected


@pytest.mark.slow
def test_torch_draws_are_the_same_in_workers():
    import torch

    pipe = fl.source(range(20)).map(lambda i: torch.rand(2)).batch(4).collate()
    assert epochs(pipe, workers=3) == epochs(pipe, workers=0)


@pytest.mark.parametrize(
    ("victim", "count", "line"),
    [
        ("worker", 1, "Worker"),
        ("worker", 3, "Worker"),
        ("coordinator", 1, "Feedline's coordinator"),
        ("job process", 1, "Feedline's job process"),
    ],
)
def test_a_kill_leaves_the_stream_unchanged(victim, count, line, caplog):
    before = descendants()
    with fl.Loader(slow(), workers=3, seed=3, prefetch=6) as loader:
        stream = []
        for batch in loader:
            stream.append((frozen(batch), frozen(loader.info)))
            if len(stream) == 15:
                wait_until(lambda: len(descendants() - before) == 5)
                ours = descendants() - before
                roles = {p: p.cmdline()[-2] if p.ppid() == os.getpid() else "worker" for p in ours}
                for process in [p for p in ours if roles[p] == victim][:count]:
                    process.kill()
        assert [stream, epoch_of(loader)] == epochs(slow(), 2, workers=0)
        # The news of a death may come after the work has been done again.
        wait_until(lambda: len(caplog.messages) >= count or not list(loader))
    assert len(caplog.messages) == count
    assert all(text.startswith(line) and "SIGKILL" in text for text in caplog.messages)


def test_resume_on_another_worker_count():
    first, second = epochs(global_draws(), 2, workers=0)
    with fl.Loader(global_draws(), workers=3, seed=3) as loader:
        list(zip(range(5), loader, strict=False))
    with fl.Loader(global_draws(), workers=1, seed=3) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert [epoch_of(resumed), epoch_of(resumed)] == [first[5:], second]


def test_kept_views_never_change_and_outlive_the_loader():
    pipe = images(400).shuffle().batch(8).collate()
    with fl.Loader(pipe, workers=2, prefetch=4) as loader:
        kept = [data[2:4] for _ in range(2) for data, _ in loader]
    with fl.Loader(pipe, workers=0) as reference:
        assert frozen(kept) == frozen([data[2:4] for _ in range(2) for data, _ in reference])
    for number, view in enumerate(kept):
        view[:] = number
    assert all((view == number).all() for number, view in enumerate(kept))


def test_slots_are_reused_when_batches_are_dropped():
    with fl.Loader(images(400).batch(8).collate(), workers=2, prefetch=4) as loader:
        places = [data.ctypes.data for _ in range(4) for data, _ in loader]
    assert len(set(places)) < len(places) / 8
    assert not any(place % 64 for place in places)


def test_prefetch_limits_the_work_done_ahead(tmp_path):
    pipe = fl.source(range(100)).map(lambda i: (tmp_path / str(i)).touch()).batch(1)
    with fl.Loader(pipe, workers=2, prefetch=4) as loader:
        next(iter(loader))
        wait_until(lambda: len(os.listdir(tmp_path)) >= 2)
        time.sleep(0.3)
        assert len(os.listdir(tmp_path)) <= 1 + 4


def failure_of(function):
    """The error of a pipe that calls `function` on sample 13, raised at that sample's place."""
    pipe = fl.source(range(40)).map(lambda i: function() if i == 13 else i).batch(4)
    batches = []
    with fl.Loader(pipe, workers=2) as loader, pytest.raises(fl.SampleError) as caught:
        batches.extend(loader)
    assert batches == np.arange(12).reshape(3, 4).tolist()
    return caught.value


def test_a_bad_sample_shows_the_workers_traceback():
    def broken_decoder():
        raise OSError("bad header")

    error = failure_of(broken_decoder)
    assert error.index == 13 and "map" in error.stage
    for text in ("OSError: bad header", "in broken_decoder", "workers=0"):
        assert text in str(error)


def test_a_sample_that_kills_its_worker_is_found():
    error = failure_of(lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert error.index == 13 and "SIGKILL" in str(error)


def test_an_unsendable_sample_fails_its_batch():
    error = failure_of(lambda: threading.Lock())
    assert error.index in range(12, 16) and "can't be sent" in str(error)


def test_an_unpicklable_pipe_names_the_operation():
    lock = threading.Lock()
    pipe = fl.source(range(4)).map(lambda i: lock.locked()).batch(2)
    with pytest.raises(fl.ArgumentError, match=r"^map.*can't be sent.*workers=0"):
        list(fl.Loader(pipe, workers=1))


def test_a_pipe_that_the_workers_cannot_load_says_why():
    class Unloadable:
        def __call__(self, sample):
            return sample

        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(fl.ServiceError, match=r"(?s)could not load.*not a number"):
        list(fl.Loader(fl.source(range(4)).map(Unloadable()), workers=1))


def test_workers_ignore_sigterm_but_their_own_children_do_not():
    def end_children(_):
        os.kill(os.getpid(), signal.SIGTERM)
        program = subprocess.Popen(["sleep", "2"])
        program.terminate()
        if not (fork := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        return program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])

    with fl.Loader(fl.source([0]).map(end_children), workers=1) as loader:
        assert list(loader) == [(-signal.SIGTERM, -signal.SIGTERM)]


SCRIPT = """
import collections, dataclasses, enum
import feedline as fl

print("started")
Pair = collections.namedtuple("Pair", "left right")
Side = enum.Enum("Side", "LEFT RIGHT")

@dataclasses.dataclass
class Box:
    content: object

class Boxes(fl.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, index):
        return Box(index)

pipe = Boxes().map(lambda box: Pair(box, Side.LEFT)).batch(6)
for batch in fl.Loader(pipe, workers=2):
    print(batch == [(Box(i), Side.LEFT) for i in range(6)], type(batch[0]) is Pair)
"""


def test_a_script_needs_no_main_guard_and_gets_its_own_classes_back(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with running(sys.executable, script) as trainer:
        assert trainer.communicate() == ("started\nTrue True\n", "")


def test_a_sample_that_calls_exit_is_named():
    assert failure_of(lambda: sys.exit(3)).index == 13
