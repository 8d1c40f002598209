"""The sample type of supervised data sets."""

from typing import Any, NamedTuple


class Example(NamedTuple):
    """A sample and its label, or a batch of samples and their labels."""

    data: Any
    target: Any
