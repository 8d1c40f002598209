"""A format that is written in one file gets all that the built-in ones have.

These are the two examples of the architecture's page.
"""

import pytest
from remote_stores import serving_folder

import feedline as fl
from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import IndexedFiles
from feedline.storage import files


class Words(BlockRows):
    """Streamed: each file is a block."""

    def __init__(self, paths):
        super().__init__(files.expand("Words", paths), read_words)


def read_words(path):
    with files.reading(path) as file:
        for line in file:
            yield from line.decode().split()


class Codes(IndexedFiles, fl.Dataset):
    """Indexed: each row has four bytes."""

    def __init__(self, paths):
        found = files.all_pinned(files.expand("Codes", paths))
        super().__init__(found, [files.size_of(path) // 4 for path in found])

    def _read(self, indices):
        ranges = [(self._paths[n], 4 * row, 4 * row + 4) for n, row in self._places(indices)]
        return [data.decode().strip() for data in files.read_exactly(ranges)]


ROWS = {"a": ["a00", "a01", "a02"], "b": [], "c": [f"c{n:02}" for n in range(20)]}
ALL = [row for rows in ROWS.values() for row in rows]


@pytest.fixture
def folder(tmp_path):
    for name, rows in ROWS.items():
        (tmp_path / name).write_text("".join(f"{row}\n" for row in rows))
    return tmp_path


@pytest.mark.parametrize("source", [Words, Codes])
def test_it_reads_urls_shuffles_and_resumes(folder, source):
    with serving_folder(folder) as server:
        pipe = source(f"{server.url}/{{a,b,c}}").shuffle().batch(4)
        whole = list(fl.Loader(pipe, workers=0))
        with fl.Loader(pipe, workers=0) as first, fl.Loader(pipe, workers=0) as second:
            batches = [next(iter(first))]
            second.load_state_dict(first.state_dict())
            assert [*batches, *second] == whole
    rows = [row for batch in whole for row in batch]
    assert sorted(rows) == ALL != rows


@pytest.mark.parametrize("source", [Words, Codes])
def test_an_error_names_the_file_and_the_row(folder, source):
    pipe = source(folder / "*").map(lambda row: 1 / (row != "c05"))
    with pytest.raises(fl.SampleError, match=r"/c, row 5|row 5 of \S+/c"):
        list(fl.Loader(pipe, workers=0))


def test_an_index_counts_from_either_end(folder):
    codes = Codes(folder / "*")
    assert [codes[index] for index in range(-len(codes), len(codes))] == ALL * 2
    with pytest.raises(IndexError):
        codes[len(ALL)]


def test_reading_many_rows_doesnt_bypass_a_subclass(folder):
    class Upper(Codes):
        def __getitem__(self, index):
            return super().__getitem__(index).upper()

    assert Upper(folder / "*").__getitems__([3, 0]) == ["C00", "A00"]
