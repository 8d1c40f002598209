"""Gathering an evaluation's results from all ranks, with each row once and no filler."""

from typing import Any

import torch
from accelerate import utils

from feedline.accelerate import Prepared
from feedline.client.control import control_of
from feedline.client.loader import Loader


class RealRows:
    """In place of `gather_for_metrics`, which needs filler rows, so that a batch's loss has them.

    Here the last batches are short instead. A rank gets a filler only if it would get nothing.
    """

    def __init__(self, accelerator: Any, prepared: Prepared, gathers_objects: bool) -> None:
        self._accelerator, self._prepared = accelerator, prepared
        self._gathers_objects = gathers_objects
        # Then a loss is repeated for all ranks' rows.
        self._is_split = accelerator.split_batches
        self._count = 0
        loader: object = prepared.loader
        assert isinstance(loader, Loader)
        control_of(loader).set_short_step("spread")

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
