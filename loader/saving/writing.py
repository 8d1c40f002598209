"""Writing a pipe's elements as files.

Where runs and files end follows from the elements alone. So the files have the same bytes for any
workers, and after any kills.
"""

import dataclasses
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from feedline.client.stats import BadSample
from feedline.datasets.saved.manifest import common_structure
from feedline.datasets.saved.writer import FileWriter
from feedline.graph.failure import Failure
from feedline.graph.origins import OriginCodes
from feedline.plan.error_count import BadSamples
from feedline.plan.plan import Plan
from feedline.progress import progress_bar
from feedline.saving.elements import Elements
from feedline.saving.folder import Record, part_name, write_record
from feedline.service.launch import Placement

# A file is as large as all before it, within these limits, so a kill costs a slow pipe little.
SMALLEST_FILE, LARGEST_FILE = 1 << 20, 64 << 20
_RUNS_A_FILE = 16
_LONGEST_RUN = 1 << 14


def write(plan: Plan, placement: Placement, folder: str, record: Record) -> Record:
    """Go on from `record` to the pipe's end. It returns the record of all files."""
    codes, run = plan.graph.codes, record.run
    earlier = record.bad_samples
    bad = BadSamples(_listed, 0, len(earlier))
    structure, written, latest = common_structure(record.files), record.written, Future[Record]()
    latest.set_result(record)
    label = f"Saving {os.path.basename(folder)}"
    with (
        Elements(plan, placement, record.state) as elements,
        # Only the rank that has the folder's lock gets here.
        progress_bar(label, _length(plan), elements.count, on_this_rank=True) as show,
        ThreadPoolExecutor(1) as disk,  # so that the workers get tasks while a file is written
    ):
        has_ended = False
        while not has_ended:
            file, size = FileWriter(structure), min(max(written, SMALLEST_FILE), LARGEST_FILE)
            while file.nbytes < size and not has_ended:
                rows, left_out = elements.take(run, show)
                bad.add(left_out, plan, elements.count)
                before, has_ended = file.nbytes, len(rows) < run
                file.add(rows, codes)
                run = _next_run(run, elements.count, (file.nbytes - before) * _RUNS_A_FILE / size)
            structure, written = file.structure, written + file.nbytes
            record = latest.result()._replace(bad_samples=(*earlier, *bad.listed))
            if not has_ended:
                after = record._replace(state=elements.state(), run=run, written=written)
                latest = disk.submit(_add_and_note, folder, after, file)
    return _add(folder, record, file) if file.rows else record


def _length(plan: Plan) -> int | None:
    settings = plan.settings._replace(counts_stored_rows=True)
    assert plan.stream
    return dataclasses.replace(plan, settings=settings).epoch(0).size(plan.stream.input)


def _next_run(run: int, count: int, fullness: float) -> int:
    """A power of two that divides `count`, since a reader takes any other for a short last step."""
    while fullness > 1 and run > 1:
        run, fullness = run // 2, fullness / 2
    may_grow = fullness < 0.5 and run < _LONGEST_RUN and not count % (2 * run)
    return 2 * run if may_grow else run


def _add(folder: str, record: Record, file: FileWriter) -> Record:
    entry = file.finish(f"{folder}/{part_name(len(record.files))}")
    return record._replace(files=(*record.files, entry))


def _add_and_note(folder: str, record: Record, file: FileWriter) -> Record:
    write_record(folder, record := _add(folder, record, file))
    return record


def _listed(failure: Failure, codes: OriginCodes) -> dict[str, Any]:
    return dataclasses.asdict(BadSample.of(failure, codes))
