"""From text to token ids."""

from feedline.text.chat import Chat
from feedline.text.tokenize import Tokenize

__all__ = ["Chat", "Tokenize"]
