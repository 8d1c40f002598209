"""Feedline beside other loaders, on the same jobs and cores: `python -m benchmarks --help`."""
