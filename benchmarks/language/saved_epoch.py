"""Epochs from a corpus that is tokenized already, beside peers that read their own files."""

import time
from functools import partial
from pathlib import Path

from benchmarks.isolation import in_fresh_process
from benchmarks.kept_files import write_once
from benchmarks.language import saved_loaders, text_loaders
from benchmarks.language.packed_rows import RowCheck
from benchmarks.language.real_text import RealText, real_text
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios, token_rate
from benchmarks.timing import cpu_seconds, family
from benchmarks.workload import WORKERS

_SECONDS = 2
_FEEDLINE, _LITDATA = "Feedline", "LitData's TokensLoader"
_NO_WORKERS = "IndexedDataset in the trainer's own loop"
_LOADERS = {
    _FEEDLINE: saved_loaders.feedline,
    "Hugging Face's Arrow": saved_loaders.hugging_face,
    "Megatron's IndexedDataset": saved_loaders.megatron_indexed,
    "Megatron's GPTDataset": saved_loaders.megatron_gpt,
    _LITDATA: saved_loaders.litdata,
    _NO_WORKERS: partial(saved_loaders.megatron_indexed, workers=0),
}


def _save(corpus: RealText, folder: Path) -> None:
    text_loaders.tokenized(corpus).save(folder, workers=WORKERS)


def _run(name: str, corpus: RealText, folder: Path) -> tuple[float, float]:
    """Million tokens a second, and CPU ns a token, in whole epochs after one that is checked."""
    check = RowCheck(name, corpus.documents())
    with _LOADERS[name](folder) as epoch:
        for batch in epoch():
            check.keep(batch)
        began, cpu, tokens = time.perf_counter(), cpu_seconds(family()), 0
        while (seconds := time.perf_counter() - began) < _SECONDS:
            tokens += sum(batch.size for batch in epoch())
        cpu = cpu_seconds(family()) - cpu
    check.finish(shuffles_documents=name != _LITDATA)
    return tokens / seconds / 1e6, cpu / tokens * 1e9


def _measure(setup: Setup) -> list[Figure]:
    corpus = real_text(setup)
    setup.show_progress("Writing each library's files")
    peers = write_once(corpus.folder / "peers", saved_loaders.write_peers_files, corpus)
    in_fresh_process(_save, corpus, saved := setup.folder / "saved-epoch")
    runs = {
        name: partial(in_fresh_process, _run, name, corpus, saved if name == _FEEDLINE else peers)
        for name in _LOADERS
    }
    figures, rates = [], {}
    for name, rounds in zip(runs, setup.in_turns(runs), strict=True):
        rates[name], cpu = zip(*rounds, strict=True)
        figures.append(token_rate(name, rates[name], name))
        if name != _FEEDLINE:
            ratio, target = (
                ratios(rates[_FEEDLINE], rates[name]),
                None if name == _NO_WORKERS else 2,
            )
            figures.append(Figure("  Feedline's over that", ratio, at_least=target))
        figures.append(Figure("  CPU ns a token", cpu))
    return figures


SAVED_EPOCH = Benchmark(
    "saved-epoch",
    f"pretrain's tokens from files; shuffle, pack, batch; {WORKERS} workers",
    _measure,
)
