"""Running one workload: the check of its data, then the timed rounds."""

from collections.abc import Callable

from benchmarks.agreement import check_agreement
from benchmarks.isolation import in_fresh_process
from benchmarks.report import Results
from benchmarks.timing import measure
from benchmarks.workload import Setup, Workload


def run_workload(
    workload: Workload, setup: Setup, rounds: int, seconds: float, announce: Callable[[str], None]
) -> Results:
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
