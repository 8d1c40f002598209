"""Trains on an endless pipe in pieces, under each framework. It takes a scratch folder."""

import sys
from itertools import islice

import accelerate
import lightning
import numpy as np
import torch
import transformers

import feedline as fl
from feedline.accelerate import prepare
from feedline.transformers import Trainer

FOLDER = sys.argv[1]
ROWS = fl.source({"x": np.arange(50)}).shuffle().repeat()


def loader():
    return fl.Loader(ROWS.batch(2).collate(), workers=0, output="torch")


def numbers(batches, steps):
    return [batch["x"].tolist() for batch in islice(batches, steps)]


WHOLE = numbers(loader(), 12)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def forward(self, x):
        self.seen.append(x.tolist())
        return {"loss": self.weight.sum()}

    def training_step(self, batch, _):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Validated(Module):
    def validation_step(self, batch, _):
        self.validated.append(batch["x"].tolist())


def trainer(**options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)


def check_lightning(first, then, **limits):
    """`first` stops after 6 steps and `then` after 12, with a second fit or with a resume."""
    module, data, fitting = Module(), loader(), trainer(**first, **limits)
    fitting.fit(module, data)
    fitting.save_checkpoint(f"{FOLDER}/last.ckpt")
    fitting.fit_loop.max_epochs = then.get("max_epochs", -1)
    fitting.fit_loop.epoch_loop.max_steps = then.get("max_steps", -1)
    fitting.fit(module, data)
    assert module.seen == WHOLE, (first, limits, module.seen, WHOLE)
    trainer(**then, **limits).fit(module := Module(), loader(), ckpt_path=f"{FOLDER}/last.ckpt")
    assert module.seen == WHOLE[6:], (first, limits, module.seen, WHOLE)


def check_validation():
    limits = {"limit_train_batches": 4, "limit_val_batches": 2, "val_check_interval": 2}
    trainer(max_epochs=1, **limits).fit(module := Validated(), loader(), loader())
    assert module.seen == WHOLE[:4] and module.validated == WHOLE[:2] * 3, module.validated


def check_accelerate():
    prepared, resumed = (prepare(accelerate.Accelerator(cpu=True), loader()) for _ in range(2))
    assert numbers(prepared, 3) + numbers(prepared, 2) == WHOLE[:5]
    resumed.load_state_dict(prepared.state_dict())
    assert numbers(resumed, 2) + numbers(resumed, 2) == WHOLE[5:9]
    prepared.skip(2)
    prepared.set_epoch(0)
    assert numbers(prepared, 2) == WHOLE[7:9] and prepared.iteration == 0


class ShortEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 4 == 0


def check_trainer():
    options = {"per_device_train_batch_size": 2, "use_cpu": True, "report_to": [], "data_seed": 0}
    arguments = transformers.TrainingArguments(FOLDER, max_steps=12, save_strategy="no", **options)
    Trainer(module := Module(), arguments, train_dataset=ROWS, callbacks=[ShortEpochs()]).train()
    assert module.seen == WHOLE, module.seen


check_lightning({"max_epochs": 2}, {"max_epochs": 4}, limit_train_batches=3)
check_lightning({"max_steps": 6}, {"max_steps": 12}, limit_train_batches=4)
check_lightning({"max_steps": 6}, {"max_steps": 12})
check_validation()
check_accelerate()
check_trainer()
