"""Tensors and arrays arrive from workers as they were made, layout in memory included."""

import types

import numpy as np
import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Tagged(torch.Tensor):
    pass


def grid(*shape, dtype=torch.float32):
    return (torch.arange(int(np.prod(shape))) % 97).reshape(shape).to(dtype)


def noted(tensor):
    tensor.note = {"source": grid(2)}
    return tensor


def waves():
    return torch.complex(grid(3, 2), grid(3, 2))


def nested(layout):
    return torch.nested.nested_tensor([grid(2, 3), grid(4, 3)], layout=layout)


# What torch's workers deliver as it was made.
KEPT_BY_TORCH = {
    "channels_last": lambda: grid(2, 3, 40, 40).to(memory_format=torch.channels_last),
    "one channel": lambda: grid(2, 1, 4, 4).to(memory_format=torch.channels_last),
    "channels_last_3d": lambda: grid(2, 3, 4, 4, 4).to(memory_format=torch.channels_last_3d),
    "permuted": lambda: grid(50, 50, 3, dtype=torch.uint8).permute(2, 0, 1),
    "bfloat16": lambda: grid(100, 90, dtype=torch.bfloat16).T,
    "shifted": lambda: grid(8, 1025, dtype=torch.int64)[:, 1:],
    "every other": lambda: grid(9000)[1::2],
    "expanded": lambda: grid(1, 5000).expand(3, -1),
    "windows": lambda: grid(20).unfold(0, 5, 2),
    "empty": lambda: grid(0, 3).T,
    "contiguous": lambda: grid(2, 1, 70, 70),
    "bool": lambda: grid(5, dtype=torch.bool),
    "complex128": lambda: waves().to(torch.complex128),
    "no rows": lambda: grid(0, 3),
    "no columns": lambda: grid(3, 0, dtype=torch.bfloat16),
    "scalar": lambda: grid(4)[2],
    "requires_grad": lambda: grid(3, 2).T.requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(grid(3, 2).T),
    "frozen parameter": lambda: torch.nn.Parameter(grid(3), requires_grad=False),
    "subclass": lambda: noted(grid(90, 80).T.as_subclass(Tagged)),
    "coo": lambda: grid(3, 3).to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,)),
    "csr": lambda: grid(3, 3).to_sparse_csr(),
    "bsc": lambda: grid(4, 4).to_sparse_bsc((2, 2)),
    "nested": lambda: nested(torch.strided),
    "meta": lambda: torch.empty(3, 2, device="meta").T,
}
LOST_BY_TORCH = {
    "attribute": lambda: noted(grid(3, 2).T),
    "conjugate": lambda: waves().conj(),
    "negative": lambda: waves().conj().imag,
    "quantized": lambda: torch.quantize_per_tensor(grid(3, 2), 0.5, 1, torch.quint8),
    "float8": lambda: grid(3, 2, dtype=torch.float8_e4m3fn).T,
    "subclass with grad": lambda: grid(3).as_subclass(Tagged).requires_grad_(),
    "sparse with grad": lambda: grid(3, 3).to_sparse().requires_grad_(),
}
if hasattr(torch.Tensor, "names"):  # later releases of torch have no named tensors
    LOST_BY_TORCH["names"] = lambda: grid(3, 2).rename("row", None)


def properties(tensor):
    found = {"type": type(tensor), "note": repr(getattr(tensor, "note", None))}
    for name in "dtype", "layout", "device", "requires_grad", "is_leaf", "is_nested", "names":
        found[name] = getattr(tensor, name, None)
    if tensor.is_nested:
        return found, [part.tolist() for part in tensor.unbind()]
    if tensor.layout is not torch.strided:
        return found, tensor.is_sparse and tensor.is_coalesced(), tensor.to_dense().tolist()
    found |= {"strides": tensor.stride(), "bits": (tensor.is_conj(), tensor.is_neg())}
    return (
        found,
        tensor.shape,
        repr(tensor) if tensor.is_quantized or tensor.is_meta else tensor.tolist(),
    )


def delivered(kind, makers, workers, copies=None):
    def make(name):
        return data.default_collate([makers[name]()] * copies) if copies else makers[name]()

    loader = kind(list(makers), None, num_workers=workers, collate_fn=make, timeout=60 * workers)
    return dict(zip(makers, map(properties, loader), strict=True))


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_tensors_keep_their_properties(shared_memory, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", shared_memory)
    for makers, workers in (KEPT_BY_TORCH, 1), (LOST_BY_TORCH, 0):
        ours, theirs = delivered(DataLoader, makers, 1), delivered(data.DataLoader, makers, workers)
        for name in makers:
            assert ours[name] == theirs[name], name


@pytest.mark.slow
def test_a_jagged_tensor_stays_jagged():
    makers = {"jagged": lambda: nested(torch.jagged)}
    assert delivered(DataLoader, makers, 1) == delivered(data.DataLoader, makers, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collate_gives_torchs_layout(workers):
    names = "channels_last", "permuted", "bfloat16", "expanded", "empty", "scalar", "subclass"
    makers = {name: KEPT_BY_TORCH[name] for name in names} | {
        "bfloat16 image": lambda: grid(5, 5, 3, dtype=torch.bfloat16).permute(2, 0, 1),
        "array": lambda: np.ones((50, 50, 3)).transpose(2, 0, 1),
    }
    ours, theirs = (delivered(kind, makers, workers, 2) for kind in (DataLoader, data.DataLoader))
    for name in makers:
        assert ours[name] == theirs[name], name


def test_a_narrow_slice_comes_without_the_rest_of_its_storage():
    table = grid(1000, 1000)
    slices = [table.T[:2], table[:, 3].as_subclass(Tagged), table[5].requires_grad_()]
    for sent, got in zip(slices, DataLoader(slices, None, num_workers=1), strict=True):
        assert torch.equal(sent, got) and got.stride() == sent.clone().stride()
        assert got.untyped_storage().nbytes() == got.nbytes


def test_arrays_keep_the_order_of_their_axes_in_memory():
    def arrays(size):
        cube = np.arange(size * size * 3).reshape(size, size, 3)
        turned = [cube.T, cube.transpose(2, 0, 1), cube.T.astype(object), cube]
        return types.SimpleNamespace(inside=cube.T), turned, [cube.T] * 5, [cube.T[:, 1:]]

    def layouts(workers):
        loader = fl.Loader(fl.source([4, 40]).map(arrays), workers=workers, start_method="fork")
        found = [array for box, *lists in loader for array in sum(lists, [box.inside])]
        return [(array.tolist(), np.argsort(array.strides).tolist()) for array in found]

    assert layouts(1) == layouts(0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_source_and_a_cache_keep_the_layout(workers):
    samples = [(np.ones((90, 80), order="F"), KEPT_BY_TORCH["channels_last"]())] * 2
    with fl.Loader(fl.source(samples).cache(), workers=workers, start_method="fork") as loader:
        for array, tensor in [*loader, *loader]:
            assert array.flags.f_contiguous and tensor.stride() == samples[0][1].stride()
