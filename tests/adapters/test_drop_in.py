"""The drop-in beside torch's DataLoader."""

import collections
import gc
import json
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from marks import one_quick
from real_processes import descendants, wait_until
from support import frozen
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import feedline as fl
from feedline.graph.global_rngs import GlobalRngs
from feedline.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Point = collections.namedtuple("Point", "x y")


class Mixed(data.Dataset):
    offset = 0

    def __len__(self):
        return 23

    def __getitem__(self, index):
        index = int(index) + self.offset
        return {
            "tensor": torch.full((70, 70), index, dtype=torch.bfloat16),
            "pair": (np.arange(3, dtype=np.float32) + index, f"name {index}"),
            "point": Point(index, index / 2),
            "list": [np.uint8(index), bool(index % 2)],
        }


class ReadsMany(Mixed):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Counting(data.IterableDataset):
    """Its workers' shares are of unequal length."""

    scale = 1

    def __iter__(self):
        info = data.get_worker_info()
        number, count = (info.id, info.num_workers) if info else (0, 1)
        return iter(range(number * self.scale, (20 + 7 * number) * self.scale, count * self.scale))


class Noisy(data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, torch.rand(()), np.random.rand(), random.random()


def scale_by_ten(number):
    data.get_worker_info().dataset.scale = 10 + number


def generator():
    return torch.Generator().manual_seed(5)


def shuffled_pipe():
    return IterableWrapper(range(30)).shuffle().sharding_filter().map(float)


CASES = {
    "defaults": lambda: (Mixed(), {}),
    "shuffle": lambda: (Mixed(), {"batch_size": 4, "shuffle": True}),
    "drop_last": lambda: (Mixed(), {"batch_size": 4, "shuffle": True, "drop_last": True}),
    "generator": lambda: (Mixed(), {"batch_size": 4, "shuffle": True, "generator": generator()}),
    "weighted": lambda: (Mixed(), {"sampler": data.WeightedRandomSampler(range(23), 9)}),
    "subset": lambda: (Mixed(), {"batch_size": 2, "sampler": data.SubsetRandomSampler([1, 5, 7])}),
    "distributed": lambda: (Mixed(), {"sampler": data.DistributedSampler(Mixed(), 3, 1)}),
    "batch_sampler": lambda: (Mixed(), {"batch_sampler": [[3, 1], [2], [9, 8, 7]]}),
    "unbatched": lambda: (Mixed(), {"batch_size": None, "shuffle": True}),
    "collate_fn": lambda: (Mixed(), {"batch_size": 5, "collate_fn": lambda rows: rows[::-1]}),
    "getitems": lambda: (ReadsMany(), {"batch_size": 5, "shuffle": True}),
    "tensors": lambda: (data.TensorDataset(torch.eye(9), torch.arange(9)), {"batch_size": 2}),
    "pin_memory": lambda: (Mixed(), {"batch_size": 8, "pin_memory": True}),
    "iterable": lambda: (Counting(), {"batch_size": 3}),
    "iterable drop_last": lambda: (Counting(), {"batch_size": 3, "drop_last": True}),
    "iterable unbatched": lambda: (Counting(), {"batch_size": None}),
    "datapipe": lambda: (shuffled_pipe(), {"batch_size": 4, "shuffle": True}),
}
WITH_WORKERS = {
    "prefetch_factor": lambda: (Mixed(), {"shuffle": True, "prefetch_factor": 1, "timeout": 30}),
    "worker_init_fn": lambda: (Counting(), {"batch_size": 3, "worker_init_fn": scale_by_ten}),
    "spawn": lambda: (range(9), {"shuffle": True, "multiprocessing_context": "spawn"}),
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def build(kind, case, workers):
    torch.manual_seed(1)
    dataset, options = (CASES | WITH_WORKERS)[case]()
    return kind(dataset, **options, **workers)


def history(loader, epochs=3, first=0):
    """With a draw after each batch, as dropout would make, and a break in the second epoch."""
    seen = []
    for epoch in range(first, epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for step, batch in enumerate(loader):
            seen.append((frozen(batch), torch.rand(()).item()))
            if (epoch, step) == (1, 1):
                break
    return seen


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    ("case", "workers"),
    [
        pytest.param(case, workers, marks=[pytest.mark.slow] * (workers == "two" and n % 10 > 0))
        for n, case in enumerate(CASES)
        for workers in WORKERS
    ]
    + [("prefetch_factor", "two"), ("worker_init_fn", "two")]
    + [pytest.param("spawn", "persistent", marks=pytest.mark.slow)],
)
def test_gives_torchs_batches_in_torchs_order(case, workers):
    ours, theirs = (
        history(build(k, case, WORKERS[workers])) for k in (DataLoader, data.DataLoader)
    )
    assert ours == theirs


def test_without_order_it_gives_the_same_batches():
    ours, theirs = (
        sorted(batch.tolist() for batch in kind(range(20), 3, num_workers=2, in_order=False))
        for kind in (DataLoader, data.DataLoader)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "case", one_quick(["shuffle", "generator", "distributed", "iterable", "datapipe"])
)
@pytest.mark.parametrize("stop", one_quick([4, 1]))
@pytest.mark.slow
def test_resumes_on_another_number_of_workers(case, stop):
    first = build(DataLoader, case, {"num_workers": 2})
    list(first)
    batches = iter(first)
    for _ in range(stop):
        next(batches)
    state, generators = json.loads(json.dumps(first.state_dict())), torch.get_rng_state()
    expected = frozen([list(batches), list(first)])

    for workers in (2, 1):
        second = build(DataLoader, case, {"num_workers": workers})
        second.load_state_dict(state)
        torch.set_rng_state(generators)
        rest = [list(second), list(second)]
        # An iterable's next epoch is shared among the new number of workers.
        if workers == 2 or not isinstance(first.dataset, data.IterableDataset):
            assert frozen(rest) == expected
        assert frozen(rest[0]) == expected[1][0]


def test_a_state_that_the_sampler_does_not_fit_is_refused():
    first, second = DataLoader(range(20), 2), DataLoader(range(20), 3)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(fl.StateError, match="batch size"):
        list(second)
    with pytest.raises(fl.StateError, match="DataLoader"):
        fl.Loader(fl.source(range(20))).load_state_dict(first.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("sampler_of", [lambda indices: indices, data.SubsetRandomSampler])
def test_indices_that_change_within_an_epoch_are_read_when_torch_reads_them(sampler_of):
    def batches(kind):
        torch.manual_seed(0)
        indices, seen = list(range(400)), []
        for batch in kind(range(900), 2, sampler=sampler_of(indices), num_workers=1):
            seen.append(batch.tolist())
            if len(seen) == 150:
                indices[:] = range(500, 900)
        return seen

    assert batches(DataLoader) == batches(data.DataLoader)


@pytest.mark.slow
def test_draws_do_not_depend_on_the_workers_and_never_repeat(service):
    def draws(**options):
        torch.manual_seed(0)
        loader = DataLoader(Noisy(), 4, **options)
        return [torch.stack(batch[1:]).tolist() for _ in range(2) for batch in loader]

    alone = draws()
    assert len(np.unique(alone)) == 2 * 24 * 3
    assert draws(num_workers=3) == draws(num_workers=1, persistent_workers=True) == alone
    assert draws(address=service) == alone


def test_a_data_set_that_cannot_be_pickled_is_changed_between_epochs():
    dataset = Mixed()
    dataset.lock = threading.Lock()
    loader = DataLoader(dataset, 23, num_workers=2)
    for dataset.offset in (0, 100):
        assert next(iter(loader))["point"].x[0] == dataset.offset


def test_an_iterable_that_shuffles_by_the_global_generator_resumes_in_its_order():
    class Shuffled(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(20).tolist())

    loader, resumed = DataLoader(Shuffled(), None), DataLoader(Shuffled(), None)
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)


def test_it_survives_lightnings_teardown():
    loader = DataLoader(range(4), 4, num_workers=1, persistent_workers=True)
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3]]
        loader._iterator = None


class Faulty(data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.fault() if index == 3 else index


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_and_the_loop_can_go_on(workers):
    batches = iter(DataLoader(Faulty(lambda: int("three")), 2, num_workers=workers))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(ValueError, match="three"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[4, 5], [6, 7]]


def test_timeout_raises_as_torch_does():
    loader = DataLoader(Faulty(lambda: time.sleep(100)), 4, num_workers=1, timeout=0.3)
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader)


def test_a_sample_that_ends_its_process_is_named():
    with pytest.raises(RuntimeError, match=r"sample 3: .*status 7"):
        list(DataLoader(Faulty(lambda: os._exit(7)), 2, num_workers=2))


@pytest.mark.parametrize("iterable", [False, True])
def test_killed_workers_change_nothing(iterable):
    class Slow(data.IterableDataset):
        def __iter__(self):
            return (time.sleep(0.002) or n for n in range(data.get_worker_info().id, 400, 2))

    before = descendants()
    dataset, collate = (
        (Slow(), None) if iterable else (range(400), lambda n: time.sleep(0.002) or n)
    )
    batches = iter(DataLoader(dataset, None, num_workers=2, collate_fn=collate))
    seen = [next(batches)]
    workers = wait_until(lambda: [p for p in descendants() - before if p.ppid() != os.getpid()])
    for worker in workers:
        worker.send_signal(signal.SIGKILL)
    assert seen + list(batches) == list(range(400))


def test_it_never_shards_by_itself(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(DataLoader(range(5), None, num_workers=1)) == list(range(5))


TRAINING = """
import os, signal, sys, torch
import feedline as fl
from feedline.torch import DataLoader

kind, workers, path, killed_at = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])

class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((4,), index / 40) + torch.randn(4), torch.tensor([index % 2.0])

def train(kind):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader = DataLoader(Noisy(), 8, shuffle=True, num_workers=workers)
    if kind == "pipe":
        pipe = fl.source(Noisy()).shuffle().batch(8).collate()
        loader = fl.Loader(pipe, workers=workers, output="torch")
    parts, step = (model, optimizer, loader), 0
    if os.path.exists(path):
        step, generator, *states = torch.load(path)
        torch.set_rng_state(generator)
        for part, state in zip(parts, states):
            part.load_state_dict(state)
    while step < 15:
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            step += 1
            if step == killed_at:
                torch.save([step, torch.get_rng_state(), *(p.state_dict() for p in parts)], path)
                os.kill(os.getpid(), signal.SIGKILL)
    print(torch.cat([p.flatten() for p in model.parameters()]).detach().numpy().tobytes().hex())

train(kind)
"""


@pytest.mark.parametrize("kind", ["drop-in", "pipe"])
@pytest.mark.slow
def test_a_model_that_is_killed_and_resumed_ends_with_the_same_weights(kind, tmp_path):
    def train(workers, killed_at):
        arguments = map(str, (kind, workers, tmp_path / "checkpoint", killed_at))
        return subprocess.run([sys.executable, "-c", TRAINING, *arguments], capture_output=True)

    unbroken = train(0, 0)
    assert unbroken.stdout, unbroken.stderr
    assert train(2, 7).returncode == -signal.SIGKILL
    assert train(1, 0).stdout == unbroken.stdout


class Seeds(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor(torch.initial_seed())


@pytest.mark.parametrize("workers", [0, 1])
def test_the_initial_seed_fits_in_a_tensor(workers):
    forked = fl.Loader(fl.source(Seeds()).batch(1).collate(), workers=workers, start_method="fork")
    for loader in DataLoader(Seeds(), num_workers=workers), forked:
        assert len({seed.item() for seed in loader}) == 16


def test_torch_draws_as_if_seeded_with_the_whole_key():
    key = 2**64 - 12345
    expected = torch.rand(700, generator=torch.Generator().manual_seed(key))
    GlobalRngs([]).seed(key)
    assert torch.equal(torch.rand(700), expected)


class Unshared(data.IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(5))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.slow
def test_warns_when_torch_does_of_more_batches_than_the_length(workers, batch_size):
    def warned(kind):
        loader, counts = kind(Unshared(), batch_size, **WORKERS[workers]), []
        for ask in (operator.length_hint, lambda _: len(loader), id):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("ignore")
                warnings.filterwarnings("always", "Length of IterableDataset", UserWarning)
                ask(batches := iter(loader))
                counts.append([len(caught) for _ in batches])
            assert {warning.filename for warning in caught} <= {__file__}
        return counts

    assert warned(DataLoader) == warned(data.DataLoader)


def test_a_handler_registered_with_the_default_collate_is_used(monkeypatch):
    handlers = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(handlers, torch.Tensor, lambda rows, **_: torch.cat(rows))
    assert next(iter(DataLoader(torch.ones(4, 3), 2, num_workers=1))).shape == (6,)


def test_the_profiler_shows_the_wait_for_a_batch():
    with torch.autograd.profiler.profile() as profile:
        next(iter(DataLoader(range(4))))
    assert any(event.name.startswith("enumerate(DataLoader)#") for event in profile.function_events)


@pytest.mark.parametrize("is_iterable", [False, True])
@pytest.mark.parametrize("ending", one_quick(["exhausted", "closed", "dropped"]))
@pytest.mark.slow
def test_an_ended_epoch_keeps_no_descriptors(is_iterable, ending):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    rows = torch.ones(400, 5000)
    loader = DataLoader(IterableWrapper(rows, False) if is_iterable else rows, 2, num_workers=1)
    next(iter(loader))  # what a process opens only once
    gc.collect()
    gc.disable()
    try:
        before, batches = descriptors(), iter(loader)
        for _ in range(30):
            next(batches)
        if ending == "exhausted":
            collections.deque(batches, 0)
        elif ending == "closed":
            batches.close()
        else:
            del batches
        assert descriptors() <= before
    finally:
        gc.enable()
