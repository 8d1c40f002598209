"""Functions that make one batch out of a list of samples, for `pipe.collate(fn)`."""

from feedline.batchify.base import BatchifyFunction
from feedline.batchify.group import Group
from feedline.batchify.lists import Append, AsList, Jagged
from feedline.batchify.packed import Packed
from feedline.batchify.pad import Pad
from feedline.batchify.stack import Stack

__all__ = ["Append", "AsList", "BatchifyFunction", "Group", "Jagged", "Packed", "Pad", "Stack"]
