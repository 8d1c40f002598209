"""Sources that read well-known data sets and file formats."""

from feedline import lazy

__getattr__, __dir__, __all__ = lazy.exports(__name__)
