"""Writing one file of a saved folder."""

import json
import os
import zlib
from typing import Any

import numpy as np

from feedline.columns.deferred import evaluated
from feedline.columns.kinds import Column, Objects, map_columns
from feedline.datasets.saved.encoding import encoded, lists, plain
from feedline.datasets.saved.layout import DESCRIPTION, ORIGINS, PLACES, VALUE
from feedline.datasets.saved.manifest import Entry, refusal, replacing
from feedline.datasets.saved.structure import NONE, Misfit, Structure, merged, structure_of
from feedline.datasets.tables.arrow_rows import arrow
from feedline.graph.origins import OriginCodes, Place
from feedline.graph.rows import Rows
from feedline.protocol import slots


class FileWriter:
    """Holds the elements of one file in memory until `finish`, so finish it by its `nbytes`.

    `structure` is that of earlier files, if it is known. Otherwise `common_structure` compares
    the files afterwards.
    """

    def __init__(self, structure: Structure = NONE) -> None:
        self.structure = structure
        self.rows = self.nbytes = 0
        self._values: list[Any] = []
        self._origins: list[Any] = []
        self._places: dict[Place, int] = {}
        self._first_sample = ""

    def add(self, rows: Rows, codes: OriginCodes) -> None:
        """Copies these elements, among which is no `Failure`. `codes` are their graph's."""
        if not len(rows):
            return
        try:
            self.structure, values = _fitted(self.structure, _columns_of(rows))
        except Misfit:
            self._refuse_first_misfit(rows, codes)
            raise
        found, known = codes.resolved(rows.origins), self._places
        numbers = np.array([known.setdefault(each, len(known)) for each in found.places], np.int32)
        fields = [plain(numbers[found.numbers]), plain(found.rows.astype(np.int64))]
        pairs = arrow().StructArray.from_arrays(fields, ["place", "row"])
        origins = lists(np.bincount(found.owners, minlength=len(rows)), pairs)
        self._values.append(values)
        self._origins.append(origins)
        self._first_sample = self._first_sample or codes.describe(rows.origins[0])[0]
        self.rows += len(rows)
        self.nbytes += values.get_total_buffer_size() + origins.get_total_buffer_size()

    def _refuse_first_misfit(self, rows: Rows, codes: OriginCodes) -> None:
        structure = self.structure
        for value, origin in zip(rows.values, rows.origins, strict=True):
            try:
                structure, _ = _fitted(structure, Objects([value]))
            except Misfit as misfit:
                raise refusal(codes.describe(origin)[0], misfit) from None

    def finish(self, path: str) -> Entry:
        """Writes the local file, which needs a row or more. It is whole and synced, or absent."""
        pa, kind = arrow(), self._values[-1].type
        # A field that had only None in earlier runs has a type now.
        values = pa.concat_arrays([v if v.type == kind else v.cast(kind) for v in self._values])
        origins = pa.concat_arrays(self._origins)
        self._values, self._origins = [], []
        is_flat = self.structure["type"] == "dict" and not values.null_count
        is_flat = is_flat and ORIGINS not in self.structure["fields"]
        columns = {VALUE: values}
        if is_flat:
            columns = {name: values.field(name) for name in self.structure["fields"]}
        places = json.dumps(list(self._places))
        checksum = zlib.crc32(f"{self.structure}{places}".encode())
        for buffer in filter(None, [*values.buffers(), *origins.buffers()]):
            checksum = zlib.crc32(buffer, checksum)
        description = {"structure": self.structure, "flat": is_flat, "checksum": f"{checksum:08x}"}
        metadata = {DESCRIPTION: json.dumps(description), PLACES: places}
        batch = pa.record_batch(columns | {ORIGINS: origins}, metadata=metadata)
        options = arrow("ipc").IpcWriteOptions(allow_64bit=True)
        with replacing(path) as file:
            with arrow("ipc").new_file(file, batch.schema, options=options) as writer:
                writer.write_batch(batch)
            size = file.tell()
        name = os.path.basename(path)
        return Entry(name, self.rows, size, checksum, self.structure, self._first_sample)


def _columns_of(rows: Rows) -> Any:
    if rows.columns is None:
        return Objects(rows.values)
    with slots.writing_to(None):
        return map_columns(
            lambda each: each if isinstance(each, Column) else np.asarray(evaluated(each)),
            rows.columns,
        )


def _fitted(known: Structure, columns: Any) -> tuple[Structure, Any]:
    structure = merged(known, structure_of(columns))
    return structure, encoded(structure, columns)
