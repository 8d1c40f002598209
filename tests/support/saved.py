"""Writes saved folders in this process, with files of a chosen number of rows."""

import os

import numpy as np

import feedline as fl
from feedline.datasets.saved.manifest import Manifest, common_structure, write_manifest
from feedline.datasets.saved.writer import FileWriter
from feedline.graph.graph import Graph
from feedline.graph.rows import Rows


def write_folder(folder, files, codes):
    """Each of `files` is a list of `Rows`."""
    os.makedirs(folder, exist_ok=True)
    entries = []
    for number, runs in enumerate(files):
        writer = FileWriter()
        for rows in runs:
            writer.add(rows, codes)
        entries.append(writer.finish(f"{folder}/{number:05}.arrow"))
    write_manifest(str(folder), Manifest(entries, common_structure(entries)))
    return str(folder)


def write_elements(folder, elements, rows_a_file=4, rows_a_run=2, columns=None):
    """With `columns`, the elements are given to the writer in that form."""
    index = np.arange(len(elements))
    rows = Rows(index.astype(np.uint64), index, list(elements))
    if columns is not None:
        rows = rows.with_columns(columns)
    files = [_cut(part, rows_a_run) for part in _cut(rows, rows_a_file)]
    return write_folder(folder, files, Graph(fl.source(range(len(rows)))._node).codes)


def _cut(rows, size):
    return [rows.cut(start, start + size) for start in range(0, len(rows), size)]


def assert_same(found, expected):
    """Equal, with the same types, dtypes and shapes."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.flags.writeable
    else:
        assert found == expected
