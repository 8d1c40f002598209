"""The batchify functions. `Stack` on dicts of arrays is "batch and collate", among operations."""

from collections.abc import Callable
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, lists_of, samples, stacked
from feedline import batchify


def _tokens(given: Input) -> list[np.ndarray]:
    """Rows of up to 64 tokens, or of up to 4,096 if they are `large`."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 4096 if given.shape == "large" else 64, given.count)
    return [rng.integers(1, 50_000, length) for length in lengths]


def _work(data: list[Any], function: Any, plain: Callable[[list[Any]], Any]) -> Work:
    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE).collate(function),
        lambda: map(plain, lists_of(data)),
    )


def _padded(rows: list[Any]) -> np.ndarray:
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for number, row in enumerate(rows):
        batch[number, : len(row)] = row
    return batch


@case("Stack of lists", small=1000)
def stack_lists(given: Input) -> Work:
    return _work([sample["x"].tolist() for sample in samples(given)], batchify.Stack(), np.array)


@case("Pad", small=2000, large=256)
def pad(given: Input) -> Work:
    return _work(_tokens(given), batchify.Pad(), _padded)


@case("Pad of lists, with a mask", small=500, large=64)
def pad_lists(given: Input) -> Work:
    def plain(rows: list[Any]) -> Any:
        batch = _padded(rows)
        return batch, np.arange(batch.shape[1]) < np.array(list(map(len, rows)))[:, None]

    return _work([row.tolist() for row in _tokens(given)], batchify.Pad(return_mask=True), plain)


@case("Pad of several axes", small=1000)
def pad_frames(given: Input) -> Work:
    def plain(rows: list[Any]) -> np.ndarray:
        batch = np.zeros((len(rows), max(map(len, rows)), 8), np.float32)
        for number, row in enumerate(rows):
            batch[number, : len(row)] = row
        return batch

    frames = [np.ones((len(row), 8), np.float32) for row in _tokens(given)]
    return _work(frames, batchify.Pad(axes=0), plain)


@case("Jagged", small=2000)
def jagged(given: Input) -> Work:
    def plain(rows: list[Any]) -> Any:
        return np.concatenate(rows), np.cumsum([0, *map(len, rows)])

    return _work(_tokens(given), batchify.Jagged(), plain)


@case("Packed", small=1000, large=128)
def packed(given: Input) -> Work:
    def plain(rows: list[Any]) -> Any:
        ids, lengths = np.concatenate(rows)[None], list(map(len, rows))
        bounds, labels = np.cumsum([0, *lengths]), ids.copy()
        labels[0, bounds[:-1]] = -100
        positions = np.concatenate(list(map(np.arange, lengths)))[None]
        batch = {"input_ids": ids, "labels": labels, "position_ids": positions, "use_cache": False}
        batch |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], bounds)
        return batch | dict.fromkeys(["max_length_q", "max_length_k"], max(lengths))

    return _work(_tokens(given), batchify.Packed(), plain)


@case("Group", small=2000, wide=256)
def group(given: Input) -> Work:
    def plain(rows: list[Any]) -> Any:
        fields = {name: [row[name] for row in rows] for name in rows[0]}
        return {name: (_padded if name == "x" else stacked)(each) for name, each in fields.items()}

    data = [{**sample, "x": x} for sample, x in zip(samples(given), _tokens(given), strict=True)]
    return _work(data, batchify.Group({"x": batchify.Pad()}, default=batchify.Stack()), plain)


@case("Append", small=1000)
def append(given: Input) -> Work:
    return _work(_tokens(given), batchify.Append(), lambda rows: [row[None].copy() for row in rows])


@case("AsList", small=2000)
def as_list(given: Input) -> Work:
    return _work(_tokens(given), batchify.AsList(), list)
