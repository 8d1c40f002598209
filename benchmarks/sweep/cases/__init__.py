"""The cases, a module for each family. Each imports its libraries only when it is made."""

import importlib
import pkgutil
from collections.abc import Sequence

from benchmarks.sweep.case import CASES, Case


def matching(words: Sequence[str]) -> list[Case]:
    """The cases that have one of `words` in their label or module, or all if there are none."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return [case for case in CASES if not words or any(_has(case, word) for word in words)]


def _has(case: Case, word: str) -> bool:
    return word in case.label or case.make.__module__ == f"{__name__}.{word}"
