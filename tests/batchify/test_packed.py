"""`batchify.Packed`, and what a transformers model makes of its batches."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline import registry
from feedline.batchify import Packed

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "packed_training.py"


def listed(batch):
    return {name: np.asarray(field).tolist() for name, field in batch.items()}


def boundaries(ends, longest):
    ends = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], ends)
    return ends | {"max_length_q": longest, "max_length_k": longest, "use_cache": False}


def test_rows_have_boundaries_at_cuts_and_at_padding():
    documents = [np.array(each, np.uint16) for each in ([1, 2, 3], [4, 5, 6, 7, 8, 9, 10])]
    (batch,) = fl.source(documents).pack(4, last="pad").batch(3).collate(Packed())
    assert listed(batch) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]],
        "labels": [[-100, 2, 3, -100], [-100, 6, 7, 8], [-100, 10, -100, -100]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 1]],
        **boundaries([0, 3, 4, 8, 10, 12], 4),
    }
    kinds = [getattr(field, "dtype", type(field)) for field in batch.values()]
    assert kinds == [np.int64] * 3 + [np.int32] * 2 + [int, int, bool]


def test_labels_and_other_fields_are_kept_but_no_attention_mask():
    document = {
        "input_ids": [1, 2, 3],
        "attention_mask": [1, 1, 1],
        "labels": [1, -100, 3],
        "shift_labels": [-100, 3, -100],
        "weights": [0.5, 1, 2],
    }
    rows = list(fl.source([document]).pack(4, split=False))
    assert listed(Packed()(rows)) == {
        "input_ids": [[1, 2, 3, 0]],
        "labels": [[-100, -100, 3, -100]],
        "shift_labels": [[-100, 3, -100, -100]],
        "weights": [[0.5, 1, 2, 0]],
        "position_ids": [[0, 1, 2, 0]],
        **boundaries([0, 3, 4], 3),
    }
    assert rows[0]["labels"].tolist() == [1, -100, 3, -100]


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize(
    "fields",
    [
        {"loss_mask": [0.0, 0.0, 1.0, 1.0]},
        {"completion_mask": [0, 0, 1, 1], "labels": [1, 2, 3, 4]},
        {"assistant_masks": [False, False, True, True]},
        {"attention_mask": [0, 0, 1, 1]},
        {"shift_labels": [-100, 3, 4, -100]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_masked_tokens_get_no_labels(fields, packs):
    chats = fl.source([{"input_ids": [1, 2, 3, 4], **fields}] * 2)
    (batch,) = (chats.pack(8) if packs else chats).batch(2).collate(Packed())
    assert batch["labels"].tolist() == [[-100, -100, 3, 4] * 2]


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize(
    "collated",
    [
        lambda rows: rows.batch(1).collate(Packed()),
        lambda rows: rows.batch(2, last="pad").collate(Packed()),
        lambda rows: rows.batch(1).map(Packed()),
        lambda rows: rows.batch(2, last="pad").collate(lambda batch: Packed()(batch)),
    ],
)
def test_filler_gets_no_labels(collated, packs):
    documents = fl.source([[0, n] for n in range(1, 6)])
    pipe = collated(documents.pack(2) if packs else documents)
    loaders = [fl.Loader(pipe, workers=0, rank=rank, world_size=4) for rank in range(4)]
    labels = np.concatenate([batch["labels"].ravel() for each in loaders for batch in each])
    assert len(labels) == 16 and sorted(labels[labels != -100]) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("wrap", [list, lambda tokens: {"input_ids": tokens}])
def test_documents_that_were_not_packed_are_joined_into_one_row(wrap):
    assert listed(registry.batchify.create("Packed")(list(map(wrap, [[1, 2, 3], [], [4, 5]])))) == {
        "input_ids": [[1, 2, 3, 4, 5]],
        "labels": [[-100, 2, 3, -100, 5]],
        "position_ids": [[0, 1, 2, 0, 1]],
        **boundaries([0, 3, 5], 3),
    }


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"text": [1]}], r"'input_ids' or 'tokens'.*\['text'\]"),
        ([{"tokens": [1], "input_ids": [1]}], "either"),
        ([{"tokens": [1]}, {"tokens": [1], "labels": [1]}], "same fields"),
        ([{"tokens": [1, 2], "labels": [1]}], r"\['labels'\] has shape \(1,\) in row 0"),
        ([{"tokens": [[1, 2]]}], r"shape \(1, 2\)"),
        ([{"tokens": [0.5]}], "float64.*integers"),
        ([{"tokens": [1] * n, "segment_ids": [1] * n} for n in (2, 2, 3)], "3 tokens in row 2"),
    ],
)
def test_wrong_samples_are_refused_by_name(samples, message):
    with pytest.raises(fl.BatchError, match=message):
        Packed()(samples)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_torch_gets_tensors_and_python_integers(workers):
    import torch

    pipe = fl.source([[1] * 3000, [2] * 900]).pack(4096, split=False).batch(1).collate(Packed())
    with fl.Loader(pipe, workers=workers, output="torch") as loader:
        (batch,) = loader
    kinds = [getattr(field, "dtype", type(field)) for field in batch.values()]
    assert kinds == [torch.int64] * 3 + [torch.int32] * 2 + [int, int, bool]
    assert listed(batch) == listed(next(iter(pipe)))


@pytest.mark.slow
def test_one_row_is_what_the_collator_of_transformers_makes():
    from transformers import DataCollatorWithFlattening

    documents = [{"input_ids": [n] * n, "labels": [-100, *range(n - 1)]} for n in (3, 1, 6)]
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_tensors="np")
    (ours,) = fl.source(documents).pack(10).batch(1).collate(Packed())
    assert listed(ours) == listed(theirs(documents)) | {"use_cache": False}


@pytest.fixture(params=["sdpa", "eager"])
def example(request):
    """The example's model and a batch, with each of its documents and where that lies."""
    import torch

    names = runpy.run_path(str(EXAMPLE))
    model, chats = names["tiny_model"]().eval(), names["conversations"](40)
    model.set_attn_implementation(request.param)
    batch = next(iter(fl.Loader(names["training_pipe"](chats), workers=0, output="torch")))
    tokenized = [names["tokenize"](chat) for chat in chats]
    by_tokens = {(*each["input_ids"], names["EOS"]): each for each in tokenized}
    tokens, ends = batch["input_ids"].flatten().tolist(), batch["cu_seq_lens_q"].tolist()
    documents = []
    for place in map(slice, ends, ends[1:]):
        if any(tokens[place]):
            labels = [*by_tokens[tuple(tokens[place])]["labels"], names["EOS"]]
            documents.append((place, torch.tensor([tokens[place]]), torch.tensor([labels])))
    assert len(documents) > len(batch["input_ids"]) > 1
    with torch.no_grad():
        yield model, batch, documents


def largest_difference(model, logits, documents):
    return max(
        (logits.flatten(0, 1)[place] - model(tokens).logits[0]).abs().max().item()
        for place, tokens, _ in documents
    )


@pytest.mark.slow
def test_logits_and_loss_are_those_of_each_document_alone(example):
    model, batch, documents = example
    output = model(**batch)
    assert largest_difference(model, output.logits, documents) < 1e-5
    losses = [model(tokens, labels=labels).loss.item() for _, tokens, labels in documents]
    counts = [(labels != -100).sum().item() for _, _, labels in documents]
    assert output.loss.item() == pytest.approx(np.average(losses, weights=counts), abs=1e-5)
