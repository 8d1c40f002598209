"""Real prose and code in Parquet files, from the packages that are installed.

The prose is their documentation and docstrings, and the code is the rest of their Python files.
"""

import hashlib
import inspect
import re
import sysconfig
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.kept_files import CACHE, write_once
from benchmarks.language import gpt2
from benchmarks.ranks.benchmark import Setup

_CHARACTERS, _LEAST_CHARACTERS, _FILES, _ROW_GROUP = 150_000_000, 100_000_000, 16, 250
_MEDIAN_CHARACTERS, _SHORTEST_UNIQUE_LINE = 2500, 16
_PATTERNS = "*.py", "*.md", "*.rst", "METADATA"
_DOCSTRING = re.compile(r'(?<=:\n) *r?"""(.*?)"""\n', re.DOTALL)


class RealText(NamedTuple):
    # It lasts from run to run, so the peers' prepared files go there too.
    folder: Path
    files: list[Path]
    tokenizer: str

    def texts(self) -> list[str]:
        import pyarrow.parquet as pq

        return [text for file in self.files for text in pq.read_table(file)["text"].to_pylist()]

    def documents(self) -> list[NDArray[np.uint16]]:
        """The tokens that are due of each text."""
        stored = (np.load(self.folder / f"{file.stem}.npz") for file in self.files)
        return [each for file in stored for each in gpt2.split(file["tokens"], file["bounds"])]


def real_text(setup: Setup) -> RealText:
    size, tokenizer = setup.scaled(_CHARACTERS, 4_000_000), gpt2.tokenizer_file()
    installed = sorted({f"{each.name} {each.version}" for each in distributions()})
    key = hashlib.sha256(f"{installed}{Path(__file__).read_text()}".encode()).hexdigest()[:12]
    folder = CACHE / f"text-{size}-{key}"
    setup.show_progress(f"Gathering text in {folder}")
    write_once(folder, _write, size, tokenizer)
    return RealText(folder, sorted(folder.glob("parquet/*")), tokenizer)


def _prose_and_code(rng: np.random.Generator) -> Iterator[str]:
    root = Path(sysconfig.get_path("purelib"))
    files = sorted(file for pattern in _PATTERNS for file in root.rglob(pattern) if file.is_file())
    for number in rng.permutation(len(files)):
        text = files[number].read_text("utf-8", "replace").replace(gpt2.EOS_TEXT, "")
        if files[number].suffix == ".py":
            parts = _DOCSTRING.split(text)
            yield "\n\n".join(map(inspect.cleandoc, parts[1::2]))
            text = "".join(parts[::2])
        yield text


def _without_repeats(text: str, seen: set[str]) -> str:
    """Licences and copied code would flatter a tokenizer that remembers words."""
    kept = []
    for line in text.splitlines():
        if len(content := line.strip()) >= _SHORTEST_UNIQUE_LINE:
            if content in seen:
                continue
            seen.add(content)
        # Blank lines, brackets and the like would pile up where repeated lines are left out.
        elif not kept or (content and len(kept[-1].strip()) < _SHORTEST_UNIQUE_LINE):
            continue
        if content or kept[-1].strip():
            kept.append(line)
    return "\n".join(kept)


def _gathered(size: int) -> list[str]:
    """Files are cut at line ends, to log-normal lengths as on the web."""
    rng, seen, texts, total = np.random.default_rng(0), set[str](), [], 0
    for whole in _prose_and_code(rng):
        text, start = _without_repeats(whole, seen), 0
        while start < len(text):
            length = int(rng.lognormal(np.log(_MEDIAN_CHARACTERS), 1))
            stop = text.find("\n", start + length) + 1 or len(text)
            texts.append(text[start:stop])
            start = stop
        if (total := total + len(text)) >= size:
            break
    if total < min(size, _LEAST_CHARACTERS):
        raise click.ClickException(
            f"The installed packages have only {total:,} characters. Run this with `make bench`."
        )
    return [texts[number] for number in rng.permutation(len(texts))]


def _write(folder: Path, size: int, tokenizer: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = _gathered(size)
    (folder / "parquet").mkdir()
    for number in range(_FILES):
        own, file = texts[number::_FILES], folder / "parquet" / f"{number:02}.parquet"
        pq.write_table(pa.table({"text": own}), file, row_group_size=_ROW_GROUP)
        tokens, bounds = gpt2.flat_tokens(tokenizer, own)
        np.savez(folder / file.stem, tokens=tokens.astype(np.uint16), bounds=bounds)
