"""The pre-training pipe on one rank, beside its peers and beside the tokenizer alone."""

import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import click
import numpy as np

from benchmarks.isolation import in_fresh_process
from benchmarks.language import text_loaders
from benchmarks.language.packed_rows import RowCheck
from benchmarks.language.real_text import RealText, real_text
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios, token_rate
from benchmarks.ranks.corpus import is_long_enough
from benchmarks.timing import cpu_seconds, family
from benchmarks.workload import WORKERS

# The part of the pass that is timed: after the start, and before the shuffle buffers drain.
_STEADY = 0.15, 0.8
_FEEDLINE, _BARE = "Feedline with text.Tokenize", "fastokens alone"
_PLAIN = "Feedline with a map of tokenizers 0.23"
# Each loader, and how many times as fast as it Feedline should be.
_LOADERS = {
    _FEEDLINE: (text_loaders.feedline, None),
    _PLAIN: (text_loaders.plain_map, 15),
    "Hugging Face": (text_loaders.hugging_face, 1),
    "Grain": (text_loaders.grain, 1),
    "Zephon": (text_loaders.zephon, 1),
}
# The slow tokenizer has the same pace throughout, so it reads only so many of the files.
_FILES_OF_PLAIN = 4


class _Pass(NamedTuple):
    tokens_a_second: float
    cpu_a_token: float
    whole_tokens_a_second: float


def _timed(counts: Iterator[int], total: int) -> _Pass:
    """The rate is the slope of a fitted line, since some loaders give their batches in bursts."""
    began, count = time.perf_counter(), 0
    points, cpu = [], []
    for more in counts:
        count += more
        if len(cpu) < 2 and count >= _STEADY[len(cpu)] * total:
            cpu.append((time.perf_counter(), cpu_seconds(family())))
        ended = time.perf_counter()
        if len(cpu) == 1:
            points.append((count, ended - began))
    if len(cpu) < 2:
        raise click.ClickException(f"A loader gave only {count:,} of {total:,} tokens.")
    seconds_a_token = np.polyfit(*np.transpose(points), 1)[0]
    elapsed, used = np.subtract(cpu[1], cpu[0])
    return _Pass(1 / seconds_a_token, used / elapsed * seconds_a_token, count / (ended - began))


def _run_loader(name: str, corpus: RealText) -> _Pass:
    if name == _PLAIN:
        corpus = corpus._replace(files=corpus.files[:_FILES_OF_PLAIN])
    check = RowCheck(name, list(filter(is_long_enough, corpus.documents())))

    def counts() -> Iterator[int]:
        for batch in _LOADERS[name][0](corpus):
            check.keep(batch)
            yield batch.size

    result = _timed(counts(), check.due)
    check.finish()
    return result


def _run_bare(corpus: RealText) -> _Pass:
    total = sum(len(each) + 1 for each in corpus.documents())
    return _timed(text_loaders.bare_tokenizer(corpus.tokenizer, corpus.texts()), total)


def _measure(setup: Setup) -> list[Figure]:
    corpus = real_text(setup)
    runs = {name: partial(in_fresh_process, _run_loader, name, corpus) for name in _LOADERS}
    runs[_BARE] = partial(in_fresh_process, _run_bare, corpus)
    results = dict(zip(runs, setup.in_turns(runs), strict=True))
    rates = {name: [run.tokens_a_second / 1e6 for run in own] for name, own in results.items()}
    documents = corpus.documents()
    figures = [
        Figure("The corpus, MB", [sum(len(text.encode()) for text in corpus.texts()) / 1e6]),
        Figure("  million tokens", [sum(map(len, documents)) / 1e6]),
        Figure("  thousand documents", [len(documents) / 1e3]),
    ]
    for name, own in results.items():
        loader = None if name in (_BARE, _PLAIN) else name
        figures.append(token_rate(name, rates[name], loader))
        if name != _FEEDLINE:
            ratio = ratios(rates[_FEEDLINE], rates[name])
            target = None if name == _BARE else _LOADERS[name][1]
            figures.append(Figure("  text.Tokenize's over that", ratio, at_least=target))
        whole = [run.whole_tokens_a_second / 1e6 for run in own]
        figures.append(Figure("  over the whole pass, with imports and start", whole))
        figures.append(Figure("  CPU ns a token", [run.cpu_a_token * 1e9 for run in own]))
    return figures


PRETRAIN = Benchmark(
    "pretrain",
    f"Parquet text, GPT-2's tokenizer, filter, shuffle buffer, pack, batch; {WORKERS} workers",
    _measure,
)
