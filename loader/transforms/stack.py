"""The default collate as a transform."""

from typing import Any

from feedline import batchify
from feedline.transforms.base import BatchTransform

_stack = batchify.Stack()


class Stack(BatchTransform):
    """Stacks each field of a batch's examples on a new first axis, as `batchify.Stack` does."""

    def apply_batch(self, batch: Any) -> Any:
        return _stack(batch)
