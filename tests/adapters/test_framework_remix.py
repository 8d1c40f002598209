"""Under each framework, a finished run goes on with more steps and another mixture."""

import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch

import feedline as fl

OLD, NEW = {"web": 3, "code": 1}, {"web": 1, "code": 0, "math": 2}
BASES = {"web": 100, "code": 200, "math": 300}


def examples(weights, streamed):
    inputs = {name: fl.source(range(BASES[name], BASES[name] + 99)).shuffle() for name in weights}
    mixed = fl.mix(inputs, weights, "never", (lambda n: 1 + n % 3) if streamed else None)
    return mixed.map(lambda n: dict.fromkeys(["input_ids", "labels"], torch.tensor([n, 0])))


def loader_of(pipe):
    return fl.Loader(pipe.batch(2).collate(), workers=0, seed=0, output="torch")


def remixing(loader):
    loader.load_state_dict = partial(loader.load_state_dict, remix=True)
    return loader


def numbers(batch):
    return batch["input_ids"][:, 0].tolist()


def plain(streamed):
    old, new = (loader_of(examples(weights, streamed)) for weights in (OLD, NEW))
    seen = list(map(numbers, islice(old, 4)))
    new.load_state_dict(old.state_dict(), remix=True)
    return seen + list(map(numbers, islice(new, 5)))


def with_lightning(pipe, steps, folder, resumes):
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            seen.append(numbers(batch))
            return self.layer(batch["input_ids"].float()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    loader = remixing(loader_of(pipe.take(2 * steps)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        enable_checkpointing=False,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), loader, ckpt_path=folder / "last.ckpt" if resumes else None)
    trainer.save_checkpoint(folder / "last.ckpt")
    return seen


def with_accelerate(pipe, steps, folder, resumes):
    import accelerate

    from feedline.accelerate import prepare

    accelerator = accelerate.Accelerator(cpu=True)
    loader = prepare(accelerator, remixing(loader_of(pipe.take(2 * steps))))
    if resumes:
        accelerator.load_state(folder)
    seen = list(map(numbers, loader))
    accelerator.save_state(folder)
    return seen


def with_trainer(pipe, steps, folder, resumes):
    import transformers

    from feedline.transformers import Trainer

    class Remixing(Trainer):
        def get_train_dataloader(self):
            prepared = super().get_train_dataloader()
            remixing(prepared.loader)
            return prepared

    config = transformers.GPT2Config(vocab_size=400, n_embd=4, n_layer=1, n_head=1)
    model, seen = transformers.GPT2LMHeadModel(config), []
    model.register_forward_pre_hook(lambda _, __, x: seen.append(numbers(x)), with_kwargs=True)
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=steps, seed=0, use_cpu=True, report_to=[]
    )
    Remixing(model, arguments, train_dataset=pipe.take(2 * steps)).train(resumes)
    return seen


@pytest.mark.slow
def test_each_framework_goes_on_as_a_plain_loop_does(tmp_path):
    # In a process of its own, since the frameworks keep global state.
    command = [sys.executable, __file__, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]


if __name__ == "__main__":
    for run in with_trainer, with_accelerate, with_lightning:
        for streamed in False, True:
            folder = Path(sys.argv[1], f"{run.__name__}-{streamed}")
            seen = run(examples(OLD, streamed), 4, folder, resumes=False)
            seen += run(examples(NEW, streamed), 9, folder, resumes=True)
            assert seen == plain(streamed), (folder.name, seen)
