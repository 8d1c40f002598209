"""Generated text in Parquet files, a tokenizer trained on it, and a pipe for pre-training."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import feedline as fl
from feedline import datasets

ROW_LENGTH, BATCH_SIZE, SHUFFLE_BUFFER, EOS = 2048, 8, 1000, 0
DOCUMENTS = 2400
SHORTEST_TOKENS = 64
_FILES, _ROW_GROUP, _WORDS, _VOCABULARY, _TRAINING_DOCUMENTS = 8, 125, 50_000, 16_000, 1000
_LETTERS = list("etaoinshrdlcumwfgypbvkjxqz")


class Corpus(NamedTuple):
    files: list[Path]
    tokenizer: Path
    documents: int


@cache
def generated_texts(documents: int) -> list[str]:
    """Words by Zipf's law. As on the web, half of the texts have under 350, and a few thousands."""
    rng = np.random.default_rng(0)

    def zipf(kinds: int, size: int) -> NDArray[np.int64]:
        weights = 1 / (np.arange(kinds) + 2.7)
        return rng.choice(kinds, size, p=weights / weights.sum())

    # Frequent words are short.
    sizes = 1 + rng.poisson(0.6 * np.log(np.arange(_WORDS) + 2))
    letters = np.array(_LETTERS)[zipf(len(_LETTERS), sizes.sum())]
    words = np.array(["".join(word) for word in np.split(letters, sizes.cumsum()[:-1])], object)
    lengths = rng.lognormal(np.log(350), 1, documents).clip(5, 20_000).astype(int)
    drawn = words[zipf(_WORDS, lengths.sum())]
    drawn[rng.random(len(drawn)) < 0.06] += "."
    return [" ".join(text) for text in np.split(drawn, lengths.cumsum()[:-1])]


@cache
def write_corpus(folder: Path, documents: int) -> Corpus:
    # Imported here, since a trainer needs neither.
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tokenizers import ByteLevelBPETokenizer

    # The workers are the only parallelism, here as in any loader.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts, folder = generated_texts(documents), folder / f"corpus-{documents}"
    folder.mkdir()
    files = [folder / f"text-{number}.parquet" for number in range(_FILES)]
    for number, file in enumerate(files):
        pq.write_table(pa.table({"text": texts[number::_FILES]}), file, row_group_size=_ROW_GROUP)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        texts[:_TRAINING_DOCUMENTS], _VOCABULARY, show_progress=False, special_tokens=["<eos>"]
    )
    tokenizer.save(str(saved := folder / "tokenizer.json"))
    return Corpus(files, saved, documents)


@cache
def loaded_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(path))


def tokenize(tokenizer: Path, row: dict[str, str]) -> NDArray[np.int32]:
    return np.array(loaded_tokenizer(tokenizer).encode(row["text"]).ids, np.int32)


@cache
def _remembered(tokenizer: Path, text: str) -> NDArray[np.int32]:
    return tokenize(tokenizer, {"text": text})


def _tokenize_once(tokenizer: Path, row: dict[str, str]) -> NDArray[np.int32]:
    return _remembered(tokenizer, row["text"]).copy()


def is_long_enough(tokens: NDArray[np.int32]) -> bool:
    return len(tokens) >= SHORTEST_TOKENS


def packed(documents: fl.Pipe, eos: int = EOS) -> fl.Pipe:
    # After a skip the shuffle stays a buffer of documents, as it is in the peers.
    shuffled = documents.filter(is_long_enough).skip(0).shuffle(SHUFFLE_BUFFER)
    return shuffled.pack(ROW_LENGTH, eos=eos, last="drop").batch(BATCH_SIZE).collate()


def pretraining_pipe(corpus: Corpus) -> fl.Pipe:
    return packed(datasets.Parquet(corpus.files).map(partial(tokenize, corpus.tokenizer)))


def repeating_pipe(corpus: Corpus) -> fl.Pipe:
    """The same without end. Each worker remembers the tokens, so that two can feed many ranks."""
    rows = datasets.Parquet(corpus.files).repeat()
    return packed(rows.map(partial(_tokenize_once, corpus.tokenizer)))
