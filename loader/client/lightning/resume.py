"""Bringing the loaders and Lightning's counters to the same point of a restored run.

Lightning takes an epoch for finished once `max_steps` has stopped it, and may carry a finished
epoch's count of batches into the next. So its counters are set here to one of the two points that
it handles rightly: within an epoch, or before one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from feedline.client.control import control_of, has_pipe, is_controllable
from feedline.client.lightning import checkpoints
from feedline.client.lightning.checkpoints import Positions, State, own_loaders, stateful_loaders
from feedline.errors import StateError
from feedline.graph.global_rngs import set_global_state
from feedline.state import checkpoint
from feedline.state.checkpoint import merge_states

_COUNTERS = "ready", "started", "processed", "completed"


class _Resume(NamedTuple):
    positions: Positions
    # The states that Feedline's loaders have taken, by their places among the stateful loaders.
    loaded: dict[int, State]
    # Whether the next batch is an epoch's first, and whether the last epoch's end is still due.
    is_between_epochs: bool
    has_open_end: bool
    # Whether the checkpoint is from within a step's last hooks, and so before any validation.
    is_from_step: bool


# For each fit loop, from `begin` to `finish`.
_resumes: "WeakKeyDictionary[Any, _Resume]" = WeakKeyDictionary()


def _pipe_loaders(loop: Any) -> list[Any]:
    return [loader for loader in own_loaders(loop) if has_pipe(loader)]


def _is_within_epoch(loader: Any) -> bool:
    state = loader.state_dict()
    return bool(checkpoint.opened(state)["steps"] if has_pipe(loader) else state["epoch"])


def enter_current_epoch(loop: Any) -> None:
    """Lightning may take a batch before it names the epoch. A position of the user's is kept."""
    for loader in _pipe_loaders(loop):
        control = control_of(loader)
        if (control.has_open_epoch and not control.is_endless) or not _is_within_epoch(loader):
            loader.set_epoch(loop.epoch_progress.current.processed)


def begin(loop: Any) -> bool:
    """Load the checkpoint's positions, before the first iterators. Returns whether it has any."""
    _resumes.pop(loop, None)
    if not (positions := checkpoints.take_loaded(loop)):
        return False
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    trained = batches.current.processed
    is_from_step = batches.current.completed < trained
    has_ended = epochs.processed >= epochs.started and not is_from_step
    loaded = _load(loop, positions, is_needed=loop.restarting or not positions.is_over)
    # Lightning doesn't mark the last batch of a loader that ends before its length or limit.
    if has_ended and trained and not any(map(_is_within_epoch, own_loaders(loop))):
        positions = positions._replace(is_over=True)
    controls = [control_of(loader) for loader in _pipe_loaders(loop)]
    goes_on = any(control.is_at_raised_take for control in controls)
    is_between_epochs = not goes_on and (positions.is_over or not trained)
    has_open_end = is_between_epochs and positions.is_over and not has_ended
    if not is_between_epochs:
        length = max(loop._combined_loader.limits)
        is_alone = len(controls) == len(loop._combined_loader.flattened) == 1
        has_other_length = positions.length not in (None, length)  # as on another world size
        if is_alone and has_other_length and not controls[0].is_endless:
            trained = controls[0].steps_behind
        _go_within_epoch(loop, max(epochs.processed - has_ended, 0), trained)
    elif not has_open_end:
        _go_before_epoch(loop, epochs.processed)
    if loop.restarting:
        for loader, states in zip(stateful_loaders(loop), positions.states, strict=True):
            if not is_controllable(loader):
                loader.load_state_dict(states[0])
    _resumes[loop] = _Resume(positions, loaded, is_between_epochs, has_open_end, is_from_step)
    return True


def _load(loop: Any, positions: Positions, is_needed: bool) -> dict[int, State]:
    loaded = {}
    for place, loader in enumerate(stateful_loaders(loop)):
        if not is_controllable(loader):
            continue
        states = positions.states[place]
        try:
            must_merge = len(states) > 1 and control_of(loader).has_fixed_shards
            state = merge_states(states) if must_merge else _own(loop, states)
            loader.load_state_dict(state)
            loaded[place] = state
        except StateError:
            if is_needed:  # otherwise a new epoch begins, which may have other data
                raise
    return loaded


def _own(loop: Any, by_rank: list[Any]) -> Any:
    return by_rank[loop.trainer.global_rank % len(by_rank)]


def _set(tracker: Any, *counts: int) -> None:
    for name, count in zip(_COUNTERS, counts, strict=True):
        setattr(tracker, name, count)


def _go_within_epoch(loop: Any, epoch: int, trained: int) -> None:
    for tracker in loop.epoch_progress.current, loop.epoch_progress.total:
        _set(tracker, epoch + 1, epoch + 1, epoch, epoch)
    batches = loop.epoch_loop.batch_progress
    current, total = batches.current, batches.total
    in_hooks = total.processed - total.completed
    _set(current, trained, trained, trained, trained - in_hooks)
    _set(total, total.processed, total.processed, total.processed, total.completed)
    batches.is_last_batch = False
    loop.restarting = True


def _go_before_epoch(loop: Any, epoch: int) -> None:
    for tracker in loop.epoch_progress.current, loop.epoch_progress.total:
        _set(tracker, epoch, epoch, epoch, epoch)
    batches = loop.epoch_loop.batch_progress
    loop.epoch_loop._batches_that_stepped += batches.total.processed - batches.total.completed
    _set(batches.total, *[batches.total.processed] * len(_COUNTERS))
    batches.reset_on_run()
    loop.epoch_loop.restarting = False
    # Not through `restarting`, which stays true under `max_steps`.
    loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


def reset(theirs: Callable[[], None], loop: Any) -> None:
    """Settles a checkpoint from after an epoch's last batch, but before the epoch's end."""
    if (resume := _resumes.get(loop)) and resume.has_open_end:
        validates = bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))
        # From within its validation or after it, Lightning ends the epoch without another batch.
        if resume.is_from_step or not validates:
            _go_before_epoch(loop, loop.epoch_progress.current.processed + 1)
        _resumes[loop] = resume._replace(has_open_end=validates and resume.is_from_step)
    theirs()


def _rewind(loop: Any, resume: _Resume, next_epoch: int) -> None:
    """Lightning will make new iterators, and the ones that it has made have drawn and read."""
    getattr(loop._data_fetcher, "batches", []).clear()
    for place, state in resume.loaded.items():
        loader = stateful_loaders(loop)[place]
        loader.load_state_dict(state)
        if not has_pipe(loader):
            if resume.positions.is_over:
                control_of(loader).end_epoch()
        elif checkpoint.opened(state)["epoch"] >= next_epoch and not control_of(loader).is_endless:
            control_of(loader).go_to_epoch(next_epoch)  # it was cycled beside a longer one


def finish(loop: Any) -> None:
    """Just before the first epoch, after the hooks that may draw from the global generators."""
    resume, epoch = _resumes.pop(loop, None), loop.epoch_progress.current.processed
    keeps_iterators = not epoch or loop.restarting or getattr(loop, "is_resuming", False)
    if resume and not resume.is_between_epochs:
        cycled = checkpoints.cycled(loop)
        for place in resume.positions.cycled if cycled else ():
            cycled[place] = True
    elif resume and (next_epoch := epoch + loop.restarting):
        _rewind(loop, resume, next_epoch)
    for loader in _pipe_loaders(loop):
        is_placed = bool(resume) or control_of(loader).has_open_epoch
        loader.sampler.ignores_next_epoch = keeps_iterators and is_placed
    if not resume:
        return
    positions = resume.positions
    if positions.loaded_in is not None and resume.is_between_epochs:
        loop._last_train_dl_reload_epoch = positions.loaded_in
    if len(positions.generators) == loop.trainer.world_size:
        set_global_state(_own(loop, positions.generators))
    if resume.has_open_end:
        # The validation is passed over, but its iterators would draw from the global generators.
        validation = loop.epoch_loop.val_loop
        validation.setup_data()
        if not validation.skip:
            validation.reset()
