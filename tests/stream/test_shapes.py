"""Pipes that are wide, deep or uneven: what they read ahead, and the memory that they take."""

import json
from itertools import count, islice

import numpy as np
import pytest
from scripts import run_script
from support import through_json

import feedline as fl
from feedline.coordinator.lane import BUDGET_BYTES
from feedline.graph.node import MAX_DEPTH

MB = 1 << 20
MEASURING = """
    import json, sys
    import numpy as np
    import psutil
    import feedline as fl

    def peak_of(process):
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if "VmHWM" in line)

    def own_peak():
        return peak_of(psutil.Process())

    def workers_peak():
        return max(map(peak_of, psutil.Process().children(recursive=True)))

    before = psutil.Process().memory_info().rss
"""


def measured(folder, text, *arguments):
    """The numbers that a script prints. It runs alone, so that the peaks are its own."""
    return [int(line) for line in run_script(folder, MEASURING + text, *arguments)]


def noted_in(path):
    def note(n):
        with open(path, "ab") as file:
            file.write(b".")
        return True

    return note


def test_a_wide_mix_reads_little_of_each_input_before_its_first_batch(tmp_path):
    note = noted_in(tmp_path / "calls")
    inputs = [fl.source(range(n * 100_000, (n + 1) * 100_000)).filter(note) for n in range(100)]
    pipe = fl.mix(inputs, [1] * 100).batch(32).collate()
    with fl.Loader(pipe, workers=2) as loader:
        first = next(iter(loader))
    assert len(set(first // 100_000)) == 32
    assert (tmp_path / "calls").stat().st_size < 100 * 100


@pytest.mark.slow
def test_a_mix_of_a_thousand_filtered_sources_gives_what_one_process_does():
    inputs = [fl.source(range(n * 50, (n + 1) * 50)).filter(bool) for n in range(1000)]
    pipe = fl.mix(inputs, [1] * 1000).batch(64).collate()
    with fl.Loader(pipe, workers=2) as loader:
        batches = list(islice(loader, 40))
    np.testing.assert_equal(batches, list(islice(pipe, 40)))
    assert len(set(np.concatenate(batches) // 50)) == 1000


@pytest.mark.slow
def test_a_resume_takes_about_the_memory_of_the_run(tmp_path):
    script = """
    documents = fl.source(range(4000)).map(lambda n: np.full(200_000, n, np.int32))
    pipe = documents.pack(512).shuffle(1000).batch(8).collate()
    with fl.Loader(pipe, workers=2) as loader:
        if sys.argv[2] == "resume":
            loader.load_state_dict(json.load(open(sys.argv[1])))
        for _, batch in zip(range(500), loader):
            pass
        json.dump(loader.state_dict(), open(sys.argv[1], "w"))
    print(own_peak())
    """
    (running,) = measured(tmp_path, script, tmp_path / "state", "run")
    (resumed,) = measured(tmp_path, script, tmp_path / "state", "resume")
    assert resumed < 1.5 * running


@pytest.mark.slow
def test_large_samples_after_tiny_ones_stay_within_the_bound(tmp_path):
    script = """
    samples = fl.source(range(60_000)).map(lambda n: np.ones(150_000 if n >= 50_000 else 1, "u1"))
    with fl.Loader(samples.filter(np.any).map(len).batch(32).collate(), workers=2) as loader:
        print(sum(len(batch) for batch in loader), own_peak() - before, workers_peak(), sep="\\n")
    """
    samples, trainer, worker = measured(tmp_path, script)
    assert samples == 60_000
    # As documented: a budget for each of the two stages, and a few results. How much of that is
    # used depends on timing. A worker's peak also has its interpreter.
    bound = 2 * BUDGET_BYTES + 32 * MB
    assert trainer < bound
    assert worker < bound + 64 * MB


def test_a_shuffle_buffer_takes_under_twice_its_contents(tmp_path):
    script = """
    samples = fl.source(range(8000)).map(lambda n: np.ones(100_000, "u1")).filter(np.any)
    with fl.Loader(samples.shuffle(1000).batch(8).collate(), workers=2) as loader:
        print(sum(len(batch) for batch in loader), own_peak() - before, sep="\\n")
    """
    samples, trainer = measured(tmp_path, script)
    assert samples == 8000
    assert trainer < 2 * 1000 * 100_000


class PassedOn:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


fl.Pipe.register_datapipe_as_function("passed_on", PassedOn)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.slow
def test_reading_ahead_never_blocks_a_step_that_can_be_made(workers, is_custom):
    few = fl.source(count).filter(lambda n: n < 100).shuffle(4)
    pipe = (few.passed_on() if is_custom else few).map(str).filter(bool).take(90).batch(9)
    with fl.Loader(pipe, workers=workers) as loader:
        batches = list(loader)
    assert list(map(len, batches)) == [9] * 10
    assert len({text for batch in batches for text in batch}) == 90


def chained(length, link, is_streamed):
    pipe = fl.source(range(4))
    pipe = pipe.filter(lambda n: True) if is_streamed else pipe
    for _ in range(length):
        pipe = pipe.map(lambda n: n + 1) if link == "map" else pipe.concat(fl.source([7]))
    return pipe.batch(2)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("link", ["map", "concat"])
@pytest.mark.slow
def test_a_chain_of_a_thousand_operations_runs_and_resumes(link, is_streamed):
    pipe = chained(1000, link, is_streamed)
    with fl.Loader(pipe, workers=2) as loader:
        first = next(iter(loader))
        loader.load_state_dict(through_json(loader))
        samples = first + [sample for batch in loader for sample in batch]
    assert samples == ([1000, 1001, 1002, 1003] if link == "map" else [0, 1, 2, 3] + [7] * 1000)


def test_a_state_grows_in_step_with_the_chain():
    def state_size(length):
        pipe = fl.source(range(5000)).filter(bool)
        for _ in range(length):
            pipe = pipe.shuffle(2)
        loader = fl.Loader(pipe.batch(50), workers=0)
        assert len(list(islice(loader, 30))) == 30
        return len(json.dumps(loader.state_dict()))

    assert state_size(200) < 2.2 * state_size(100)


def test_a_chain_past_the_limit_is_refused():
    with pytest.raises(fl.ArgumentError, match=f"more than {MAX_DEPTH:,} operations in a row"):
        chained(MAX_DEPTH, "map", False)
