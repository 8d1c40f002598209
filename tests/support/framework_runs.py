"""Run under torchrun or alone, with FOLDER, frameworks' names and {framework: [case, ...]}.

It checks the entry points of the former. Then it trains each case unbroken, and from each
checkpoint on the way. Every rank writes what it saw to FOLDER/runs/FRAMEWORK/RANK.json, as
{case: {"unbroken" or step: [batch, ...]}}.
"""

import json
import os
import sys
from pathlib import Path

import framework_entry_points
import torch

import feedline as fl
from feedline.torch import DataLoader

SAMPLES, EPOCHS = 22, 3
RANKS = int(os.environ.get("WORLD_SIZE", 1))
BATCH = 4 // RANKS
STEPS = 6
# In an epoch's middle, on its last batch, and in a later epoch.
STOPS = [2, STEPS, STEPS + 3]
UNSIZED = ("unsized", "share")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.tensor([index, torch.randint(1000, ()).item()])


def noisy(index, rng):
    return torch.tensor([index, rng.integers(1000)])


def make_loader(case, workers):
    if case == "drop-in":
        return DataLoader(Noisy(), BATCH, shuffle=True, num_workers=workers)
    pipe = fl.source(range(SAMPLES)).shuffle().random_map(noisy)
    pipe = pipe.filter(lambda _: True) if case in UNSIZED else pipe
    pipe = pipe.sharding_filter(shards=2) if case == "shards" else pipe
    workers, share = workers or int(case == "share"), case == "share"
    return fl.Loader(pipe.batch(BATCH).collate(), workers=workers, share=share, output="torch")


def check_sharing(loader):
    """Both ranks are clients of one job."""
    names = [None] * RANKS
    torch.distributed.all_gather_object(names, loader._executor.service.endpoint)
    assert loader._executor.is_shared and names[0] == names[1]


def plain_torch(case, folder):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    # As with model parallelism, where the ranks of other groups get the same samples.
    alone, _ = torch.distributed.new_subgroups(1)
    assert list(fl.Loader(fl.source(range(3)), workers=0, group=alone)) == [0, 1, 2]

    def run(stop, workers):
        torch.manual_seed(0)
        loader, seen, first_epoch = make_loader(case, workers), [], 0
        if case == "drop-in":
            sampler = torch.utils.data.DistributedSampler(Noisy())
            loader = DataLoader(Noisy(), BATCH, sampler=sampler, num_workers=workers)
        if stop:
            first_epoch, state = json.loads((folder / f"{stop}.json").read_text())
            loader.load_state_dict(state)
        for epoch in range(first_epoch, EPOCHS):
            (loader.sampler if case == "drop-in" else loader).set_epoch(epoch)
            for batch in loader:
                seen.append(batch.tolist())
                if not stop and torch.distributed.get_rank() == 0:
                    saved = json.dumps([epoch, loader.state_dict()])
                    (folder / f"{len(seen)}.json").write_text(saved)
                torch.distributed.barrier()
        return seen

    return {"unbroken": run(None, 2), **{stop: run(stop, 0) for stop in STOPS}}


def with_lightning(case, folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(2, 1), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.layer(batch.float()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    def run(checkpoint, workers):
        lightning.seed_everything(0, verbose=False)
        model, loader = Model(), make_loader(case, workers)
        callbacks = []
        if not checkpoint:
            callbacks += [
                ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1),
                ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
            ]
        lightning.Trainer(
            accelerator="cpu",
            devices=RANKS,
            strategy="ddp" if RANKS > 1 else "auto",
            max_epochs=EPOCHS,
            callbacks=callbacks,
            enable_checkpointing=not checkpoint,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, loader, ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt")
        if case == "share":
            check_sharing(loader)
        return model.seen

    runs = {"unbroken": run(None, 1), 2 * STEPS: run("epoch=1", 0)}
    return runs | {stop: run(f"step={stop}", 0) for stop in STOPS}


def with_accelerate(case, folder):
    import accelerate

    from feedline.accelerate import prepare

    def run(stop, workers):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
        accelerate.utils.set_seed(0, device_specific=True)
        model = accelerator.prepare(torch.nn.Linear(2, 1))
        loader = accelerator.prepare(prepare(accelerator, make_loader(case, workers)))
        seen = []
        if stop:
            accelerator.load_state(folder / str(stop))
        # A state from after an epoch's loop goes on with the next epoch.
        for _ in range(stop // STEPS if stop == 2 * STEPS else max(stop - 1, 0) // STEPS, EPOCHS):
            gathered = []
            for batch in loader:
                with accelerator.accumulate(model):
                    gathered.append(accelerator.gather_for_metrics(batch).tolist())
                if not stop and len(seen) + len(gathered) in STOPS:
                    accelerator.save_state(folder / str(len(seen) + len(gathered)))
            assert accelerator.sync_gradients or not gathered
            seen += gathered
            if not stop and len(seen) == 2 * STEPS:
                accelerator.save_state(folder / str(len(seen)))
        if case == "share":
            check_sharing(loader.loader)
        accelerator.wait_for_everyone()
        return seen

    return {"unbroken": run(0, 1), **{stop: run(stop, 0) for stop in [*STOPS, 2 * STEPS]}}


def with_trainer(case, folder):
    import transformers

    from feedline.transformers import Trainer

    def example(sample):
        return {"input_ids": sample, "labels": sample}

    class Examples(Noisy):
        def __getitem__(self, index):
            return example(super().__getitem__(index))

    def run(stop, workers, kind=Trainer):
        # Workers take long to import Transformers, so only one resumed run has any.
        data, workers = Examples(), workers or int((case, stop) == ("share", STOPS[0]))
        if case != "drop-in":
            data = fl.source(range(SAMPLES)).shuffle().random_map(noisy).map(example)
            data = data.filter(bool) if case in UNSIZED else data
            data = data.sharding_filter(shards=2) if case == "shards" else data
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=1000, n_embd=4, n_layer=1, n_head=1)
        model, seen = transformers.GPT2LMHeadModel(config), []
        model.register_forward_pre_hook(
            lambda _, __, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True
        )
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=STEPS * EPOCHS,
            save_strategy="steps" if not stop and kind is Trainer else "no",
            save_steps=1,
            dataloader_num_workers=workers,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        options = {"share": True} if case == "share" else {}
        trainer = kind(model, arguments, train_dataset=data, eval_dataset=data, **options)
        trainer.train(stop and str(folder / f"checkpoint-{stop}"))
        trained = list(seen)
        if case == "share" and workers:
            check_sharing(trainer.callback_handler.train_dataloader.loader)
        if not stop:
            assert len(trainer.predict(data).predictions) == SAMPLES
            assert trainer.evaluate()["eval_loss"] > 0
        return trained

    runs = {"unbroken": run(None, 1), **{stop: run(stop, 0) for stop in STOPS}}
    if case == "drop-in":
        orders = [
            [row[0] for batch in batches for row in batch]
            for batches in (runs["unbroken"], run(None, 0, transformers.Trainer))
        ]
        assert orders[0] == orders[1]
    return runs


if __name__ == "__main__":
    # On several CPU ranks, Transformers 4.57 loads its optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(
        1, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
    )
    root, frameworks, runs = Path(sys.argv[1]), sys.argv[2].split(), json.loads(sys.argv[3])
    for framework in frameworks:
        getattr(framework_entry_points, framework)(root / framework)
    for framework, cases in runs.items():
        folder, results = root / "runs" / framework, {}
        for case in cases:
            (folder / case).mkdir(parents=True, exist_ok=True)
            results[case] = globals()[framework](case, folder / case)
        (folder / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
