"""Run under torchrun on two ranks, with FOLDER: model parallelism, and the Trainer's evaluation."""

import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers
from framework_entry_points import of_all_ranks
from torch.distributed.device_mesh import init_device_mesh

import feedline as fl
from feedline import batchify
from feedline.accelerate import prepare
from feedline.torch import DataLoader
from feedline.transformers import Trainer

FOLDER = Path(sys.argv[1])
BATCHES = [[0, 1], [2, 3], [4, 5], [6]]


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.randint(10**9, ())


def of_pipe(**options):
    return fl.Loader(fl.source(range(7)).batch(2).collate(), workers=0, output="torch", **options)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    config.initializer_range = 1.0  # so that the rows' losses differ
    return transformers.LlamaForCausalLM(config)


def trainer(model, train=None, collator=None, **options):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    arguments = transformers.TrainingArguments(
        str(FOLDER), max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True, **sizes | options
    )
    return Trainer(model, arguments, data_collator=collator, train_dataset=train)


def examples(count):
    return [{"input_ids": [n, 2 * n, 3], "labels": [-100, 2 * n, 3]} for n in range(count)]


def evaluation_counts_no_filler():
    model = llama()
    # The last step has one row, or three.
    for count, is_shared in (5, True), (7, True), (5, False), (7, False):
        batch = transformers.default_data_collator(examples(count))
        expected = model(**batch).loss.item()
        made = trainer(model, average_tokens_across_devices=is_shared)
        for pipe in fl.source(examples(count)), fl.source(examples(count)).filter(bool):
            assert made.evaluate(pipe)["eval_loss"] == pytest.approx(expected), (count, is_shared)
            assert made.predict(pipe).label_ids.tolist() == batch["labels"].tolist()


def packed_rows_have_their_positions():
    rows = fl.source([[1, 2, 3], [4, 5], [6, 7, 8, 9]] * 4).pack(8, split=False)
    batch = next(iter(trainer(llama(), rows).get_train_dataloader()))
    assert "segment_ids" not in batch
    assert (batch["labels"][batch["position_ids"] == 0] == -100).all()
    losses = [
        trainer(llama(), None, c).evaluate(rows)["eval_loss"] for c in (None, batchify.Packed())
    ]
    assert losses[0] == losses[1]
    collator = transformers.DataCollatorWithFlattening()
    with pytest.raises(fl.FeedlineError, match="attend to each other"):
        next(iter(trainer(llama(), rows, collator).get_train_dataloader()))


def order(pipe, **options):
    loader = trainer(llama(), pipe, **options).get_train_dataloader()
    steps = of_all_ranks(enumerate(batch["input_ids"][:, 0].tolist() for batch in loader))
    return [n for _, batch in sorted(steps, key=lambda step: step[0]) for n in batch]


def training_arguments_decide_the_order():
    pipe, stored = fl.source(examples(16)), list(range(16))
    assert order(pipe) == order(pipe.shuffle()) != stored == sorted(order(pipe))
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        assert order(pipe, train_sampling_strategy="sequential") == stored
        grouping = {"train_sampling_strategy": "group_by_length"}
    else:
        grouping = {"group_by_length": True}
    with pytest.raises(fl.ArgumentError, match="group_by_length"):
        order(pipe, **grouping)
    split = trainer(llama(), pipe, accelerator_config={"split_batches": True})
    assert len(split.get_train_dataloader()) == 8


def peers_under_accelerate(dimension):
    def with_mesh(accelerator):
        # Accelerate refuses a ParallelismConfig on CPUs.
        accelerator.state.device_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(dimension,))
        return accelerator

    accelerator = with_mesh(accelerate.Accelerator(cpu=True))
    theirs = accelerator.prepare(torch.utils.data.DataLoader(range(7), 2))
    for loader in theirs, *(prepare(accelerator, x) for x in (DataLoader(range(7), 2), of_pipe())):
        assert [batch.tolist() for batch in loader] == BATCHES
        assert (len(loader), loader.total_batch_size, loader.remainder) == (4, 2, 1)
    first, second = of_all_ranks([torch.cat([*prepare(accelerator, DataLoader(Drawn()))]).tolist()])
    assert first == second
    assert len(prepare(accelerator, of_pipe(rank=0, world_size=4))) == 1

    made = trainer(llama(), pipe := fl.source(examples(7)))
    with_mesh(made.accelerator)
    own = [batch["input_ids"][:, 0].tolist() for batch in made.get_train_dataloader()]
    assert of_all_ranks([own]) == [own, own] and len(own) == 4
    assert made.predict(pipe).label_ids[:, 1].tolist() == list(range(0, 14, 2))
    accelerator.state.device_mesh = None


def peers_under_lightning():
    class TensorParallel(lightning.pytorch.strategies.DDPStrategy):
        """ModelParallelStrategy needs a GPU. This is what it says of two tensor-parallel peers."""

        @property
        def distributed_sampler_kwargs(self):
            return {"num_replicas": 1, "rank": 0}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight.sum()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def seen(*loaders):
        lightning.seed_everything(0, verbose=False)
        options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "barebones": True}
        lightning.Trainer(strategy=TensorParallel(), **options).fit(model := Model(), *loaders)
        return model.seen

    assert seen(of_pipe(), of_pipe()) == BATCHES * 2
    first, second = of_all_ranks([seen(DataLoader(Drawn()))])
    assert first == second and len(first) == 4


if __name__ == "__main__":
    evaluation_counts_no_filler()
    packed_rows_have_their_positions()
    training_arguments_decide_the_order()
    peers_under_accelerate("tp")
    peers_under_accelerate("cp")
    peers_under_lightning()
