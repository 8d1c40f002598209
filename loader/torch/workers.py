"""The processes of a drop-in DataLoader, for one epoch or, if they are persistent, for all."""

import multiprocessing
import weakref
from typing import Any

from feedline.launchers import running_distributed
from feedline.service.launch import Placement, start
from feedline.service.session import Session
from feedline.torch.job import TorchJob, WorkerSetup


class Workers:
    """A loader's job, and the session in which workers do it. With no workers there is none."""

    def __init__(self, loader: Any, base_seed: int, data_rank: int | None) -> None:
        distributed = running_distributed()
        setup = WorkerSetup(
            loader.dataset,
            loader.collate_fn,
            loader.batch_size,
            loader.drop_last,
            loader.batch_sampler is not None,
            loader.worker_init_fn,
            loader.num_workers,
            base_seed,
            distributed.get_rank() if distributed else 0,
            distributed.get_world_size() if distributed else 1,
        )
        # What the draws are keyed by. Processes that hold parts of one model have the same.
        self.rank = setup.rank if data_rank is None else data_rank
        self.job = TorchJob(setup)
        self.session: Session | None = None
        if loader.num_workers or loader.address:
            workers = None if loader.address else loader.num_workers
            method = None if loader.address else _start_method(loader)
            placement = Placement.checked(workers, loader.address, method, loader.key)
            parts = {
                type(loader.dataset).__name__: loader.dataset,
                "collate_fn": loader.collate_fn,
                "worker_init_fn": loader.worker_init_fn,
            }
            self.session = start(self.job, list(parts.items()), placement)
            self._close = weakref.finalize(self, self.session.close)

    def close(self) -> None:
        if self.session:
            self._close()

    def cancel_work(self) -> None:
        """Stop what persistent workers still do for an iterator that was dropped."""
        if self.session:
            for lane in list(self.session.lanes.values()):
                lane.close()


def _start_method(loader: Any) -> str | None:
    if loader.multiprocessing_context:
        method = loader.multiprocessing_context.get_start_method()
    else:
        default = multiprocessing.get_all_start_methods()[0]
        method = multiprocessing.get_start_method(allow_none=True) or default
    return "fork" if method == "fork" else None
