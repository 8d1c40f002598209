"""`close`: from any thread, at any moment, and with nothing kept."""

import gc
import os
import threading
import time

import numpy as np
import pytest
from real_processes import descendants, is_alive, wait_until

import feedline as fl


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def read_until_error(loader, errors, has_begun):
    try:
        for _ in loader:
            has_begun.set()
    except BaseException as error:
        errors.append(error)


@pytest.mark.parametrize("moment", ["starting", "blocked", "busy"])
def test_from_another_thread(moment):
    pause = 600 if moment == "blocked" else 0
    pipe = fl.source(range(50)).map(lambda n: time.sleep(pause * (n > 5)) or np.full(9000, n))
    before, errors, has_begun = descendants(), [], threading.Event()
    loader = fl.Loader(pipe.batch(1).collate().repeat(), workers=1)
    thread = threading.Thread(
        target=read_until_error, args=(loader, errors, has_begun), daemon=True
    )
    thread.start()
    wait_until((lambda: descendants() - before) if moment == "starting" else has_begun.is_set)
    time.sleep(0.1 * (moment == "blocked"))
    loader.close()
    thread.join(30)
    assert [type(error) for error in errors] == [fl.FeedlineError]
    assert "close" in str(errors[0])
    assert not any(map(is_alive, descendants() - before))


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"start_method": "fork"}, {}])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.slow
def test_a_closed_loader_keeps_no_descriptor(options, is_streamed, service):
    pipe = fl.source(range(400)).map(lambda n: np.full(9000, n)).cache()
    pipe = pipe.filter(np.any).skip(0).shuffle(20).map(np.negative) if is_streamed else pipe

    def used_and_closed():
        loader = fl.Loader(pipe.batch(4).collate(), **options or {"address": service})
        batches = iter(loader)
        for _ in range(30):
            next(batches)
        loader.close()
        return loader, batches

    used_and_closed()  # pyzmq starts one thread for the whole process at its first large frame
    gc.collect()
    gc.disable()
    try:
        before = descriptors()
        _kept = used_and_closed()
        # A frame that was sent from a slot keeps it until pyzmq's thread has released the frame.
        wait_until(lambda: descriptors() == before)
    finally:
        gc.enable()


def test_while_it_waits_for_a_service(private_folder, caplog):
    loader, errors = fl.Loader(fl.source([0]), address=f"ipc://{private_folder}/s"), []
    thread = threading.Thread(target=read_until_error, args=(loader, errors, None), daemon=True)
    thread.start()
    wait_until(lambda: "Waiting" in caplog.text)
    loader.close()
    thread.join(30)
    assert "is closed" in str(*errors)
