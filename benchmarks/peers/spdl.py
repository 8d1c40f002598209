"""SPDL: threads where the work releases the GIL, and a pool of processes where it doesn't."""

import asyncio
import contextlib
import inspect
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.peers.epochs import Epochs, index_batches, read_batch
from benchmarks.workload import WORKERS, Batch, Setup

_BATCHES_AHEAD = 8
# Forked processes find the data set here, and so aren't sent it with each batch.
_dataset: Any = None


def _read(indices: np.ndarray) -> Batch:
    return read_batch(_dataset, indices)


@contextlib.contextmanager
def open_spdl(
    make_dataset: Any, batch_size: int, setup: Setup, threads: int = 0, processes: int = 0
) -> Iterator[Epochs]:
    from spdl.pipeline import PipelineBuilder

    global _dataset
    _dataset = make_dataset(setup)
    with contextlib.ExitStack() as stack:

        def start() -> Iterator[Batch]:
            pool = None
            if processes:
                fork = multiprocessing.get_context("fork")
                pool = stack.enter_context(ProcessPoolExecutor(WORKERS, fork))
                pool.submit(int).result()  # forks now, before there are threads
            pipeline = (
                PipelineBuilder()
                .add_source(index_batches(len(_dataset), batch_size, setup.shuffle))
                # More tasks than threads or processes, so that keeping the order idles none.
                .pipe(_read, concurrency=_BATCHES_AHEAD, executor=pool, output_order="input")
                .add_sink(_BATCHES_AHEAD)
                .build(num_threads=threads or 1, use_thread_output_queue=True)
            )
            stack.enter_context(pipeline.auto_stop())
            return iter(pipeline)

        yield Epochs(start, len(_dataset), batch_size)


@contextlib.contextmanager
def open_overlapped(
    read: Any, collate: Any, samples: int, batch_size: int, in_flight: int, setup: Setup
) -> Iterator[Epochs]:
    """For reads that wait, in threads or as coroutines. Other threads make the batches.

    Its stages pass whole batches, since passing each sample costs more CPU than the reads do.
    """
    from spdl.pipeline import PipelineBuilder

    readers, permits = ThreadPoolExecutor(in_flight), asyncio.Semaphore(in_flight)

    def in_threads(indices: np.ndarray) -> list[Any]:
        return list(readers.map(read, indices.tolist()))

    async def permitted(index: int) -> Any:
        async with permits:
            return await read(index)

    async def on_loop(indices: np.ndarray) -> list[Any]:
        return await asyncio.gather(*map(permitted, indices.tolist()))

    read_all = on_loop if inspect.iscoroutinefunction(read) else in_threads
    with readers, ThreadPoolExecutor(WORKERS) as pool, contextlib.ExitStack() as stack:

        def start() -> Iterator[Batch]:
            pipeline = (
                PipelineBuilder()
                .add_source(index_batches(samples, batch_size, setup.shuffle))
                .pipe(read_all, concurrency=_BATCHES_AHEAD, output_order="input")
                .pipe(collate, concurrency=_BATCHES_AHEAD, executor=pool, output_order="input")
                .add_sink(_BATCHES_AHEAD)
                .build(num_threads=_BATCHES_AHEAD + 1, use_thread_output_queue=True)
            )
            stack.enter_context(pipeline.auto_stop())
            return iter(pipeline)

        yield Epochs(start, samples, batch_size)
