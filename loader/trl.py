"""`from feedline.trl import SFTTrainer, DPOTrainer`: TRL's trainers, on pipes of raw rows.

TRL's own code prepares the rows. It is run on a stand-in for a data set, whose `map` and `filter`
add operations to the pipe, so the work is done in the workers.
"""

import dataclasses
import inspect
import itertools
import logging
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import datasets
import numpy as np
import transformers
import trl
from accelerate import utils
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from feedline.batchify.packed import Packed
from feedline.client.loader import Loader
from feedline.errors import ArgumentError
from feedline.graph.contexts import OnError
from feedline.pipes.batches import form_of
from feedline.pipes.pipe import Pipe
from feedline.transformers import Trainer

__all__ = ["DPOTrainer", "SFTTrainer"]

Row = dict[str, Any]
# TRL tells a data set's kind by its first row. Several are kept, since that may be a bad one.
_FIRST_ROWS = 8
_OPTIONS_OF_LOADERS = "share", "on_error", "max_errors"


def _as_lists(value: Any) -> Any:
    """A copy without arrays, since TRL joins tokens with `+` and changes messages in place."""
    if isinstance(value, Mapping):
        return {key: _as_lists(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


def _as_row(sample: Any) -> Row:
    """Also of what `text.Tokenize` and `pack` give."""
    row = _as_lists(sample)
    if isinstance(row, list) and all(isinstance(token, int) for token in row):
        return {"input_ids": row}
    if not isinstance(row, dict):
        raise TypeError(f"TRL takes dicts or token ids, not {sample!r:.80}. Convert it with a map.")
    if "segment_ids" in row and "tokens" in row:
        row["input_ids"] = row.pop("tokens")
    return row


def _updated(function: Callable[[Row], Row], removed: Sequence[str], row: Row) -> Row:
    """What `datasets` makes of a row in a `map`."""
    changes = function(row := dict(row))
    return {name: value for name, value in (row | changes).items() if name not in removed}


def _selected(names: Sequence[str], row: Row) -> Row:
    return {name: row[name] for name in names if name in row}


def _required(keeps: Callable[[Row], bool], row: Row) -> Row:
    if not keeps(row):
        raise ValueError(
            "TRL would drop this row, which has nothing to learn within max_length, but it is in a "
            "batch already. Filter it out before the pipe's batching."
        )
    return row


def _without_padding(row: Row) -> Row:
    length = np.count_nonzero(row["segment_ids"])
    return {name: row[name][:length].tolist() for name in ("input_ids", "labels")}


def _for_workers(function: Any) -> Any:
    """With a plain logger. TRL has Accelerate's, which raises in a process that isn't a rank."""
    logger = getattr(function, "__globals__", {}).get("logger")
    if not isinstance(logger, logging.LoggerAdapter):
        return function
    names = function.__globals__ | {"logger": logger.logger}
    return types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )


class _PipeAsDataset(datasets.IterableDataset):  # type: ignore[misc]
    """What TRL needs of a data set. Iterating gives only the pipe's first rows."""

    column_names = None

    def __init__(self, pipe: Pipe, first_rows: list[Row], is_batched: bool) -> None:
        self.pipe, self._first_rows, self.is_batched = pipe, first_rows, is_batched

    @classmethod
    def of(cls, pipe: Pipe, on_error: OnError) -> "_PipeAsDataset":
        form = form_of(pipe)
        if form == "collated":
            raise ArgumentError("TRL's trainers collate the rows. Leave out the pipe's collate.")
        with Loader(pipe, workers=0, rank=0, world_size=1, on_error=on_error) as loader:
            samples = itertools.chain.from_iterable(loader) if form == "lists" else loader
            first = list(itertools.islice(samples, _FIRST_ROWS))
        if not first:
            raise ArgumentError(f"TRL's trainers need a row, and {pipe!r} is empty.")
        return cls(pipe, first, form == "lists")

    def __iter__(self) -> Iterator[Row]:
        return iter(self.each(_as_row)._first_rows)

    def __len__(self) -> int:
        return len(self._first_rows)

    def each(self, function: Callable[[Any], Row]) -> "_PipeAsDataset":
        rows, errors = [], []
        for row in self._first_rows:
            try:
                rows.append(function(row))
            except Exception as error:  # the loader names it, or skips it, when it comes to it
                errors.append(error)
        if not rows:
            raise errors[0]
        pipe = self.pipe.map_each(function) if self.is_batched else self.pipe.map(function)
        return _PipeAsDataset(pipe, rows, self.is_batched)

    def map(
        self,
        function: Callable[..., Row],
        fn_kwargs: Mapping[str, Any] | None = None,
        remove_columns: str | list[str] | None = None,
        batched: bool = False,
    ) -> "_PipeAsDataset":
        assert not batched
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns or []
        return self.each(
            partial(_updated, partial(_for_workers(function), **fn_kwargs or {}), removed)
        )

    def filter(self, function: Callable[[Row], bool]) -> "_PipeAsDataset":
        if self.is_batched:
            return self.each(partial(_required, function))
        return _PipeAsDataset(self.pipe.filter(function), self._first_rows, False)

    def select_columns(self, names: Sequence[str]) -> "_PipeAsDataset":
        return self.each(partial(_selected, names))

    def shuffle(self, seed: int) -> "_PipeAsDataset":
        pipe = self.pipe.shuffle(seed=seed, reshuffle=False)
        return _PipeAsDataset(pipe, self._first_rows, self.is_batched)


def _own_options(args: Any, **changes: Any) -> Any:
    """TRL's own. Its functions take them to the workers, and the others differ among the ranks."""
    general = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    names = {field.name for field in dataclasses.fields(args)} - general | {"seed"}
    return types.SimpleNamespace(**{name: getattr(args, name) for name in sorted(names)} | changes)


class _OnPipes(Trainer):
    """What the two trainers have in common. It comes before TRL's class among the bases."""

    train_dataset: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        own = {name: options.pop(name) for name in _OPTIONS_OF_LOADERS if name in options}
        theirs = inspect.signature(super(Trainer, self).__init__).bind(*arguments, **options)
        given = theirs.arguments
        self._on_error = own.get("on_error", "raise")
        # TRL prepares a pipe again when `evaluate` goes through a dict of them.
        self._prepared_pipes: list[Pipe] = []
        if isinstance(given.get("train_dataset"), Pipe):
            given["train_dataset"] = self._as_dataset(given["train_dataset"])
        super().__init__(*theirs.args, **theirs.kwargs, **own)
        if isinstance(self.train_dataset, _PipeAsDataset):  # TRL has skipped the preparation
            self.train_dataset = self.train_dataset.pipe

    def _as_dataset(self, data: Any) -> Any:
        return _PipeAsDataset.of(data, self._on_error) if isinstance(data, Pipe) else data

    def _prepare_dataset(self, dataset: Any, processor: Any, args: Any, *rest: Any) -> Any:
        if any(dataset is pipe for pipe in self._prepared_pipes):
            return dataset
        rows = self._as_dataset(dataset)
        if not isinstance(rows, _PipeAsDataset):
            return self._prepared_by_trl(rows, processor, args, *rest)
        if args.dataset_num_proc and not args.dataloader_num_workers:
            raise ArgumentError(
                f"{type(self).__name__}: dataset_num_proc has no effect on a pipe, whose rows are "
                "prepared by the loader's workers. Set dataloader_num_workers in its place."
            )
        self._prepared_pipes.append(self._prepared_pipe(rows.each(_as_row), processor, args, *rest))
        return self._prepared_pipes[-1]

    def _prepared_by_trl(self, *arguments: Any) -> Any:
        return super()._prepare_dataset(*arguments)

    def _prepared_pipe(self, rows: _PipeAsDataset, processor: Any, args: Any, *rest: Any) -> Pipe:
        raise NotImplementedError

    def _used_columns(self, rows: _PipeAsDataset, args: Any, names: Sequence[str]) -> Pipe:
        return (rows.select_columns(names) if args.remove_unused_columns else rows).pipe


class _WithLengths:
    """Gives TRL's collator the rows of `pack` in the form of TRL's own packed rows."""

    def __init__(self, collator: Callable[[list[Row]], Any], ignores_prompts: bool) -> None:
        self._collator, self._ignores_prompts = collator, ignores_prompts

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not isinstance(samples[0], Mapping) or "segment_ids" not in samples[0]:
            return self._collator([_as_row(sample) for sample in samples])
        if not self._ignores_prompts and "completion_mask" in samples[0]:
            samples = [_selected([*row.keys() - {"completion_mask"}], row) for row in samples]
        # It makes labels of masks, and takes the labels from a last step's filler.
        packed, rows = Packed()(samples), []
        for number, sample in enumerate(samples):
            length = np.count_nonzero(sample["segment_ids"])
            starts = np.flatnonzero(packed["position_ids"][number, :length] == 0)
            row = {name: packed[name][number, :length].tolist() for name in ("input_ids", "labels")}
            rows.append(row | {"seq_lengths": np.diff(starts, append=length).tolist()})
        return self._collator(rows)


class SFTTrainer(_OnPipes, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, whose data sets may be pipes of raw, tokenized or packed rows.

    | Rows | What becomes of them |
    |---|---|
    | `messages`, `text`, or `prompt` and `completion` | TRL's template, end token and labels |
    | `input_ids`, or an array of ids | TRL's labels. `formatting_func` is refused |
    | From `pack` | They aren't packed again, and their documents don't attend to each other |

    `max_length`, `assistant_only_loss`, `completion_only_loss` and `formatting_func` work as in
    TRL. `packing=True` adds `pack` to the pipe, which must not be batched. The strategies `"bfd"`
    and `"bfd_split"` give the documents that TRL gives, in other rows.

    Examples:
        >>> from trl import SFTConfig
        >>> from feedline.trl import SFTTrainer
        >>> chats = datasets.JSONLines("chats/*.jsonl")  # doctest: +SKIP
        >>> config = SFTConfig("out", packing=True, dataloader_num_workers=4)  # doctest: +SKIP
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> SFTTrainer(model, config, train_dataset=chats).train()  # doctest: +SKIP

    Notes:
        The masks of packed rows become labels as in `batchify.Packed`. Packed rows that are longer
        than `max_length` are refused: set `max_length=None`.
    """

    def _prepared_pipe(self, rows: _PipeAsDataset, processor: Any, args: Any, *rest: Any) -> Pipe:
        packing, formatting_func, name = rest
        first, length = next(iter(rows)), args.max_length
        unpacked = False, formatting_func, name
        if formatting_func and "input_ids" in first:
            raise ArgumentError("SFTTrainer: formatting_func can't format tokens. Leave it out.")
        if "segment_ids" in first or "seq_lengths" in first:
            if length is not None and len(first["input_ids"]) > length:
                raise ArgumentError(
                    f"SFTTrainer: packed rows of {len(first['input_ids'])} tokens can't be cut to "
                    f"max_length={length}. Set max_length=None, or pack shorter rows."
                )
            if "segment_ids" in first:
                return (rows.shuffle(args.seed) if args.shuffle_dataset else rows).pipe
        if not packing or "seq_lengths" in first:
            rows = self._prepared_by_trl(rows, processor, _own_options(args), *unpacked)
            return self._used_columns(rows, args, ("input_ids", "labels", "seq_lengths"))
        strategy = args.packing_strategy
        if length is None or rows.is_batched or strategy not in ("bfd", "bfd_split", "wrapped"):
            raise ArgumentError(
                "SFTTrainer: packing needs a max_length, a pipe that isn't batched, and the "
                "packing_strategy 'bfd', 'bfd_split' or 'wrapped'. Change that, or leave it out."
            )
        # Only "bfd" drops the end of a long row.
        options = _own_options(
            args, max_length=length if strategy == "bfd" else None, truncation_mode="keep_start"
        )
        rows = self._prepared_by_trl(rows, processor, options, *unpacked)
        pipe: Pipe = rows.select_columns(("input_ids", "labels")).pipe
        if strategy == "wrapped":  # whose documents attend to each other in TRL
            return pipe.pack(length).map(_without_padding)
        return pipe.pack(length, split=False)

    def _reject_skip_prepare_without_labels(self, data: Mapping[str, Any], collator: Any) -> None:
        if self._skip_prepare_dataset:
            data = {name: self._as_dataset(each) for name, each in data.items()}
        super()._reject_skip_prepare_without_labels(data, collator)

    def _pipe_collator(self) -> Any:
        if type(self.data_collator) is not DataCollatorForLanguageModeling:
            return super()._pipe_collator()
        return _WithLengths(self.data_collator, self.args.completion_only_loss is not False)


class DPOTrainer(_OnPipes, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's `DPOTrainer`, whose data sets may be pipes of raw or tokenized pairs.

    TRL tokenizes rows with `chosen` and `rejected`. Rows with `prompt_ids`, `chosen_ids` and
    `rejected_ids` go straight to its collator. The pipe must not be batched.

    Examples:
        >>> from trl import DPOConfig
        >>> from feedline.trl import DPOTrainer
        >>> pairs = fl.source([{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}] * 64)
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> DPOTrainer(model, DPOConfig("out"), train_dataset=pairs).train()  # doctest: +SKIP

    Notes:
        With a pipe, `precompute_ref_log_probs=True` is refused. Leave it out, or use a
        `datasets.Dataset`.
    """

    # The chosen rows, and then the rejected ones.
    _parts_of_batch = 2

    def _prepared_pipe(self, rows: _PipeAsDataset, processor: Any, args: Any, *rest: Any) -> Pipe:
        if args.precompute_ref_log_probs:
            raise ArgumentError(
                "DPOTrainer: precompute_ref_log_probs=True can't add columns to a pipe. Leave it "
                "out, or train on a datasets.Dataset."
            )
        if rows.is_batched:
            raise ArgumentError(
                "DPOTrainer needs batches of one size on all ranks. Leave out the pipe's batching, "
                "and set per_device_train_batch_size."
            )
        tokens = "prompt_ids", "chosen_ids", "rejected_ids"
        if not next(iter(rows)).keys() >= set(tokens):
            rows = self._prepared_by_trl(rows, processor, _own_options(args), *rest)
        return self._used_columns(rows, args, (*tokens, "ref_chosen_logps", "ref_rejected_logps"))

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        rows = self._real_rows
        if rows is None:
            return super().prediction_step(*arguments, **options)

        # TRL gathers each pair's rewards, and in the last step the ranks' batches differ in size.
        def gather(tensor: Any) -> Any:
            return rows.gather_tensor(tensor) if tensor.ndim else utils.gather(tensor)

        with mock.patch.object(self.accelerator, "gather", gather):
            return super().prediction_step(*arguments, **options)
