"""For framework_runs.py: checks of each framework's entry points, with both kinds of loader.

Importing a framework takes seconds, so each has one function with all its checks.
"""

import os
import warnings

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.torch import DataLoader

RANKS = int(os.environ.get("WORLD_SIZE", 1))
# 85 rows in steps of 12: on two ranks, the last step has too few for both.
ROWS = [row for row in range(100) if row % 7]
BATCH = 12 // RANKS
STEPS = 8


def rows_pipe(is_sized):
    return fl.source(ROWS) if is_sized else fl.source(range(100)).filter(lambda row: row % 7 > 0)


def rows_loader(is_sized, workers=0, **options):
    pipe = rows_pipe(is_sized).shuffle(100).batch(BATCH).collate()
    return fl.Loader(pipe, workers=workers, output="torch", with_info=True, **options)


def real_rows(batch, info):
    assert isinstance(batch, torch.Tensor)
    assert isinstance(info.index, np.ndarray)
    assert len(info.index) == len(batch)
    return batch[: len(batch) - info.padding]


def of_all_ranks(values):
    if RANKS == 1:
        return list(values)
    shares = [None] * RANKS
    torch.distributed.all_gather_object(shares, list(values))
    return [value for share in shares for value in share]


def assert_each_row_once(pairs):
    assert [info.step for _, info in pairs] == list(range(STEPS))
    assert sorted(of_all_ranks(row for pair in pairs for row in real_rows(*pair).tolist())) == ROWS


def with_lightning(folder):
    import lightning
    import torchmetrics
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.mean = torch.nn.Linear(1, 1), torchmetrics.MeanMetric()
            self.trained, self.passes = [], []

        def training_step(self, batch):
            self.trained.append(batch)
            return self.layer(torch.ones(1)).sum()

        def on_validation_start(self):
            self.passes.append({})

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.passes[-1].setdefault(dataloader_idx, []).append(batch)
            if isinstance(batch, tuple):
                self.mean.update(real_rows(*batch))
                self.log("mean", self.mean)

        on_test_start, test_step = on_validation_start, validation_step

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    class Data(lightning.LightningDataModule):
        def __init__(self, make_loader):
            super().__init__()
            self.make_loader = make_loader

        def train_dataloader(self):
            return self.make_loader()

        val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    devices = {"accelerator": "cpu", "devices": RANKS, "strategy": "ddp" if RANKS > 1 else "auto"}

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(**devices, **quiet, **{"enable_checkpointing": False} | options)

    def epochs(pairs):
        return sorted({info.epoch for _, info in pairs})

    def plain(pairs):
        return [(batch.tolist(), info.epoch, info.step) for batch, info in pairs]

    for is_sized in (True, False):
        # The sanity check leaves both validation loaders unfinished, and must get no warning.
        model, loaders = Model(), [rows_loader(is_sized, 1), rows_loader(not is_sized)]
        with warnings.catch_warnings():
            warnings.simplefilter("error", fl.FeedlineWarning)
            trainer(max_epochs=2).fit(model, rows_loader(True), loaders)
        sanity_check, *validations = model.passes
        assert [len(pairs) for pairs in sanity_check.values()] == [2, 2]
        assert len(validations) == 2
        for epoch, validation in enumerate(validations):
            assert_each_row_once(model.trained[epoch * STEPS :][:STEPS])
            for pairs in validation[0], validation[1]:
                assert_each_row_once(pairs)
                assert epochs(pairs) == [epoch]

        # Validation that is cut short, twice an epoch, is the same after a resume.
        def fit(checkpoint=None, is_sized=is_sized):
            model, loader = Model(), rows_loader(is_sized)
            saving = ModelCheckpoint(folder / str(is_sized), "{step}", save_top_k=-1)
            trainer(
                max_epochs=3,
                val_check_interval=3,
                limit_val_batches=1,
                callbacks=[] if checkpoint else [saving],
                enable_checkpointing=not checkpoint,
            ).fit(model, loader, rows_loader(is_sized), ckpt_path=checkpoint)
            return plain(model.trained), [plain(validation[0]) for validation in model.passes]

        trained, validations = fit()
        assert [first[1:] for (first,) in validations] == [(e, 0) for e in (0, 0, 0, 1, 1, 2, 2)]
        trained_later, validations_later = fit(folder / str(is_sized) / "step=11.ckpt")
        assert trained_later == trained[11:]
        assert validations_later[-3:] == validations[-3:]

        # Each epoch gets a new loader, which must go on with the right epoch.
        model, data = Model(), Data(lambda is_sized=is_sized: rows_loader(is_sized))
        trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model, datamodule=data)
        assert [info.epoch for _, info in model.trained] == sorted([0, 1, 2] * STEPS)

        loader = rows_loader(is_sized)
        for given in ({"dataloaders": loader}, {"datamodule": data}):
            for evaluate in (trainer().validate, trainer().test):
                assert evaluate(model, verbose=False, **given) == [
                    {"mean": pytest.approx(np.mean(ROWS))}
                ]
                assert_each_row_once(model.passes[-1][0])
                assert epochs(model.passes[-1][0]) == [0]
            assert_each_row_once(trainer().predict(model, **given))

    def all_entry_points(kind):
        lightning.seed_everything(0, verbose=False)
        model, data = Model(), Data(lambda: kind(ROWS, BATCH, shuffle=True))
        trainer(max_epochs=2).fit(model, datamodule=data)
        trainer().validate(model, kind(ROWS, BATCH, num_workers=1), verbose=False)
        trainer().test(model, datamodule=data, verbose=False)
        predicted = trainer().predict(model, kind(ROWS, BATCH))
        fabric_loader = fabric.setup_dataloaders(kind(ROWS, BATCH, shuffle=True))
        assert type(fabric_loader._dataloader) is kind
        passes = [model.trained, *(one[0] for one in model.passes), predicted]
        return [[batch.tolist() for batch in one] for one in [*passes, *[fabric_loader] * 2]]

    fabric = lightning.Fabric(**devices)
    fabric.launch()
    assert all_entry_points(DataLoader) == all_entry_points(torch.utils.data.DataLoader)

    loader = rows_loader(False, device=fabric.device)
    with pytest.raises(TypeError, match="Only PyTorch DataLoader"):
        fabric.setup_dataloaders(loader)
    assert_each_row_once([fabric.to_device(pair) for pair in loader])
    # Lightning's DeepSpeed strategy reads this of any loader that has a batch sampler.
    assert loader.batch_sampler.batch_size == BATCH


def with_accelerate(folder):
    import accelerate

    from feedline.accelerate import prepare

    def drop_in(kind=DataLoader):
        return kind(ROWS, BATCH, shuffle=True)

    def prepared(loader, **options):
        options = accelerate.DataLoaderConfiguration(use_seedable_sampler=True, **options)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=options)
        accelerate.utils.set_seed(0)
        if type(loader) is torch.utils.data.DataLoader:
            return accelerator, accelerator.prepare(loader)
        return accelerator, accelerator.prepare(prepare(accelerator, loader))

    def rows(batch):
        return (batch[0] if isinstance(batch, tuple) else batch).tolist()

    for is_sized in (True, False):
        accelerator, loader = prepared(rows_loader(is_sized, workers=int(is_sized)))
        pairs, gathered = [], []
        for batch, info in loader:
            assert loader.info is info
            pairs.append((batch, info))
            gathered += accelerator.gather_for_metrics(batch).tolist()
        assert_each_row_once(pairs)
        assert sorted(gathered) == ROWS
        loader.close()

    # A replacement in the last step must not cost a later rank its real row.
    pipe = fl.source(range(4)).map(lambda n: n // n * n).batch(4 // RANKS).collate()
    accelerator, loader = prepared(fl.Loader(pipe, workers=0, on_error="replace"))
    assert {row for b in loader for row in accelerator.gather_for_metrics(b).tolist()} == {1, 2, 3}

    accelerator, loader = prepared(drop_in())
    assert sorted(row for b in loader for row in accelerator.gather_for_metrics(b).tolist()) == ROWS

    for split_batches in (False, True):
        _, theirs = prepared(drop_in(torch.utils.data.DataLoader), split_batches=split_batches)
        _, ours = prepared(drop_in(), split_batches=split_batches)
        for name in ("total_batch_size", "total_dataset_length", "device", "num_workers"):
            assert getattr(ours, name) == getattr(theirs, name), name
        assert ours.batch_size == len(next(iter(theirs)))
        assert type(ours.get_sampler()) is type(theirs.get_sampler())
        assert type(ours.sampler) is type(theirs.sampler)
        ours.iteration = theirs.iteration = 4
        assert list(map(rows, ours)) == list(map(rows, theirs))
        assert ours.iteration == theirs.iteration == 5

    makers = drop_in, lambda: rows_loader(True), lambda: rows_loader(False)
    for make_loader in makers:
        accelerator, loader = prepared(make_loader())
        assert (loader.batch_size, loader.total_batch_size) == (BATCH, 12)
        epochs = [list(map(rows, loader)) for _ in range(4)]
        assert len(set(map(str, epochs))) == 4

        loader.set_epoch(1)
        batches = iter(loader)
        assert [rows(next(batches)) for _ in range(3)] == epochs[1][:3]
        accelerator.save_state(folder / "state")
        accelerator.wait_for_everyone()
        loader.set_epoch(3)
        assert list(map(rows, batches)) == epochs[1][3:]
        assert rows(next(iter(loader))) == epochs[3][0]
        loader.set_epoch(0)
        assert [list(map(rows, loader)) for _ in range(2)] == epochs[:2]

        for epoch, expected in [(1, epochs[1][3:]), (2, epochs[2])]:
            accelerator, loader = prepared(make_loader())
            accelerator.load_state(folder / "state")
            with pytest.raises(fl.ArgumentError, match="load_state has restored the position"):
                accelerator.skip_first_batches(loader, 3)
            loader.set_epoch(epoch)
            assert list(map(rows, loader)) == expected
            assert list(map(rows, loader)) == epochs[epoch + 1]
        accelerator.wait_for_everyone()


def with_trainer(folder):
    import transformers

    from feedline.transformers import Trainer

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.trained = torch.nn.Linear(1, 1), []

        def forward(self, labels, noise):
            if self.training:
                self.trained.append([labels.tolist(), noise.tolist()])
            return {"loss": self.layer(torch.ones(1)).sum(), "logits": labels.float()}

    def example(row):
        return {"labels": row, "noise": torch.randint(1000, ()).item()}

    class Examples(torch.utils.data.Dataset):
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            return example(ROWS[index])

    class Unshuffled(Trainer):
        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    def trainer(kind, data, **options):
        arguments = transformers.TrainingArguments(
            str(folder),
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            max_steps=3 * STEPS + 2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **{"save_strategy": "no"} | options,
        )

        def compute_metrics(prediction):
            return {"each_once": sorted(prediction.label_ids) == ROWS}

        data_sets = {"train_dataset": data, "eval_dataset": data}
        return kind(Model(), arguments, **data_sets, compute_metrics=compute_metrics)

    def trained(kind, data, step=None, **options):
        made = trainer(kind, data, **options)
        made.train(step and str(folder / f"checkpoint-{step}"))
        made.accelerator.wait_for_everyone()
        return made.model.trained, made

    pipes = [rows_pipe(is_sized).shuffle(100).map(example) for is_sized in (True, False)]
    cases = [*((Trainer, data) for data in [*pipes, Examples()]), (Unshuffled, Examples())]
    for kind, data in cases:
        options = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps"}
        unbroken, made = trained(kind, data, **options, eval_steps=10)
        assert len({str(batch) for batch in unbroken}) == len(unbroken) == 3 * STEPS + 2
        evaluations = [entry for entry in made.state.log_history if "eval_each_once" in entry]
        assert [entry["eval_each_once"] for entry in evaluations][:2] == [True, True]
        assert made.evaluate({"rows": data})["eval_rows_each_once"]
        assert sorted(made.predict(data).predictions) == ROWS

        for step in (2 * STEPS, 2 * STEPS + 2):
            assert trained(kind, data, step)[0] == unbroken[step:], (kind, data, step)
            restarted, _ = trained(kind, data, step, ignore_data_skip=True)
            assert restarted == unbroken[2 * STEPS :][: len(unbroken) - step], (kind, data, step)

    orders = [
        [labels for labels, _ in trained(kind, Examples())[0]]
        for kind in (Trainer, transformers.Trainer)
    ]
    assert orders[0] == orders[1]
