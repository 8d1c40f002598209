"""On a real GPU. `test_copier.py` checks the same order of events without one."""

import os
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from real_processes import kill_coordinator

import feedline as fl
from feedline import transforms, vision
from feedline.client.device.cuda import Cuda
from feedline.torch import DataLoader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
WIDTH = 1 << 17
# Of the GPU's clock: about 10 ms.
CYCLES = 20_000_000


def rows(count, width=lambda n: WIDTH):
    return fl.source(range(count)).map(lambda n: (np.full(width(n), n, np.float32), n))


def on_gpu(pipe, **options):
    options = {"workers": 2, **options}
    return fl.Loader(pipe.batch(4).collate(), output="torch", device="cuda", **options)


def summary(batch):
    """Stays on the GPU, so that the trainer needn't wait for it."""
    images, labels = batch
    assert images.is_cuda and labels.is_cuda
    return torch.stack([images.amin(1), images.amax(1), labels.float()])


def assert_counts_up(summaries, count):
    assert torch.cat(summaries, 1).tolist() == [list(range(count))] * 3


@pytest.fixture
def registered(monkeypatch):
    """The memory that is pinned now, by address."""
    sizes, register, unregister = {}, Cuda.register, Cuda.unregister

    def registering(self, address, size):
        if not (reason := register(self, address, size)):
            sizes[address] = size
        return reason

    def unregistering(self, address):
        del sizes[address]
        unregister(self, address)

    monkeypatch.setattr(Cuda, "register", registering)
    monkeypatch.setattr(Cuda, "unregister", unregistering)
    yield sizes
    assert sizes == {}


def delay_copies(monkeypatch):
    start_copy = Cuda.start_copy

    def late(self, tensor):
        torch.cuda._sleep(CYCLES // 2)
        return start_copy(self, tensor)

    monkeypatch.setattr(Cuda, "start_copy", late)


@pytest.mark.parametrize("lags", ["consumer", "copies"])
@pytest.mark.parametrize("kind", ["slots", "streamed", "sockets", "no workers"])
def test_batches_survive_a_gpu_that_lags(lags, kind, monkeypatch, registered):
    if lags == "copies":
        delay_copies(monkeypatch)
    if kind == "sockets":
        monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", "0")
    pipe = rows(240).filter(lambda _: True) if kind == "streamed" else rows(240)
    summaries = []
    with on_gpu(pipe, workers=0 if kind == "no workers" else 2) as loader:
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in loader:
                torch.cuda._sleep(CYCLES if lags == "consumer" else 1)
                summaries.append(summary(batch))
        assert bool(registered) == (kind in ("slots", "streamed"))
    torch.cuda.synchronize()
    assert_counts_up(summaries, 240)


def test_growing_batches(monkeypatch, registered):
    delay_copies(monkeypatch)
    with on_gpu(rows(160, lambda n: int(1000 * 1.27 ** (n // 4))), prefetch=2) as loader:
        assert_counts_up(list(map(summary, loader)), 160)
        assert max(registered.values()) > 128 << 20


def test_two_loaders(registered):
    with on_gpu(rows(120)) as first:
        with on_gpu(rows(60)) as second:
            batches = iter(first)
            pairs = [(summary(batch), summary(next(batches))) for batch in second]
        assert_counts_up([pair[0] for pair in pairs], 60)
        assert_counts_up([pair[1] for pair in pairs] + list(map(summary, batches)), 120)


def test_a_fork_after_cuda_has_started(monkeypatch, registered):
    delay_copies(monkeypatch)
    summaries = []
    with on_gpu(rows(160)) as loader:
        for step, batch in enumerate(loader):
            summaries.append(summary(batch))
            if step % 10 == 5:
                if (child := os.fork()) == 0:
                    try:
                        loader.close()
                        os._exit(0)
                    finally:
                        os._exit(1)
                assert os.waitpid(child, 0)[1] == 0
            if step == 20:
                with on_gpu(rows(40), start_method="fork") as forked:
                    assert_counts_up(list(map(summary, forked)), 40)
    assert_counts_up(summaries, 160)


def test_a_reconnect_unpins_the_old_slots(registered):
    summaries = []
    with on_gpu(rows(1200), prefetch=4) as loader:
        for step, batch in enumerate(loader):
            summaries.append(summary(batch))
            torch.cuda.synchronize()
            if step == 100:
                before = set(registered)
                kill_coordinator(loader)
                old = [entry.mapping for entry in loader._hand_over._copier._slots._pinned.values()]
        assert before and registered and before.isdisjoint(registered)
        assert not any(mapping.is_current for mapping in old)
    assert_counts_up(summaries, 1200)


def test_a_failed_pinning_is_tried_once_and_leaves_no_error(monkeypatch):
    register, tries = Cuda.register, []

    def twice(self, address, size):
        tries.append(size)
        assert register(self, address, size) is None
        reason = register(self, address, size)
        self.unregister(address)
        return reason

    monkeypatch.setattr(Cuda, "register", twice)
    with on_gpu(rows(80)) as loader, pytest.warns(fl.FeedlineWarning, match="can't be pinned"):
        assert_counts_up(list(map(summary, loader)), 80)
    assert len(tries) == 1


def test_the_next_copy_runs_during_the_step(monkeypatch):
    events, record_event = [], Cuda.record_event
    monkeypatch.setattr(
        Cuda, "record_event", lambda g: events.append(record_event(g)) or events[-1]
    )
    overlapped = 0
    with on_gpu(rows(160)) as loader:
        for step, batch in enumerate(loader):
            torch.cuda._sleep(3 * CYCLES)
            summary(batch).sum().item()
            overlapped += len(events) == step + 2 and events[-1].query()
    assert len(events) == 40
    assert overlapped > 20


def test_every_kind_of_tensor_arrives():
    class Tagged(torch.Tensor):
        pass

    def sample(_):
        large = torch.arange(1 << 19, dtype=torch.float32)
        return {
            "large": large,
            "transposed": large.reshape(512, -1).T,
            "expanded": torch.arange(3).expand(5, 3),
            "empty": torch.empty(0, 3),
            "scalar": torch.tensor(2.5),
            "bfloat16": large.bfloat16(),
            "bool": large > 9,
            "sparse": torch.eye(4).to_sparse(),
            "tagged": large.clone().as_subclass(Tagged),
        }

    for workers in (0, 1):
        pipe = fl.source(range(6)).map(sample)
        with fl.Loader(pipe, workers=workers, output="torch", device="cuda:0") as loader:
            for batch in loader:
                assert type(batch["tagged"]).__name__ == "Tagged"
                for name, expected in sample(0).items():
                    assert batch[name].is_cuda, name
                    assert batch[name].cpu().to_dense().equal(expected.to_dense()), name


def test_on_device_draws_repeat_after_a_resume():
    def noisy(batch, generator):
        return batch[1] + torch.rand(4, generator=generator, device=batch[1].device)

    with on_gpu(rows(40), on_device=noisy) as loader:
        batches = iter(loader)
        first = [next(batches) for _ in range(4)]
        state, rest = loader.state_dict(), torch.cat(list(batches))
    with on_gpu(rows(40), on_device=noisy, workers=0) as loader:
        loader.load_state_dict(state)
        assert torch.cat(list(loader)).equal(rest)
    assert len(set(torch.cat([*first, rest]).frac().tolist())) > 35


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_normalizing_on_the_gpu_matches_the_host(dtype):
    images = fl.source(np.random.default_rng(0).integers(0, 256, (8, 300, 300, 3), np.uint8))
    statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    expected = np.stack(list(images.map(vision.ToTensor()).map(transforms.Normalize(*statistics))))
    with on_gpu(images, on_device=vision.NormalizeOnDevice(*statistics, dtype)) as loader:
        batches = list(loader)
    assert batches[0].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.cat(batches).cpu(), torch.from_numpy(expected).to(dtype))


class Pinnable:
    def pin_memory(self):
        self.thread = threading.current_thread()
        return self


@pytest.mark.parametrize("workers", [0, 2])
def test_the_drop_in_pins_and_its_batches_outlive_a_late_copy(workers):
    def collate(numbers):
        labels = torch.tensor(numbers)
        return labels[:, None].float().repeat(1, WIDTH), labels, Pinnable()

    summaries = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", fl.FeedlineWarning)
        loader = DataLoader(range(160), 4, num_workers=workers, pin_memory=True, collate_fn=collate)
        for *batch, pinnable in loader:
            assert all(field.is_pinned() for field in batch)
            assert (pinnable.thread is threading.current_thread()) == (workers == 0)
            torch.cuda._sleep(CYCLES)
            summaries.append(summary([field.to("cuda", non_blocking=True) for field in batch]))
    assert_counts_up(summaries, 160)


def test_objects_survive_a_consumer_that_lags(registered):
    def packed(batch):
        images, labels = map(torch.from_numpy, batch)
        return torch.nn.utils.rnn.PackedSequence(images, torch.tensor([4])), labels

    summaries = []
    pipe = rows(160).batch(4).collate().map(packed)
    with fl.Loader(pipe, workers=2, output="torch", device="cuda") as loader:
        for sequence, labels in loader:
            assert sequence.batch_sizes.is_cpu
            torch.cuda._sleep(CYCLES)
            summaries.append(summary((sequence.data, labels)))
    assert_counts_up(summaries, 160)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_rank_on_another_gpu_makes_no_context_on_the_first():
    script = """
import numpy as np, torch, feedline as fl
from feedline import vision
from feedline.torch import DataLoader
images = np.zeros((40, 400, 400, 3), np.uint8)
normalize = vision.NormalizeOnDevice(0.5, 0.5)
def on_device(batch, generator):
    return normalize(batch) + torch.rand(1, device="cuda", generator=generator)
for workers in (0, 2):
    pipe = fl.source(images).batch(4).collate()
    loader = fl.Loader(pipe, workers=workers, output="torch", device="cuda:1", on_device=on_device)
    assert workers or not torch.cuda.is_initialized()
    with loader:
        assert {batch.device.index for batch in loader} == {1}
    for batch in DataLoader(images, 4, num_workers=workers, pin_memory=True):
        batch.to("cuda:1", non_blocking=True)
assert torch._C._cuda_hasPrimaryContext(1) and not torch._C._cuda_hasPrimaryContext(0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_jax_on_the_gpu():
    # In a process of its own, since JAX's threads make later forks warn.
    script = """
import jax, numpy as np, feedline as fl
pipe = fl.source(range(400)).map(lambda n: np.full(1 << 19, n, np.float32)).batch(4).collate()
weights = jax.numpy.ones((4096, 4096))
for device in (None, "gpu:0"):
    with fl.Loader(pipe, workers=2, output="jax", device=device) as loader:
        ends = []
        for batch in loader:
            assert batch.device.platform == "gpu"
            lag = (weights @ weights)[0, 0] * 0
            ends.append(jax.numpy.stack([batch.min(1), batch.max(1)]) + lag)
    assert np.concatenate(ends, 1).tolist() == [list(range(400))] * 2
"""
    environment = os.environ | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    probe = "import jax; assert jax.default_backend() == 'gpu'"
    if subprocess.run([sys.executable, "-c", probe], env=environment).returncode:
        pytest.skip("needs JAX's CUDA plugin")
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
