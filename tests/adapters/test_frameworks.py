"""With the real frameworks, each sample comes once, and a resumed run sees the same batches."""

import json
import subprocess
import sys

import pytest
from framework_runs import EPOCHS, SAMPLES, STEPS
from real_processes import SUPPORT, torchrun

import feedline as fl

CASES = ["pipe", "unsized", "drop-in"]
SHARED = ["share", "shards"]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("frameworks", "ranks", "runs"),
    [
        ("with_lightning with_accelerate", 1, {}),
        (
            "with_lightning with_accelerate",
            2,
            {"with_lightning": CASES, "plain_torch": CASES, "with_accelerate": CASES},
        ),
        # Apart, so that they can be run on another release of Transformers.
        ("with_trainer", 1, {"with_trainer": CASES}),
        ("with_trainer", 2, {"with_trainer": SHARED}),
        ("", 2, {"with_lightning": SHARED, "with_accelerate": SHARED}),
    ],
)
def test_every_entry_point_works_and_runs_resume_exactly(frameworks, ranks, runs, tmp_path):
    # One script does both, since importing a framework takes longer than most checks.
    python = torchrun(ranks) if ranks > 1 else [sys.executable]
    script = SUPPORT / "framework_runs.py"
    command = [*python, script, tmp_path, frameworks, json.dumps(runs)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
    for framework, cases in runs.items():
        check_runs(framework, ranks, cases, tmp_path / "runs" / framework)


@pytest.mark.slow
def test_model_parallel_peers_get_equal_batches_and_the_trainer_reads_pipes_rightly(tmp_path):
    command = [*torchrun(2), SUPPORT / "parallel_runs.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]


def check_runs(framework, ranks, cases, folder):
    by_rank = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    for case in cases:
        runs = [results[case] for results in by_rank]
        # What Accelerate gathers holds all ranks' samples.
        shares = [run["unbroken"] for run in (runs[:1] if "accelerate" in framework else runs)]
        assert {len(share) for share in shares} == {STEPS * EPOCHS}, case
        epochs = [
            [row for share in shares for batch in share[first : first + STEPS] for row in batch]
            for first in range(0, STEPS * EPOCHS, STEPS)
        ]
        for rows in epochs:
            if (framework, ranks) == ("with_trainer", 2):
                del rows[SAMPLES:]  # it trains on the last step's fillers too
            assert sorted(index for index, _ in rows) == list(range(SAMPLES)), case
        for field in (0, 1):
            assert len({tuple(row[field] for row in rows) for rows in epochs}) == EPOCHS, case
        for run in runs:
            unbroken = run.pop("unbroken")
            assert run == {stop: unbroken[int(stop) :] for stop in run}, case


@pytest.mark.parametrize("workers", [0, 1])
def test_with_info_pairs_each_batch_with_its_own_info(workers):
    pipe = fl.source(range(9)).batch(2)
    with fl.Loader(pipe, workers=workers, rank=1, world_size=2, with_info=True) as loader:
        pairs = list(loader)
    assert [(batch, info.step, info.index.tolist(), info.padding) for batch, info in pairs] == [
        ([2, 3], 0, [2, 3], 0),
        ([6], 1, [6], 0),
        ([8], 2, [8], 0),
    ]
    with pytest.raises(fl.ArgumentError, match="with_info"):
        fl.Loader(pipe, with_info="yes")


@pytest.mark.parametrize("is_sized", [True, False])
def test_an_evaluation_left_unfinished_is_repeated_as_lightning_asks(is_sized):
    pipe = fl.source(range(20)).shuffle()
    loader = fl.Loader((pipe if is_sized else pipe.filter(bool)).batch(4), workers=0)
    assert loader.batch_sampler.batch_size == 4
    firsts = []
    for epoch in (0, 0, 1, 1):
        loader.sampler.set_epoch(epoch)
        firsts.append(next(iter(loader)))
        assert loader.info.epoch == epoch
    assert firsts[0] == firsts[1] != firsts[2] == firsts[3]


def test_a_prepared_loader_does_not_bring_batches_back_from_their_device():
    import accelerate

    from feedline.accelerate import prepare

    accelerator = accelerate.Accelerator(cpu=True, device_placement=False)
    pipe = fl.source(range(4)).batch(2).collate()
    loader = prepare(accelerator, fl.Loader(pipe, workers=0, output="torch", device="meta"))
    assert [batch.device.type for batch in loader] == ["meta", "meta"]


def test_a_prepared_loader_goes_to_the_epoch_that_is_set():
    import accelerate

    from feedline.accelerate import prepare

    pipe = fl.source(range(20)).shuffle().batch(4)
    plain = fl.Loader(pipe, workers=0)
    epochs = [list(plain) for _ in range(4)]
    loader = prepare(accelerate.Accelerator(cpu=True), fl.Loader(pipe, workers=0))
    assert (loader.batch_size, loader.total_batch_size) == (4, 4)
    assert loader.sampler is loader.loader.sampler
    loader.set_epoch(2)
    assert [list(loader), list(loader)] == epochs[2:]
