"""Feedline: a data loader whose batches never change with the worker count, a crash or a resume.

The public interface is the names in `__init__.pyi`, and the `__all__` of the modules among them
and of `feedline.accelerate`, `.decoding`, `.ray`, `.torch` and `.transformers`.
"""

from feedline import lazy

__getattr__, __dir__, __all__ = lazy.exports(__name__, unlisted=["decoding", "errors"])
