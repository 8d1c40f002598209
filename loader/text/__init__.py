"""From text to token ids."""

from feedline.text.tokenize import Tokenize

__all__ = ["Tokenize"]
