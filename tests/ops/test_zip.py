"""`zip` pairs the elements that belong together, or says why it can't."""

import gzip
import itertools

import pytest
from support import through_json

import feedline as fl
from feedline.datasets import JSONLines, TextLines


def stream(count):
    return fl.source(lambda: range(count))


def read(n):
    if n % 10 == 1:
        raise ValueError("damaged")
    return n


def skipping(pipe, **options):
    return fl.Loader(pipe, **{"workers": 0, "on_error": "skip", **options})


def test_unequal_lengths_are_refused():
    with pytest.raises(fl.ArgumentError, match=r"3 and 4\..*\.take\(n\)"):
        fl.source(range(3)).zip(stream(9), fl.source(range(4)))


def test_lengths_that_differ_only_on_several_ranks_are_refused():
    numbers = fl.source(range(4))
    with pytest.raises(fl.ArgumentError, match="2 and 4"):
        list(fl.Loader(numbers.sharding_filter().zip(numbers), workers=0, rank=0, world_size=2))


@pytest.mark.parametrize("finite", [fl.source(range(3)), stream(3)])
@pytest.mark.parametrize("endless", [fl.source([0, 1, 2, 3]), fl.source(itertools.count)])
def test_an_endless_input_goes_with_a_finite_one(finite, endless):
    pairs = [(0, 0), (1, 1), (2, 2)]
    assert list(finite.zip(endless.repeat())) == list(endless.repeat().zip(finite)) == pairs


@pytest.mark.parametrize(("counts", "short"), [((2, 3), 1), ((3, 2), 2), ((2, 2, 3), 1)])
def test_a_stream_that_ends_first_raises_there(counts, short):
    tuples = iter(fl.Pipe.zip(*map(stream, counts)))
    assert [next(tuples)[0], next(tuples)[0]] == [0, 1]
    with pytest.raises(fl.DataError, match=rf"input {short} ended after 2 tuples.*\.take\(n\)"):
        next(tuples)


WAYS = {
    "directly": lambda pipe: pipe,
    "filter": lambda pipe: pipe.filter(lambda _: True).map(int),
    "take and skip": lambda pipe: pipe.skip(5).take(60).map(int),
    "repeat and concat": lambda pipe: pipe.repeat(2).concat(pipe),
    "shuffle": lambda pipe: pipe.shuffle(7, seed=1),
    "mux": lambda pipe: pipe.mux(pipe),
    "zip": lambda pipe: pipe.zip(stream(80)).map(max),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_sample_drops_its_tuple_also_after_a_resume(way):
    whole = list(WAYS[way](stream(80)))
    loader = skipping(WAYS[way](stream(80).map(read)).zip(WAYS[way](stream(80))))
    steps = [(pair, through_json(loader), len(loader.errors)) for pair in loader]
    pairs, errors = [pair for pair, _, _ in steps], [bad.index for bad in loader.errors]
    assert pairs == [(n, n) for n in whole if n % 10 != 1]
    assert set(errors) == {n for n in whole if n % 10 == 1}
    for done in (33, len(steps) - 2):
        loader.load_state_dict(steps[done][1])
        assert list(loader) == pairs[done + 1 :]
        assert [bad.index for bad in loader.errors] == errors[steps[done][2] :]


@pytest.mark.slow
def test_ranks_with_workers_drop_the_same_tuples(service):
    pipe = stream(40).zip(stream(40).map(read).take(40).map(int)).batch(2)
    for rank in range(2):
        with skipping(pipe, workers=None, address=service, rank=rank, world_size=2) as loader:
            good = [(n, n) for n in range(40) if n % 10 != 1]
            assert list(loader) == [good[n : n + 2] for n in range(2 * rank, 36, 4)]
            assert [bad.index for bad in loader.errors] == [1, 11, 21, 31]


def test_a_line_that_doesnt_parse_drops_its_tuple(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"0\n{\n2\n"))
    pipe = JSONLines(tmp_path / "a.gz", scan=False).zip(stream(3))
    assert list(skipping(pipe)) == [(0, 0), (2, 2)]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("numbers", [fl.source(range(8)), stream(8)], ids=["indexed", "streamed"])
@pytest.mark.parametrize(
    "way", [lambda pipe: pipe.batch(4), lambda pipe: pipe.flat_map(lambda n: [n, n])]
)
def test_a_gap_that_would_shift_one_input_raises(way, numbers, on_error):
    checked = way(numbers.map(read))
    with pytest.raises(fl.SampleError, match=r"(?s)sample 1.*zip before"):
        list(skipping(checked.zip(way(numbers)), on_error=on_error))
    left, right = checked.fork(2)
    assert {a == b for a, b in skipping(left.zip(right), on_error=on_error)} == {True}
    assert list(skipping(checked.zip(numbers.repeat()), on_error=on_error))


def lines(folder, name, text, form, **options):
    path = folder / (f"{name}.gz" if form == "gzip" else name)
    path.write_bytes(gzip.compress(text) if form == "gzip" else text)
    return TextLines(path, scan=form != "unscanned", **options)


@pytest.mark.parametrize("form", ["plain", "gzip", "unscanned"])
def test_dropped_blank_lines_are_refused(tmp_path, form):
    english, german = b"one\n\nthree\nfour\n", b"eins\nzwei\n \nvier\n"
    for on_error in ("raise", "skip"):
        with pytest.raises(fl.FeedlineError, match=r"line 2\).*keep_blank=True"):
            pipe = lines(tmp_path, "en", english, form).zip(lines(tmp_path, "de", german, form))
            list(skipping(pipe.batch(9), on_error=on_error))
    kept = lines(tmp_path, "en", english, form, keep_blank=True)
    assert list(kept.zip(stream(4))) == [("one", 0), ("", 1), ("three", 2), ("four", 3)]


@pytest.mark.parametrize("form", ["plain", "gzip", "unscanned"])
def test_blank_lines_that_shift_nothing_are_fine(tmp_path, form):
    assert list(lines(tmp_path, "a", b"a\nb\n\n", form).zip(stream(2))) == [("a", 0), ("b", 1)]
    left, right = lines(tmp_path, "b", b"a\n\nb\n", form).fork(2)
    assert list(left.zip(right.map(str.upper))) == [("a", "A"), ("b", "B")]


@pytest.mark.parametrize("scan", [True, False])
def test_a_blank_line_between_files_is_refused(tmp_path, scan):
    (tmp_path / "0").write_text("a\n\n")
    (tmp_path / "1").write_text("c\n")
    with pytest.raises(fl.FeedlineError, match="keep_blank=True"):
        list(TextLines(tmp_path / "*", scan=scan).zip(stream(2)))
