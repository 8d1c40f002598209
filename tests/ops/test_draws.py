import random
from dataclasses import dataclass

import numpy as np
import pytest

import feedline as fl

SOURCE = fl.source(range(24))


@dataclass(slots=True)
class Slotted:
    generator: object

    def __call__(self, sample):
        return self.generator.random()


class Holder:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, sample):
        return self.generator.random()


class Noise(fl.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return random.random()

    def __getitems__(self, indices):
        return [random.random() for _ in indices]


def torch_draw(sample):
    return pytest.importorskip("torch").rand(()).item()


# The stored generators are unseeded, so only reseeding makes two such pipes agree.
DRAWING = {
    "rng": lambda: SOURCE.random_map(lambda sample, rng: rng.random()),
    "random": lambda: SOURCE.map(lambda sample: random.random()),
    "numpy": lambda: SOURCE.map(lambda sample: np.random.standard_normal()),
    "torch": lambda: SOURCE.map(torch_draw),
    "getitems": Noise,
    "stored random": lambda: SOURCE.map(Holder(random.Random())),
    "stored numpy": lambda: SOURCE.map(Holder(np.random.default_rng())),
    "stored in a slot": lambda: SOURCE.map(Slotted(np.random.RandomState())),
}
each_kind = pytest.mark.parametrize("make", DRAWING.values(), ids=DRAWING)


def draws(pipe, epoch=0, **options):
    loader = fl.Loader(pipe, workers=0, **options)
    loader.set_epoch(epoch)
    return np.ravel(list(loader)).tolist()


@each_kind
@pytest.mark.parametrize("finish", [lambda pipe: pipe, lambda pipe: pipe.batch(4)])
def test_draws_repeat_but_differ_by_sample_pass_epoch_and_seed(make, finish):
    pipe = finish(make()).repeat(2)
    first = draws(pipe)
    assert first == draws(finish(make()).repeat(2))
    assert len({*first, *draws(pipe, epoch=1), *draws(pipe, seed=1)}) == 3 * 48


@each_kind
def test_draws_do_not_depend_on_how_work_is_cut(make):
    pipe = make().take(24)  # a Dataset's own [] is just its __getitem__
    whole = draws(pipe)
    assert [pipe[index] for index in (0, 5, 23)] == [whole[0], whole[5], whole[23]]
    assert draws(pipe.skip(5)) == whole[5:]
    assert draws(pipe, rank=1, world_size=3) == whole[1::3]
    assert draws(pipe.batch(4).skip(2)) == draws(pipe.batch(4))[8:]


@each_kind
def test_ranks_draw_differently(make):
    for pipe in make().batch(4), make().sharding_filter().batch(4):
        assert len({x for rank in (0, 1) for x in draws(pipe, rank=rank, world_size=2)}) == 24


def test_rng_is_keyed_by_the_position_before_the_split():
    pipe = DRAWING["rng"]()
    assert draws(pipe.batch(3), rank=1, world_size=2)[:3] == draws(pipe.batch(8))[3:6]


def test_two_operations_draw_differently():
    pipe = DRAWING["rng"]().random_map(lambda earlier, rng: (earlier, rng.random()))
    assert len(set(draws(pipe))) == 48


def test_the_callers_generators_are_left_alone():
    torch = pytest.importorskip("torch")
    stored = np.random.default_rng(0)

    def states():
        numpy_state = np.random.get_state()
        others = random.getstate(), torch.get_rng_state().tolist(), stored.bit_generator.state
        return numpy_state[1].tolist(), numpy_state[2:], others

    pipe = SOURCE.map(
        lambda _: random.random() + np.random.rand() + torch_draw(0) + stored.random()
    )
    before = states()
    for _ in fl.Loader(pipe.batch(8), workers=0):
        assert states() == before
    assert pipe[3] == list(pipe)[3]
    assert states() == before
