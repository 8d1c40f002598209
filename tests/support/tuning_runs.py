"""Run under torchrun on two ranks, with FOLDER and `trainer` or `trl`: evaluation and epochs."""

import itertools
import math
import sys
from unittest import mock

import pytest
import torch
import transformers
from accelerate import utils

import feedline as fl
from feedline import batchify
from feedline.transformers import Trainer

FOLDER = sys.argv[1]
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}


def llama(vocabulary=50, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, **sizes)
    config.initializer_range = 1.0  # so that the rows' losses differ
    return transformers.LlamaForCausalLM(config)


def examples(count):
    """Of many lengths. Each begins with its number."""
    rows = [list(range(n, n + 2 + n * 5 % 9)) for n in range(1, count + 1)]
    return [{"input_ids": row, "labels": row} for row in rows]


def length(row):
    return len(row["input_ids"])


def padded(rows):
    def field(name, fill):
        tensors = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, fill)

    return {"input_ids": field("input_ids", 0), "labels": field("labels", -100)}


def trainer(train=None, collator=None, loader=None, **options):
    options = QUIET | {"per_device_train_batch_size": 2} | options
    arguments = transformers.TrainingArguments(FOLDER, **options)
    return Trainer(llama(), arguments, collator, train, **loader or {})


def loss_by_token(rows):
    return llama()(**padded(rows)).loss.item()


def the_loss_is_exact_by_token():
    pipe, expected = fl.source(examples(13)), pytest.approx(loss_by_token(examples(13)), rel=1e-5)
    for size in 1, 2, 3, 16:
        for is_averaged in True, False:
            options = {"average_tokens_across_devices": is_averaged}
            made = trainer(None, padded, per_device_eval_batch_size=size, **options)
            assert made.evaluate(pipe)["eval_loss"] == expected, (size, is_averaged)
        made = trainer(per_device_eval_batch_size=size)
        assert made.evaluate(pipe.pack(16, split=False))["eval_loss"] == expected, size
    made = trainer(None, padded)
    for batched in pipe.batch_by_size(length, 24), pipe.batch(3), pipe.batch(3).collate(padded):
        assert made.evaluate(batched, metric_key_prefix="x")["x_loss"] == expected, batched
        firsts = made.predict(batched).label_ids[:, 0].tolist()
        assert sorted(firsts) == list(range(1, 14)), (batched, firsts)
    flat = pipe.batch_by_size(length, 24, padded=False).collate(batchify.Packed())
    assert made.evaluate(flat)["eval_loss"] == expected


def every_row_of_a_collator_is_predicted():
    pipe = fl.source(examples(7))
    made = trainer(None, lambda rows: padded(rows * 3), per_device_eval_batch_size=2)
    assert sorted(made.predict(pipe).label_ids[:, 0].tolist()) == sorted([*range(1, 8)] * 3)


def a_subclass_may_have_its_own_step():
    class Own(Trainer):
        def prediction_step(self, model, inputs, *_, **__):
            return 2 * model(**inputs).loss.detach(), None, None

    made = Own(llama(), trainer(per_device_eval_batch_size=2).args, padded)
    expected = pytest.approx(2 * loss_by_token(examples(7)), rel=1e-5)
    assert made.evaluate(fl.source(examples(7)))["eval_loss"] == expected


def not_the_third(row):
    assert row["input_ids"][0] != 3, "a bad row"
    return row


def bad_rows_are_skipped_on_request():
    pipe = fl.source(examples(8)).map(not_the_third)
    expected = loss_by_token([row for row in examples(8) if row["input_ids"][0] != 3])
    for policy in "skip", "replace":
        made = trainer(pipe, padded, {"on_error": policy}, per_device_eval_batch_size=2)
        assert made.evaluate(pipe)["eval_loss"] == pytest.approx(expected, rel=1e-5), policy
        assert made.train().global_step == 6
    # On all ranks, since the others would wait for one that raises.
    bad = fl.source(examples(3)[2:] * 8).map(not_the_third)
    for options in {}, {"on_error": "skip", "max_errors": 1}:
        with pytest.raises(fl.FeedlineError, match="a bad row"):
            trainer(bad, padded, options).train()


def trained(made, checkpoint=None):
    """The first tokens of the documents in each update, of all ranks."""
    seen, step = {}, made.training_step

    def training_step(model, inputs, *rest):
        labels = inputs["labels"]
        if "position_ids" in inputs:  # where filler has no labels
            firsts = labels[(inputs["position_ids"] == 1) & (labels > 0)] - 1
        else:
            firsts = labels[:, 0]
        seen.setdefault(made.state.global_step, []).extend(utils.gather_object(firsts.tolist()))
        return step(model, inputs, *rest)

    made.training_step = training_step
    made.train(checkpoint)
    return seen


def counted_epochs():
    return mock.patch.object(fl.Loader, "skip", autospec=True, side_effect=fl.Loader.skip)


def epochs_without_a_length_are_whole():
    pipe = fl.source(examples(36)).pack(17, split=False, buffer_size=2)
    options = {"per_device_train_batch_size": 1, "num_train_epochs": 4}
    made = trainer(pipe, **options | {"save_strategy": "steps", "save_steps": 1})
    seen = trained(made)
    documents = [n for update in seen.values() for n in update]
    epochs = [documents[start : start + 36] for start in range(0, len(documents), 36)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(1, 37))] * 4
    assert made.state.global_step == made.state.max_steps
    totals = itertools.accumulate(map(len, seen.values()))
    ends = [0, *(step for step, total in enumerate(totals, 1) if not total % 36)]
    assert len({end - start for start, end in itertools.pairwise(ends)}) > 1, ends
    assert (made.state.epoch, made.args.max_steps) == (4, -1)
    made.accelerator.wait_for_everyone()
    for stop in 13, ends[1], len(seen):
        with counted_epochs() as counted:
            rest = trained(trainer(pipe, **options), f"{FOLDER}/checkpoint-{stop}")
        assert rest == {step: rows for step, rows in seen.items() if step >= stop}, stop
        assert not counted.call_count, stop
    for changes, count in ({"num_train_epochs": 5}, 1), ({"gradient_accumulation_steps": 2}, 4):
        with counted_epochs() as counted:
            trainer(pipe, **options | changes).train(f"{FOLDER}/checkpoint-{len(seen)}")
        assert counted.call_count == count, changes

    filtered = fl.source(examples(20)).filter(bool)
    made = trainer(filtered, padded, num_train_epochs=1.5)
    assert made.train().global_step == math.ceil(1.5 * 5)
    made = trainer(filtered, padded, num_train_epochs=2, gradient_accumulation_steps=2)
    assert sorted(n for rows in trained(made).values() for n in rows) == sorted([*range(1, 21)] * 2)
    with pytest.raises(fl.ArgumentError, match="never ends"):
        trainer(filtered.repeat(), padded).train()


def batched_pipes_are_shuffled_and_not_batched_again():
    pipe = fl.source(examples(24))
    for batched in pipe.batch(3), pipe.batch(3).collate(padded), pipe.batch_by_size(length, 24):
        updates = list(trained(trainer(batched, padded, num_train_epochs=2)).values())
        assert {n for update in updates for n in update} == set(range(1, 25))
        assert len({frozenset(update) for update in updates}) > len(updates) / 2
        assert len(updates) == 8 or "batch_by_size" in repr(batched)
    with pytest.raises(fl.ArgumentError, match="split_batches"):
        trainer(pipe.batch(2), padded, accelerator_config={"split_batches": True}).train()


def trl_evaluates_exactly():
    import tokenizers
    import trl

    from feedline.trl import DPOTrainer, SFTTrainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    options = QUIET | {"bf16": False, "num_train_epochs": 1, "per_device_train_batch_size": 2}
    pipe, expected = fl.source(examples(13)), pytest.approx(loss_by_token(examples(13)), rel=1e-5)
    for size, packing in (2, False), (3, False), (2, True):
        config = trl.SFTConfig(
            FOLDER, max_length=16, packing=packing, per_device_eval_batch_size=size, **options
        )
        made = SFTTrainer(llama(), config, None, pipe, pipe, tokenizer)
        assert made.evaluate()["eval_loss"] == expected, (size, packing)
    assert made.train().global_step

    pairs = [{"prompt_ids": [n], "chosen_ids": [n, 1], "rejected_ids": [2]} for n in range(1, 8)]
    losses = []
    for size in 1, 2, 3:
        config = trl.DPOConfig(FOLDER, per_device_eval_batch_size=size, **options)
        made = DPOTrainer(llama(), llama(seed=1), config, None, fl.source(pairs), None, tokenizer)
        losses.append(made.evaluate(fl.source(pairs))["eval_loss"])
    alone = [made.evaluate(fl.source([pair]))["eval_loss"] for pair in pairs]
    assert losses == pytest.approx([sum(alone) / 7] * 3, rel=1e-5)
    assert made.train().global_step == 2

    # Each pair has a chosen and a rejected row, also in a short batch and beside a bad pair.
    made = DPOTrainer(
        llama(), llama(seed=1), config, None, fl.source(pairs), None, tokenizer, on_error="replace"
    )
    bad = fl.source([*pairs[:2], None, *pairs[2:]]).map(dict)
    for pipe in fl.source(pairs), bad:
        found = sorted(made.predict(pipe).label_ids[:, :2].tolist())
        assert found == sorted([n, second] for n in range(1, 8) for second in (n, 2)), found


if __name__ == "__main__":
    # On several CPU ranks, Transformers 4.57 loads its optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(
        1, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
    )
    the_loss_is_exact_by_token()
    every_row_of_a_collator_is_predicted()
    a_subclass_may_have_its_own_step()
    bad_rows_are_skipped_on_request()
    epochs_without_a_length_are_whole()
    batched_pipes_are_shuffled_and_not_batched_again()
    if sys.argv[2] == "trl":
        trl_evaluates_exactly()
