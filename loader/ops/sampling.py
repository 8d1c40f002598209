"""The operations that reorder or choose: shuffle, select and sample."""

import functools
import hashlib
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.errors import ArgumentError
from feedline.graph import random_keys
from feedline.graph.contexts import EpochContext, TaskContext
from feedline.graph.node import Node
from feedline.graph.random_keys import Indices, Keys
from feedline.graph.reader import Run, copied
from feedline.graph.rows import Rows
from feedline.graph.sequence import Asking, IndexOp, Planned, SequenceState, Stream
from feedline.ops.held_rows import HeldRows

# Positions are mostly asked for in runs, and one large call costs little more than a small one.
_BLOCK = 8192
# Each source of a wide mix is asked for a few positions at a time, and all need room in the cache.
_SMALL_BLOCK, _FEW_POSITIONS = 512, 16
_ROUND_PAIRS = 3


def permute(positions: Indices, length: int, key: int) -> Indices:
    """The indices that stand at `positions` in the permutation of `range(length)` under `key`."""
    if length <= _BLOCK:
        return _sorted_by_hash(length, key).take(positions).astype(np.int64)
    if len(positions) <= _FEW_POSITIONS:
        size, make_block, numbers = _SMALL_BLOCK, _small_block, positions.tolist()
        first, last = min(numbers), max(numbers)
    else:
        size, make_block, first, last = _BLOCK, _large_block, positions.min(), positions.max()
    start = int(first) // size * size
    if last < start + size:
        return make_block(start, size, length, key).take(positions - start)
    return _walk(positions, length, key)


@functools.lru_cache(maxsize=1024)
def _sorted_by_hash(length: int, key: int) -> NDArray[np.uint16]:
    # A Feistel network with narrow halves is visibly uneven; a sort is exact.
    return np.argsort(random_keys.derive_each(key, np.arange(length))).astype(np.uint16)


def _block(start: int, size: int, length: int, key: int) -> Indices:
    return _walk(np.arange(start, min(start + size, length)), length, key)


_large_block = functools.lru_cache(maxsize=32)(_block)
_small_block = functools.lru_cache(maxsize=2048)(_block)


def _walk(positions: Indices, length: int, key: int) -> Indices:
    """Cycle walking: apply the Feistel network again to each result that is `length` or more.

    The network permutes a range that is slightly longer than `length`.
    """
    values = _feistel(positions.view(np.uint64), length, key)
    while (strays := np.flatnonzero(values >= length)).size:
        values[strays] = _feistel(values[strays], length, key)
    return values.view(np.int64)


def _feistel(values: Keys, length: int, key: int) -> Keys:
    low_bits = length.bit_length() // 2
    low_mask = np.uint64((1 << low_bits) - 1)
    high_count = ((length - 1) >> low_bits) + 1
    high, low = values >> np.uint64(low_bits), values & low_mask
    for pair in range(_ROUND_PAIRS):
        low ^= _hashed(random_keys.derive(key, 2 * pair), high, high_count, 1 << low_bits)
        high += _hashed(random_keys.derive(key, 2 * pair + 1), low, 1 << low_bits, high_count)
        np.minimum(high, high - np.uint64(high_count), out=high)  # a faster remainder
    permuted: Keys = (high << np.uint64(low_bits)) | low
    return permuted


def _hashed(key: int, halves: Keys, count: int, modulus: int) -> Keys:
    """The hash of each half, which is below `count`, as a number below `modulus`."""
    if count > min(len(halves), _BLOCK):
        return random_keys.derive_each(key, halves) % np.uint64(modulus)
    return _hash_table(key, count, modulus).take(halves.view(np.int64))


@functools.lru_cache(maxsize=64)
def _hash_table(key: int, count: int, modulus: int) -> Keys:
    return random_keys.derive_each(key, np.arange(count)) % np.uint64(modulus)


# The elements in a shuffle's buffer, unless it is given a size or can go by bytes.
USUAL_BUFFER = 10_000
_DRAINED_AT_ONCE = 256


class Reorder(IndexOp):
    """An operation whose element at each position is some element of its input."""

    def read(self, context: TaskContext, index: Indices, pass_key: int) -> Rows:
        rows = self.input.read(context, self.chosen(context.epoch, index, pass_key), pass_key)
        # An element that is chosen twice gets different draws from later operations.
        return rows.with_keys(random_keys.position_keys(index, pass_key))

    def read_ahead(self, context: TaskContext, index: Indices, pass_key: int) -> None:
        self.input.read_ahead(context, self.chosen(context.epoch, index, pass_key), pass_key)

    def reads_once(self, source: Node) -> bool:
        return not self.random_access

    @abstractmethod
    def chosen(self, epoch: EpochContext, index: Indices, pass_key: int) -> Indices: ...


class ShuffleOptions(NamedTuple):
    buffer_size: int | None
    seed: int | None
    reshuffle: bool
    open_blocks: int | None = None


class Shuffle(Reorder):
    """A permutation of all positions, or without random access or an end, a shuffle buffer."""

    name = "shuffle"
    in_bulk = True
    # True for one that the user didn't write, such as the Trainer's.
    is_implied = False

    def __init__(self, source: Node, options: ShuffleOptions) -> None:
        self.keeps_random_access = not source.endless
        super().__init__(source)
        self.options = options
        self._buffer_size = options.buffer_size or USUAL_BUFFER
        self._seed, self.varies = options.seed, options.reshuffle

    def order_arguments(self) -> dict[str, Any]:
        buffer = {} if self.random_access else {"buffer_size": self._buffer_size}
        return {**buffer, "seed": self._seed, "reshuffle": self.varies}

    def size(self, epoch: EpochContext) -> int | None:
        return epoch.size(self.input)

    def _key(self, epoch: EpochContext, pass_key: int) -> int:
        if not self.varies:
            # The key ignores the loader's seed too. Otherwise two loaders with different seeds
            # could read overlapping halves of one random split.
            return random_keys.name_key(self._seed or 0)
        if self._seed is None:
            return random_keys.derive(epoch.key(self), pass_key)
        return random_keys.derive(random_keys.name_key(self._seed, epoch.number), pass_key)

    def chosen(self, epoch: EpochContext, index: Indices, pass_key: int) -> Indices:
        return permute(index, epoch.length(self.input), self._key(epoch, pass_key))

    def stream(self, state: SequenceState) -> Stream:
        """Each arrival replaces a drawn element of the buffer. At the end, the last one does."""
        key = self._key(state.readers.epoch, state.pass_key)
        return (self._in_runs if state.in_bulk else self._one_by_one)(state, key)

    def _one_by_one(self, state: SequenceState, key: int) -> Stream:
        buffer, source = (yield state.restore()), state.input()
        state.holds(lambda: buffer)
        while len(buffer) < self._buffer_size and (arrival := (yield source)):
            buffer.append(copied(arrival))
        draws = random_keys.derived(key, state.count)
        while buffer and (arrival := (yield source)):
            index = next(draws) % len(buffer)
            chosen, buffer[index] = buffer[index], copied(arrival)
            yield state.forwarded(chosen)
        while buffer:
            yield state.forwarded(*_drain(buffer, [next(draws)]))

    def _in_runs(self, state: SequenceState, key: int) -> Stream:
        kept, source, size = HeldRows(), state.input(), 0
        if restored := (yield state.restore()):
            size = len(kept.add(Run.of(restored)))
        del restored
        while size < self._buffer_size and (run := (yield Asking(source.peek))):
            source.advance(count := len(kept.add(run.cut(0, self._buffer_size - size))))
            size += count
        # For each place in the buffer, its element's number in `kept`.
        held: Any = np.arange(size)
        state.holds(lambda: kept.addresses(np.array(held, np.int64)))

        def draws(count: int) -> Keys:
            return random_keys.derive_each(key, np.arange(state.count, state.count + count))

        def replace(before: int, after: int) -> None:
            held[places[before:after]] = arrivals[before:after]
            source.advance(after - before)

        while size and (run := (yield Asking(source.peek))):
            held = kept.compacted(held)
            arrivals, places = kept.add(run), (draws(len(run)) % np.uint64(size)).view(np.int64)
            chosen, order = held[places], places.argsort(kind="stable")
            # Where a place is drawn again, what leaves is the arrival that was put there last.
            is_again = places[order[1:]] == places[order[:-1]]
            chosen[order[1:][is_again]] = arrivals[order[:-1][is_again]]
            del run
            yield Planned(state.forwarded_run(kept.take(chosen)), replace)

        def remove(before: int, after: int) -> None:
            _drain(held, drawn[before:after])

        held, ahead = held.tolist(), held.tolist()
        while ahead:
            drawn = draws(min(len(ahead), _DRAINED_AT_ONCE)).tolist()
            yield Planned(state.forwarded_run(kept.take(np.array(_drain(ahead, drawn)))), remove)


def _drain(buffer: list[Any], draws: list[int]) -> list[Any]:
    """Take an element out of the buffer for each draw."""
    taken = []
    for draw in draws:
        index = draw % len(buffer)
        taken.append(buffer[index])
        buffer[index] = buffer[-1]
        buffer.pop()
    return taken


def _require_length(operation: str, source: Node, length: int | None) -> int:
    if not source.random_access or source.endless or length is None:
        raise ArgumentError(
            f"{operation} needs an input with random access and an end. Move it before the first "
            "filter, flat_map, endless repeat or other operation that loses them."
        )
    return length


def _require_unsharded(operation: str, source: Node) -> None:
    if source.sharded:
        raise ArgumentError(
            f"{operation} refers to the whole of its input, but after sharding_filter each rank "
            "has only a part. Move it before sharding_filter."
        )


class Select(Reorder):
    """The elements at the given indices, in that order."""

    name = "select"

    def __init__(self, source: Node, length: int | None, indices: ArrayLike) -> None:
        super().__init__(source)
        length = _require_length(self.name, source, length)
        _require_unsharded(self.name, source)
        chosen = np.asarray(indices)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise ArgumentError(
                "select: indices must be a flat sequence of integers. For a mask, pass "
                "numpy.flatnonzero(mask)."
            )
        if (outside := chosen[(chosen < -length) | (chosen >= length)]).size:
            raise ArgumentError(f"select: index {outside[0]} is outside a pipe of length {length}.")
        self._indices: Indices = chosen.astype(np.int64)

    def order_arguments(self) -> dict[str, Any]:
        digest = hashlib.blake2b(self._indices.tobytes(), digest_size=8).hexdigest()
        return {"indices": f"{len(self._indices)} with hash {digest}"}

    def size(self, epoch: EpochContext) -> int:
        return len(self._indices)

    def chosen(self, epoch: EpochContext, index: Indices, pass_key: int) -> Indices:
        return np.remainder(self._indices.take(index), epoch.length(self.input))


class Sample(Reorder):
    """Draws elements at random, optionally by weight, with or without replacement."""

    name = "sample"
    varies = True

    def __init__(
        self, source: Node, length: int | None, n: int, weights: ArrayLike | None, replacement: bool
    ) -> None:
        super().__init__(source)
        available = _require_length(self.name, source, length)
        if weights is not None or not replacement:
            _require_unsharded(f"{self.name} with weights or without replacement", source)
        self._count = n
        self._replacement = replacement
        self._weights = None
        if weights is not None:
            self._weights = checked_weights(self.name, weights, available)
            self._totals = np.cumsum(self._weights)
            available = int(np.count_nonzero(self._weights))
        if n > available and not (replacement and available):
            raise ArgumentError(
                f"sample: can't draw {n} from {available} elements"
                + (". Ask for fewer, or pass replacement=True." if available else ".")
            )
        self._last_draw: tuple[int, Indices] | None = None

    def order_arguments(self) -> dict[str, Any]:
        weighted = self._weights is not None
        return {"n": self._count, "replacement": self._replacement, "weighted": weighted}

    def size(self, epoch: EpochContext) -> int:
        return self._count

    def chosen(self, epoch: EpochContext, index: Indices, pass_key: int) -> Indices:
        key, length = random_keys.derive(epoch.key(self), pass_key), epoch.length(self.input)
        if self._weights is None and self._replacement:
            return (random_keys.uniform(key, index) * length).astype(np.int64)
        if self._weights is None:
            return permute(index, length, key)
        if self._replacement:
            draws: NDArray[np.float64] = random_keys.uniform(key, index) * self._totals[-1]
            return np.searchsorted(self._totals, draws, "right")
        if self._last_draw is None or self._last_draw[0] != key:
            # Sorting exponential draws divided by the weights gives the order of successive
            # weighted draws without replacement.
            with np.errstate(divide="ignore"):
                times = -np.log1p(-random_keys.uniform(key, np.arange(length))) / self._weights
            self._last_draw = key, np.argsort(times, kind="stable")[: self._count]
        return self._last_draw[1][index]


def checked_weights(operation: str, weights: ArrayLike, count: int) -> NDArray[np.float64]:
    try:
        checked = np.array(weights, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"{operation}: weights must be numbers ({error}).") from None
    if checked.shape != (count,):
        raise ArgumentError(
            f"{operation}: give {count} weights, one for each, not an array of shape "
            f"{checked.shape}."
        )
    if not (np.isfinite(checked).all() and (checked >= 0).all() and checked.any()):
        raise ArgumentError(f"{operation}: weights must be finite, not negative and not all zero.")
    with np.errstate(over="ignore"):
        if np.isinf(2 * checked.sum()):
            raise ArgumentError(f"{operation}: the weights are too large to add. Scale them down.")
    return checked
