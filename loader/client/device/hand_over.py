"""From a batch on the host to what the trainer gets."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

from feedline import arguments, lazy
from feedline.client.device import arrays
from feedline.client.device.cuda import Copier, Cuda
from feedline.errors import ArgumentError, FeedlineError
from feedline.graph.contexts import Settings
from feedline.graph.failure import Failure
from feedline.graph.random_keys import name_key
from feedline.plan.tasks import LEFT_OUT

OnDevice = Callable[[Any, Any], Any]


class HandOver:
    """Converts batches, copies them to their device one step ahead, and calls `on_device`."""

    def __init__(self, output: arrays.Output, device: Any, on_device: OnDevice | None) -> None:
        self._convert = arrays.converter(output, device)
        self._output = output
        self._device = arrays.torch_device(device) if output == "torch" else device
        arguments.refuse_async("Loader: on_device", on_device)
        if on_device is not None and not callable(on_device):
            raise ArgumentError(
                f"Loader: on_device must be a function of a batch and a generator, not "
                f"{on_device!r}."
            )
        if on_device is not None and output != "torch":
            raise ArgumentError('Loader: on_device needs output="torch".')
        self._on_device = on_device
        self._copier: Copier | None = None
        # The next step's batch, and what its copy was started as.
        self._ahead: tuple[Any, Any] | None = None

    @cached_property
    def looks_ahead(self) -> bool:
        """Whether there is a copy to overlap with the training step."""
        if self._output == "jax":
            return arrays.jax_platform(self._device) != "cpu"
        return self._output == "torch" and self._device.type == "cuda"

    def feeds_gpu(self, is_before_fork: bool) -> bool:
        """`looks_ahead`, or a guess where asking JAX would start threads that a fork can't bear."""
        return (is_before_fork and self._output == "jax") or self.looks_ahead

    def open(self, closing: contextlib.ExitStack) -> None:
        """Call it once workers have been forked, since it starts CUDA."""
        if self._output == "torch" and self.looks_ahead:
            gpu = Cuda(self._device)
            self._copier, self._device = Copier(gpu), gpu.device
            # Not a method of this object, through whose `on_device` the loader might be kept alive.
            closing.callback(self._copier.close)

    def start_ahead(self, batch: Any) -> None:
        """Begin the copy of the batch that `take` will probably be given next."""
        if type(batch) is Failure or batch is LEFT_OUT:
            return
        # `take` tries again, so an error comes at the batch's own step.
        with contextlib.suppress(Exception):
            self._ahead = batch, self._start(batch)

    def drop_ahead(self) -> None:
        self._ahead = None

    def take(self, batch: Any, settings: Settings, epoch: int, step: int) -> Any:
        if self._convert is None:
            return batch
        ahead, self._ahead = self._ahead, None
        started = ahead[1] if ahead and ahead[0] is batch else self._start(batch)
        batch = self._copier.finish(started) if self._copier else started
        if self._on_device is None:
            return batch
        torch = lazy.require("torch", "torch")
        generator = torch.Generator(self._device)
        generator.manual_seed(name_key("on_device", settings.seed, epoch, step, settings.rank))
        try:
            # So that "cuda" means the batch's GPU there, and not the first.
            is_cuda = self._device.type == "cuda"
            with torch.cuda.device(self._device) if is_cuda else contextlib.nullcontext():
                return self._on_device(batch, generator)
        except StopIteration as error:  # which would pass for the end of the epoch
            raise FeedlineError(
                f"on_device raised StopIteration at step {step} of epoch {epoch}. Catch it there."
            ) from error
        except Exception as error:
            error.add_note(
                f"In the loader's on_device, at step {step} of epoch {epoch}. The loader's "
                "state_dict() is from before that step, and replays it."
            )
            raise

    def _start(self, batch: Any) -> Any:
        assert self._convert
        converted = self._convert(batch)
        return self._copier.start(converted) if self._copier else converted
