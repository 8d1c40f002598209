import gc
import os
import signal
import sys
import tempfile

import pytest
from real_processes import descendants, running, wait_for_exit, wait_until

import feedline as fl

TRAINER = """
import os, signal, sys
import numpy as np
import feedline as fl

signal.signal(signal.SIGINT, signal.default_int_handler)
loader = fl.Loader(fl.source(np.ones((4000, 1000))).batch(8).collate(), workers=2, prefetch=2)
batches = iter(loader)
batch = next(batches)
"""
PAUSE = "print('ready', flush=True); sys.stdin.read()"
FORK = """
if not os.fork():
    try:
        list(batches)
    except fl.FeedlineError as error:
        print("forked" in str(error))
    loader.close()
    sys.exit()
os.wait()
print(len(list(batches)))
"""


@pytest.mark.parametrize("ending", ["close", "with", "collection"])
@pytest.mark.slow
def test_ending_a_loader_leaves_nothing(ending, private_folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(private_folder))
    gc.collect()
    before, descriptors = descendants(), set(os.listdir("/proc/self/fd"))
    loader = fl.Loader(fl.source(range(100)).batch(2), workers=2)
    assert next(iter(loader)) == [0, 1]
    processes = descendants() - before
    assert os.listdir(private_folder)
    if ending == "close":
        loader.close()
    elif ending == "with":
        with loader:
            pass
    else:
        del loader
    wait_for_exit(processes)
    assert not os.listdir(private_folder)
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGKILL])
def test_the_trainers_end_leaves_nothing(number, private_folder):
    with running(sys.executable, "-c", TRAINER + PAUSE, TMPDIR=private_folder) as trainer:
        assert trainer.stdout.readline() == "ready\n"
        wait_until(lambda: len(descendants(trainer.pid)) == 4)
        processes = descendants(trainer.pid)
        if number:
            os.killpg(trainer.pid, number)  # its whole group, as a terminal does
        output, errors = trainer.communicate(timeout=20)
    wait_for_exit(processes)
    assert not os.listdir(private_folder)
    assert trainer.returncode == -(number or 0)
    assert output == ""
    if number == signal.SIGINT:
        assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    else:
        assert errors == ""


def test_a_fork_of_the_trainer_can_neither_use_nor_end_its_loader():
    with running(sys.executable, "-W", "ignore", "-c", TRAINER + FORK) as trainer:
        assert trainer.communicate(timeout=20) == ("True\n499\n", "")
