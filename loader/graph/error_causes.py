"""Telling errors that lie in the data from those that lie in a machine or its connections."""

import traceback

from feedline.errors import UnreachableError
from feedline.protocol.errors import chain_of

# These report damaged data as an OSError that has no error number.
_DECODERS = {"PIL", "bz2", "gzip", "_compression", "compression"}
# So does Arrow, but for its own connections too, which this module doesn't use.
_ARROW_READER = "feedline.datasets.arrow_rows"
# Most libraries have classes of their own for these.
_NAMES_OF_HOST_ERRORS = ("timeout", "outofmemory")


def described(error: BaseException) -> str:
    """Its type and text. Python's own MemoryError has no text."""
    blank = "the process ran out of memory. Allow it more, or use smaller samples and buffers."
    return f"{type(error).__name__}: {str(error) or blank * isinstance(error, MemoryError)}"


def may_differ_by_host(error: BaseException) -> bool:
    """Whether another host could succeed, judged by the error and those that led to it."""
    return any(map(_lies_in_host, chain_of(error)))


def _lies_in_host(error: BaseException) -> bool:
    if isinstance(error, OSError):
        if error.errno is not None or isinstance(error, TimeoutError | ConnectionError):
            return True
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = ["", *(frame.f_globals.get("__name__", "") for frame in frames)]
        return modules[-1].partition(".")[0] not in _DECODERS and _ARROW_READER not in modules
    names = " ".join(kind.__name__.lower() for kind in type(error).__mro__)
    is_named_so = any(name in names for name in _NAMES_OF_HOST_ERRORS)
    return is_named_so or isinstance(error, ImportError | MemoryError | UnreachableError)
