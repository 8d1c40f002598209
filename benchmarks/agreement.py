"""The check that loaders do the same job, without which their speeds mean nothing."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.isolation import in_fresh_process
from benchmarks.workload import Batch, Contender, Setup, Workload

# Libraries round float32 arithmetic differently, so samples are compared by random projections,
# which rounding barely moves, and not by hashes.
PROJECTIONS = 4
TOLERANCE = 1e-5


class Disagreement(Exception):
    """A loader doesn't give the data that the workload calls for."""


@dataclass(frozen=True)
class Epoch:
    """The type and shape of each field of each batch, and a row of projections for each sample."""

    layouts: list[list[tuple[str, tuple[int, ...]]]]
    fingerprints: NDArray[np.float64]


class Recording(NamedTuple):
    ordered: Epoch
    shuffled: Epoch
    reshuffled: Epoch


def check_agreement(workload: Workload, setup: Setup) -> None:
    """Unshuffled, all must give Feedline's batches; shuffled, its samples in a new order."""
    if workload.pixel_tolerance is not None:
        if workload.peers:
            _check_pixels(workload, setup, workload.pixel_tolerance)
        return
    reference = None
    for contender in workload.contenders:
        recording = in_fresh_process(_record, contender, setup, workload)
        reference = reference or recording.ordered
        if fault := _find_fault(recording, reference, workload.same_batches):
            raise Disagreement(f"{workload.name}: {contender.name} {fault}.")


def _check_pixels(workload: Workload, setup: Setup, tolerance: float) -> None:
    reference = workload.reference or workload.peers[0]
    checked = dict.fromkeys((*workload.contenders, reference))
    batches = {c: in_fresh_process(_first_batch, c, setup) for c in checked}
    for contender, batch in batches.items():
        for ours, theirs in zip(batches[reference], batch, strict=True):
            who = f"{workload.name}: {contender.name}"
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                raise Disagreement(f"{who} gives {theirs.dtype} in the shape {theirs.shape}.")
            if (gap := np.abs(ours.astype(np.float32) - theirs).mean()) > tolerance:
                raise Disagreement(f"{who} differs by {gap:.3f}, which is over {tolerance:.3f}.")


def _first_batch(contender: Contender, setup: Setup) -> list[NDArray[np.generic]]:
    with contender.open(replace(setup, shuffle=False)) as loader:
        return [np.array(np.asarray(field)) for field in next(iter(loader))]


def _find_fault(recording: Recording, reference: Epoch, same_batches: bool) -> str | None:
    for epoch in recording:
        extra = abs(len(epoch.layouts) - len(reference.layouts))
        if extra > (0 if same_batches else 0.02 * len(reference.layouts)):
            return f"gives {len(epoch.layouts)} batches instead of {len(reference.layouts)}"
        for layout, expected in zip(epoch.layouts, reference.layouts, strict=False):
            if layout != expected and (same_batches or _dtypes(layout) != _dtypes(expected)):
                return f"gives a batch of {layout} instead of {expected}"
    ordered, shuffled, reshuffled = (epoch.fingerprints for epoch in recording)
    if same_batches and not _close(ordered, reference.fingerprints):
        return "gives other batches than Feedline with shuffling off"
    for fingerprints in (ordered, shuffled, reshuffled):
        if not _close(np.sort(fingerprints, axis=0), np.sort(reference.fingerprints, axis=0)):
            return "loses, repeats or changes samples"
    if _close(shuffled, ordered) or _close(reshuffled, shuffled):
        return "doesn't shuffle anew for each epoch"
    return None


def _dtypes(layout: list[tuple[str, tuple[int, ...]]]) -> list[str]:
    return [dtype for dtype, _ in layout]


def _close(left: NDArray[np.float64], right: NDArray[np.float64]) -> bool:
    return left.shape == right.shape and np.allclose(left, right, rtol=0, atol=TOLERANCE)


def _record(contender: Contender, setup: Setup, workload: Workload) -> Recording:
    with contender.open(replace(setup, shuffle=False)) as loader:
        ordered = _record_epoch(loader, workload)
    with contender.open(replace(setup, shuffle=True)) as loader:
        return Recording(ordered, _record_epoch(loader, workload), _record_epoch(loader, workload))


def _record_epoch(loader: Iterable[Batch], workload: Workload) -> Epoch:
    layouts, fingerprints, widest = [], [], workload.widest_padding
    for batch in loader:
        fields = [np.asarray(field) for field in workload.comparable(batch)]
        layouts.append([(field.dtype.name, field.shape) for field in fields])
        rows = [field.reshape(len(field), -1) for field in fields]
        # Summing over the fields ties each label to its image.
        projections = [
            row @ _directions(place, max(row.shape[1], widest))[: row.shape[1]]
            for place, row in enumerate(rows)
        ]
        fingerprints.append(np.sum(projections, axis=0))
    return Epoch(layouts, np.concatenate(fingerprints))


@functools.cache
def _directions(field: int, width: int) -> NDArray[np.float64]:
    """Vectors of about unit length, the same in every process. Padding changes no projection."""
    normal = np.random.default_rng(field).standard_normal((width, PROJECTIONS))
    return np.asarray(normal / np.sqrt(width))
