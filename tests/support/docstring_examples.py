"""Runs the examples in the docstrings of the named modules, each in a new folder below this one.

They need a process of their own, because some register an operation or a name for good.
"""

import contextlib
import doctest
import sys
from importlib import import_module
from pathlib import Path

# docs/README.md tells readers of these imports.
IMPORTS = """
import numpy as np
import feedline as fl
from feedline import audio, batchify, datasets, text, transforms, video, vision
"""


def main():
    imported = {}
    exec(IMPORTS, imported)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    for name in sys.argv[1:]:
        found = doctest.DocTestFinder().find(import_module(name), globs=imported)
        docstrings = [docstring for docstring in found if docstring.examples]
        assert docstrings, f"doctest doesn't find the examples of {name}"
        for docstring in docstrings:
            Path(docstring.name).mkdir()
            with contextlib.chdir(docstring.name):
                runner.run(docstring)
    sys.exit(runner.failures > 0)


if __name__ == "__main__":
    main()
