"""`JSONLines`."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from feedline.datasets import files
from feedline.datasets.arrow_rows import arrow, chosen, rows_of
from feedline.datasets.text import Block, LineFormat, LineRows, cut, fault


class JSONLines(LineRows):
    """A dict for each line. A column has one type in all files; a missing key is a null."""

    def __init__(
        self, paths: files.Paths, columns: Sequence[str] | None = None, *, encoding: str = "utf-8"
    ) -> None:
        found, pa = files.expand("JSONLines", paths), arrow()
        scan = LineFormat("JSONLines", encoding, str, str.strip)
        schema, names = pa.schema([]), dict[str, None]()
        for path in found:
            for _, run in cut(path, scan.records(Block(path))):
                try:
                    rows = [_object(record.text) for record in run]
                    schema = _widened(schema, rows, columns)
                except ValueError:
                    rows = []
                    for record in run:  # again one by one, to find the line
                        try:
                            rows.append(_object(record.text))
                            schema = _widened(schema, rows[-1:], columns)
                        except ValueError as error:
                            raise fault(path, record.line, error) from error
                names.update((name, None) for row in rows for name in row)
        schema = pa.schema(map(schema.field, chosen(found[0], list(names), columns)))
        super().__init__(found, LineFormat("JSONLines", encoding, partial(_row, schema), str.strip))


def _object(text: str) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"not JSON ({reason}). Write one whole object on each line.") from error
    if not isinstance(row, dict) or not row:
        raise ValueError("not a JSON object with keys. Write one object on each line.")
    return row


def _widened(schema: Any, rows: list[dict[str, Any]], columns: Sequence[str] | None) -> Any:
    pa = arrow()
    for name in dict.fromkeys(name for row in rows for name in row):
        if columns is None or name in columns:
            try:
                own = pa.schema([(name, pa.array([row.get(name) for row in rows]).type)])
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
            except (pa.ArrowException, OverflowError) as error:
                raise ValueError(
                    f"{name!r} doesn't fit one type ({error}). Leave it out with columns=."
                ) from error
    return schema


def _row(schema: Any, text: str) -> dict[str, Any]:
    return next(rows_of(arrow().Table.from_pylist([_object(text)], schema)))
