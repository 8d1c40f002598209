"""Other libraries' data as sources, and their arrays as outputs."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import frozen

import feedline as fl
from feedline.torch import DataLoader

IMAGES = np.arange(40 * 4096, dtype=np.float32).reshape(40, 4096)


def batches_of(data, size=8):
    return fl.source(data).batch(size).collate()


def mapped_file(address):
    with open("/proc/self/maps") as lines:
        for line in lines:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= address < end:
                return line
    return ""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_tensors_lie_in_shared_memory_and_stay_unchanged(dtype):
    expected = torch.from_numpy(IMAGES).to(dtype)
    samples = [{"image": image, "label": n, "name": str(n)} for n, image in enumerate(expected)]
    with fl.Loader(batches_of(samples), workers=1, output="torch") as loader:
        first, *_ = loader
        assert "feedline" in mapped_file(first["image"].data_ptr())
        assert len(list(loader)) == 5
    assert first["image"].dtype == dtype
    assert first["image"].equal(expected[:8])
    assert first["label"].equal(torch.arange(8))
    assert first["name"] == list("01234567")


@pytest.mark.slow
def test_jax_arrays():
    # In a process of its own, since JAX's threads make later forks warn.
    script = """
import jax, numpy as np, pytest, feedline as fl
images = np.random.rand(40, 4096).astype("float32")
with fl.Loader(fl.source((images, np.arange(40))).batch(8).collate(), workers=1, output="jax") as l:
    batches = [*l, *l]
assert all(isinstance(field, jax.Array) for batch in batches for field in batch)
assert np.array_equal(np.concatenate([batch[0] for batch in batches[:5]]), images)
with pytest.raises(fl.FeedlineError, match="jax_enable_x64"):
    list(fl.Loader(fl.source([1 << 40]).batch(1).collate(), workers=0, output="jax"))

def handed_over(value, **options):
    (batch,) = fl.Loader(fl.source([0]).map(lambda _: value), workers=0, output="jax", **options)
    return batch

import torch
assert isinstance(handed_over({"n": np.int64(7)})["n"], jax.Array)
wide = torch.tensor([2**40 + 5]), np.array([2**40], ">i8"), np.array([1e300]), [np.int64(2**40)]
for too_large in wide:
    with pytest.raises(fl.FeedlineError, match="jax_enable_x64"):
        handed_over(too_large)
assert handed_over(torch.tensor([[1, 2], [3, 4]]).T).tolist() == [[1, 3], [2, 4]]
assert handed_over(torch.ones(2, dtype=torch.bfloat16)).dtype == jax.numpy.bfloat16
assert handed_over(np.array([np.inf, 0.1])).tolist() == [np.inf, np.float32(0.1)]
for name in ("cpu", "cpu:0", torch.device("cpu"), jax.devices()[0]):
    assert handed_over(np.ones(2), device=name).devices() == {jax.devices()[0]}
for name in ("cpu:9", "gpu", "cpu:x", 0):
    with pytest.raises(fl.ArgumentError, match="no device .* 'cpu:0'"):
        handed_over(np.ones(2), device=name)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.slow
def test_a_jax_sharding_over_several_hosts_joins_the_ranks_shares():
    script = """
import sys, jax, numpy as np, feedline as fl
from jax.sharding import Mesh, NamedSharding, PartitionSpec
rank, address = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
rows = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
pipe = fl.source(range(6)).batch(3).collate()
(batch,) = fl.Loader(pipe, workers=0, output="jax", device=rows, rank=rank, world_size=2)
print(batch.shape, batch.addressable_data(0).tolist())
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu"}

    def last_line(rank):
        command = [sys.executable, "-c", script, str(rank), address]
        result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()[-1]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(last_line, range(2))) == ["(6,) [0, 1, 2]", "(6,) [3, 4, 5]"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "tf"}, "one of"),
        ({"device": "cpu"}, "needs output"),
        ({"output": "torch", "device": "gpu"}, "no torch device"),
    ],
)
def test_wrong_outputs_are_refused(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.Loader(batches_of(IMAGES), **options)


def test_another_device():
    batch = next(iter(fl.Loader(batches_of(IMAGES), workers=0, output="torch", device="meta")))
    assert (batch.device.type, batch.shape) == ("meta", (8, 4096))


@pytest.mark.slow
def test_a_hugging_face_data_set(tmp_path):
    import datasets

    columns = {"text": list("abcdefg"), "ids": [[n, n + 1] for n in range(7)]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path)
    rows = datasets.load_from_disk(tmp_path)
    with fl.Loader(fl.source(rows).batch(3), workers=1) as loader:
        assert [row for batch in loader for row in batch] == list(rows)
    ours, theirs = (
        frozen(list(kind(rows.with_format("torch"), 3, num_workers=2)))
        for kind in (DataLoader, torch.utils.data.DataLoader)
    )
    assert ours == theirs


@pytest.mark.slow
def test_an_hdf5_file(tmp_path):
    import h5py

    path = tmp_path / "data.h5"
    with h5py.File(path, "w") as file:
        file["images"] = IMAGES
    opened = fl.per_worker(lambda: h5py.File(path))
    with h5py.File(path) as file:
        by_index = fl.source(range(40)).map(lambda index: opened()["images"][index])
        direct = fl.source(file["images"])
        for pipe, start_method in ((by_index, None), (direct, "fork"), (direct, None)):
            with fl.Loader(pipe.batch(8).collate(), workers=2, start_method=start_method) as loader:
                assert np.array_equal(np.concatenate(list(loader)), IMAGES)
        assert np.array_equal(torch.cat(list(DataLoader(file["images"], 8, num_workers=2))), IMAGES)
    with h5py.File(path, "a") as file, pytest.raises(fl.ArgumentError, match=r"source.*per_worker"):
        list(fl.Loader(fl.source(file["images"]), workers=1))


def test_per_worker_opens_once_in_each_process():
    handle = fl.per_worker(lambda: (os.getpid(), os.urandom(8)))
    own = handle()
    with fl.Loader(fl.source(range(500)).map(lambda _: handle()), workers=2) as loader:
        handles = set(loader)
    assert handle() == own
    assert own not in handles
    assert len(handles) == len(dict(handles))


@pytest.mark.parametrize("workers", [0, 1])
def test_context_gives_the_epoch_being_produced(workers):
    pipe = fl.source(range(3)).map(lambda _: fl.context().epoch)
    with fl.Loader(pipe, workers=workers) as loader:
        assert [*loader, *loader] == [0, 0, 0, 1, 1, 1]
    with pytest.raises(fl.FeedlineError, match=r"loader\.info"):
        fl.context()


def test_a_cache_does_not_keep_what_depends_on_the_epoch():
    loader = fl.Loader(fl.source(range(2)).map(lambda _: fl.context().epoch).cache(), workers=0)
    with pytest.warns(fl.FeedlineWarning, match="asks for the epoch"):
        assert [*loader, *loader] == [0, 0, 1, 1]
