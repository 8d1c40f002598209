"""`JSONLines`."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from feedline import arguments
from feedline.batchify.arrays import LARGEST_EXACT_IN_FLOAT64
from feedline.datasets.file_sources import checked_columns, chosen
from feedline.datasets.lines import scans, text
from feedline.datasets.lines.line_rows import LineFormat, LineRows
from feedline.datasets.lines.scans import Facts
from feedline.datasets.lines.text import Block, Record, Span
from feedline.errors import DataError
from feedline.graph.failure import BadRow
from feedline.storage import compression, files

# Every sample gets every key, which can't be meant if the keys are themselves data.
MOST_KEYS = 100_000
# Of one line. Each takes 20 to 80 times as much memory as it has characters.
MOST_CONTAINERS = 1 << 22
# So many keys besides the chosen ones are noted, to be listed if `columns` has a typo.
_LISTED_KEYS = 100

# What a column holds, as bits: the kinds of its values, and above them those of its lists' items.
_INT, _FLOAT, _LIST, _OTHER = 1, 2, 4, 8
_KINDS = {type(None): 0, int: _INT, float: _FLOAT, list: _LIST}
_ITEMS = 4


class JSONLines(LineRows):
    r"""The JSON value on each line, which is usually a dict.

    The scan makes the top level of the dicts a table, so that they collate. Every dict gets every
    key, and a missing one counts as a null. Nested values come as written.

    | In all files, a key has | Its value |
    |---|---|
    | Floats, with or without integers | A float. A null is NaN. |
    | Lists of numbers | An int64 or float64 array. A list of integers with a null stays a list. |
    | Anything else, or several kinds | As written |

    Args:
        columns: The keys to keep, by default all.
        scan: False starts at once, without a length or random access. All values then come as
            written, and a key in `columns` that a line lacks is `None`.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("rows.jsonl").write_text('{"text": "a", "ids": [1, 2]}\n{"text": "b"}\n')
        >>> list(datasets.JSONLines("rows.jsonl"))
        [{'text': 'a', 'ids': array([1, 2])}, {'text': 'b', 'ids': None}]

    Notes:
        Every line that `json` reads is a sample. But a file that is one array of objects is
        refused, and so is a `.json` file that is any one array. An integer that the conversion
        would change stays as written. The files may have 100,000 keys, and a line 4,194,304 lists
        and objects.

        Of a compressed file, the scan reads all lines, since any may bring a new key. With
        `columns` it stops after 100 lines, or once each column has had a string, a boolean, an
        object or a list of such. A column of numbers takes all lines.
    """

    def __init__(
        self,
        paths: files.Paths,
        columns: Sequence[str] | None = None,
        *,
        encoding: str = "utf-8",
        scan: bool = True,
        storage_options: files.StorageOptions = None,
    ) -> None:
        arguments.choice("JSONLines: scan", scan, (True, False))
        names = checked_columns("JSONLines", columns)
        found = files.expand("JSONLines", paths, storage_options)
        reader = _Format(encoding, names) if scan else _Unscanned(encoding, names, len(found))
        super().__init__(found, reader, scan)
        self._column_names = reader.column_names


class _Format(LineFormat):
    has_types = True

    def __init__(self, encoding: str, columns: list[str] | None) -> None:
        super().__init__("JSONLines", encoding, self._sample, str.strip)
        self._columns = columns
        self._converters: dict[str, Callable[[Any], Any]] = dict.fromkeys(columns or (), _as_is)
        self._kinds: dict[str, int] = {}
        self._array_path, self._has_lines_of_lists = "", False
        self.options.append(columns)

    @property
    def column_names(self) -> list[str]:
        return list(self._converters)

    def _sample(self, line: str) -> Any:
        value = _loaded(line)
        if type(value) is dict and self._converters:
            return {name: to(value.get(name)) for name, to in self._converters.items()}
        if self._columns:
            raise ValueError("not a JSON object, so it has no columns. Leave columns= out.")
        return value

    def survey(self, path: str, facts: Facts) -> Iterator[Record]:
        kinds = facts["kinds"] = dict[str, int]()
        wanted, count, value = set(self._columns or ()), 0, None

        def is_settled() -> bool:
            # Without `columns`, any line may bring a key that all samples must get.
            return bool(wanted) and all(_stays_as_written(kinds.get(name, 0)) for name in wanted)

        lines = super().survey(path, facts)
        for record in scans.as_far_as_needed(path, self.encoding, lines, is_settled):
            count += 1
            try:
                value = None if record.problem else _loaded(record.text)
            except ValueError as error:
                value, record = None, record._replace(problem=str(error))
            if type(value) is dict:
                for name, field in value.items():
                    if not wanted or name in wanted or len(kinds) < _LISTED_KEYS:
                        kinds[name] = kinds.get(name, 0) | _kind(field)
                if not wanted and len(kinds) > MOST_KEYS:
                    raise text.fault(path, record, _too_many_keys())
            yield record
        facts["is_array"] = count == 1 and _is_array_of_samples(path, value)
        facts["has_lines_of_lists"] = count > 1 and type(value) is list

    def note(self, path: str, facts: Facts) -> None:
        for name, kind in facts["kinds"].items():
            if not self._columns or name in self._columns or len(self._kinds) < _LISTED_KEYS:
                self._kinds[name] = self._kinds.get(name, 0) | kind
        if not self._columns and len(self._kinds) > MOST_KEYS:
            raise DataError(f"{files.shown(path)}: with the files before it, {_too_many_keys()}")
        if facts.get("is_array"):
            self._array_path = self._array_path or path
        self._has_lines_of_lists |= facts.get("has_lines_of_lists", False)

    def settle(self, first: str) -> None:
        if kinds := self._kinds:
            names = chosen(first, list(kinds), self._columns)
            self._converters = {name: _converter(kinds[name]) for name in names}
        # Beside files with a list on each line, it is only a short one of them.
        if self._array_path and not self._has_lines_of_lists:
            raise _one_array(self._array_path)


class _Unscanned(_Format):
    """Finds a file that is one array only as it reads it, and knows nothing of the others."""

    def __init__(self, encoding: str, columns: list[str] | None, file_count: int) -> None:
        super().__init__(encoding, columns)
        self._is_only_file = file_count == 1

    def __call__(self, block: Block | Span) -> Iterator[Any]:
        samples, path = super().__call__(block), block.path
        if self.start_of(block)[1] != 0 or not (self._is_only_file or _is_named_json(path)):
            return samples
        return self._refusing_array(path, samples)

    def _refusing_array(self, path: str, samples: Iterator[Any]) -> Iterator[Any]:
        for first in islice(samples, 1):
            is_alone = _is_array_of_samples(path, first) and self._is_one_line(path)
            yield BadRow(_one_array(path)) if is_alone else first
        yield from samples

    def _is_one_line(self, path: str) -> bool:
        with suppress(compression.DamagedStream):
            return len(list(islice(LineFormat.survey(self, path, {}), 2))) == 1
        return False


def _is_named_json(path: str) -> bool:
    return compression.inner_name(path).lower().endswith(".json")


def _is_array_of_samples(path: str, value: Any) -> bool:
    return type(value) is list and (dict in map(type, value) or _is_named_json(path))


def _one_array(path: str) -> DataError:
    return DataError(
        f"{files.shown(path)} is one JSON array on one line. For its items, write each on a line, "
        "or give the loaded list to fl.source. If it is one sample, read it with "
        "TextLines(...).map(json.loads)."
    )


def _too_many_keys() -> str:
    return f"over {MOST_KEYS:,} different keys. Pass columns=, or scan=False."


def _has_too_many_containers(line: str) -> bool:
    return line.count("[") + line.count("{") > MOST_CONTAINERS


def _loaded(line: str) -> Any:
    if len(line) > MOST_CONTAINERS and _has_too_many_containers(line):
        unescaped = line.replace("\\\\", "").replace('\\"', "")
        if _has_too_many_containers(text.QUOTED.sub("", unescaped)):
            raise ValueError(f"over {MOST_CONTAINERS:,} lists and objects. Split the line.")
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = str(getattr(error, "msg", error))
        if isinstance(error, json.JSONDecodeError) and reason.endswith(" at"):
            reason += f" column {error.colno}"
        raise ValueError(f"not JSON ({reason}). Write one whole object on each line.") from error


def _kind(value: Any) -> int:
    kind = _KINDS.get(type(value), _OTHER)
    if kind == _LIST:
        for item in set(map(type, value)):
            kind |= _KINDS.get(item, _OTHER) << _ITEMS
    return kind


def _converter(kind: int) -> Callable[[Any], Any]:
    own, items = kind % (1 << _ITEMS), kind >> _ITEMS
    if own | _INT == _INT | _FLOAT:
        return _float
    if own == _LIST and items | _INT == _INT | _FLOAT:
        return _floats
    return _integers if own == _LIST and items == _INT else _as_is


def _stays_as_written(kind: int) -> bool:
    """Whether a column of this kind gets no converter, whatever other values it has."""
    return bool(kind & (_OTHER | (_OTHER | _LIST) << _ITEMS))


def _as_is(value: Any) -> Any:
    return value


def _would_round(value: Any) -> bool:
    return type(value) is int and abs(value) > LARGEST_EXACT_IN_FLOAT64


def _float(value: Any) -> Any:
    return value if _would_round(value) else np.float64(math.nan if value is None else value)


def _integers(value: Any) -> Any:
    try:
        return np.array(value, np.int64)
    except (TypeError, OverflowError):  # a null, or more than 64 bits
        return value


def _floats(value: Any) -> Any:
    if value is None or (int in set(map(type, value)) and any(map(_would_round, value))):
        return value
    return np.array(value, np.float64)
