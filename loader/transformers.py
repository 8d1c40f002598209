"""`from feedline.transformers import Trainer`: the Transformers Trainer, on Feedline's workers."""

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate import utils
from transformers.trainer_callback import ExportableState

from feedline.accelerate import Prepared, adapted, data_ranks
from feedline.arguments import choice
from feedline.batchify.packed import IGNORED, PACKED_FIELDS, PackedOrOther
from feedline.client.control import control_of, has_length
from feedline.client.loader import Loader
from feedline.errors import ArgumentError, StateError
from feedline.pipes.pipe import Pipe

__all__ = ["Trainer"]


class RealRows:
    """Gathers an evaluation's results from all ranks, with each row once and no filler.

    `gather_for_metrics` needs filler rows, so a batch's loss has them. Here the last batches are
    short instead. A rank gets a filler only if it would get nothing.
    """

    def __init__(self, accelerator: Any, prepared: Prepared, gathers_objects: bool) -> None:
        self._accelerator, self._prepared = accelerator, prepared
        self._gathers_objects = gathers_objects
        # Then a loss is repeated for all ranks' rows.
        self._is_split = accelerator.split_batches
        self._count = 0

    @property
    def _own(self) -> int:
        """The real rows in this rank's batch."""
        assert self._prepared.info
        return len(self._prepared.info.index) - self._prepared.info.padding

    @property
    def is_filler(self) -> bool:
        return not self._own

    def count_step(self) -> None:
        self._count += self._own

    def total(self) -> int:
        own = torch.tensor(self._count, device=self._accelerator.device)
        return int(self._accelerator.reduce(own, "sum")) // self._prepared.peers

    def gather(self, data: Any) -> Any:
        """`data` has this batch's results by row. A loss is repeated for a whole batch's rows."""
        if self._gathers_objects:
            return utils.gather_object(self._cut(data))
        return utils.recursively_apply(self._gather_tensor, data)

    def _cut(self, rows: Any) -> Any:
        if self._accelerator.process_index % self._prepared.peers:
            return rows[:0]
        is_full = self._own == self._prepared.batch_size and not self._is_split
        return rows if is_full else rows[: self._own]

    def _gather_tensor(self, tensor: Any) -> Any:
        accelerator, own = self._accelerator, self._cut(torch.atleast_1d(tensor))
        if accelerator.num_processes == 1:
            return own
        counts = accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = own.new_zeros((max(*counts, 1), *own.shape[1:]))
        padded[: len(own)] = own
        parts = accelerator.gather(padded).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It resumes without reading the skipped batches. A data set may be a pipe of examples.

    It shuffles a training pipe that has no `shuffle`, and collates packed rows with `Packed`.
    `share=True` is passed on to the loaders of pipes.
    """

    # While it evaluates a pipe.
    _real_rows: RealRows | None = None
    _is_loss_shared = False
    gather_function: Callable[[Any], Any]

    def __init__(self, *arguments: Any, share: bool = False, **options: Any) -> None:
        # One name wouldn't do, since the pipes for training and evaluation differ.
        self._share = choice("Trainer: share", share, (False, True))
        super().__init__(*arguments, **options)
        self.add_callback(FeedlinePosition())

    if not hasattr(transformers.Trainer, "get_resumed_dataloader"):

        def train(self, *arguments: Any, **options: Any) -> Any:
            # Releases without that hook, such as 4.57, call Accelerate's function directly.
            hook = self.get_resumed_dataloader
            with mock.patch("transformers.trainer.skip_first_batches", hook):
                return super().train(*arguments, **options)

    def get_train_dataloader(self) -> Prepared:
        data = self.train_dataset
        if isinstance(data, Pipe) and self._is_order_random():
            data = data._shuffled_by_default()
        return self._fed(data, self._train_batch_size, super().get_train_dataloader)

    def _is_order_random(self) -> bool:
        """Refuses the other orders, whose samplers need all lengths or indices ahead."""
        strategy = getattr(self.args, "train_sampling_strategy", "random")
        if type(self)._get_train_sampler.__module__.partition(".")[0] != "transformers":
            asked = f"the sampler of {type(self).__name__}._get_train_sampler"
        elif getattr(self.args, "group_by_length", False):
            asked = "group_by_length=True"
        elif strategy not in ("random", "sequential"):
            asked = f"train_sampling_strategy={strategy!r}"
        else:
            return bool(strategy == "random")
        raise ArgumentError(
            f"Trainer: {asked} can't order a pipe. Leave it out and let the pipe give the order, "
            "or train on a data set that isn't a pipe. To save padding, end the pipe with pack."
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Prepared:
        data, theirs = self.eval_dataset, super().get_eval_dataloader
        if eval_dataset is not None:
            data = data[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self._fed(data, self.args.eval_batch_size, lambda: theirs(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Prepared:
        theirs = super().get_test_dataloader
        return self._fed(test_dataset, self.args.eval_batch_size, lambda: theirs(test_dataset))

    def get_resumed_dataloader(self, dataloader: Prepared, num_batches: int) -> Prepared:
        return dataloader

    def _fed(self, data: Any, batch_size: int, their_loader: Callable[[], Any]) -> Prepared:
        if not isinstance(data, Pipe):
            return adapted(self.accelerator, their_loader())
        args = self.args
        if self.accelerator.split_batches:
            batch_size, rest = divmod(batch_size, ranks := data_ranks(self.accelerator)[1])
            if rest:
                raise ArgumentError(
                    f"Trainer: with split_batches, the batch size must be a multiple of the "
                    f"{ranks} ranks. Change it, or leave split_batches out."
                )
        pipe = data.batch(batch_size, args.dataloader_drop_last).collate(self._pipe_collator())
        seed = args.seed if args.data_seed is None else args.data_seed
        loader = Loader(pipe, workers=args.dataloader_num_workers, seed=seed, share=self._share)
        prepared = adapted(self.accelerator, loader)
        prepared.dataset = data
        return prepared

    def _pipe_collator(self) -> Any:
        collator = self.data_collator
        is_stock = str(getattr(collator, "__module__", "")).startswith("transformers.")
        if not is_stock or PACKED_FIELDS & inspect.signature(self.model.forward).parameters.keys():
            return collator
        stackers = transformers.DefaultDataCollator, transformers.DataCollatorWithPadding
        only_stacks = collator is transformers.default_data_collator or type(collator) in stackers
        return PackedOrOther(collator, only_stacks)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        loader: object = dataloader.loader if isinstance(dataloader, Prepared) else None
        if not isinstance(loader, Loader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        control_of(loader).set_short_step("spread")
        rows = RealRows(self.accelerator, dataloader, self.args.eval_use_gather_object)
        theirs = self.gather_function
        self._real_rows, self.gather_function = rows, rows.gather
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self._real_rows, self.gather_function = None, theirs
        return output._replace(num_samples=rows.total())

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        self._is_loss_shared = False
        loss, *outputs = super().prediction_step(*arguments, **options)
        if self._real_rows:
            self._real_rows.count_step()
            # Each rank has its part of the step's loss, which the ranks' rows must not weigh again.
            if self._is_loss_shared and loss is not None:
                loss = self.accelerator.reduce(loss, "mean")
        return loss, *outputs

    def _get_num_items_in_batch(self, batches: list[Any], *arguments: Any, **options: Any) -> Any:
        if self._real_rows and self._real_rows.is_filler and self._shares_loss():
            for batch in batches:
                for name in {"labels", "shift_labels"} & batch.keys():
                    batch[name] = batch[name].new_full(batch[name].shape, IGNORED)
        count = super()._get_num_items_in_batch(batches, *arguments, **options)
        self._is_loss_shared = count is not None and self._shares_loss()
        return count

    def _shares_loss(self) -> bool:
        """Whether a loss is divided by the labels of all ranks."""
        takes_count = self.model_accepts_loss_kwargs or self.compute_loss_func
        return bool(self.args.average_tokens_across_devices and takes_count)


class FeedlinePosition(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the training loader's state in trainer_state.json, under this class's name."""

    _loader: Prepared | None = None
    # Only rank 0 is asked for `state`, but with fixed shards all ranks must take part in it.
    _gathered: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        loader, position = self._loader, None
        if loader is not None:
            position = [self._gathered or loader.own_state(), loader.is_on_last_batch]
        return {"args": {}, "attributes": {"position": position}}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader = self._loader
        self._gathered = loader.state_dict() if loader is not None and control.should_save else None

    on_epoch_end = on_step_end

    def on_train_begin(
        self, args: Any, state: Any, control: Any, train_dataloader: Prepared, **_: Any
    ) -> None:
        self._loader, self._gathered, name = train_dataloader, None, type(self).__name__
        saved = state.stateful_callbacks.setdefault(name, {"attributes": {"position": None}})
        if not state.global_step:
            # An endless pipe goes on if a callback ends an epoch.
            train_dataloader.ignores_set_epoch = train_dataloader.is_endless
            return
        position = saved["attributes"]["position"]
        if args.ignore_data_skip and (has_length(train_dataloader) or not position):
            return
        if not position:
            raise StateError(
                "This checkpoint was not written by Feedline's Trainer, so it has no position in "
                "the data. Set ignore_data_skip=True to go on from the start of an epoch."
            )
        loader_state, was_on_last_batch = position
        if args.ignore_data_skip:
            train_dataloader.set_epoch(loader_state["epoch"] + was_on_last_batch)
        else:
            train_dataloader.load_state_dict(loader_state)
            if was_on_last_batch:
                train_dataloader.skip_rest_of_loaded_epoch()
        # The Trainer works the epoch out from the loader's length, and without one starts at 0.
        train_dataloader.ignores_set_epoch = True
