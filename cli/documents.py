"""Reading samples again from where their origins point, as their sources gave them."""

import json
import os
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from feedline import datasets
from feedline.client.stats import BatchInfo
from feedline.datasets.lines.csv_rows import Layout
from feedline.datasets.lines.line_rows import LineFormat
from feedline.datasets.saved.manifest import read_manifest
from feedline.datasets.saved.source import SavedSource
from feedline.errors import DataError, FeedlineError
from feedline.fingerprint import lasting
from feedline.graph.failure import BadRow, described
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.graph.origins import Origin, codes_in, unpacked_origins
from feedline.ops.sharding import BlockReader
from feedline.pipes.pipe import Pipe
from feedline.protocol.errors import scrubbed
from feedline.storage import compression
from feedline.stream.epoch import element

_TEXT_FIELD = "text"
# What decides which lines of a file are rows.
_ROW_RULES = (Layout, None), (LineFormat, "keeps")
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxother, _SHORT.maxdict, _SHORT.maxlist = 10_000, 200, 100, 100


class Document(NamedTuple):
    """One sample of a step, and how its source finds it."""

    origin: Origin
    source: Node
    position: int
    detail: int


def documents_by_row(info: BatchInfo) -> list[list[Document]]:
    """Call it before anything has read `info.origins`."""
    codes = info._codes
    assert codes
    rows = unpacked_origins(info.index if info._origins is None else info._origins).tolist()

    def documents(code: int) -> Iterator[Document]:
        for source, _, index, detail in codes._traced([code]):
            # A saved element may join several samples.
            yield from (Document(origin, source, index, detail) for origin in codes.origins(code))

    return [[each for code in codes_in(row) for each in documents(code)] for row in rows]


def texts_of(documents: Iterable[Document], field: str | None) -> dict[Document, dict[str, str]]:
    """For each, its "text", or the "error" that kept it from being read."""
    groups: dict[tuple[Node, str | None], list[Document]] = defaultdict(list)
    for document in dict.fromkeys(documents):
        groups[document.source, document.origin.path].append(document)
    texts: dict[Document, dict[str, str]] = {}
    for (source, path), group in groups.items():
        try:
            samples = list(_samples(source, path, group))
        except FeedlineError as error:
            samples = [BadRow(error)] * len(group)
        texts.update(zip(group, (_text(sample, field) for sample in samples), strict=True))
    return texts


def _samples(source: Node, path: str | None, group: list[Document]) -> Iterator[Any]:
    if isinstance(source, BlockReader):
        yield from source.samples_at([document.detail for document in group])
    elif path and isinstance(source, SavedSource):
        reader = _reader_of(path)
        _require_same_rows(source, reader, path)
        yield from reader.samples_at([reader.detail_of(each.origin.index) for each in group])
    elif not source.random_access:
        raise DataError("an iterable can't be asked for one sample. Print it in the pipe's code.")
    else:
        for document in group:
            try:
                yield element(source, document.position)
            except FeedlineError as error:
                yield BadRow(error)


def _reader_of(path: str) -> BlockReader:
    """The pipe that read this file is gone, so its name has to say what it is."""
    json_lines = partial(datasets.JSONLines, scan=False)
    csv = partial(datasets.CSV, scan=False)
    readers: dict[str, Callable[[list[str]], Pipe]] = {
        **dict.fromkeys([".parquet", ".pq"], datasets.Parquet),
        **dict.fromkeys([".jsonl", ".ndjson", ".json"], json_lines),
        **dict.fromkeys([".csv", ".tsv"], csv),
        ".txt": partial(datasets.TextLines, scan=False),
    }
    if not (read := readers.get(PurePosixPath(compression.inner_name(path)).suffix.lower())):
        raise DataError(f"only {', '.join(readers)} files are read behind a saved folder.")
    reader = read([path])._node
    assert isinstance(reader, BlockReader)
    return reader


def _require_same_rows(saved: SavedSource, reader: BlockReader, path: str) -> None:
    """A row's number means another row in a changed file, or to a reader with other arguments."""
    manifest = read_manifest(saved._data._folder)
    then = manifest and manifest.fingerprint
    if not isinstance(then, dict):
        raise DataError("the saved folder doesn't say how this file was read.")
    now, _ = lasting.fingerprint(Graph(reader), os.devnull, lambda _: False)
    if any(then["files"].get(file, version) != version for file, version in now["files"].items()):
        raise DataError(f"{path} has changed since the save, so its rows may have moved.")
    labels, label = {each for each, _ in then["operations"]}, now["operations"][0][0]
    # A streaming data set counts the rows of a file after its own filters.
    is_same = label in labels and "source(HuggingFace)" not in labels
    for kind, part in _ROW_RULES:
        rules = _parts(now["operations"], kind, part)
        is_same &= not rules or rules == _parts(then["operations"], kind, part)
    if not is_same:
        raise DataError(
            f"the saved pipe may have counted rows otherwise than {label} with default arguments. "
            "Look this row up with the source that the pipe had."
        )


def _parts(description: Any, kind: type, part: str | None) -> set[str]:
    """What a fingerprint says of each object of this class, or of one attribute of it."""
    if isinstance(description, dict):
        if str(description.get("its class")).startswith(f"{kind.__module__}.{kind.__name__}#"):
            return {json.dumps(description.get(part) if part else description, sort_keys=True)}
        description = list(description.values())
    inner = description if isinstance(description, list) else []
    return {found for each in inner for found in _parts(each, kind, part)}


def _text(sample: Any, field: str | None) -> dict[str, str]:
    if isinstance(sample, BadRow):
        return {"error": scrubbed(described(sample.error))}
    if isinstance(sample, Mapping) and (field or _TEXT_FIELD) in sample:
        sample = sample[field or _TEXT_FIELD]
    elif isinstance(sample, Mapping) and field:
        return {"error": f"it has {_SHORT.repr(list(sample))}, not {field!r}. Check --field."}
    return {"text": sample if isinstance(sample, str) else _SHORT.repr(sample)}
