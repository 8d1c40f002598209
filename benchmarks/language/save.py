"""Tokenizing a corpus once, into files."""

import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.isolation import in_fresh_process
from benchmarks.language import gpt2, text_loaders
from benchmarks.language.real_text import RealText, real_text
from benchmarks.ranks.benchmark import Benchmark, Figure, Setup, ratios, token_rate
from benchmarks.ranks.runs import require_same
from benchmarks.workload import WORKERS


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def _require_tokens(corpus: RealText, documents: Iterable[Any]) -> None:
    pairs = zip(documents, corpus.documents(), strict=True)
    require_same("their tokens", True, all(np.array_equal(*pair) for pair in pairs))


def _feedline(corpus: RealText, folder: Path) -> float:
    seconds, saved = _timed(partial(text_loaders.tokenized(corpus).save, folder, workers=WORKERS))
    _require_tokens(corpus, saved)
    return seconds


def _bare(corpus: RealText, folder: Path) -> float:
    return _timed(partial(sum, text_loaders.bare_tokenizer(corpus.tokenizer, corpus.texts())))[0]


def _tokenized_table(tokenizer: str, table: Any) -> Any:
    import pyarrow as pa

    tokens, bounds = gpt2.flat_tokens(tokenizer, table["text"].to_pylist())
    column = pa.ListArray.from_arrays(bounds.astype(np.int32), tokens.astype(np.uint16))
    return pa.table({"input_ids": column})


def hugging_face_map(corpus: RealText, folder: Path) -> Callable[[], Any]:
    """Arrow in and out, with no Python list of ids. Its copy of the text is made beforehand."""
    from datasets import Dataset

    texts = Dataset.from_parquet(list(map(str, corpus.files)), cache_dir=str(folder))
    return partial(
        texts.with_format("arrow").map,
        partial(_tokenized_table, corpus.tokenizer),
        batched=True,
        num_proc=WORKERS,
        remove_columns="text",
    )


def _hugging_face(corpus: RealText, folder: Path) -> float:
    import multiprocess

    # As in a user's script. It would else follow this process's start method, and import anew.
    multiprocess.set_start_method("fork", force=True)
    seconds, mapped = _timed(hugging_face_map(corpus, folder))
    _require_tokens(corpus, mapped.data["input_ids"].to_numpy())
    return seconds


def _run(write: Callable[[RealText, Path], float], corpus: RealText, parent: Path) -> float:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return in_fresh_process(write, corpus, Path(folder) / "tokens")


def _measure(setup: Setup) -> list[Figure]:
    corpus = real_text(setup)
    millions = sum(map(len, corpus.documents())) / 1e6
    writers = {"save": _feedline, "fastokens alone": _bare, "datasets.map": _hugging_face}
    runs = {name: partial(_run, write, corpus, setup.folder) for name, write in writers.items()}
    results, figures = setup.in_turns(runs), []
    for name, seconds, target in zip(runs, results, (None, 0.8, 2), strict=True):
        writer = None if writers[name] is _bare else name
        figures.append(token_rate(name, [millions / s for s in seconds], writer))
        figures.append(Figure("  seconds", seconds))
        if target:
            ratio = ratios(seconds, results[0])
            figures.append(Figure("  save's speed over that", ratio, at_least=target))
    return figures


SAVE = Benchmark(
    "save", f"pretrain's text to files of tokens, in {WORKERS} processes; with the start", _measure
)
