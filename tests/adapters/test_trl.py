"""TRL's trainers on pipes, against the same trainers on data sets; and the Trainer on two ranks."""

import subprocess

import chats
import numpy as np
import pytest
from real_processes import SUPPORT, torchrun

import feedline as fl
from feedline import batchify, text

pytestmark = pytest.mark.slow

TEXTS = [{"text": "Plain text.", "id": 1}, {"text": "More of it, " * 9, "id": 2}]
SHARE_GPT = [{"conversations": [{"from": "user", "value": "Hi"}, {"from": "x", "value": "Yo"}]}]
PAIRS = [
    {"prompt": "The sky is ", "chosen": "blue.", "rejected": "green, I think."},
    {"prompt": "Too long. " * 20, "chosen": "Yes.", "rejected": "No."},
]
CHAT_PAIRS = [
    {key: chats.turns(user="Hi", assistant=key) for key in ("chosen", "rejected")} for _ in range(2)
]


@pytest.fixture(scope="module")
def tokenizer():
    return chats.smollm2_tokenizer()


@pytest.fixture
def make(tokenizer, tmp_path):
    import trl

    import feedline.trl

    def make(data, kind="SFT", own=None, is_stock=False, **options):
        options |= {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 8}
        config = chats.trl_config(getattr(trl, f"{kind}Config"), tmp_path, **options)
        models = [chats.tiny_llama(tokenizer) for _ in range(1 + (kind == "DPO"))]
        return getattr(trl if is_stock else feedline.trl, f"{kind}Trainer")(
            *models, args=config, train_dataset=data, processing_class=tokenizer, **own or {}
        )

    return make


def batches(trainer):
    return [
        {name: np.asarray(value).tolist() for name, value in batch.items()}
        for batch in trainer.get_train_dataloader()
    ]


def stock(make, rows, *arguments, **options):
    import datasets

    return batches(make(datasets.Dataset.from_list(rows), *arguments, is_stock=True, **options))


@pytest.mark.parametrize(
    ("rows", "kind", "options"),
    [
        (chats.MESSAGES, "SFT", {"assistant_only_loss": True, "max_length": 48}),
        (chats.MESSAGES, "SFT", {"max_length": 20}),
        (chats.COMPLETIONS, "SFT", {"padding_free": True, "max_length": None}),
        (chats.STRINGS, "SFT", {"completion_only_loss": False}),
        (SHARE_GPT, "SFT", {}),
        (TEXTS, "SFT", {"own": {"formatting_func": lambda row: row["text"].upper()}}),
        (TEXTS, "SFT", {"packing": True, "packing_strategy": "wrapped", "max_length": 16}),
        ([{"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}], "SFT", {"max_length": 2}),
        (PAIRS, "DPO", {"max_length": 32}),
        (CHAT_PAIRS, "DPO", {}),
    ],
)
def test_batches_are_those_of_trl(make, rows, kind, options):
    assert batches(make(fl.source(rows), kind, **options)) == stock(make, rows, kind, **options)


def test_workers_prepare_rows_of_which_trl_warns(make):
    # A worker has no Accelerator, without which TRL's logger raises.
    trainer = make(fl.source(chats.STRINGS), dataloader_num_workers=1)
    assert batches(trainer) == stock(make, chats.STRINGS)


def documents(found):
    """Each one's learned tokens, with their positions."""
    found_documents = []
    for batch in found:
        positions, labels = np.ravel(batch["position_ids"]), np.ravel(batch["labels"])
        for part in np.split(np.stack([positions, labels], 1), np.flatnonzero(positions == 0)):
            found_documents.append(part[part[:, 1] != -100].tolist())
    return sorted(filter(None, found_documents))


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_packing_keeps_the_documents_that_trl_keeps(make, strategy):
    options = {"packing_strategy": strategy, "max_length": 96, "assistant_only_loss": True}
    found = batches(make(fl.source(chats.MESSAGES), packing=True, **options))
    assert documents(found) == documents(stock(make, chats.MESSAGES, packing=True, **options))


def test_tokenized_packed_and_batched_rows_pass(make, tokenizer):
    rows = fl.source(chats.MESSAGES).map(text.Chat(tokenizer))
    expected = stock(make, chats.MESSAGES, assistant_only_loss=True)
    assert batches(make(rows)) == batches(make(rows.batch(5))) == expected
    packed = stock(make, chats.MESSAGES, assistant_only_loss=True, packing=True, max_length=256)
    skipped = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    for options in {}, {"packing": True}, {"shuffle_dataset": True}, skipped:
        assert documents(batches(make(rows.pack(256, split=False), **options))) == documents(packed)
    (batch,) = batches(make(fl.source([np.array([5, 60000], np.uint16)])))
    assert batch["input_ids"] == batch["labels"] == [[5, 60000]]


def test_a_bad_first_row_is_skipped_on_request_and_evaluation_takes_dicts(make):
    rows = fl.source([{"messages": chats.turns(user="Hi")}, *chats.MESSAGES[:2]])
    with pytest.raises(fl.FeedlineError, match="no assistant tokens"):
        batches(make(rows, assistant_only_loss=True))
    own = {"on_error": "skip", "eval_dataset": {"a": rows}}
    trainer = make(rows, own=own, assistant_only_loss=True)
    assert batches(trainer) == stock(make, chats.MESSAGES[:2], assistant_only_loss=True)
    assert trainer.evaluate()["eval_a_loss"] == trainer.evaluate({"b": rows})["eval_b_loss"]


def test_what_cannot_be_honoured_is_refused(make):
    tokens, pairs = fl.source([[1, 2, 3]] * 4), fl.source(PAIRS)
    for pipe, kind, options, message in [
        (tokens.pack(8), "SFT", {"max_length": 4}, "max_length=None"),
        (tokens.batch(2), "SFT", {"packing": True}, "isn't batched"),
        (tokens.batch(2).collate(batchify.Packed()), "SFT", {}, "collate"),
        (tokens, "SFT", {"dataset_num_proc": 2}, "dataloader_num_workers"),
        (tokens, "SFT", {"own": {"formatting_func": str}}, "formatting_func"),
        (tokens.take(0), "SFT", {}, "is empty"),
        (pairs, "DPO", {"precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
        (pairs.batch(2), "DPO", {}, "batches of one size"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            make(pipe, kind, **options)


@pytest.mark.timeout(600)
def test_losses_and_epochs_are_exact_on_two_ranks(tmp_path):
    command = [*torchrun(2), SUPPORT / "tuning_runs.py", tmp_path, "trl"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
