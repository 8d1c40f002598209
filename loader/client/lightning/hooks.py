"""Wrappers around a few of Lightning's methods, which make its resumes exact.

A callback wouldn't do: the user would have to remember it, and a loader from `train_dataloader()`
exists only after the callbacks have been given the checkpoint. So a loader calls `attach` from the
first method that Lightning uses. The wrappers change nothing for a trainer without such a loader.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from feedline.client.control import control_of, has_pipe, is_controllable
from feedline.client.lightning import checkpoints, resume
from feedline.launchers import running_distributed

Method = Callable[..., Any]

# Two copies of the same code, each with its own classes.
_unattached = ["lightning.pytorch", "pytorch_lightning"]


def attach() -> None:
    """Wrap the methods of each Lightning that has been imported, once. It imports none."""
    for package in [name for name in _unattached if f"{name}.trainer.trainer" in sys.modules]:
        _unattached.remove(package)
        for path, wrapper in _WRAPPERS.items():
            module, owner, name = path.rsplit(".", 2)
            cls = getattr(sys.modules.get(f"{package}.{module}"), owner, None)
            if method := getattr(cls, name, None):
                setattr(cls, name, _wrapped(method, wrapper))


def _wrapped(method: Method, wrapper: Method) -> Method:
    @functools.wraps(method)
    def wrapped(owner: Any, *positional: Any, **named: Any) -> Any:
        return wrapper(functools.partial(method, owner, *positional, **named), owner)

    return wrapped


def _prepare_dataloader(theirs: "functools.partial[Any]", connector: Any) -> Any:
    loader, trainer = theirs(), connector.trainer
    if is_controllable(loader) and (split := trainer.distributed_sampler_kwargs):
        rank, world_size = split["rank"], split["num_replicas"]
        if world_size != trainer.world_size or not running_distributed():
            control_of(loader).set_data_ranks(rank, world_size)
    if has_pipe(loader):
        loader.sampler.is_for_training = theirs.keywords.get("mode") == "train"
        # Lightning doesn't validate after an epoch that ends short of its length.
        if loader.sampler.is_for_training:
            control_of(loader).keep_steps()
    return loader


def _drop_fetched(theirs: Method, fetcher: Any) -> None:
    """Without a length, Lightning holds a batch that it hasn't trained on, and now drops it."""
    if getattr(fetcher, "batches", None):
        for loader in filter(has_pipe, fetcher.combined_loader.flattened):
            control_of(loader).put_back()
    theirs()


def _load_loader_states(theirs: Method, loop: Any) -> None:
    """Lightning has its loaders, and is about to make their iterators."""
    if not checkpoints.own_loaders(loop):
        theirs()
    elif loop._data_fetcher is not None or not resume.begin(loop):
        resume.enter_current_epoch(loop)


def _run(theirs: Method, loop: Any) -> None:
    # `trainer.estimated_stepping_batches` makes the iterators before the loops are restored.
    if checkpoints.own_loaders(loop) and resume.begin(loop):
        iter(loop._data_fetcher)
    theirs()


def _on_run_start(theirs: Method, loop: Any) -> None:
    checkpoints.note_fit_start(loop)
    theirs()
    resume.finish(loop)


_WRAPPERS: dict[str, Method] = {
    "trainer.connectors.data_connector._DataConnector._prepare_dataloader": _prepare_dataloader,
    "loops.fetchers._PrefetchDataFetcher.reset": _drop_fetched,
    "loops.fit_loop._FitLoop._load_combined_loader_states": _load_loader_states,
    "loops.fit_loop._FitLoop.run": _run,
    "loops.fit_loop._FitLoop.reset": resume.reset,
    "loops.fit_loop._FitLoop.on_run_start": _on_run_start,
    "loops.fit_loop._FitLoop.on_save_checkpoint": checkpoints.on_save_checkpoint,
    "loops.fit_loop._FitLoop.teardown": checkpoints.teardown,
    "loops.training_epoch_loop._TrainingEpochLoop.advance": checkpoints.advance,
}
