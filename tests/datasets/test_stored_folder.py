"""A folder that was saved in version 1 of the format stays readable."""

from pathlib import Path

import pyarrow as pa
from saved_folders import assert_same
from stored_folder import ELEMENTS, ORIGINS

import feedline as fl
from feedline.datasets import Arrow

FOLDER = Path(__file__).parent.parent / "stored" / "saved-1"


def test_it_gives_all_of_its_elements_and_origins():
    loader = fl.Loader(Arrow(FOLDER).batch(10), workers=0)
    assert_same(next(iter(loader)), ELEMENTS)
    assert loader.info.origins == ORIGINS


def test_pyarrow_reads_its_files():
    tables = [pa.ipc.open_file(path).read_all() for path in sorted(FOLDER.glob("*.arrow"))]
    ids = [row for table in tables for row in table["ids"].to_pylist()]
    assert ids == [element["ids"].tolist() for element in ELEMENTS]
