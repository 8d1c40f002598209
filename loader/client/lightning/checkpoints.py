"""The training loaders' positions in a Lightning checkpoint.

Lightning stores a list with rank 0's state of each loader, and keeps only that list until it has
made the loaders. So all else that a resume needs is one more entry at the list's end.
"""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from feedline.client.control import control_of, is_controllable
from feedline.errors import StateError
from feedline.graph.global_rngs import global_state
from feedline.launchers import running_distributed

_KEY = "feedline"
State = dict[str, Any]


class Positions(NamedTuple):
    """What a checkpoint says. Lists by rank have one entry if only one rank's is known."""

    # For each loader that has a state, Feedline's or not, its states by rank.
    states: list[list[State]]
    # Whether the epoch had no more batches.
    is_over: bool
    generators: list[Any]
    # The epoch's length, and the epoch in which Lightning last asked for its loaders.
    length: float | None = None
    loaded_in: float | None = None
    # Of several training loaders, the places of those that have ended and begun again.
    cycled: Sequence[int] = ()


class _StepStart(NamedTuple):
    trained: int
    bookmarks: dict[int, Callable[[], State]]


class _OwnPart(NamedTuple):
    """One rank's part of `Positions`."""

    states: list[State]
    # The places of the states that may differ among the ranks.
    differing: list[int]
    has_shards: bool
    is_over: bool
    cycled: list[int]


_after_fit: "WeakKeyDictionary[Any, _OwnPart]" = WeakKeyDictionary()
# For each fit loop that is within a step, or was interrupted in one.
_step_starts: "WeakKeyDictionary[Any, _StepStart]" = WeakKeyDictionary()


def stateful_loaders(loop: Any) -> list[Any]:
    loaders = () if loop._combined_loader is None else loop._combined_loader.flattened
    return [x for x in loaders if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")]


def own_loaders(loop: Any) -> list[Any]:
    return list(filter(is_controllable, stateful_loaders(loop)))


def advance(theirs: Callable[[], None], epoch_loop: Any) -> None:
    """One step. A checkpoint from an exception or a signal must give its untrained batch again."""
    loop = epoch_loop.trainer.fit_loop
    if bookmarks := _bookmarks(loop):
        _step_starts[loop] = _StepStart(epoch_loop.batch_progress.total.processed, bookmarks)
    try:
        theirs()
    except StopIteration:
        _step_starts.pop(loop, None)
        raise
    _step_starts.pop(loop, None)


def _bookmarks(loop: Any) -> dict[int, Callable[[], State]]:
    """The bookmark of each of our loaders, by its place among the stateful ones."""
    # Without a length, Lightning holds one batch that it hasn't trained on.
    is_ahead = bool(getattr(loop._data_fetcher, "batches", None))
    return {
        place: control_of(loader).bookmark(before_fetch=is_ahead)
        for place, loader in enumerate(stateful_loaders(loop))
        if is_controllable(loader)
    }


def _own_part(loop: Any) -> _OwnPart:
    start, batches = _step_starts.get(loop), loop.epoch_loop.batch_progress
    if start and start.trained != batches.total.processed:
        start = None
    bookmarks, loaders = start.bookmarks if start else _bookmarks(loop), stateful_loaders(loop)
    is_last = batches.is_last_batch or getattr(loop._data_fetcher, "done", False)
    return _OwnPart(
        [bookmarks.get(place, loader.state_dict)() for place, loader in enumerate(loaders)],
        [place for place in bookmarks if control_of(loaders[place]).has_state_by_rank],
        any(control_of(loaders[place]).has_fixed_shards for place in bookmarks),
        is_last and not start,
        [place for place, has_ended in enumerate(cycled(loop)) if has_ended],
    )


def cycled(loop: Any) -> list[bool]:
    """Lightning's own list of which loaders have ended. An epoch is over when all have."""
    return getattr(loop._combined_loader._iterator, "_consumed", [])


def note_fit_start(loop: Any) -> None:
    _after_fit.pop(loop, None)


def teardown(theirs: Callable[[], None], loop: Any) -> None:
    """Lightning drops the batch that it holds, and later its loaders, but may still save."""
    if own_loaders(loop) and loop._data_fetcher is not None:
        _after_fit[loop] = _own_part(loop)
    _step_starts.pop(loop, None)
    theirs()


def on_save_checkpoint(theirs: Callable[[], State], loop: Any) -> State:
    """Replaces Lightning's list, if the loop has had a loader of ours. All ranks call it."""
    saved = theirs()
    part = _after_fit.get(loop) or (_own_part(loop) if own_loaders(loop) else None)
    if not part:
        return saved
    ranks = [(global_state(), [part.states[place] for place in part.differing])]
    # One rank alone may save after an exception, and mustn't wait for the others.
    must_gather = part.has_shards or not loop.trainer.interrupted
    if must_gather and loop.trainer.world_size > 1 and (distributed := running_distributed()):
        own, ranks = ranks[0], ranks * distributed.get_world_size()
        distributed.all_gather_object(ranks, own)
    entry = {
        "by_rank": {at: [rank[1][n] for rank in ranks] for n, at in enumerate(part.differing)},
        "is_over": part.is_over,
        "cycled": part.cycled,
        "generators": [generators for generators, _ in ranks],
        "length": loop.max_batches,
        "loaded_in": loop._last_train_dl_reload_epoch,
    }
    return saved | {"combined_loader": [*part.states, {_KEY: entry}]}


def take_loaded(loop: Any) -> Positions | None:
    """The positions in the checkpoint that the loop was restored from, if it has any."""
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    if not states:
        return _written_by_callback(loop)
    if isinstance(states[-1], dict) and _KEY in states[-1]:
        *states, last = states
        entry = dict(last[_KEY])
        by_rank = entry.pop("by_rank")
        found = Positions([by_rank.get(place, [s]) for place, s in enumerate(states)], **entry)
    else:
        is_over = loop.epoch_loop.batch_progress.is_last_batch
        found = Positions([[state] for state in states], is_over, [])
    if len(states) != (count := len(stateful_loaders(loop))):
        raise StateError(
            f"This checkpoint has the states of {len(states)} training loaders, and the trainer "
            f"has {count} with a state. Give it the loaders that it had, or load only the weights."
        )
    return found


def _written_by_callback(loop: Any) -> Positions | None:
    """An earlier release's callback moved the state to the checkpoint's top level."""
    trainer, path = loop.trainer, loop.trainer.ckpt_path
    if not path or not loop.epoch_loop.batch_progress.total.ready:
        return None
    if "://" not in str(path) and not os.path.exists(path):  # the tuner's, which it has deleted
        return None
    # Lightning has let go of the checkpoint. It has just read this file, with the checks that the
    # user chose, and objects that it accepted then must not be refused now.
    load = trainer.strategy.load_checkpoint
    options = dict.fromkeys({"weights_only"} & inspect.signature(load).parameters.keys(), False)
    ranks = load(path, **options).get(_KEY)
    if not ranks or not ranks[0][0] or len(stateful_loaders(loop)) != 1:
        return None
    states, are_over, generators = map(list, zip(*ranks, strict=True))
    return Positions([states], are_over[0], generators)
