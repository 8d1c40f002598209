"""All ranks of a run in one process, step by step."""

from itertools import islice

import feedline as fl


def ranks_of(pipe, world_size, state=None, workers=0, **options):
    """`state` is one for all ranks, or a list with each rank's own."""
    loaders = [
        fl.Loader(pipe, workers=workers, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for rank, loader in enumerate(loaders if state else ()):
        loader.load_state_dict(state[rank] if isinstance(state, list) else state)
    return loaders


def steps_of(loaders, most=None):
    """For each step, each rank's real rows and its count of fillers. The steps must be equal."""

    def stream(loader):
        for batch in islice(loader, most):
            rows, padding = batch if isinstance(batch, list) else [batch], loader.info.padding
            yield rows[: len(rows) - padding], padding

    return list(zip(*[list(stream(loader)) for loader in loaders], strict=True))


def samples_in(steps):
    return [sample for step in steps for real, _ in step for sample in real]


def fillers_in(steps):
    return sum(padding for step in steps for _, padding in step)
