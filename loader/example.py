"""The sample type of supervised data sets."""

from typing import Any, NamedTuple


class Example(NamedTuple):
    """A sample and its label, or a batch of samples and their labels.

    Examples:
        >>> examples = fl.source([fl.Example(0.5, 1), fl.Example(1.5, 0)])
        >>> examples.batch(2).collate()[0].target
        array([1, 0])
    """

    data: Any
    target: Any
