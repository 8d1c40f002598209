"""`from feedline.transformers import Trainer`: the Transformers Trainer, on Feedline's workers."""

import inspect
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args
from unittest import mock

import numpy as np
import torch
import transformers
from accelerate import utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_callback import ExportableState

from feedline.accelerate import Prepared, adapted, data_ranks
from feedline.arguments import choice
from feedline.batchify.packed import IGNORED, LABEL_FIELDS, PACKED_FIELDS, PackedOrOther
from feedline.client.control import PipeControl, control_of, has_length
from feedline.client.loader import Loader
from feedline.errors import ArgumentError, StateError
from feedline.fingerprint.digests import digest
from feedline.graph.contexts import OnError
from feedline.pipes.batches import form_of, never_ends, shuffled_by_default
from feedline.pipes.pipe import Pipe

__all__ = ["Trainer"]


def _can_be_counted(data: Any) -> bool:
    return isinstance(data, Pipe) or bool(transformers.trainer_utils.has_length(data))


def _are_by_token(labels: Any) -> bool:
    return bool(torch.is_tensor(labels) and labels.ndim > 1 and labels.dtype == torch.int64)


class RealRows:
    """Gathers an evaluation's results from all ranks, with each row once and no filler.

    `gather_for_metrics` needs filler rows, so a batch's loss has them. Here the last batches are
    short instead. A rank gets a filler only if it would get nothing.
    """

    def __init__(
        self, accelerator: Any, prepared: Prepared, gathers_objects: bool, parts: int
    ) -> None:
        self._accelerator, self._prepared = accelerator, prepared
        self._gathers_objects, self._parts = gathers_objects, parts
        # Transformers gathers a step's loss first, repeated for the rows of a whole batch.
        self._is_loss_next = False
        self._count = 0
        # The sum of this rank's losses, and the tokens or rows that it is over.
        self._loss = torch.zeros(2, dtype=torch.float64)

    @property
    def own(self) -> int:
        """The real rows in this rank's batch."""
        assert self._prepared.info
        return len(self._prepared.info.index) - self._prepared.info.padding

    def ignore_repeats(self, inputs: Any) -> None:
        """Takes the labels from the last rows if they are filler, or stand in for bad samples."""
        assert self._prepared.info
        rows = len(self._prepared.info.index)
        for name in LABEL_FIELDS if self.own < rows else ():
            if _are_by_token(labels := inputs.get(name)) and len(labels) == rows:
                inputs[name] = labels.clone()
                inputs[name][self.own :] = IGNORED

    def count_step(self, loss: Any, tokens: int | None) -> None:
        """`loss` is the mean over this rank's `tokens`, or else over its rows."""
        self._count += self.own
        self._is_loss_next = loss is not None
        weight = self.own and (self.own if tokens is None else tokens)
        if loss is not None and weight:
            self._loss += torch.tensor([loss.item() * weight, weight], dtype=torch.float64)

    def mean_loss(self) -> float:
        # Not all devices have float64.
        total, weight = self._accelerator.reduce(self._loss.float().to(self._accelerator.device))
        return float(total / weight)

    def total(self) -> int:
        own = torch.tensor(self._count, device=self._accelerator.device)
        return int(self._accelerator.reduce(own, "sum")) // self._prepared.peers

    def gather(self, data: Any) -> Any:
        """`data` has this batch's loss, or its results by row."""
        parts = self._parts
        if self._is_loss_next:
            data, parts, self._is_loss_next = data[:1].repeat(self.own), 1, False
        if self._gathers_objects:
            return utils.gather_object(self._cut(data, parts))
        return utils.recursively_apply(self.gather_tensor, data, parts)

    def _cut(self, rows: Any, parts: int) -> Any:
        """A collator may make any number of rows, so nothing is cut unless there is filler."""
        assert self._prepared.info
        if self._accelerator.process_index % self._prepared.peers:
            return rows[:0]
        if not self._prepared.info.padding:
            return rows
        if parts == 1:
            return rows[: self.own]
        return torch.cat([part[: self.own] for part in rows.chunk(parts)])

    def gather_tensor(self, tensor: Any, parts: int = 1) -> Any:
        accelerator, own = self._accelerator, self._cut(torch.atleast_1d(tensor), parts)
        if accelerator.num_processes == 1:
            return own
        counts = utils.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = own.new_zeros((max(*counts, 1), *own.shape[1:]))
        padded[: len(own)] = own
        by_rank = utils.gather(padded).chunk(len(counts))
        return torch.cat([rows[:count] for rows, count in zip(by_rank, counts, strict=True)])


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Transformers' `Trainer`, whose data sets may be pipes, and which resumes without rereading.

    It takes the same arguments, and gives a data set's samples in the same order.
    `dataloader_num_workers` sets the workers. The position in the data is saved in
    `trainer_state.json`, so a resume needn't read up to it.

    To a pipe of examples it adds `batch` and its collator, and for training a `shuffle` if there is
    none. Remove the fields that the model doesn't take.

    Args:
        share: Whether the ranks on a host share their workers, as for `Loader`. Sharing needs
            `dataloader_num_workers` of 1 or more.
        on_error: What the loaders of pipes do with a bad sample, as for `Loader`.
        max_errors: How many bad samples they allow, as for `Loader`.

    Examples:
        >>> import torch
        >>> from transformers import TrainingArguments
        >>> from feedline.transformers import Trainer
        >>> examples = fl.source([{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8)
        >>> arguments = TrainingArguments("out", per_device_train_batch_size=4)
        >>> trainer = Trainer(torch.nn.Identity(), arguments, train_dataset=examples)
        >>> next(iter(trainer.get_train_dataloader()))["input_ids"].shape
        torch.Size([4, 3])

    Notes:
        With `ignore_data_skip=True`, a resumed run starts the checkpoint's epoch again, in that
        epoch's order.

        Transformers 4.57 doesn't end a gradient accumulation with an epoch that has no length. The
        last batches then join the next epoch's first update, and those of the last epoch join none.
    """

    # While it evaluates a pipe.
    _real_rows: RealRows | None = None
    # A batch has so many parts, one after the other, each with a row for every sample.
    _parts_of_batch = 1
    # The folder from which it is resuming.
    _checkpoint: str | None = None
    gather_function: Callable[[Any], Any]

    def __init__(
        self,
        *arguments: Any,
        share: bool | None = None,
        on_error: OnError = "raise",
        max_errors: int | float | None = 100,
        **options: Any,
    ) -> None:
        self._loader_options: dict[str, Any] = {
            # One name wouldn't do, since the pipes for training and evaluation differ.
            "share": choice("Trainer: share", share, (None, False, True)),
            "on_error": choice("Trainer: on_error", on_error, get_args(OnError)),
            "max_errors": max_errors,
        }
        # Transformers demands a length or max_steps here, but a pipe's steps are counted later.
        with mock.patch("transformers.trainer.has_length", _can_be_counted):
            super().__init__(*arguments, **options)
        self._counted_epochs = CountedEpochs()
        self.add_callback(FeedlinePosition(self._counted_epochs))
        self.add_callback(self._counted_epochs)

    if not hasattr(transformers.Trainer, "get_resumed_dataloader"):

        def train(self, *arguments: Any, **options: Any) -> Any:
            # Releases without that hook, such as 4.57, call Accelerate's function directly.
            hook = self.get_resumed_dataloader
            with mock.patch("transformers.trainer.skip_first_batches", hook):
                return super().train(*arguments, **options)

    def get_train_dataloader(self) -> Prepared:
        data = self.train_dataset
        if isinstance(data, Pipe) and self._is_order_random():
            data = shuffled_by_default(data)
        prepared = self._fed(data, self._train_batch_size, super().get_train_dataloader)
        if isinstance(control := control_of(prepared.loader), PipeControl):
            # The Trainer works out from the length where a resumed epoch ends.
            control.keep_steps()
        return prepared

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        given, self._checkpoint = self.args.max_steps, options.get("resume_from_checkpoint")
        try:
            return super()._inner_training_loop(*arguments, **options)
        finally:
            self.args.max_steps, self._counted_epochs.ends = given, []

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        is_pipe = isinstance(self.train_dataset, Pipe)
        if is_pipe and args.max_steps <= 0 and not has_length(dataloader):
            args.max_steps = self._count_updates(args.num_train_epochs)
        return super().set_initial_training_values(args, dataloader, *rest)

    def _count_updates(self, epochs: float) -> int:
        """Each epoch is read, since its order decides how many rows or batches come of it.

        A checkpoint has the counts of its run, which hold for the same data and steps.
        """
        if never_ends(self.train_dataset):
            raise ArgumentError(
                "Trainer: this pipe never ends, so it has no epochs. Set max_steps."
            )
        prepared, args = self.get_train_dataloader(), self.args
        with prepared.loader as loader:
            steps_of = [data_ranks(self.accelerator)[1], self._train_batch_size]
            options = [args.gradient_accumulation_steps, self._loader_options["on_error"]]
            basis = digest(json.dumps([prepared.state_dict(), steps_of, options], sort_keys=True))
            updates = self._counted_before().get(basis, [])[: math.ceil(epochs)]
            for epoch in range(len(updates), math.ceil(epochs)):
                loader.set_epoch(epoch)
                steps = loader.skip(sys.maxsize)
                updates.append(math.ceil(steps / args.gradient_accumulation_steps))
        if not updates or not all(updates):
            raise ArgumentError(
                f"Trainer: num_train_epochs={epochs} of this pipe have {updates} updates. Give it "
                "enough rows for a step on all ranks, and train for more than 0 epochs."
            )
        self._counted_epochs.ends = list(itertools.accumulate(updates))
        self._counted_epochs.updates = {basis: updates}
        return sum(updates[:-1]) + math.ceil((epochs - len(updates) + 1) * updates[-1])

    def _counted_before(self) -> dict[str, list[int]]:
        path = os.path.join(self._checkpoint or "", transformers.trainer.TRAINER_STATE_NAME)
        if not self._checkpoint or not os.path.isfile(path):
            return {}
        callbacks = transformers.TrainerState.load_from_json(path).stateful_callbacks
        saved = callbacks.get(FeedlinePosition.__name__, {"attributes": {}})
        return dict(saved["attributes"].get("updates", {}))

    def get_batch_samples(self, batches: Any, *arguments: Any, **options: Any) -> Any:
        # Without a length, Transformers would make one more update on resuming a finished run.
        if self._counted_epochs.ends and self.state.global_step >= self.state.max_steps:
            batches = iter(())
        return super().get_batch_samples(batches, *arguments, **options)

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
        args, pipe, form = self.args, data, form_of(data)
        if form == "examples":
            pipe = pipe.batch(self._size_for_rank(batch_size), args.dataloader_drop_last)
        elif self.accelerator.split_batches or args.auto_find_batch_size:
            raise ArgumentError(
                "Trainer: split_batches and auto_find_batch_size can't change the batches that a "
                "pipe has made. Leave them out, or the pipe's batching."
            )
        if form != "collated":
            pipe = pipe.collate(self._pipe_collator())
        seed = args.seed if args.data_seed is None else args.data_seed
        workers = args.dataloader_num_workers
        loader = Loader(pipe, workers=workers, seed=seed, **self._loader_options)
        prepared = adapted(self.accelerator, loader)
        prepared.dataset = data
        return prepared

    def _size_for_rank(self, batch_size: int) -> int:
        ranks = data_ranks(self.accelerator)[1] if self.accelerator.split_batches else 1
        if batch_size % ranks:
            raise ArgumentError(
                f"Trainer: with split_batches, the batch size must be a multiple of the "
                f"{ranks} ranks. Change it, or leave split_batches out."
            )
        return batch_size // ranks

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
        gathers_objects = self.args.eval_use_gather_object
        rows = RealRows(self.accelerator, dataloader, gathers_objects, self._parts_of_batch)
        theirs, is_averaged = self.gather_function, self.args.average_tokens_across_devices
        self._real_rows, self.gather_function = rows, rows.gather
        # Each rank's loss is then the mean over its own tokens, whatever the model.
        self.args.average_tokens_across_devices = is_averaged and self.args.world_size == 1
        # Not an override, since a subclass's step may change the loss or never call this class's.
        step = partial(self._counted_step, rows, self.prediction_step)
        try:
            with mock.patch.object(self, "prediction_step", step):
                output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self._real_rows, self.gather_function = None, theirs
            self.args.average_tokens_across_devices = is_averaged
        given = inspect.signature(super().evaluation_loop).bind(dataloader, *arguments, **options)
        name = f"{given.arguments.get('metric_key_prefix', 'eval')}_loss"
        if name in output.metrics:
            output.metrics[name] = rows.mean_loss()
        return output._replace(num_samples=rows.total())

    def _counted_step(
        self, rows: RealRows, step: Any, model: Any, inputs: Any, *arguments: Any, **options: Any
    ) -> Any:
        tokens = None
        if isinstance(inputs, Mapping):
            rows.ignore_repeats(inputs)
            tokens = self._learned_tokens(inputs)
        loss, *outputs = step(model, inputs, *arguments, **options)
        rows.count_step(loss, tokens)
        return loss, *outputs

    def _get_num_items_in_batch(self, batches: list[Any], *arguments: Any, **options: Any) -> Any:
        count = super()._get_num_items_in_batch(batches, *arguments, **options)
        if not self._real_rows or not torch.is_tensor(count) or count.ndim:
            return count
        # Transformers 4.57 also counts each row's first label, which nothing predicts.
        tokens = self._learned_tokens(batches[0])
        peers = self.get_cp_size() if hasattr(self, "get_cp_size") else 1
        return count if tokens is None else count.new_tensor(max(tokens, 1)) / peers

    def _learned_tokens(self, inputs: Mapping[str, Any]) -> int | None:
        """The tokens that a batch's loss is over, or None if the labels are by row."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not _are_by_token(labels):
            return None
        is_shifted = "shift_labels" not in inputs and self._model_shifts_labels()
        return int((labels[..., int(is_shifted) :] != IGNORED).sum())

    def _model_shifts_labels(self) -> bool:
        if getattr(self, "_loss_shifts_labels", False):
            return True
        # Transformers 4.57 doesn't tell, and later ones miss models with a loss of their own.
        model = self.accelerator.unwrap_model(self.model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        names = {kind.__name__ for kind in type(model).__mro__}
        return not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


class CountedEpochs(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps track of the epochs of a pipe without a length, which Transformers takes for one."""

    def __init__(self) -> None:
        # The number of updates at the end of each epoch. Empty unless they were counted.
        self.ends: list[int] = []
        # Each epoch's updates, under a digest of all that they depend on.
        self.updates: dict[str, list[int]] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.ends:
            epochs = range(len(self.ends) + 1)
            state.epoch = float(np.interp(state.global_step, [0, *self.ends], epochs))

    def on_epoch_end(
        self, args: Any, state: Any, control: Any, train_dataloader: Prepared, **_: Any
    ) -> None:
        # There are fewer updates than were counted if batches were skipped for errors.
        if self.ends:
            finished = train_dataloader.iteration + train_dataloader.is_on_last_batch
            control.should_training_stop |= finished >= len(self.ends)


class FeedlinePosition(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the training loader's state in trainer_state.json, under this class's name."""

    _loader: Prepared | None = None
    # Only rank 0 is asked for `state`, but with fixed shards all ranks must take part in it.
    _gathered: dict[str, Any] | None = None

    def __init__(self, counted: CountedEpochs | None = None) -> None:
        self._counted = counted or CountedEpochs()

    def state(self) -> dict[str, Any]:
        loader, position = self._loader, None
        if loader is not None:
            position = [self._gathered or loader.own_state(), loader.is_on_last_batch]
        return {"args": {}, "attributes": {"position": position, "updates": self._counted.updates}}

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
