"""Benchmarks for a machine with a GPU and many cores: `python -m benchmarks.gpu --help`.

Such machines are dear, so everything runs in one process and each result is printed at once.
"""
