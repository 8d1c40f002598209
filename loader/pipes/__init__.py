"""`Pipe` and `Dataset`, with which users build a graph."""

from feedline import lazy

__getattr__, __dir__, __all__ = lazy.exports(__name__)
