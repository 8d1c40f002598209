"""What streamed file sources have in common: mixing their blocks, and losing one."""

import gzip
from itertools import islice

import pytest

import feedline as fl
from feedline.datasets import TextLines

FILES, LINES = 12, 40
ALL = sorted(f"{file} {line}" for file in range(FILES) for line in range(LINES))


@pytest.fixture
def lines(tmp_path):
    for file in range(FILES):
        text = "".join(f"{file} {line}\n" for line in range(LINES))
        (tmp_path / f"{file}.txt.gz").write_bytes(gzip.compress(text.encode()))
    return TextLines(tmp_path / "*.gz")


def file_of(line):
    return int(line.split()[0])


@pytest.mark.parametrize(("open_blocks", "spanned"), [(None, 4), (1, 1), (6, 6), (99, FILES)])
def test_open_blocks_says_how_many_files_are_mixed(lines, open_blocks, spanned):
    stream = list(lines.shuffle(open_blocks=open_blocks))
    assert len(set(map(file_of, stream[: spanned * LINES // 2]))) == spanned
    assert sorted(stream) == ALL


def test_open_blocks_resumes_in_workers_and_belongs_to_the_state(lines, service):
    pipe = lines.shuffle(100, open_blocks=5).batch(7)
    here = fl.Loader(pipe, workers=0)
    batches = iter(here)
    list(islice(batches, 33))
    state = here.state_dict()
    with fl.Loader(pipe, address=service) as loader:
        loader.load_state_dict(state)
        assert list(loader) == list(batches)
    with pytest.raises(fl.StateError):
        fl.Loader(lines.shuffle(100).batch(7), workers=0).load_state_dict(state)


def test_open_blocks_must_be_a_count(lines):
    with pytest.raises(ValueError, match="open_blocks"):
        lines.shuffle(open_blocks=0)
    numbers = fl.source(range(9))
    assert list(numbers.shuffle(open_blocks=8)) == list(numbers.shuffle())


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda lines: lines, "TextLines(12 blocks)"),
        (lambda lines: lines.shuffle(open_blocks=6), "TextLines(12 blocks, shuffled 6 at a time)"),
    ],
)
def test_explain_shows_one_operation(lines, make, shown, capsys):
    make(lines).batch(2).explain()
    assert capsys.readouterr().out.splitlines()[0].endswith(f"  {shown}")


def test_a_lost_file_is_skipped_alone(lines, tmp_path, service):
    (tmp_path / "3.txt.gz").unlink()
    for options in ({"workers": 0}, {"address": service}):
        with fl.Loader(lines.shuffle(50).batch(8), on_error="skip", **options) as loader:
            stream = [line for batch in loader for line in batch]
            assert sorted(stream) == [line for line in ALL if file_of(line) != 3]
            assert ["3.txt.gz" in error.message for error in loader.errors] == [True]


@pytest.mark.parametrize("options", [{}, {"on_error": "skip", "rank": 0, "world_size": 2}])
def test_a_run_that_stops_at_a_lost_file_resumes_exactly(lines, tmp_path, options):
    pipe = lines.shuffle(50).batch(8)
    expected = list(fl.Loader(pipe, workers=0, **options))
    lost = tmp_path / f"{file_of(expected[-1][0])}.txt.gz"
    aside = lost.rename(tmp_path / "aside")
    loader, stream = fl.Loader(pipe, workers=0, **options), []
    with pytest.raises(fl.SampleError, match=lost.name):
        for batch in loader:
            stream.append(batch)
    aside.rename(lost)
    resumed = fl.Loader(pipe, workers=0, **options)
    resumed.load_state_dict(loader.state_dict())
    assert stream and stream + list(resumed) == expected
