"""Long work shows a bar on a terminal or in a notebook, on one rank, and nowhere else."""

import io
import sys
import threading

import pytest

import feedline as fl
from feedline import progress
from feedline.progress import progress_bar


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_text = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.has_text.set()


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def stderr(monkeypatch):
    """Puts a stream in the place of standard error, which pytest resets when a test begins."""

    def use(stream, delay=0):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
        return stream

    return use


def work(label="Working", **options):
    with progress_bar(label, 2000, **options) as show:
        show(1000)


def is_odd(number):
    return number % 2 == 1


def odd_numbers(**options):
    return fl.Loader(fl.source(range(100)).filter(is_odd).batch(5), workers=0, **options)


@pytest.mark.parametrize("kind", [Terminal, Cell])
def test_a_terminal_and_a_notebook_get_a_bar(stderr, kind):
    stream = stderr(kind())
    work()
    assert "\rWorking  [##########----------]  1,000 of 2,000  00:0" in stream.getvalue()
    assert stream.getvalue().endswith("\n")


@pytest.mark.parametrize(("kind", "delay"), [(io.StringIO, 0), (Terminal, 1000)])
def test_a_log_and_short_work_get_nothing(stderr, kind, delay):
    stream = stderr(kind(), delay)
    work()
    assert stream.getvalue() == ""


def test_only_one_rank_shows_it(stderr, monkeypatch):
    stream = stderr(Terminal())
    monkeypatch.setenv("RANK", "1")
    work("Everywhere")
    work("Only here", on_this_rank=True)
    assert "Everywhere" not in stream.getvalue()
    assert "Only here" in stream.getvalue()


def test_it_is_drawn_while_the_work_is_blocked(stderr):
    stream = stderr(Terminal(), 0.001)
    with progress_bar("Waiting"):
        assert stream.has_text.wait(30)
        assert stream.getvalue().startswith("\rWaiting  [")


def test_work_within_work_has_no_bar_of_its_own(stderr):
    stream = stderr(Terminal())
    with progress_bar("Outer"):
        work("Inner")
    assert "Outer" in stream.getvalue()
    assert "Inner" not in stream.getvalue()


def test_a_label_is_text_and_fits_the_line(stderr):
    stream = stderr(Terminal())
    work("\x1b[2J" + "x" * 500)
    line = stream.getvalue().rpartition("\r")[2]
    assert line.startswith(r"\x1b[2Jx")
    assert "1,000 of 2,000" in line
    assert len(line) <= 160


def test_an_error_begins_on_a_line_of_its_own(stderr):
    stream = stderr(Terminal())
    with pytest.raises(KeyError), progress_bar("Failing"):
        raise KeyError
    assert stream.getvalue().endswith("\n")


def test_a_skip_and_a_resume_of_a_stream_show_progress(stderr):
    stream, loader, resumed = stderr(Terminal()), odd_numbers(), odd_numbers()
    loader.skip(3)
    assert "Skipping steps  [####################]  3 of 3" in stream.getvalue()
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)) == [31, 33, 35, 37, 39]
    assert "Resuming epoch 0 at step 3" in stream.getvalue()


def test_whole_epochs_and_later_ranks_show_nothing(stderr):
    stream = stderr(Terminal())
    list(odd_numbers())
    endless = fl.Loader(fl.source(range(9)).filter(is_odd).repeat(), workers=0)
    assert [next(iter(endless)) for _ in range(2)] == [1, 3]
    odd_numbers(rank=1, world_size=2).skip(3)
    assert stream.getvalue() == ""


@pytest.mark.slow
def test_count_shows_progress(stderr):
    stream = stderr(Terminal())
    assert fl.source(["ab"] * 3000).count(len) == 6000
    assert "3,000 of 3,000" in stream.getvalue()


@pytest.mark.slow
def test_a_resume_of_the_drop_in_shows_progress(stderr):
    pytest.importorskip("torch")
    from feedline.torch import DataLoader

    stream, loader, resumed = stderr(Terminal()), DataLoader(range(9)), DataLoader(range(9))
    next(batches := iter(loader))
    assert stream.getvalue() == ""
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)) == next(batches)
    assert "Resuming the epoch" in stream.getvalue()
