"""`Packed` with `eos`, `pad_to` and `concat`, and on lists from `pack_samples`."""

import numpy as np
import pytest
from rank_steps import ranks_of

import feedline as fl
from feedline.batchify import Packed
from feedline.errors import BatchError

X = -100


def sample(*tokens, images=0):
    pixels = {"pixel_values": np.full((images, 2), tokens[0], np.float32)} if images else {}
    return {"input_ids": list(tokens), **pixels}


def test_eos_finds_the_documents_in_windows():
    batch = Packed(eos=9)([np.array([1, 9, 2, 3], np.uint16), np.array([4, 9, 9, 5], np.uint16)])
    assert batch["labels"].tolist() == [[X, 9, X, 3], [X, 9, X, X]]
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1], [0, 1, 0, 0]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 6, 7, 8]


def test_windows_of_unequal_lengths_need_pad_to_and_padding_is_no_eos():
    with pytest.raises(BatchError, match="Pass pad_to"):
        Packed(eos=0)([[1, 0, 2, 3], [4]])
    batch = Packed(eos=0, pad_to=4)([[1, 0, 2, 3], [4]])
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 5, 8]


def test_pad_to_lengthens_the_padding_of_packed_rows():
    (batch,) = (
        fl.source([[1, 2], [3, 4, 5]]).pack(3, split=False).batch(2).collate(Packed(pad_to=4))
    )
    assert batch["labels"].tolist() == [[X, 2, X, X], [X, 4, 5, X]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 7, 8]


def test_lists_are_rows_with_pad_to_and_else_one_row():
    lists = [[sample(1, 2), sample(3, 4, images=2)], [sample(5, 6, 7, images=1)]]
    batch = Packed(pad_to=5, concat=["pixel_values"])(lists)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 0], [5, 6, 7, 0, 0]]
    assert batch["labels"].tolist() == [[X, 2, X, 4, X], [X, 6, 7, X, X]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 5, 8, 10]
    assert batch["pixel_values"].tolist() == [[3, 3], [3, 3], [5, 5]]
    assert batch["pixel_values"].dtype == np.float32
    assert Packed(concat=["pixel_values"])(lists)["labels"].tolist() == [[X, 2, X, 4, X, 6, 7]]


@pytest.mark.parametrize("none", [None, [], np.empty((0, 3))])
def test_a_field_that_no_sample_has_is_left_out(none):
    packed, without = Packed(concat=["grid"]), sample(1) | {"grid": none}
    assert "grid" not in packed([without, sample(2)])
    grid = packed([without, sample(2) | {"grid": [[1, 4, 4]]}])["grid"]
    assert (grid.tolist(), grid.dtype) == ([[1, 4, 4]], np.int64)


@pytest.mark.parametrize("mask", ["assistant_masks", "completion_mask"])
def test_masks_become_labels(mask):
    lists = [[sample(1, 2, 3) | {mask: [0, 0, 1]}, sample(4, 5) | {mask: [1, 1]}]]
    assert Packed(pad_to=6)(lists)["labels"].tolist() == [[X, X, 3, X, 5, X]]


@pytest.mark.parametrize("pad_to", [None, 4])
def test_filler_lists_have_no_labels_and_keep_their_images(pad_to):
    lists = fl.source([sample(n, n, images=1) for n in range(1, 7)]).pack_samples(lambda _: 2, 4)
    pipe = lists.batch(2, last="pad").collate(Packed(pad_to=pad_to, concat=["pixel_values"]))
    batches = [batch for loader in ranks_of(pipe, 2) for batch in loader]
    assert [len(batch["pixel_values"]) for batch in batches] == [4, 4]
    assert [n for batch in batches for n in batch["labels"].flat if n != X] == [1, 2, 3, 4, 5, 6]


def test_errors_name_the_list_and_the_remedy():
    with pytest.raises(BatchError, match="over pad_to=2") as error:
        Packed(pad_to=2)([[sample(1), sample(2)], [sample(3), sample(4, 5)]])
    assert error.value.row == 1
    with pytest.raises(BatchError, match="name it in concat"):
        Packed()([sample(1, images=1)])
    with pytest.raises(BatchError, match="first axis"):
        Packed(concat=["a"])([sample(1) | {"a": [[1]]}, sample(1) | {"a": [[1, 2]]}])


@pytest.mark.parametrize(
    "options", [{"eos": "9"}, {"pad_to": 0}, {"concat": [1]}, {"concat": ["labels"]}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(fl.ArgumentError, match="Packed"):
        Packed(**options)
