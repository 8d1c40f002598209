"""Feedline beside other loaders, on the same jobs and cores: `python -m benchmarks --help`."""

import warnings

# The text benchmarks make one pass over their files, so the files' order doesn't matter.
warnings.filterwarnings("ignore", message="shuffle comes after")
