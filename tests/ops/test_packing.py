"""`pack` with several fields, padding and whole documents."""

import itertools
import json
import random
from collections import UserDict

import numpy as np
import pytest
from marks import one_quick
from random_graphs import Counted, best_fit
from support import epoch_of, frozen

import feedline as fl
from feedline import batchify


def listed(rows):
    return [{name: field.tolist() for name, field in row.items()} for row in rows]


def numbered(lengths):
    """Documents whose tokens say which they are, and where in it."""
    return [np.arange(length) + 100_000 * number for number, length in enumerate(lengths)]


def pieces_of(row):
    segments = row["segment_ids"]
    return [row["tokens"][segments == n].tolist() for n in range(1, segments.max() + 1)]


def chat_lengths(count, median, sigma):
    return np.random.default_rng(0).lognormal(np.log(median), sigma, count).astype(int) + 10


def test_a_row_keeps_each_field_and_its_dtype():
    documents = [
        {"ids": np.array([1, 2, 3], np.uint16), "weights": [0.5, 1, 1], "mask": [False] * 3},
        UserDict(mask=[True] * 2, ids=np.array([4, 5], np.uint16), weights=[2.0, 2.0]),
    ]
    options = {"eos": {"ids": 9, "weights": 0.25, "mask": True}, "pad": {"ids": 7}, "last": "pad"}
    rows = list(fl.source(documents).pack(5, **options))
    assert listed(rows) == [
        {
            "ids": [1, 2, 3, 9, 4],
            "weights": [0.5, 1, 1, 0.25, 2],
            "mask": [False, False, False, True, True],
            "segment_ids": [1, 1, 1, 1, 2],
            "positions": [0, 1, 2, 3, 0],
        },
        {
            "ids": [5, 9, 7, 7, 7],
            "weights": [2, 0.25, 0, 0, 0],
            "mask": [True, True, False, False, False],
            "segment_ids": [1, 1, 0, 0, 0],
            "positions": [0, 1, 0, 0, 0],
        },
    ]
    for row in rows:
        dtypes = [row[name].dtype for name in ("ids", "weights", "mask", "positions")]
        assert dtypes == [np.uint16, float, bool, np.int32]


@pytest.mark.parametrize("split", [True, False])
def test_a_token_goes_only_where_tokens_belong(split):
    def row(document, **options):
        (only,) = listed(fl.source([document]).pack(4, split=split, **options))
        return [only[name] for name in document]

    tokens = np.array([5, 6], np.uint16)
    chat = {"input_ids": tokens, "labels": tokens, "attention_mask": [1, 1]}
    assert row(chat, eos=9, pad=7) == [[5, 6, 9, 7], [5, 6, 9, -100], [1, 1, 1, 0]]
    assert row({"ids": [5]}, eos=9, pad=7) == [[5, 9, 7, 7]]
    masked = {"input_ids": [5], "loss_mask": [1], "shift_labels": [3]}
    assert row(masked, pad=7) == [[5, 7, 7, 7], [1, 0, 0, 0], [3, -100, -100, -100]]
    with pytest.raises(fl.SampleError, match=r"\['loss_mask', .*eos=\{'input_ids': 9, 'loss"):
        row(masked, eos=9)
    with pytest.raises(fl.SampleError, match=r"\['weights'\].*pad=\{"):
        row({"input_ids": [5], "weights": [0.5]}, pad=7)


def test_an_eos_after_a_prompt_has_no_label():
    chats = [{"input_ids": [1, 2], "labels": labels} for labels in ([-100, -100], [-100, 2])]
    (row,) = fl.source(chats).pack(6, eos=9)
    assert row["labels"].tolist() == [-100, -100, -100, -100, 2, 9]


def test_the_last_row_is_kept_unless_it_is_to_be_dropped():
    documents = fl.source([[7] * 100] * 10)
    assert [np.count_nonzero(row["tokens"]) for row in documents.pack(600)] == [600, 400]
    assert len(list(documents.pack(600, last="drop"))) == 1


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(("documents", "rows"), [([], 0), ([[], []], 0), ([[1, 2], [3, 4], []], 2)])
def test_no_row_is_only_padding(documents, rows, split):
    assert len(list(fl.source(documents).pack(2, last="pad", split=split))) == rows


@pytest.mark.parametrize("last", ["drop", "pad"])
@pytest.mark.parametrize("buffer_size", [1, 7, 305, 1000])
def test_without_split_nothing_is_lost_and_only_what_is_too_long_is_cut(buffer_size, last):
    documents = numbered([*random.Random(0).choices(range(45), k=300), 32, 64, 65, 200, 1])
    rows = list(fl.source(documents).pack(32, split=False, buffer_size=buffer_size, last=last))
    expected = [each[n : n + 32].tolist() for each in documents for n in range(0, len(each), 32)]
    assert sorted(piece for row in rows for piece in pieces_of(row)) == expected
    for row in rows:
        positions = [n for piece in pieces_of(row) for n in range(len(piece))]
        assert row["positions"].tolist() == positions + [0] * (32 - len(positions))
        assert not row["tokens"][len(positions) :].any()


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_that_of_plain_python(seed):
    documents = [each.tolist() for each in numbered(random.Random(seed).choices(range(40), k=150))]
    rows = fl.source(documents).pack(30 + 8 * seed, split=False, buffer_size=20)
    assert list(map(pieces_of, rows)) == list(best_fit(documents, 30 + 8 * seed, 20))


def test_a_document_that_fits_badly_leaves_with_the_next_buffer():
    # Those of 5 fill rows exactly for ever, and nothing goes with the one of 7.
    documents = fl.source([[2] * 7]).concat(fl.source([[1] * 5]).repeat())
    rows = documents.pack(10, split=False, buffer_size=21).take(30)
    assert [row["tokens"][0] for row in rows] == [1] * 10 + [2] + [1] * 19


def test_rows_do_not_come_sorted_by_size():
    rows = fl.source(numbered(chat_lengths(900, 100, 1))).pack(256, split=False)
    counts = [row["segment_ids"].max() for row in rows]
    assert abs(np.corrcoef(counts, range(len(counts)))[0, 1]) < 0.15


def test_origins_name_the_documents_of_each_row_in_order():
    documents = numbered(random.Random(0).choices([0, 2, 3, 5, 9, 15, 40], k=300))
    pipe = fl.source(documents).shuffle().pack(16, split=False, buffer_size=30).shuffle(5).batch(2)
    loader = fl.Loader(pipe, workers=0)
    first = list(itertools.islice(((rows, loader.info) for rows in loader), 50))
    loader.load_state_dict(loader.state_dict())
    rest = [(rows, loader.info) for rows in loader]
    assert rest
    for rows, info in first + rest:
        numbers = [[piece[0] // 100_000 for piece in pieces_of(row)] for row in rows]
        assert [[origin.index for origin in row] for row in info.origins] == numbers


@pytest.mark.parametrize("case", one_quick([(400, 0.9, 2048), (1100, 0.45, 4096), (150, 0.8, 512)]))
def test_rows_of_chat_data_are_99_percent_full(case):
    *shape, length = case
    lengths = chat_lengths(5000, *shape)
    rows = fl.source(lengths).map(lambda n: np.ones(n, np.uint8)).pack(length, split=False)
    filled = [np.count_nonzero(row["segment_ids"]) for row in rows]
    assert sum(filled) == lengths.sum()
    assert np.mean(filled) > 0.99 * length


def labelled(tokens):
    return {"input_ids": tokens, "labels": -tokens}


OPTIONS = [{"split": False, "buffer_size": 12}, {"last": "pad"}]


def batches(documents, options):
    rows = fl.source(documents).shuffle().map(labelled).pack(16, eos=1, **options)
    return rows.shuffle(5).batch(3).collate(batchify.Packed())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_resumes_at_every_step_without_a_replay(options):
    reads = []
    documents = numbered(random.Random(0).choices([0, 2, 3, 5, 9, 15, 31, 70], k=200))
    pipe = batches(Counted(documents, reads), options)
    saver, loader = fl.Loader(pipe, workers=0), fl.Loader(pipe, workers=0)
    steps = [(frozen(batch), json.dumps(saver.state_dict())) for batch in saver]
    for step, (_, state) in enumerate(steps[:-1], 1):
        reads.clear()
        loader.load_state_dict(json.loads(state))
        following = map(frozen, itertools.islice(loader, 6))
        assert list(following) == [batch for batch, _ in steps[step : step + 6]]
    assert len(reads) < len(documents) / 2


@pytest.mark.parametrize("options", one_quick(OPTIONS), ids=str)
@pytest.mark.parametrize("placement", one_quick([{"workers": 2}, {"share": "packing"}]), ids=str)
def test_workers_give_the_same(options, placement):
    pipe = batches(numbered(chat_lengths(200, 4, 1.2)), options | {"pad": {"labels": -100}})
    with fl.Loader(pipe, **placement) as loader:
        assert epoch_of(loader) == epoch_of(fl.Loader(pipe, workers=0))


@pytest.mark.parametrize(
    ("saved", "now"),
    [
        ({}, {"split": False}),
        ({"last": "drop"}, {"last": "pad"}),
        ({"split": False}, {"split": False, "buffer_size": 9}),
    ],
)
def test_a_state_is_refused_if_the_rows_would_differ(saved, now):
    saver, loader = (fl.Loader(fl.source([[1]]).pack(4, **o), workers=0) for o in (saved, now))
    with pytest.raises(fl.StateError, match=list(now)[-1]):
        loader.load_state_dict(saver.state_dict())


SMALL = np.array([1], np.uint8)


@pytest.mark.parametrize(
    ("document", "options", "message"),
    [
        ({"a": [1, 2], "b": [1]}, {}, "one length.*'a': 2, 'b': 1"),
        ({}, {}, "one length"),
        ({"a": [1], "text": "hi"}, {}, "field 'text' is a str.*map"),
        ({"a": [[1]]}, {}, r"field 'a'.*shape \(1, 1\)"),
        ({"a": [1], "positions": [0]}, {}, "adds the field 'positions'"),
        ({"a": [1], "b": [1]}, {"eos": {"a": 0}}, "one value for each field"),
        ({"labels": [1]}, {"pad": {"label": -100}}, r"pad names \['label'\]"),
        ([1], {"pad": {"labels": -100}}, r"fields \['tokens'\]"),
        ({"a": SMALL}, {"pad": -100}, "'a' has dtype uint8.*pad=-100"),
        ({"mask": [True]}, {"eos": 2}, "'mask' has dtype bool.*eos=2.*dict"),
        ({"a": [1]}, {"eos": {"a": 0.5}}, "can't hold eos=0.5"),
        (SMALL, {"eos": 256}, "can't hold eos=256"),
    ],
)
def test_a_bad_document_is_named_with_the_remedy(document, options, message):
    with pytest.raises(fl.SampleError, match=f"(?s)pack.*{message}"):
        list(fl.source([document]).pack(4, **options))


def test_a_bad_document_can_be_skipped_alone():
    documents = [{"a": [1], "b": [1]}, {"a": [2], "b": []}, {"a": [3], "b": [3]}]
    loader = fl.Loader(fl.source(documents).pack(3, split=False), workers=0, on_error="skip")
    assert [row["a"].tolist() for row in loader] == [[1, 3, 0]]


@pytest.mark.parametrize("others", [[{"b": [1]}], [{"a": [1], "b": [1]}], [[1], [1]]])
def test_documents_of_a_row_need_the_same_fields(others):
    with pytest.raises(fl.FeedlineError, match=r"pack met a dict of .*same fields"):
        list(fl.source([*others, {"a": [1]}]).pack(4, last="pad"))


@pytest.mark.parametrize(
    "options",
    [{"last": "keep"}, {"split": "no"}, {"buffer_size": 0}, {"pad": None}, {"eos": {"a": "x"}}],
    ids=str,
)
def test_a_wrong_argument_is_refused_at_once(options):
    with pytest.raises(fl.ArgumentError, match=f"pack: {next(iter(options))}"):
        fl.source([[1]]).pack(4, **options)


def test_with_fixed_shards_every_document_comes_once_on_any_world_size():
    documents = numbered(random.Random(0).choices(range(1, 17), k=200))
    rows = fl.source(documents).sharding_filter(shards=2).pack(16, split=False, buffer_size=30)

    def pieces(rank, world_size):
        loader = fl.Loader(
            rows.batch(2), workers=0, rank=rank, world_size=world_size, equal_steps=False
        )
        return [pieces_of(row) for batch in loader for row in batch]

    assert sorted(alone := pieces(0, 1)) == sorted(pieces(0, 2) + pieces(1, 2))
    assert sorted(itertools.chain(*alone)) == [each.tolist() for each in documents]
