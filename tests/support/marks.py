"""Keeping the quick tests quick."""

import pytest


def one_quick(cases):
    """Parameters of which all but the first are marked slow."""
    return [cases[0], *(pytest.param(case, marks=pytest.mark.slow) for case in cases[1:])]
