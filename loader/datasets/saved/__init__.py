"""The folder that `pipe.save` writes, as docs/reference/saved-format.md specifies it."""
