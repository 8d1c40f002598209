"""Optional libraries, imported when they are first needed."""

import importlib
from typing import Any

from feedline.errors import FeedlineError


class MissingExtraError(FeedlineError, ImportError):
    """An optional library is not installed."""


def require(module_name: str, extra: str) -> Any:
    """The module, which comes with this extra of Feedline's."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module_name}, which can't be imported ({error}). "
            f"Install it with: pip install 'feedline[{extra}]'"
        ) from error
