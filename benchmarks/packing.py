"""How full packed rows are, beside those of TRL's best fit, and how even `balance` makes ranks."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
from benchmarks.agreement import Disagreement
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios

_DOCUMENTS, _WINDOW, _SHORTEST = 20_000, 1000, 10

_SAMPLE_ROW, _IMAGE_TOKENS = 2048, 256
_RANKS, _ROWS_A_RANK, _LONG_ROW, _STEPS = 64, 4, 32_768, 8
# A 7B model's operations for a token, and for the square of a document's length under causal
# attention, with 32 layers that are 4,096 wide.
_A_TOKEN, _A_SQUARE = 6 * 7e9, 6 * 32 * 4096


class _Chats(NamedTuple):
    """Log-normal lengths, the row's length, and the least fill in percent."""

    median: int
    sigma: float
    length: int
    target: float | None = 99


_CASES = {
    "Instructions": _Chats(150, 0.8, 2048),
    "Mixed chats": _Chats(400, 0.9, 2048),
    "Long dialogues": _Chats(1100, 0.45, 4096),
    # Many of these are about half a row long, with few short ones to go beside them.
    "Dialogues in short rows": _Chats(900, 0.45, 2048, None),
    "Long dialogues in short rows": _Chats(1100, 0.45, 2048, None),
}


class _Result(NamedTuple):
    percent_full: float
    microseconds_a_document: float


def _timed(pack: Callable[[], list[int]], lengths: np.ndarray, length: int) -> _Result:
    """`pack` gives each row's number of tokens."""
    start = time.process_time()
    filled = pack()
    seconds = time.process_time() - start
    if sum(filled) != lengths.sum():
        raise Disagreement(f"The rows hold {sum(filled):,} tokens of {lengths.sum():,}.")
    return _Result(100 * sum(filled) / len(filled) / length, 1e6 * seconds / len(lengths))


def _feedline(documents: list[dict[str, Any]], length: int) -> list[int]:
    rows = fl.source(documents).pack(length, split=False, buffer_size=_WINDOW)
    return [np.count_nonzero(row["segment_ids"]) for row in rows]


def _trl(pack_dataset: Any, table: Any, length: int) -> list[int]:
    # Its default, "bfd", would lose the ends of long documents.
    rows = pack_dataset(table, length, "bfd_split", {"batch_size": _WINDOW})
    return [sum(sizes) for sizes in rows.data["seq_lengths"].to_pylist()]


def _samples_with_images(setup: Setup) -> list[Figure]:
    rng, count = np.random.default_rng(0), setup.scaled(_DOCUMENTS)
    text = rng.lognormal(np.log(150), 0.9, count).astype(int) + 1
    images = rng.choice(4, count, p=[0.2, 0.5, 0.2, 0.1])
    lengths = np.minimum(text + _IMAGE_TOKENS * images, _SAMPLE_ROW)
    samples = fl.source(lengths.tolist())

    def result(lists: fl.Pipe) -> _Result:
        return _timed(lambda: list(map(sum, lists)), lengths, _SAMPLE_ROW)

    fitted = result(samples.pack_samples(int, _SAMPLE_ROW))
    similar = result(samples.batch_by_size(int, _SAMPLE_ROW, padded=False))
    name = f"pack_samples, with images (lists of {_SAMPLE_ROW}): % full"
    return [
        Figure(name, [fitted.percent_full], at_least=98),
        Figure("  batch_by_size's % full", [similar.percent_full]),
        Figure("  CPU microseconds a sample", [fitted.microseconds_a_document]),
    ]


def _cost(row: dict[str, Any]) -> float:
    lengths = np.bincount(row["segment_ids"])[1:]
    return float(_A_TOKEN * lengths.sum() + _A_SQUARE * (lengths**2).sum())


def _balance(setup: Setup) -> list[Figure]:
    count = setup.scaled(_STEPS) * _RANKS * _ROWS_A_RANK
    # Twice as many documents as fill the rows.
    lengths = np.random.default_rng(0).lognormal(np.log(1000), 1.5, 22 * count).astype(int)
    rows = fl.source(lengths).map(partial(np.ones, dtype=np.uint8)).pack(_LONG_ROW).take(count)
    start = time.process_time()
    costs = fl.source(list(map(_cost, rows)))  # packed once, and not again for each rank
    seconds = time.process_time() - start

    def percent_over_mean(balance: Callable[[Any], float] | None) -> float:
        pipe = costs.batch(_ROWS_A_RANK, balance=balance)
        ranks = (fl.Loader(pipe, workers=0, rank=n, world_size=_RANKS) for n in range(_RANKS))
        sums = np.array([list(map(sum, loader)) for loader in ranks])
        return float(100 * (sums.max(0).sum() / sums.mean(0).sum() - 1))

    name = f"balance, {_RANKS} ranks with {_ROWS_A_RANK} rows of {_LONG_ROW}: slowest, % over mean"
    return [
        Figure(name, [percent_over_mean(float)], at_most=3),
        Figure("  Without balance", [percent_over_mean(None)]),
        Figure("  CPU microseconds to pack a row and take its cost", [1e6 * seconds / count]),
    ]


def _measure(setup: Setup) -> list[Figure]:
    import datasets
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    figures, count = [], setup.scaled(_DOCUMENTS)
    for case, (median, sigma, length, target) in _CASES.items():
        lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
        lengths = lengths.astype(int) + _SHORTEST
        tokens = [np.ones(size, np.int32) for size in lengths]
        table = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
        packers = {
            "Feedline": partial(_feedline, [{"input_ids": t, "labels": t} for t in tokens], length),
            "TRL": partial(_trl, pack_dataset, table, length),
        }
        runs = {name: partial(_timed, pack, lengths, length) for name, pack in packers.items()}
        (ours, our_cpu), (theirs, their_cpu) = (zip(*r, strict=True) for r in setup.in_turns(runs))
        figures += [
            Figure(f"{case} (median {median}, rows of {length}): % full", ours, at_least=target),
            Figure("  TRL's % full", theirs),
            Figure("  Ratio to TRL", ratios(ours, theirs), at_least=1),
            Figure("  CPU microseconds a document", our_cpu),
            Figure("  TRL's CPU microseconds a document, within Arrow", their_cpu),
        ]
    return [*figures, *_samples_with_images(setup), *_balance(setup)]


PACKING = Benchmark(
    "packing", f"whole documents with labels, best fit among {_WINDOW:,}, beside TRL", _measure
)
