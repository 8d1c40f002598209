"""Turning a batch's arrays into torch tensors or JAX arrays."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from feedline import arguments, lazy
from feedline.batchify import containers
from feedline.batchify.containers import Kind
from feedline.columns.kinds import Ragged
from feedline.columns.values import is_tensor, numpy_dtype, to_array
from feedline.errors import ArgumentError, FeedlineError

Output = Literal["numpy", "torch", "jax"]


def map_arrays(
    function: Callable[[Any], Any],
    value: Any,
    on_object: Callable[[Any], Any] | None = None,
    with_scalars: bool = False,
) -> Any:
    """`value` with `function` applied to each tensor and numeric array in its containers.

    `on_object` is applied to each other object but numbers, and to a container with its own `to`.
    `with_scalars` takes NumPy's numbers for arrays without an axis.
    """
    if with_scalars and isinstance(value, np.generic) and value.dtype.kind in "biufc":
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc" or value.dtype.name == "bfloat16":
            return function(value)
        kind = Kind.OPAQUE if value.dtype.hasobject else Kind.NUMERIC
    elif is_tensor(value):
        return function(value)
    elif type(value) is Ragged:
        return Ragged._of(*map(function, value._parts()))
    else:
        kind = containers.kind_of(value.__class__)
    if on_object and (kind is Kind.OPAQUE or _moves_itself(value.__class__)):
        return on_object(value)
    if kind in (Kind.NUMERIC, Kind.OPAQUE):
        return value
    fields = containers.split([value], {type(value)}, kind, "batch")
    mapped = {k: map_arrays(function, one[0], on_object, with_scalars) for k, one in fields.items()}
    # Such a container may hold more than its fields, as a TensorDict does.
    if _moves_itself(value.__class__) and all(mapped[key] is fields[key][0] for key in fields):
        return value
    return containers.rebuild(value, mapped)


@lru_cache(maxsize=256)
def _moves_itself(cls: type) -> bool:
    """Whether it has a `to`, which may know better: a PackedSequence keeps its sizes on the CPU."""
    to = getattr(cls, "to", None)
    # Those of Transformers only move each value, which is faster done as for a dict.
    is_dict = issubclass(cls, Mapping) and getattr(to, "__module__", "").startswith("transformers.")
    return callable(to) and not is_dict and not issubclass(cls, np.ndarray)


def to_device(batch: Any, device: Any) -> Any:
    """With its tensors, and its objects that have a `to`, on this torch device."""

    def moved(value: Any) -> Any:
        if not _moves_itself(value.__class__):
            return value
        try:
            # A graph's `to` works in place, and without workers the graph may be the data set's.
            clone = copy.copy(value)
            return clone if (result := clone.to(device)) is None else result
        except Exception as error:
            error.add_note(
                f"The loader was moving a batch's {type(value).__name__} with its to({device!r}). "
                "If that isn't what its `to` is for, turn it into arrays with a map."
            )
            raise

    return map_arrays(lambda tensor: tensor.to(device), batch, moved)


def converter(output: Output, device: Any) -> Callable[[Any], Any] | None:
    """What turns a batch into the wanted kind of arrays, short of a copy to a CUDA device."""
    if arguments.choice("Loader: output", output, get_args(Output)) == "numpy":
        if device is not None:
            raise ArgumentError('Loader: device needs output="torch" or output="jax".')
        return None
    if output == "jax":
        jax = lazy.require("jax", "jax")
        device = _jax_device(device, jax)
        _let_jit_take_ragged(jax)
        # JAX itself would wrap an np.int64 around when it meets it.
        return partial(map_arrays, partial(_on_jax_device, jax, device), with_scalars=True)
    target = torch_device(device)
    if target.type not in ("cpu", "cuda"):
        return lambda batch: to_device(as_tensors(batch), target)
    torch = lazy.require("torch", "torch")
    return partial(map_arrays, lambda array: _as_tensor(array, torch).to("cpu"))


@cache
def _let_jit_take_ragged(jax: Any) -> None:
    with contextlib.suppress(ValueError):  # the user has registered it
        jax.tree_util.register_pytree_node(
            Ragged, lambda ragged: (ragged._parts(), None), lambda _, parts: Ragged._of(*parts)
        )


def as_tensors(batch: Any) -> Any:
    """With tensors in the place of its arrays. Those that it has stay on their devices."""
    torch = lazy.require("torch", "torch")
    return map_arrays(lambda array: _as_tensor(array, torch), batch)


def torch_device(device: Any) -> Any:
    torch = lazy.require("torch", "torch")
    try:
        target = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"Loader: {device!r} is no torch device: {error}") from None
    # Counting comes first, since `is_available` starts the driver, which no later fork can use.
    if target.type == "cuda" and not (torch.cuda.device_count() or torch.cuda.is_available()):
        raise ArgumentError(f"Loader: device is {device!r}, but torch finds no GPU. Leave it out.")
    return target


def jax_platform(device: Any) -> str:
    jax = lazy.require("jax", "jax")
    device = _jax_device(device, jax)  # or a sharding, or None
    return str(device.platform if isinstance(device, jax.Device) else jax.default_backend())


def _jax_device(device: Any, jax: Any) -> Any:
    """A name such as "cpu" or "gpu:1" counts among this process's own devices, as torch's do."""
    if not isinstance(device, str | int) and type(device).__module__ != "torch":
        return device
    platform, _, number = str(device).partition(":")
    try:
        return jax.local_devices(backend=platform)[int(number or 0)]
    except (RuntimeError, ValueError, IndexError):
        names = ", ".join(f"'{each.platform}:{n}'" for n, each in enumerate(jax.local_devices()))
        raise ArgumentError(
            f"Loader: JAX has no device {device!r}. Pass one of {names}, or a jax.Device."
        ) from None


def _require_unmasked(array: Any) -> None:
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise FeedlineError(
            "A batch holds a masked array, whose masked values would pass for data in a tensor. "
            'Map it to array.filled(value) and its mask, or use output="numpy".'
        )


def _as_tensor(array: Any, torch: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    _require_unmasked(array)
    if not (array.flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _on_jax_device(jax: Any, device: Any, array: Any) -> Any:
    array = _for_jax(array, jax)
    if not array.ndim and isinstance(device, jax.sharding.NamedSharding):  # it has no axis to split
        device = jax.sharding.NamedSharding(device.mesh, jax.sharding.PartitionSpec())
    if isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable:
        # A rank has only its own share, which `device_put` would take for the whole step.
        return jax.make_array_from_process_local_data(device, array)
    return jax.device_put(array, device)


def _for_jax(array: Any, jax: Any) -> Any:
    if not isinstance(array, np.ndarray):
        if numpy_dtype(array.dtype) is None:  # such as bfloat16, which JAX keeps as it is
            return jax.numpy.from_dlpack(array.detach().contiguous())
        array = to_array(array)
    _require_unmasked(array)
    array = np.asarray(array)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrowed: NDArray[Any] = array.astype(dtype)
    # Floats may lose precision, as they do everywhere in JAX, but not become infinite.
    is_integer = array.dtype.kind in "iu"
    if (narrowed != array if is_integer else np.isinf(narrowed) > np.isinf(array)).any():
        raise FeedlineError(
            f"A batch holds {'integers' if is_integer else 'numbers'} that don't fit in JAX's "
            f'{dtype}. Enable jax_enable_x64, or use output="numpy".'
        )
    return narrowed
