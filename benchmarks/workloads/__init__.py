"""Every workload, by name, in the order of the report."""

from benchmarks.workloads.arrays import ARRAYS
from benchmarks.workloads.detection import DETECTION
from benchmarks.workloads.dino import DINO
from benchmarks.workloads.drop_in import DROP_IN
from benchmarks.workloads.per_sample import LARGE, PYTHON, SKEWED, SMALL
from benchmarks.workloads.photos import CACHED_PHOTOS, PHOTOS, TRAINING
from benchmarks.workloads.prepared import PREPARED_PHOTOS
from benchmarks.workloads.recipe import RECIPE
from benchmarks.workloads.streams import ARROW_TOKENS, FILTERED, RAGGED_TOKENS, TOKENS
from benchmarks.workloads.tcp import TCP
from benchmarks.workloads.waiting import WAITING

WORKLOADS = {
    workload.name: workload
    for workload in (
        ARRAYS,
        SMALL,
        LARGE,
        PYTHON,
        SKEWED,
        FILTERED,
        TOKENS,
        RAGGED_TOKENS,
        ARROW_TOKENS,
        PHOTOS,
        CACHED_PHOTOS,
        PREPARED_PHOTOS,
        RECIPE,
        DINO,
        TRAINING,
        DETECTION,
        *DROP_IN,
        *TCP,
        *WAITING,
    )
}
