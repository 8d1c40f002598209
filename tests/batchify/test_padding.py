"""`Pad`'s `axes` and `return_mask`."""

import numpy as np
import pytest

import feedline as fl
from feedline.batchify import Pad
from feedline.errors import ArgumentError, BatchError


def test_only_the_named_axes_are_rounded():
    images = [np.ones((5, 40, 3), np.uint8), np.ones((33, 7, 3), np.uint8)]
    batch, mask = Pad(round_to=32, axes=(0, 1), return_mask=True)(images)
    assert (batch.shape, mask.dtype) == ((2, 64, 64, 3), bool)
    assert np.array_equal(mask, batch.all(axis=3))


@pytest.mark.parametrize("sample", [np.ones((50, 60, 3)), np.ones((100, 80)), [[1], [2, 3]]])
def test_rounding_samples_of_several_axes_needs_the_axes(sample):
    with pytest.raises(BatchError, match=r"round_to=32 is meant for\. Pass axes="):
        Pad(round_to=32)([sample, sample])


def test_without_rounding_every_axis_is_padded():
    assert Pad()([np.ones((2, 5)), np.ones((3, 4))]).shape == (2, 3, 5)


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_numpys_pad(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 5))
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)]
    is_padded = np.isin(range(rank), axes)
    arrays = [rng.random(np.where(is_padded, rng.integers(0, 6, rank), 3)) for _ in range(4)]
    full = np.where(is_padded, -(-np.max([a.shape for a in arrays], axis=0) // 2) * 2, 3)
    expected = np.array(
        [np.pad(a, [(0, n) for n in full - a.shape], constant_values=-1) for a in arrays]
    )
    given = (axes - rank * (seed % 2)).tolist()
    batch, lengths, mask = Pad(-1, None, 2, True, axes=given, return_mask=True)(arrays)
    assert np.array_equal(batch, expected)
    assert lengths.tolist() == list(map(len, arrays))
    assert np.array_equal(mask, (expected >= 0).any(axis=tuple(1 + np.flatnonzero(~is_padded))))


def test_a_mask_tells_padding_from_equal_values():
    assert Pad(return_mask=True)([[0, 0], [0], []])[1].tolist() == [[1, 1], [1, 0], [0, 0]]


def test_an_image_may_have_no_boxes():
    batch, mask = Pad(axes=0, round_to=3, return_mask=True)([[], [[1, 2, 3, 4]]])
    assert (batch.shape, mask.tolist()) == ((2, 3, 4), [[0, 0, 0], [1, 0, 0]])


def test_ragged_lists_are_masked_at_every_depth():
    rows = [[[1, 2], [3]], [[4], [4]]]
    batch, mask = Pad(return_mask=True)(rows)
    assert np.array_equal(mask, batch > 0)
    batch, mask = Pad(axes=1, round_to=3, return_mask=True)(rows)
    assert (batch.shape, mask.tolist()) == ((2, 2, 3), [[1, 1, 0], [1, 0, 0]])


def test_the_other_axes_must_agree():
    images = [np.ones((2, 2, 3)), np.ones((4, 2, 1)), np.ones((2, 5, 3))]
    with pytest.raises(BatchError, match=r"\(4, 2, 1\) in row 1 .* add 2 to them"):
        Pad(axes=(0, 1))(images)
    with pytest.raises(BatchError, match="without the batch's"):
        Pad(axes=3)(images)


@pytest.mark.parametrize("axes", [(), "01", 1.0, [0, None]])
def test_bad_axes_are_refused(axes):
    with pytest.raises(ArgumentError, match="axes"):
        Pad(axes=axes)


def test_a_dict_is_padded_field_by_field():
    rows = [{"a": [1, 2], "b": {"c": [[3], []]}}, {"a": [4], "b": {"c": [[5, 6]]}}]
    batch = Pad(-1)(rows)
    assert batch["a"].tolist() == [[1, 2], [4, -1]]
    assert batch["b"]["c"].tolist() == [[[3, -1], [-1, -1]], [[5, 6], [-1, -1]]]


def test_a_dict_of_columns_is_padded_field_by_field():
    (batch,) = fl.source({"a": fl.Ragged([1, 2, 4], [0, 2, 3])}).batch(2).collate(Pad())
    assert batch["a"].tolist() == [[1, 2], [4, 0]]


def test_a_tuple_is_one_array_and_other_records_are_sent_to_group():
    assert Pad()([([1, 2], [3, 4]), ([1], [3])]).shape == (2, 2, 2)
    with pytest.raises(fl.BatchError, match=r"batchify\.Group"):
        Pad()([([1, 2], [3])])
    with pytest.raises(fl.BatchError, match=r"sample\['label'\] is a single number.*Group"):
        Pad()([{"ids": [1], "label": 0}])


@pytest.mark.parametrize("number", [int, float, bool])
def test_nested_lists_are_padded_once_and_as_one_by_one(number, monkeypatch):
    rows = [[[number(n) for n in range(size)] for size in sizes] for sizes in [(2, 0, 3), (), (1,)]]
    options = {"val": 1, "return_lengths": True, "return_mask": True}
    expected = Pad(axes=(0, 1), **options)(rows)
    monkeypatch.delattr(Pad, "_pad_nd")
    assert repr(Pad(**options)(rows)) == repr(expected)
