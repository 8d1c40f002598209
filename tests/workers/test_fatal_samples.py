"""Samples that kill or block their worker, and pipes that hold what can't be sent."""

import ctypes
import os
import re
import signal
import time

import numpy as np
import pytest
from support import is_first_time

import feedline as fl


def with_sample_13(function, count=20):
    return fl.source(range(count)).map(lambda n: function() if n == 13 else n).batch(4)


@pytest.mark.parametrize(("how", "text"), [("segfault", "SIGSEGV"), ("exit", "status 7")])
def test_a_crash_is_named_and_handled_by_on_error(how, text):
    def read_nowhere():
        return ctypes.string_at(0) if how == "segfault" else os._exit(7)

    with fl.Loader(with_sample_13(read_nowhere), workers=2, on_error="skip") as loader:
        assert list(loader)[3] == [12, 14, 15]
        ((index, message),) = [(error.index, error.message) for error in loader.errors]
        assert index == 13 and text in message
    loader = fl.Loader(with_sample_13(read_nowhere), workers=1)
    with loader, pytest.raises(fl.SampleError, match=text) as caught:
        list(loader)
    assert ("in read_nowhere" in str(caught.value)) == (how == "segfault")


def test_a_crash_cuts_a_long_element_short_at_the_same_output():
    def outputs(n):
        yield from range(1000 * n, 1000 * n + 700)
        if not n:
            os._exit(1)

    with fl.Loader(fl.source(range(3)).flat_map(outputs), workers=1, on_error="skip") as loader:
        assert list(loader) == [*range(700), *range(1000, 1700), *range(2000, 2700)]
        assert [error.index for error in loader.errors] == [0]


def test_a_bad_sample_before_a_long_element_counts_once():
    pipe = fl.source([1, 0, 2]).map(lambda n: 1 / n).batch(3).flat_map(lambda batch: range(2000))
    loader = fl.Loader(pipe, workers=0, on_error="skip")
    assert len([*loader]) == 2000
    assert [error.index for error in loader.errors] == [1]


def test_kills_at_different_places_in_one_iterable_are_no_bad_sample(tmp_path):
    def numbers():
        for n in range(60):
            if n % 10 == 5 and is_first_time(tmp_path / str(n)):
                os.kill(os.getpid(), signal.SIGKILL)
            yield n

    with fl.Loader(fl.source(numbers), workers=1) as loader:
        assert list(loader) == list(range(60))


def test_a_worker_killed_while_it_writes_a_slot_changes_nothing(tmp_path, caplog):
    def stack(samples):
        batch = fl.batchify.Stack()(samples)
        if samples[0][0] == 8 and is_first_time(tmp_path / "killed"):
            batch[:2] = -1
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    data = np.arange(40.0).repeat(4096).reshape(40, -1)
    with fl.Loader(fl.source(data).batch(4).collate(stack), workers=2) as loader:
        assert np.array_equal(np.concatenate(list(loader)), data)
        while not caplog.messages:  # the news may come after the work was done again
            list(loader)
    (line,) = caplog.messages
    assert int(re.search(r"SIGKILL \(out of memory\? It had grown to (\d+) MB", line)[1]) > 10


@pytest.mark.parametrize("holds_gil", [False, True])
@pytest.mark.slow
def test_a_blocked_sample_is_named_with_its_stack(holds_gil):
    def wait_for_ever():
        while True:
            ctypes.PyDLL(None).sleep(600) if holds_gil else time.sleep(600)

    loader = fl.Loader(with_sample_13(wait_for_ever), workers=2, timeout=0.5)
    with loader, pytest.raises(fl.SampleError, match=r"(?s)timeout=0.5.*in wait_for_ever") as info:
        list(loader)
    assert (info.value.index, info.value.stage) == (13, "map(<lambda>)")


@pytest.mark.slow
def test_a_blocked_sample_that_ignores_signals_is_skipped():
    def deaf():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(600)

    with fl.Loader(with_sample_13(deaf), workers=1, timeout=0.5, on_error="skip") as loader:
        assert list(loader)[3:] == [[12, 14, 15], [16, 17, 18, 19]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "finish",
    [
        lambda pipe, stall: pipe.map(stall).mux(pipe.map(stall), pipe.map(stall)).batch(8),
        lambda pipe, stall: pipe.map(stall).filter(bool).batch(8),
        lambda pipe, stall: pipe.flat_map(lambda n: [stall(n)]).batch(8),
    ],
)
def test_the_first_sample_that_times_out_ends_the_run(finish, tmp_path):
    def stall(n):
        if n >= 400:
            with open(tmp_path / "stalled", "a") as file:
                file.write(f"{n} ")
            time.sleep(999)
        return n

    loader = fl.Loader(finish(fl.source(range(10**4)), stall), workers=1, timeout=0.5)
    with loader, pytest.raises(fl.SampleError, match="sample 400"):
        list(loader)
    # Tasks that were sent ahead may each have begun one more.
    assert len((tmp_path / "stalled").read_text().split()) <= 5


def test_a_sample_that_blocks_once_is_read_again(tmp_path):
    pipe = with_sample_13(lambda: time.sleep(600) if is_first_time(tmp_path / "blocked") else 13)
    with fl.Loader(pipe, workers=1, timeout=1) as loader:
        assert list(loader) == np.arange(20).reshape(5, 4).tolist()


@pytest.mark.slow
def test_the_timeout_is_for_one_call_and_not_for_a_batch_or_a_generator(caplog):
    def slowly(n):
        for _ in range(30):
            yield time.sleep(0.1)

    same = fl.source([0]).map(lambda n: time.sleep(0.1)).select([0] * 30).batch(30)
    with fl.Loader(same.zip(fl.source([0]).flat_map(slowly).batch(30)), timeout=2) as loader:
        assert list(loader) == [([None] * 30, [None] * 30)]
    assert caplog.messages == []


@pytest.mark.parametrize("timeout", [0, -1, "5", True, float("nan")])
def test_a_wrong_timeout_is_refused(timeout):
    with pytest.raises(fl.ArgumentError, match="timeout must be a number of seconds"):
        fl.Loader(fl.source([0]), timeout=timeout)


@pytest.mark.parametrize("mode", ["r", "rb", "w"])
def test_an_open_file_in_the_pipe_is_refused(tmp_path, mode):
    (tmp_path / "labels").write_text("cat")
    with open(tmp_path / "labels", mode) as file:
        pipe = fl.source(range(4)).filter(lambda n: not file.closed)
        with pytest.raises(fl.ArgumentError, match=r"^filter.*(Buffered|open file).*per_worker"):
            list(fl.Loader(pipe, workers=1))


def test_a_tensor_on_a_device_in_the_pipe_is_refused():
    import torch

    weights = torch.ones(2, device="cuda" if torch.cuda.is_available() else "meta")
    with pytest.raises(fl.ArgumentError, match=r"^map.*a tensor on (cuda|meta).*\.cpu\(\)"):
        list(fl.Loader(fl.source(range(4)).map(lambda n: weights * n), workers=1))
