"""`torch.distributed.checkpoint` saves and loads loaders as they are."""

import copy
import io
import json
import subprocess
import tarfile
from itertools import islice
from pathlib import Path

import distributed_checkpoints as stored
import pytest
import torch
import torch.distributed.checkpoint as dcp
from real_processes import torchrun

import feedline as fl
from feedline.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


def packed(weights, steps=20, shards=None):
    inputs = {name: fl.source([[ord(name), n, n] for n in range(90)]).shuffle() for name in weights}
    mixed = fl.mix(inputs, weights, stop="never", size=len)
    mixed = mixed.sharding_filter(shards=shards) if shards else mixed
    return mixed.pack(4).map(lambda row: row["tokens"].tolist()).batch(2).take(steps)


def loader_of(pipe, **options):
    return fl.Loader(pipe, workers=0, **options)


def keys(data):
    if isinstance(data, dict):
        return {key: keys(value) for key, value in data.items()}
    is_nested = isinstance(data, list) and any(isinstance(each, dict | list) for each in data)
    return list(map(keys, data)) if is_nested else None


@pytest.mark.parametrize("shards", [None, 4])
def test_the_keys_are_the_same_at_all_times_and_on_all_ranks(shards):
    expected = keys(loader_of(packed({"a": 1}, shards=shards)).state_dict())
    for rank in range(2):
        loader = loader_of(packed({"a": 1, "b": 2}, shards=shards), rank=rank, world_size=2)
        states = [loader.state_dict(), *(loader.state_dict() for _ in loader), loader.state_dict()]
        assert [keys(state) for state in states] == [expected] * 22


def test_the_state_of_a_rank_with_shards_is_plain_data():
    state = loader_of(packed({"a": 1}, shards=4), rank=1, world_size=2).state_dict()
    torch.save(state, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
    assert json.loads(json.dumps(state)) == copy.deepcopy(state) == state


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize("done", [0, 7, 21])
def test_a_mix_goes_on_within_the_epoch_and_after_a_final_take(tmp_path, shards, done):
    first, second = (loader_of(packed({"a": 1, "b": 2}, steps, shards)) for steps in (20, 30))
    batches = list(islice(first, done))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert batches + list(second) == list(loader_of(packed({"a": 1, "b": 2}, 30, shards)))


def test_a_corpus_is_added_and_the_remixed_state_is_saved_again(tmp_path):
    first = loader_of(packed({"a": 1}))
    second, third, direct = (loader_of(packed({"a": 1, "c": 3})) for _ in range(3))
    list(islice(first, 5))
    dcp.save({"loader": first}, checkpoint_id=tmp_path / "1")
    dcp.load(state := {"loader": second.state_dict()}, checkpoint_id=tmp_path / "1")
    second.load_state_dict(state["loader"], remix=True)
    batches = list(islice(second, 5))
    dcp.save({"loader": second}, checkpoint_id=tmp_path / "2")
    dcp.load({"loader": third}, checkpoint_id=tmp_path / "2")
    direct.load_state_dict(first.state_dict(), remix=True)
    assert batches + list(third) == list(direct)


def drop_in(seed):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(range(12), 4, shuffle=True, collate_fn=list, generator=generator)


def test_the_drop_in_goes_on_within_an_epoch(tmp_path):
    first, second = drop_in(1), drop_in(2)
    next(batches := iter(first))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert list(second) == list(batches)


RANKS = """
import sys, warnings
from itertools import islice
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType as Kind
import feedline as fl

def loader(**ranks):
    numbers = fl.source(range(61)).shuffle().filter(lambda n: n % 9 > 0)
    pipe = numbers.sharding_filter(shards=4).batch(2)
    return fl.Loader(pipe, workers=0, equal_steps=False, **ranks)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for kind in Kind:
        first, second, whole, path = loader(), loader(), list(loader()), f"{sys.argv[1]}/{kind}"
        batches = list(islice(first, 5))
        dcp.async_save({"loader": first}, checkpoint_id=path, async_checkpointer_type=kind).result()
        dist.barrier()
        dcp.load({"loader": second}, checkpoint_id=path)
        assert batches + list(second) == whole
        dist.all_gather_object(seen := [None, None], sum(batches, []))
        dcp.load({"loader": (alone := loader(rank=0, world_size=1))}, checkpoint_id=path)
        assert sorted(sum([*seen, *alone], [])) == [n for n in range(61) if n % 9]
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_an_asynchronous_save_keeps_the_shards_of_all_ranks(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    result = subprocess.run([*torchrun(2), script, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]


@pytest.fixture(scope="module")
def format_2(tmp_path_factory):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "format-2-dcp.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("dcp"), filter="data")
    return folder, json.loads((folder / "batches.json").read_text())


@pytest.mark.parametrize("name", stored.PIPES)
def test_a_checkpoint_of_format_2_loads(format_2, name):
    (folder, batches), loaders = format_2, stored.loaders(name)
    # Under a key of its own, a rank has no slots of the other ranks.
    planner = dcp.DefaultLoadPlanner(allow_partial_load=len(loaders) > 1)
    dcp.load(loaders, checkpoint_id=folder / name, planner=planner)
    assert list(map(list, loaders.values())) == batches[name]


def test_a_checkpoint_of_format_2_loads_into_the_drop_in(format_2):
    (folder, batches), loader = format_2, drop_in(2)
    dcp.load({"loader": loader}, checkpoint_id=folder / "drop-in")
    assert list(loader) == batches["drop-in"]


def test_a_checkpoint_of_format_2_is_refused_with_other_weights(format_2):
    loader = loader_of(stored.mixed({"a": 1, "b": 1}).batch(4).take(30))
    with pytest.raises(fl.StateError, match="weights that it was saved with"):
        dcp.load({"loader 0": loader}, checkpoint_id=format_2[0] / "mixed")
