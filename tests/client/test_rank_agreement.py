"""Ranks find out which they are, and are refused if they would split different streams."""

import argparse
import json
import os
import queue
import random
import shutil
import socket
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
from every_format import SOURCES, source_at, with_every_format
from real_processes import running, torchrun

import feedline as fl

slow = pytest.mark.slow
ALL = list(range(100))
SRUN = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_PROCID": 1, "SLURM_NTASKS": 2}


@pytest.fixture
def variables(monkeypatch):
    def set_all(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def in_turn(variables, own_tmpdir):
    """Reads two ranks' loaders one after the other, with only RANK and WORLD_SIZE set."""

    def read(pipe_of, seed_of=lambda rank: 0):
        seen = []
        for rank in range(2):
            variables(RANK=rank, WORLD_SIZE=2)
            with fl.Loader(pipe_of(rank).batch(5), workers=0, seed=seed_of(rank)) as loader:
                for batch in loader:
                    seen += batch[: len(batch) - loader.info.padding]
        return seen

    # Each case stands for a program of its own, whose lines are no other's.
    sys.argv.append(str(own_tmpdir))
    yield read
    sys.argv.pop()


class ByRank:
    def __iter__(self):
        return iter(range(int(os.environ["RANK"]), 100, int(os.environ["WORLD_SIZE"])))


class Strided:
    def __init__(self, start, step, **unused):
        self.start, self.step, self.unused = start, step, unused

    def __len__(self):
        return 100 // self.step

    def __getitem__(self, index):
        return self.start + index * self.step


class Noisy:
    """Its samples say nothing of whether two ranks have the same."""

    def __init__(self, items, rank):
        self.items, self.rank = items, rank

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index] + np.random.default_rng().random() / 2


def own_shuffle():
    yield from np.random.default_rng().permutation(100).tolist()


def global_shuffle():
    yield from random.sample(ALL, 100)


@pytest.mark.parametrize(
    ("pipe_of", "message"),
    [
        (lambda r: fl.source(ByRank()), r"source\(ByRank\) reads the rank"),
        (
            lambda r: fl.source(ALL[r::2]),
            "in source, data.columns.0 is 0 on rank 0, and 1 on rank 1",
        ),
        (lambda r: fl.source(np.arange(99)[r::2]), "length is 50 on rank 0, and 49 on rank 1"),
        (
            lambda r: fl.source([f"s3://a/{n}.tar" for n in ALL][r::2]),
            "columns.0 differs on rank 0",
        ),
        (lambda r: fl.source(lambda: ALL[r::2]), "elements on rank 0 are not those on rank 1"),
        (lambda r: fl.source(Strided(r, 2)), r"\(data.start is 0 on rank 0, and 1 on rank 1\)"),
        (lambda r: fl.source(Noisy(ALL[r::2], r)), "lists or arrays on rank 0 are not"),
        (lambda r: fl.source(ALL).filter(lambda n: n % 2 == r), r"in filter\(<lambda>\), the elem"),
        (lambda r: fl.source(ALL).shuffle(seed=r), "in shuffle, seed is 0 on rank 0, and 1 on"),
        (lambda r: fl.source(ALL).skip(1) if r else fl.source(ALL), "batch on rank 0, .* skip on"),
    ],
)
def test_ranks_with_other_data_are_refused(in_turn, pipe_of, message):
    with pytest.raises(fl.ArgumentError, match=f"{message}.*world_size=1"):
        in_turn(pipe_of)


def test_ranks_with_other_seeds_are_refused(in_turn):
    with pytest.raises(fl.ArgumentError, match="rank 1 has seed 43 and rank 0 has 42"):
        in_turn(lambda rank: fl.source(ALL).shuffle(), lambda rank: 42 + rank)


def test_files_of_one_name_in_a_folder_for_each_rank_are_refused(in_turn, tmp_path):
    def pipe_of(rank):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "train").write_text(f"{rank}\n" * 10)
        return fl.datasets.TextLines(tmp_path / str(rank) / "train")

    with pytest.raises(
        fl.ArgumentError, match=r"in source\(TextLines\), the list of files differs"
    ):
        in_turn(pipe_of)


def with_options(rank):
    options = argparse.Namespace(rank=rank, device=f"cuda:{rank}", least=0)
    return fl.source(ALL).filter(lambda n: n >= vars(options)["least"])


@pytest.mark.parametrize(
    "pipe_of",
    [
        with_options,
        lambda r: fl.source(
            Strided(0, 1, rank=r, cache=f"/cache/{r}", at=time.time(), gpus=[r, 9])
        ),
        lambda r: fl.source(Noisy(ALL, r)),
        lambda r: fl.source(global_shuffle),
        lambda r: fl.source(lambda: (os.environ["RANK"], ALL)[1]),
        lambda r: fl.source(ALL).shuffle().map(lambda n: n + r / 2),
        lambda r: (fl.source(ALL).map(abs) if r else fl.source(ALL)).shuffle(),
    ],
)
def test_differences_that_change_no_samples_place_are_accepted(in_turn, pipe_of):
    assert sorted(map(int, in_turn(pipe_of))) == ALL


@slow
def test_every_format_may_lie_in_another_folder_on_each_rank(in_turn, tmp_path):
    (first := tmp_path / "0").mkdir()
    with_every_format(first)
    shutil.copytree(first, tmp_path / "1", copy_function=shutil.copy)
    for name in SOURCES:
        seen = in_turn(lambda rank, name=name: source_at(tmp_path / str(rank), name).shuffle())
        assert len(seen) == sum(1 for _ in source_at(first, name)), name


def capturing_an_iterator():
    numbers = iter(ALL)
    return lambda: numbers


@pytest.mark.parametrize("source", [own_shuffle, capturing_an_iterator()])
def test_an_iterable_that_varies_is_refused_on_one_rank_too(source):
    loader = fl.Loader(fl.source(source).batch(5), workers=0)
    for _ in range(2):
        with pytest.raises(fl.ArgumentError, match="other first elements when it was opened again"):
            next(iter(loader))


def test_the_check_takes_nothing_from_an_open_file_or_a_queue(tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    with open(tmp_path / "lines") as file:
        assert list(fl.Loader(fl.source(lambda: map(str.strip, file)), workers=0)) == ["a", "b"]
    waiting = queue.Queue()
    for item in (1, 2, None):
        waiting.put(item)
    assert list(fl.Loader(fl.source(lambda: iter(waiting.get, None)), workers=0)) == [1, 2]


def test_on_one_rank_the_check_repeats_no_write(tmp_path):
    def logged():
        with open(tmp_path / "log", "a") as file:
            file.write("x")
        return [7]

    assert next(iter(fl.Loader(fl.source(logged), workers=0))) == 7
    assert (tmp_path / "log").read_text() == "x"


def test_the_check_leaves_the_sources_object_as_it_was():
    opened = []
    assert list(fl.Loader(fl.source(lambda: opened.append(1) or [7]).take(1), workers=0)) == [7]
    assert opened == [1]


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        (SRUN, "SLURM_PROCID"),
        ({"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}, "OMPI_COMM_WORLD_RANK"),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, "PMI_RANK"),
    ],
)
def test_a_launchers_tasks_must_say_whether_they_are_ranks(variables, launcher, number):
    variables(**launcher)
    pipe = fl.source(range(4))
    with pytest.raises(fl.ArgumentError, match=f"one of 2 tasks.*rank=.*{number}.*world_size=2"):
        list(fl.Loader(pipe, workers=0))
    assert list(fl.Loader(pipe, workers=0, world_size=1)) == list(pipe) == [0, 1, 2, 3]
    assert list(fl.Loader(pipe, workers=0, rank=2, world_size=4)) == [2]
    variables(RANK=0, WORLD_SIZE=1)
    assert list(fl.Loader(pipe, workers=0)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "change",
    [
        {"SLURM_STEP_ID": ""},
        {"SLURM_STEP_ID": 0xFFFFFFFA},
        {"SLURM_STEP_NUM_TASKS": 1},
        {"SLURM_PTY_PORT": 1},
    ],
    ids=["batch script", "salloc", "srun -n 1", "srun --pty"],
)
def test_one_process_in_a_larger_allocation_is_alone(variables, change):
    variables(**SRUN | change)
    assert list(fl.Loader(fl.source(range(4)), workers=0)) == [0, 1, 2, 3]


START = """
import json, os, sys, time
import feedline as fl

def outcome(loader):
    try:
        return list(loader)
    except fl.ArgumentError as error:
        return str(error)

def new(pipe=fl.source(range(8)), **options):
    return fl.Loader(pipe.batch(2), workers=0, **options)

def report(**outcomes):
    with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
        json.dump(outcomes, file)

class Half:
    def __init__(self, start, **unused):
        self.start, self.unused = start, unused
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return self.start + index
"""
GLOO = """
import torch, torch.distributed as dist

rank = int(os.environ["NUMBER"])
early = {name: new() for name in ("built", "counted", "saved", "loaded", "peeked", "skipped")}
early["endless"] = fl.Loader(fl.source(range(8)).batch(2).repeat().take(2), workers=0)
len(early["counted"]), len(early["endless"]), early["saved"].state_dict(), early["skipped"].skip(1)
next(iter(early["peeked"]))
saver = new()
next(batches := iter(saver)), next(batches)
early["loaded"].load_state_dict(saver.state_dict())
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
outcomes = {name: outcome(loader) for name, loader in early.items()}

class Splitting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 8, 2))

if rank == 0:
    outcomes["alone"] = outcome(new(fl.source(range(4))))
dist.barrier()
outcomes["after"] = outcome(new())
both = [new(fl.source(range(n))) for n in (8, 4)[:: 1 - 2 * rank]]
outcomes["reordered"] = [outcome(loader) for loader in both]
outcomes["seed"] = outcome(new(seed=42 + rank))
outcomes["list"] = outcome(new(fl.source(list(range(8))[rank::2])))
outcomes["iterable"] = outcome(new(fl.source(Splitting())))
outcomes["indexed"] = outcome(new(fl.source(Half(8 * rank))))
outcomes["harmless"] = outcome(new(fl.source(Half(0, rank=rank, at=time.time()))))
groups = [dist.new_group([each]) for each in range(2)]
outcomes["own group"] = outcome(new(group=groups[rank], seed=rank))
report(**outcomes)
dist.barrier()
dist.destroy_process_group()
assert len(early["built"]) == 2
"""
SHARES = [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
SEEDS = "rank 1 has seed 43 and rank 0 has 42"


def run_ranks(folder, script, *commands):
    """Each rank's outcomes. A command is its first words, with its variables."""
    (folder / "train.py").write_text(START + script)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running(*words, folder / "train.py", folder, **variables))
            for words, variables in commands
        ]
        for process in processes:
            _, errors = process.communicate(timeout=200)
            assert not process.returncode, errors
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def each_rank(**variables):
    return [([sys.executable], {"NUMBER": rank, **variables}) for rank in range(2)]


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("gloo"), GLOO, *each_rank())


@slow
@pytest.mark.parametrize("name", ["built", "saved", "peeked", "endless", "after", "harmless"])
def test_a_process_groups_ranks_get_their_shares(gloo, name):
    assert [outcomes[name] for outcomes in gloo] == SHARES


@slow
def test_a_state_that_was_loaded_before_the_group_goes_on(gloo):
    assert [outcomes["loaded"] for outcomes in gloo] == [[[4, 5]], [[6, 7]]]


@slow
def test_loaders_need_not_be_read_by_all_ranks_or_in_one_order(gloo):
    assert gloo[0]["alone"] == [[0, 1]]
    assert gloo[0]["reordered"] == [SHARES[0], [[0, 1]]]
    assert gloo[1]["reordered"] == [[[2, 3]], SHARES[1]]
    assert gloo[0]["own group"] == gloo[1]["own group"] == [[0, 1], [2, 3], [4, 5], [6, 7]]


@slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("counted", "len(loader) was called before the ranks were known"),
        ("skipped", "skip was called before the ranks were known"),
        ("seed", SEEDS),
        ("list", "data.columns.0 is 0 on rank 0, and 1 on rank 1"),
        ("iterable", "the elements on rank 0 are not those on rank 1"),
        ("indexed", "data.start is 0 on rank 0, and 8 on rank 1"),
    ],
)
def test_both_ranks_of_a_process_group_are_refused(gloo, name, message):
    assert [message in outcomes[name] for outcomes in gloo] == [True, True]


# The last lines stand for training, which neither rank leaves before the other has begun.
WITHOUT_GROUP = """
report(right=outcome(new(**options)), seed=outcome(new(seed=42 + rank, **options)))
while not os.path.exists(f"{sys.argv[1]}/{1 - rank}.json"):
    time.sleep(0.01)
"""


def check_without_group(outcomes):
    assert [each["right"] for each in outcomes] == SHARES
    assert any(SEEDS in each["seed"] for each in outcomes)


@slow
def test_torchruns_ranks_are_compared_without_a_process_group(tmp_path):
    script = "rank, options = int(os.environ['RANK']), {}" + WITHOUT_GROUP
    check_without_group(run_ranks(tmp_path, script, (torchrun(2), {})))


@slow
def test_sruns_tasks_are_compared_and_leave_no_file(tmp_path, own_tmpdir):
    script = "rank = int(os.environ['SLURM_PROCID']); options = dict(rank=rank, world_size=2)"
    tasks = [([sys.executable], SRUN | {"SLURM_PROCID": rank}) for rank in range(2)]
    check_without_group(run_ranks(tmp_path, script + WITHOUT_GROUP, *tasks))
    assert [path for path in own_tmpdir.rglob("*") if path.is_file()] == []


@slow
def test_jaxs_processes_are_ranks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    script = f"""
import jax
rank, options = int(os.environ["NUMBER"]), {{}}
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    "{address}", 2, rank, cluster_detection_method="deactivate",
    coordinator_bind_address="{address}",
)"""
    check_without_group(run_ranks(tmp_path, script + WITHOUT_GROUP, *each_rank()))
