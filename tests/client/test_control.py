"""The interface through which adapters steer both kinds of loader."""

import ast
import copy
import json
import weakref
from pathlib import Path

import pytest
import torch

import feedline as fl
from feedline.client.control import control_of
from feedline.torch import DataLoader

LOADER = Path(__file__).resolve().parents[2] / "loader"
ADAPTERS = ["accelerate", "transformers", "iterators"]


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, n):
        return int(torch.randint(10**9, ()))


def of_pipe():
    return fl.Loader(fl.source(range(8)).shuffle().batch(2), workers=0)


def drop_in():
    loader = DataLoader(Drawn(), batch_size=2, collate_fn=list)
    control_of(loader).seed_draws(5)
    return loader


both = pytest.mark.parametrize("make", [of_pipe, drop_in])


@both
def test_the_state_before_a_fetch_gives_that_batch_again(make):
    loader, resumed = make(), make()
    batches = iter(loader)
    next(batches)
    fetched = next(batches)
    resumed.load_state_dict(
        json.loads(json.dumps(control_of(loader).bookmark(before_fetch=True)()))
    )
    assert list(resumed) == [fetched, *batches]


@both
def test_ending_a_loaded_epoch_leads_to_the_next(make):
    loader, resumed = make(), make()
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    control_of(resumed).end_epoch()
    assert len(list(batches)) == 3
    assert list(resumed) == list(loader)


@both
def test_going_to_an_epoch_gives_its_batches(make):
    plain, loader = make(), make()
    epochs = [list(plain) for _ in range(3)]
    assert epochs[0] != epochs[2]
    for epoch in (2, 0, 1):
        control_of(loader).go_to_epoch(epoch)
        assert list(loader) == epochs[epoch]


def test_a_copy_of_the_drop_in_counts_its_own_epochs():
    loader = drop_in()
    assert list(copy.copy(loader)) == list(loader)


def test_its_sampler_keeps_no_loader_alive():
    loader = of_pipe()
    sampler, alive = loader.sampler, weakref.ref(loader)
    assert loader.batch_sampler is sampler
    del loader
    assert alive() is None


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_use_no_private_member_of_another_object(adapter):
    nodes = ast.walk(ast.parse((LOADER / f"{adapter}.py").read_bytes()))
    private = [
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) not in ("self", "type(self)", "super()")
        and node.attr != "_replace"
    ]
    assert set(private) <= {"data._shuffled_by_default"}
