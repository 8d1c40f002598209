"""Run with FOLDER and the name of a Lightning package. Resumed runs must equal unbroken ones."""

import importlib
import logging
import sys
import warnings
from pathlib import Path

import pytest
import torch

import feedline as fl
from feedline.torch import DataLoader

STEPS = 3


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(2 * STEPS).tolist())


def of_pipe(pipe):
    return fl.Loader(pipe, workers=0, output="torch")


ROWS = fl.source(range(2 * STEPS)).shuffle()
KINDS = {
    "sized": lambda: of_pipe(ROWS.batch(2).collate()),
    "unsized": lambda: of_pipe(ROWS.filter(lambda _: True).batch(2).collate()),
    "drop-in": lambda: DataLoader(range(2 * STEPS), 2, shuffle=True),
    "iterable drop-in": lambda: DataLoader(Stream(), 2),
}
KINDS["both"] = lambda: [KINDS["unsized"](), KINDS["drop-in"]()]
KINDS["cycled"] = lambda: [of_pipe(ROWS.take(2).batch(2).collate()), KINDS["unsized"]()]

# A loader that is older than the import of Lightning, whose first fit resumes.
EARLY = KINDS["unsized"]()
FOLDER, pl = Path(sys.argv[1]), importlib.import_module(sys.argv[2])


class Model(pl.LightningModule):
    def __init__(self, make, estimates=False, fails_at=None):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        self.make, self.estimates, self.fails_at = make, estimates, fails_at

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise ZeroDivisionError
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        # The draw stands for dropout.
        self.seen.append((self.current_epoch, rows.tolist(), torch.rand(()).item()))
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0)


class SaveEverywhere(pl.Callback):
    def __init__(self):
        self.saved = []

    def save(self, trainer, model, *_):
        path = FOLDER / f"{id(self)}-{len(self.saved)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, len(model.seen)))

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_exception = save


def fit(model, path=None, saver=None, validates=False, **options):
    torch.manual_seed(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        barebones=True,
        callbacks=[saver] if saver else [],
        **options,
    )
    validation = DataLoader(range(1)) if validates else None
    trainer.fit(model, val_dataloaders=validation, ckpt_path=path)
    return trainer


def seen(make, path=None, saver=None, estimates=False, **options):
    fit(model := Model(make, estimates), path, saver, **options)
    return model.seen


def from_every_checkpoint(kind, **options):
    saver = SaveEverywhere()
    unbroken = seen(KINDS[kind], None, saver, **options)
    assert [epoch for epoch, _, _ in unbroken[: STEPS + 1]] == [0] * STEPS + [1]
    for number, (path, done) in enumerate(saver.saved):
        if done <= STEPS + 1:
            resumed = seen(KINDS[kind], path, **options)
            assert resumed == unbroken[done:], (kind, options, number, resumed, unbroken[done:])


def stopped_again_and_again(kind):
    """By `max_steps`, which Lightning takes for the epoch's end."""
    path, steps = FOLDER / "stopped.ckpt", []
    for stop in (1, STEPS, STEPS + 1, 3 * STEPS):
        trainer = fit(model := Model(KINDS[kind]), path if steps else None, max_steps=stop)
        steps += model.seen
        trainer.save_checkpoint(path)
    assert steps == seen(KINDS[kind], max_steps=3 * STEPS), kind


def after_an_exception(kind):
    unbroken = seen(KINDS[kind], max_epochs=2)
    for step in (1, STEPS - 1):
        with pytest.raises(ZeroDivisionError):
            fit(Model(KINDS[kind], fails_at=step), None, saver := SaveEverywhere(), max_epochs=2)
        assert seen(KINDS[kind], saver.saved[-1][0], max_epochs=2) == unbroken[step:], (kind, step)


def with_a_raised_take(rows, limit):
    def taking(steps):
        return lambda: of_pipe(rows.repeat().batch(2).collate().take(steps))

    seen(taking(2), None, saver := SaveEverywhere(), **limit(2))
    for path, done in saver.saved:
        assert seen(taking(5), path, **limit(5)) == seen(taking(5), **limit(5))[done:]


def with_another_batch_size():
    def batches(size):
        return lambda: of_pipe(fl.source(range(12)).batch(size).collate())

    seen(batches(1), None, saver := SaveEverywhere(), max_steps=5)
    resumed = seen(batches(3), saver.saved[4][0], max_epochs=1)
    assert [rows for _, rows, _ in resumed] == [[5, 6, 7], [8, 9, 10], [11]]


def after_a_validation_that_follows_the_fit():
    trainer = fit(model := Model(KINDS["unsized"]), max_steps=1)
    trainer.validate(model, DataLoader(range(1)), verbose=False)
    trainer.save_checkpoint(path := FOLDER / "validated.ckpt")
    rows = [seen(KINDS["unsized"], start, max_steps=3) for start in (None, path)]
    assert [step[1] for step in rows[1]] == [step[1] for step in rows[0][1:]]


def with_other_data():
    """A new epoch may have them, and the rest of an epoch may not."""
    seen(KINDS["sized"], None, saver := SaveEverywhere(), max_epochs=1)

    def other():
        return of_pipe(fl.source(range(2)).batch(2).collate())

    assert [step[:2] for step in seen(other, saver.saved[-1][0], max_epochs=2)] == [(1, [0, 1])]
    with pytest.raises(fl.StateError):
        seen(other, saver.saved[0][0], max_epochs=2)


def from_stored_checkpoints():
    """An earlier release wrote them. Each holds the batches that its unbroken run went on with."""
    for path in sorted(Path(__file__).parents[1].glob("stored/format-2-lightning/*.ckpt")):
        stored = torch.load(path)
        make = (lambda: EARLY) if path.stem == "unsized-callback-1" else KINDS[stored["kind"]]
        epochs = (stored["global_step"] + len(stored["following"])) // STEPS
        resumed = seen(make, path, max_epochs=epochs, **stored.get("options", {}))
        assert [rows for _, rows, _ in resumed] == stored["following"], path.name


def with_a_batch_of_bad_samples():
    """Lightning validates only after as many steps as the loader's length."""
    validated = []

    class Validating(Model):
        def validation_step(self, batch):
            validated.append(self.current_epoch)

    pipe = fl.source(range(4)).map(lambda n: n // n * n).batch(1).collate()
    model = Validating(lambda: fl.Loader(pipe, workers=0, output="torch", on_error="skip"))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = pl.Trainer(max_epochs=2, num_sanity_val_steps=0, **quiet)
    trainer.fit(model, val_dataloaders=of_pipe(ROWS.batch(6).collate()))
    assert validated == [0, 1]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", fl.FeedlineWarning)
    from_stored_checkpoints()
    with_a_batch_of_bad_samples()
    for kind in KINDS if pl.__name__ == "lightning.pytorch" else ["unsized"]:
        from_every_checkpoint(kind, max_epochs=3)
        from_every_checkpoint(kind, max_steps=2 * STEPS + 1, validates=True)
        from_every_checkpoint(kind, max_steps=2 * STEPS + 1, estimates=True)
        from_every_checkpoint(kind, max_epochs=3, reload_dataloaders_every_n_epochs=1)
        stopped_again_and_again(kind)
        after_an_exception(kind)
    for rows in ROWS, ROWS.filter(lambda _: True):
        with_a_raised_take(rows, lambda steps: {"max_steps": steps})
        with_a_raised_take(rows, lambda _: {"max_epochs": 1})
    from_every_checkpoint("unsized", max_epochs=2, limit_train_batches=STEPS + 5)
    with_another_batch_size()
    after_a_validation_that_follows_the_fit()
    with_other_data()
