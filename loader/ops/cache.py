"""`cache`: keeping elements in memory that all of a job's workers on a host share."""

import io
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedline.columns.values import like, safe_copy, weigh
from feedline.errors import ArgumentError, FeedlineWarning
from feedline.graph.calls import RedoTask, timed
from feedline.graph.contexts import TaskContext
from feedline.graph.failure import Failure
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne
from feedline.graph.origins import as_origins
from feedline.graph.random_keys import Indices
from feedline.graph.rows import Rows
from feedline.protocol.codec import PLAIN_TYPES, Codec
from feedline.protocol.messages import Frame
from feedline.protocol.slots import SMALL_BYTES, Store

_FRAMES_WITH_ONE_ARRAY = 3
_DEEPEST_PLAIN = 4
# The last frame after the codec's. Only plain data is lent: torch warns of a read-only tensor.
_IS_PLAIN, _IS_OTHER = b"p", b"o"


class Cache(OneToOne):
    """Reads each position from the job's store, or else from its input and into the store."""

    name = "cache"
    is_in_state = False

    def __init__(self, source: Node, max_bytes: int | None) -> None:
        super().__init__(source)
        self._upstream = Graph(source).nodes
        if node := next((n for n in self._upstream if n.varies or not n.random_access), None):
            raise ArgumentError(_refusal(next((n for n in self._upstream if n.summary), node)))
        self._max_bytes = max_bytes

    def with_inputs(self, *inputs: Node) -> "Cache":
        return Cache(inputs[0], self._max_bytes)

    def new_store(self) -> Store:
        return Store(self._max_bytes)

    def apply(self, context: TaskContext, rows: Rows) -> Rows:
        return rows

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        if self not in context.runtime.stores or self._is_bypassed(context):
            return self.input.read(context, index, pass_key)
        store, codec = context.runtime.stores[self], context.resources.codec
        numbers, owner = self._records(context, index)
        lend = context.epoch.shortcuts.lend.get(self)
        lends_all = self in context.epoch.shortcuts.uncopied
        decode = partial(_decoded, codec, lend, lends_all)
        with timed(context, self):
            found: list[Any] = [frames and decode(frames) for frames in map(store.get, numbers)]
        found = [entry[:-1] if entry and entry[-1] == owner else None for entry in found]
        if missing := [row for row, entry in enumerate(found) if entry is None]:
            made = self._fill(context, index[missing], pass_key)
            for row, entry in zip(missing, made, strict=True):
                found[row] = entry
        values, keys, origins = zip(*found, strict=True)
        keys_in_pass = np.array(keys, np.uint64) + np.uint64(pass_key)
        return Rows(keys_in_pass, as_origins(origins), list(values))

    def _records(self, context: TaskContext, index: Indices) -> tuple[list[int], int]:
        """The numbers of these positions in the store, and the world size for which they hold.

        After `sharding_filter`, a position means another element to each loader of a shared job.
        """
        if not self.sharded:
            return index.tolist(), 1
        settings = context.epoch.settings
        return (index * settings.world_size + settings.rank).tolist(), settings.world_size

    def _is_bypassed(self, context: TaskContext) -> bool:
        return not context.runtime.drawing.isdisjoint(self._upstream)

    def _fill(self, context: TaskContext, index: Indices, pass_key: int) -> list[Any]:
        tolerated = len(context.tolerated)
        context.was_asked_for_epoch = False
        try:
            with context.seeding(None):  # seeding by element detects functions that draw
                rows = self.input.read(context, index, pass_key)
            if context.was_asked_for_epoch:
                context.runtime.drawing.add(self.input)
                raise RedoTask
        except RedoTask:
            if self._is_bypassed(context):
                message = (
                    "cache keeps nothing, because a function before it draws random numbers or "
                    "asks for the epoch. Put the cache before that function."
                )
                warnings.warn(message, FeedlineWarning, stacklevel=1)
            raise
        keys = (rows.keys - np.uint64(pass_key)).tolist()
        entries = list(zip(rows.values, keys, rows.origins.tolist(), strict=True))
        # A batch whose bad samples were skipped or replaced must report them again next epoch.
        if len(context.tolerated) == tolerated:
            with timed(context, self):
                self._keep(context, index, entries)
        return entries

    def _keep(self, context: TaskContext, index: Indices, entries: list[Any]) -> None:
        store, codec = context.runtime.stores[self], context.resources.codec
        numbers, owner = self._records(context, index)
        for number, entry in zip(numbers, entries, strict=True):
            if type(entry[0]) is not Failure:
                try:
                    store.put(number, partial(_encoded, (*entry, owner), codec))
                except (TypeError, pickle.PicklingError) as error:
                    message = f"cache: elements that can't be stored are made each time ({error})."
                    warnings.warn(message, FeedlineWarning, stacklevel=1)


def _refusal(node: Node) -> str:
    """Why a cache can't come after this node, and what can be done."""
    saving = "write the results once with .save(folder), and read that folder"
    if node.summary or not node.inputs:
        why, remedy = "is read as a stream", f"To keep work from being repeated, {saving}."
    elif node.varies:
        why, remedy = "differs between epochs or passes", "Put it earlier."
    else:
        why, remedy = "loses random access", f"Put it earlier, or {saving}."
    return f"cache can't follow {node.label}, which {why}. {remedy}"


def _encoded(entry: tuple[Any, ...], codec: Codec) -> list[Frame]:
    """Small and plain data is one frame, a pickle, which is read in a fraction of the time."""
    is_plain = _is_plain(entry, _DEEPEST_PLAIN)
    if is_plain and weigh(entry) < SMALL_BYTES:
        # The copy parts an array that occurs twice.
        _PlainPickler(file := io.BytesIO(), 5).dump(safe_copy(entry))
        return [file.getvalue()]
    return [*codec.encode(entry), _IS_PLAIN if is_plain else _IS_OTHER]


class _PlainPickler(pickle.Pickler):
    """NumPy's own pickle of an array takes three times as long to load, mostly for its dtype."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray:
            return NotImplemented
        return np.ndarray, (value.shape, value.dtype.char, bytearray(value.tobytes()))


def _is_plain(value: Any, depth: int) -> bool:
    """Whether pickle gives what the codec would."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype.kind in "biufc" and value.dtype.isnative and value.flags.c_contiguous
    if kind not in (tuple, list, dict) or not depth:
        return kind in PLAIN_TYPES
    items = [*value, *value.values()] if kind is dict else value
    return all(_is_plain(item, depth - 1) for item in items if type(item) not in PLAIN_TYPES)


def _decoded(
    codec: Codec, lend: Callable[[Any], Any] | None, lends_all: bool, frames: list[Frame]
) -> Any:
    """The entry. Its large arrays may stay in the store: all, or with `lend` its only one."""
    if len(frames) == 1:
        return pickle.loads(frames[0])
    if frames.pop() == _IS_PLAIN and lends_all:
        return codec.decode(frames, writable=False)
    if lend and len(frames) == _FRAMES_WITH_ONE_ARRAY:
        value, *rest = codec.decode(frames, writable=False)
        is_record = isinstance(value, tuple)
        data = value[0] if is_record else value
        # The codec copies small arrays, so the one that is read-only is the large one.
        if type(data) is np.ndarray and not data.flags.writeable:
            if (lent := lend(data)) is not data:
                value = like(value, (lent, *value[1:])) if is_record else lent
            return value, *rest
    return codec.decode(frames)
