"""The error for a sample with which a pipe may mean two things."""

from feedline.errors import ArgumentError


class AmbiguityError(ArgumentError):
    """The pipe is at fault and not the data, so `on_error` doesn't leave the sample out."""
