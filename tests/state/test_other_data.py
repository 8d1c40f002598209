"""A state is refused on other data, and where its count of samples would count something else."""

import gzip
import json
import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline import datasets


def saved(pipe, steps=5):
    loader = fl.Loader(pipe, workers=0)
    assert len(list(islice(loader, steps))) == steps
    return json.loads(json.dumps(loader.state_dict()))


def resumed(pipe, state, **options):
    loader = fl.Loader(pipe, workers=0)
    loader.load_state_dict(state, **options)
    return list(loader)


def write_lines(path, words):
    path.write_text("".join(f"{word}\n" for word in words))


def write_gzip(path, words):
    path.write_bytes(gzip.compress("".join(f'"{word}"\n' for word in words).encode(), 0))


def write_parquet(path, words):
    pq.write_table(pa.table({"text": words}), path)


def write_arrow(path, words):
    table = pa.table({"text": words})
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)


def write_tokens(path, words):
    np.array(list("".join(words).encode()), np.uint16).tofile(path)


FORMATS = {
    "txt": (write_lines, datasets.TextLines),
    "text": (write_lines, lambda paths: datasets.TextLines(paths, scan=False)),
    "jsonl.gz": (write_gzip, datasets.JSONLines),
    "parquet": (write_parquet, datasets.Parquet),
    "arrow": (write_arrow, datasets.Arrow),
    "bin": (write_tokens, lambda paths: datasets.Tokens(paths, 2, dtype="uint16").map(list)),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_files_may_move_but_not_change_or_swap(tmp_path, suffix):
    write, source = FORMATS[suffix]
    (tmp_path / "here").mkdir()
    for name in "ab":
        write(tmp_path / "here" / f"{name}.{suffix}", [f"{name}{n}" for n in range(10)])

    def pipe(folder, names="ab"):
        return source([tmp_path / folder / f"{name}.{suffix}" for name in names])

    state, whole = saved(pipe("here")), list(pipe("here"))
    assert "here" not in json.dumps(state)
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert resumed(pipe("there"), state) == whole[5:]
    with pytest.raises(fl.StateError, match=f"begins with b.{suffix}, had other files"):
        resumed(pipe("there", "ba"), state)
    write(tmp_path / "there" / f"b.{suffix}", [f"longer {n}" for n in range(10)])
    with pytest.raises(fl.StateError, match=r"other files|length"):
        resumed(pipe("there"), state)


def test_images_in_another_order_are_refused_and_another_root_is_not(tmp_path):
    names = [f"{n}.jpg" for n in range(8)]
    for root in "here", "there":
        (tmp_path / root).mkdir()
        for name in names:
            (tmp_path / root / name).write_text(name)
    state = saved(datasets.ImageList(names, root=tmp_path / "here"))
    assert len(resumed(datasets.ImageList(names, root=tmp_path / "there"), state)) == 3
    with pytest.raises(fl.StateError, match="other files"):
        resumed(datasets.ImageList(names[::-1], root=tmp_path / "here"), state)


NUMBERS = fl.source(range(100))
DOCUMENTS = fl.source([[n] * 8 for n in range(400)]).shuffle()


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (NUMBERS, fl.source(range(1, 101)), "other rows"),
        (fl.source(np.eye(20)), fl.source(np.eye(20)[::-1]), "other rows"),
        (fl.source({"x": list("abcdefg")}), fl.source({"x": list("abcdegf")}), "other rows"),
        (NUMBERS.sample(90, range(100)), NUMBERS.sample(90, range(100)[::-1]), "other weights"),
        (DOCUMENTS.pack(8, eos=1), DOCUMENTS.pack(8, eos=2), "another eos"),
    ],
)
def test_other_data_in_memory_is_refused(before, after, message):
    with pytest.raises(fl.StateError, match=message) as error:
        resumed(after, saved(before))
    assert "strict" not in str(error.value)


@pytest.mark.parametrize(
    "rows",
    [
        lambda run: [f"/run{run}/{n}.jpg" for n in range(9)],
        lambda run: [f"https://host/{n}.jpg?signature={run}" for n in range(9)],
        lambda run: [(n, object(), {run}) for n in range(9)],
        lambda run: [range(9), list(range(9)), np.arange(9)][run],
    ],
)
def test_what_differs_from_run_to_run_is_no_other_data(rows):
    state = saved(fl.source(rows(0)))
    assert [len(resumed(fl.source(rows(run)), state)) for run in (1, 2)] == [4, 4]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (DOCUMENTS.pack(8), DOCUMENTS.pack(32)),
        (DOCUMENTS, DOCUMENTS.pack(4)),
        (DOCUMENTS, DOCUMENTS.flat_map(iter)),
        (DOCUMENTS.batch(2).batch(2), DOCUMENTS.batch(3).batch(2)),
        (DOCUMENTS, DOCUMENTS.filter(any)),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_count_of_other_samples_is_refused_whatever_strict_is(before, after, strict):
    with pytest.raises(fl.StateError, match=r"remix=True.*set_epoch") as error:
        resumed(after, saved(before), strict=strict)
    assert "pass strict" not in str(error.value)


def packed(blocked, split=True):
    return DOCUMENTS.filter(lambda tokens: tokens[0] not in blocked).pack(20, split=split)


def mixed(blocked):
    others = fl.source([[n] * 8 for n in range(400, 800)])
    inputs = {"a": DOCUMENTS.filter(lambda tokens: tokens[0] not in blocked), "b": others}
    return fl.mix(inputs, {"a": 1, "b": 1}, stop="all", size=len).pack(20)


def buffered(blocked):
    return DOCUMENTS.flat_map(lambda d: [d] * (d[0] not in blocked)).shuffle(40).pack(20)


def documents_in(batches):
    return [int(n) for batch in batches for row in batch for n in row["tokens"] if n]


@pytest.mark.slow
@pytest.mark.parametrize("make", [packed, lambda b: packed(b, False), mixed, buffered])
def test_blocking_documents_behind_the_state_loses_no_unseen_one(make):
    everything = set(documents_in(make(()).batch(2)))
    for steps in range(7, 40, 4):
        seen = documents_in(islice(make(()).batch(2), steps))
        blocked = set(list(dict.fromkeys(seen))[-9:-2])
        try:
            rest = documents_in(resumed(make(blocked).batch(2), saved(make(()).batch(2), steps)))
        except fl.StateError as error:
            assert make is not packed
            assert "add another filter and pass remix=True" in str(error)
        else:
            assert everything <= {*seen, *rest}


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"remix": True}])
def test_a_difference_within_a_source_of_blocks_names_that_source(tmp_path, options):
    write_parquet(tmp_path / "words.parquet", list("abcdefgh"))
    rows = datasets.Parquet(tmp_path / "words.parquet")
    state = saved(rows.shuffle(4).batch(1))
    with pytest.raises(fl.StateError, match=r"words\.parquet was shuffled with buffer_size=4, and"):
        resumed(rows.shuffle(6).batch(1), state, **options)
    with pytest.raises(fl.StateError, match=r"words\.parquet was another source, or was shuffled"):
        resumed(rows.batch(1), state, **options)


@pytest.mark.parametrize("options", [{}, {"strict": False}])
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("data", [[1], range(40), lambda: iter(range(40))])
def test_a_replaced_source_of_blocks_is_not_told_by_its_parts(tmp_path, data, is_shuffled, options):
    write_parquet(tmp_path / "words.parquet", list("abcdefgh"))
    rows = datasets.Parquet(tmp_path / "words.parquet")
    state = saved((rows.shuffle() if is_shuffled else rows).batch(1))
    with pytest.raises(fl.StateError, match="saved with another source of files, where this pipe"):
        resumed(fl.source(data).batch(1), state, **options)


def test_a_flat_map_of_the_users_that_is_gone_is_named(tmp_path):
    (tmp_path / "words.txt").write_text("ab\ncd\nef\n")
    lines = datasets.TextLines(tmp_path / "words.txt")
    with pytest.raises(fl.StateError, match=r"operation 1 was flat_map\(\)"):
        resumed(lines.batch(1), saved(lines.flat_map(list).batch(1)))
