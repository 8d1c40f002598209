"""Operations that keep nothing between elements."""

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.samples import BATCH_SIZE, batches, samples


@case("batch and collate", small=2000, large=128, wide=256)
def batch(given: Input) -> Work:
    data = samples(given)
    return Work(
        lambda: fl.source(data).batch(BATCH_SIZE).collate(),
        lambda: batches(data),
        drop_in=lambda: {"dataset": data, "batch_size": BATCH_SIZE},
    )


@case("filter", small=2000, large=128, wide=256)
def filter_(given: Input) -> Work:
    data = samples(given)

    def keep(sample: dict[str, int]) -> bool:
        return sample["id"] % 4 > 0

    return Work(
        lambda: fl.source(data).filter(keep).batch(BATCH_SIZE).collate(),
        lambda: batches(filter(keep, data)),
    )
