"""`feedline inspect`."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from marks import one_quick
from real_processes import FEEDLINE

import feedline as fl
from feedline.cli.inspect import inspect
from feedline.cli.options import load_pipe

PIPES = """
import feedline as fl
from feedline import datasets

def mixed(weight=1):
    inputs = {"web": datasets.TextLines("web-*.txt"), "code": datasets.TextLines("code.txt")}
    inputs = {name: pipe.shuffle(8) for name, pipe in inputs.items()}
    return fl.mix(inputs, {"web": weight, "code": 1}, "never")

def packed(documents):
    return documents.map(lambda line: [int(line)] * 3).pack(6).batch(2)

plain = packed(mixed())
heavier = packed(mixed(5))
sharded = packed(mixed().sharding_filter(shards=4))
dealt = packed(mixed().sharding_filter())
short = fl.source(range(5)).batch(2, last="pad")
damaged = fl.source(range(-2, 9)).map(lambda n: 1 / n)
loader = fl.Loader(plain, seed=5, rank=1, world_size=2)
loader.set_epoch(2)
odd = fl.mix({"[red]a\\x1b[2J\\n": fl.source([0])}, {"[red]a\\x1b[2J\\n": 1})
"""
FILES = {"web-a.txt": 0, "web-b.txt": 100, "code.txt": 200}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "inspected.py").write_text(PIPES)
    for name, first in FILES.items():
        (tmp_path / name).write_text("".join(f"{first + n}\n" for n in range(40)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("inspected", None)


def run(name, options, status=0):
    result = CliRunner().invoke(inspect, [f"inspected:{name}", *options.split()])
    assert result.exit_code == status, (result.output, result.exception)
    return result.output


def listed(output):
    """The row and the number on the line that each sample is said to be."""
    samples = []
    for row, name, index, path in map(str.split, output.splitlines()[2:]):
        file = path.rpartition("/")[2]
        assert file.startswith(name)
        samples.append((int(row), FILES[file] + int(index)))
    return samples


def documents(batch):
    return [(row, n) for row, each in enumerate(batch) for n in each["tokens"][::3].tolist()]


def trained(name, folder, steps, **options):
    """The documents of each step of epoch 2. It saves a state after three."""
    loader, found = fl.Loader(load_pipe(f"inspected:{name}"), workers=0, **options), []
    loader.set_epoch(2)
    for step, batch in zip(range(steps), loader, strict=False):
        found.append(documents(batch))
        if step == 2:
            (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    return found


def test_it_lists_the_documents_of_any_rank(folder):
    for rank in range(2):
        expected = trained("plain", folder, 8, seed=5, rank=rank, world_size=2)[7]
        for start in "--seed 5 --epoch 2", "--state state.json":
            output = run("plain", f"--step 7 --rank {rank} --world-size 2 {start}")
            assert output.startswith(f"Step 7 of epoch 2, on rank {rank} of 2, with seed 5\n")
            assert listed(output) == expected
    assert "Pass --world-size" in run("plain", "--step 7 --state state.json", 2)
    assert "past step 2" in run("plain", "--step 2 --world-size 2 --state state.json", 1)


@pytest.mark.parametrize("name", ["sharded", "dealt"])
def test_a_sharded_state_gives_the_rank(name, folder):
    expected = trained(name, folder, 6, seed=3, rank=1, world_size=2)
    for step in 3, 5:
        assert listed(run(name, f"--step {step} --state state.json")) == expected[step]


def test_it_follows_a_remix(folder):
    trained("plain", folder, 3)
    loader = fl.Loader(load_pipe("inspected:heavier"), workers=0)
    loader.load_state_dict(json.loads((folder / "state.json").read_text()), remix=True)
    expected = [documents(batch) for _, batch in zip(range(4), loader, strict=False)]
    assert listed(run("heavier", "--step 6 --state state.json --remix")) == expected[3]


def test_filler_and_the_end_are_named():
    assert run("short", "--step 2").splitlines()[2:] == [
        "0           -      4      -",
        "1 (filler)  -      0      -",
    ]
    for step in 3, 10**30:
        assert "ends before step" in run("short", f"--step {step}", 1)


def test_a_bad_sample_takes_no_step_and_is_listed():
    *_, sample, error = run("damaged", "--step 2 --on-error skip").splitlines()
    assert sample.split()[2] == "3" and "sample 2: ZeroDivisionError" in error
    *_, sample = run("damaged", "--step 4 --on-error skip").splitlines()
    assert sample.split()[2] == "5"


def test_names_stay_text():
    assert run("odd", "--step 0").splitlines()[2].split()[1] == r"[red]a\x1b[2J\n"


@pytest.mark.parametrize(
    "case", one_quick([(b"PK\3\4\xff", "json.dump"), (b"null", "not a loader's state")])
)
def test_the_command_refuses_what_is_no_state(folder, case):
    content, text = case
    (folder / "other").write_bytes(content)
    command = [*FEEDLINE, "inspect", "inspected:short", "--step", "0", "--state", "other"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and text in result.stderr and "Traceback" not in result.stderr


def test_a_loader_brings_its_settings_and_options_go_before_them():
    options = "--step 3 --rank 1 --world-size 2 --epoch 2"
    assert run("loader", "--step 3") == run("plain", f"{options} --seed 5")
    assert run("loader", "--step 3 --seed 0") == run("plain", options)
