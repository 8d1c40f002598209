"""`pipe.count` and `feedline count` agree with reading the pipe, and do less work."""

import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner
from random_graphs import Builder

import feedline as fl
from feedline.cli import main
from feedline.pipes import counting


def broken(_):
    raise AssertionError("This work can't change the count.")


def coin(_, rng):
    return rng.random() < 0.5


ROWS = fl.source(range(3000))
ODD = ROWS.filter(lambda n: n % 2 == 1)
DOCUMENTS = fl.source([[7] * n for n in range(1, 41)])
MIXED = fl.mix({"a": fl.source(range(10)), "b": ROWS}, {"a": 1, "b": 1}, "never")
BY_SIZE = fl.mix({"a": DOCUMENTS, "b": DOCUMENTS.take(5)}, {"a": 1, "b": 1}, "never", len)


def test_a_known_length_is_given_without_reading():
    assert ROWS.map(broken).batch(7).count() == 429


@pytest.mark.parametrize("pipe", [ROWS.repeat(), ODD.repeat().batch(2), MIXED])
def test_an_endless_pipe_is_refused(pipe):
    with pytest.raises(fl.ArgumentError, match=r"never ends.*take\(n\)"):
        pipe.count()


@pytest.mark.slow
def test_work_that_cannot_change_the_count_is_left_out():
    unread = ROWS.map(broken)
    pipe = ODD.map(broken).shuffle(10).concat(unread).batch(4).collate(broken).skip(5)
    assert pipe.count() == 1120


@pytest.mark.slow
@pytest.mark.parametrize(
    "pipe",
    [
        ROWS.random_map(coin).concat(ROWS.shuffle().random_map(coin).filter(bool)).repeat(2),
        BY_SIZE.take(100).pack(16).batch(2),
        ODD.sharding_filter(shards=2).batch(4).take(9),
    ],
)
def test_it_equals_what_iterating_gives(pipe):
    assert pipe.count() == sum(1 for _ in pipe)


@pytest.mark.slow
def test_sizes_are_added_up_also_for_a_pipe_that_cannot_be_pickled():
    lock = threading.Lock()
    assert DOCUMENTS.filter(lambda _: not lock.locked()).shuffle().count(len) == 820
    with pytest.raises(fl.SampleError, match="can't be a size"):
        DOCUMENTS.count(str)


@pytest.mark.slow
def test_a_module_may_count_while_it_is_imported(tmp_path):
    (tmp_path / "config.py").write_text(
        "import feedline as fl\n"
        "with open('imports', 'a+') as file:\n"
        "    file.write('.')\n"
        "    assert file.tell() == 1\n"
        "def is_odd(n): return n % 2 == 1\n"
        "COUNT = fl.source(range(10)).filter(is_odd).count()\n"
    )
    command = [sys.executable, "-c", "import config; print(config.COUNT)"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "5\n"


@pytest.mark.slow
def test_on_random_graphs_the_tallies_are_as_many_as_the_elements():
    for seed in range(150):
        builder = Builder(seed)
        pipe = builder.graph(builder.number(1, 6)).pipe
        assert list(fl.Pipe(counting.ones(pipe._node))) == [1 for _ in pipe], seed


def counted(monkeypatch, named, *options):
    monkeypatch.setattr(sys.modules["__main__"], "named", named, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = CliRunner().invoke(main.commands["count"], ["__main__:named", "--workers=0", *options])
    assert result.exit_code == 0, result.exception
    return [" ".join(line.split()) for line in result.output.splitlines()]


@pytest.mark.parametrize(
    ("pipe", "samples", "steps"),
    [
        (ROWS.map(broken).batch(7).collate(), "3,000", 215),
        (ODD.map(broken).batch(7, drop_last=True), "1,498", 107),
        (ODD.take(101), "101", 51),
        (ODD.repeat().batch(4).take(10), "80", 10),
        (ODD.take(12).batch(4).repeat(3), "36", 6),
        (ROWS.sharding_filter(shards=4).batch(5).take(10), "100", 10),
    ],
)
def test_the_command_gives_the_steps_for_a_world_size(monkeypatch, pipe, samples, steps):
    expected = [f"Samples: {samples}", f"Steps on 2 ranks: {steps}"]
    assert counted(monkeypatch, pipe, "--world-size=2") == expected


def test_the_command_gives_the_passes_over_each_input(monkeypatch):
    loader = fl.Loader(MIXED.batch(5).take(5), rank=1, world_size=2)
    assert counted(monkeypatch, loader)[-2:] == ["a 25 25 2.50", "b 25 25 0.01"]
    lines = counted(monkeypatch, BY_SIZE.take(20), "--size=len")
    assert lines[1] == f"Size: {sum(map(len, BY_SIZE.take(20)))}"
    assert [line.split()[0] for line in lines[-3:]] == ["Input", "a", "b"]
