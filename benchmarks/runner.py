"""Running one workload: the check of its data, then the timed rounds."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.agreement import check_agreement
from benchmarks.isolation import in_fresh_process
from benchmarks.report import Results
from benchmarks.timing import measure
from benchmarks.workload import Setup, Workload


def run_workload(
    workload: Workload, setup: Setup, rounds: int, seconds: float, announce: Callable[[str], None]
) -> Results:
    if workload.write_files and not setup.format_folder:
        with tempfile.TemporaryDirectory(prefix="feedline-peers-") as folder:
            setup = replace(setup, format_folder=Path(folder))
            in_fresh_process(workload.write_files, setup)
            return run_workload(workload, setup, rounds, seconds, announce)

    announce(f"{workload.name}: checking that all loaders give the same data")
    check_agreement(workload, setup)

    results: Results = {contender: [] for contender in workload.contenders}
    for number in range(rounds):
        # Taking turns, in alternating order, spreads the machine's slow spells over everyone.
        for contender in workload.contenders[:: -1 if number % 2 else 1]:
            announce(f"{workload.name}: round {number + 1} of {rounds}, {contender.name}")
            results[contender].append(
                in_fresh_process(measure, contender, setup, seconds, workload.step_seconds)
            )
    return results
