"""pyarrow, Hugging Face and Ray Data on the wide tables. Each is imported when it is opened."""

import logging
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from benchmarks.contenders import torch_loader
from benchmarks.formats import tables
from benchmarks.formats.data import files_in
from benchmarks.formats.peers import WithEpochs, streamed_parquet
from benchmarks.formats.tables import BATCH_SIZE, ROW_GROUP, Converted, prepared_table
from benchmarks.peers.epochs import index_batches
from benchmarks.workload import WORKERS, Batch, OpenLoader, Setup

# Feedline's shuffle mixes the rows of this many blocks.
_OPEN_BLOCKS = 4


def _arrays(columns: Iterable[Any]) -> Batch:
    """Views of each column's numbers. A column of lists gives its values and its offsets."""
    arrays = []
    for column in columns:
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if array.type.num_fields:
            offsets = array.offsets.to_numpy()
            arrays += array.flatten().to_numpy(), offsets - offsets[0]
        else:
            arrays.append(array.to_numpy())
    return arrays


def _batches(windows: Iterable[Any]) -> Iterator[Batch]:
    import pyarrow as pa

    rest = None
    for window in windows:
        rest = pa.concat_tables([rest, window]) if rest else window
        while len(rest) >= BATCH_SIZE:
            yield _arrays(rest[:BATCH_SIZE].columns)
            rest = rest[BATCH_SIZE:]
    if rest:
        yield _arrays(rest.columns)


@dataclass
class _Loop:
    """Each iteration takes one epoch's groups of tables from an endless stream."""

    groups: Iterator[Iterable[Any]]
    groups_an_epoch: int

    def __iter__(self) -> Iterator[Batch]:
        return _batches(chain.from_iterable(islice(self.groups, self.groups_an_epoch)))


@contextmanager
def _loop(
    read: Callable[[Any], Iterable[Any]], count: int, together: int, threads: int, setup: Setup
) -> Iterator[_Loop]:
    """`read` makes tables of `together` numbers below `count`, in the trainer or in threads."""
    groups = index_batches(count, together, setup.shuffle)

    def read_ahead(pool: ThreadPoolExecutor) -> Iterator[Iterable[Any]]:
        pending: deque[Any] = deque()
        for group in groups:
            pending.append(pool.submit(lambda group: list(read(group)), group))
            if len(pending) > threads:
                yield pending.popleft().result()

    with ThreadPoolExecutor(threads or 1) as pool:
        yield _Loop(read_ahead(pool) if threads else map(read, groups), -(-count // together))


def open_pyarrow_parquet(lists: bool, threads: int, setup: Setup) -> OpenLoader:
    """Without threads of ours, pyarrow's own decode the columns on both cores."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = files_in(setup.format_folder, ".parquet")
    blocks = [(path, n) for path in paths for n in range(pq.read_metadata(path).num_row_groups)]

    def read(numbers: Sequence[int]) -> Iterator[Any]:
        readers = [
            pq.ParquetFile(path).iter_batches(ROW_GROUP // _OPEN_BLOCKS, [n], None, not threads)
            for path, n in map(blocks.__getitem__, numbers)
        ]
        for parts in zip(*readers, strict=True):
            yield prepared_table(pa.Table.from_batches(parts), lists, setup.shuffle)

    return _loop(read, len(blocks), _OPEN_BLOCKS, threads, setup)


def open_pyarrow_csv(threads: int, setup: Setup) -> OpenLoader:
    import pyarrow as pa
    from pyarrow import csv

    paths = files_in(setup.format_folder, ".csv")
    options = csv.ReadOptions(use_threads=not threads)

    def read(numbers: Sequence[int]) -> Iterator[Any]:
        table = pa.concat_tables(csv.read_csv(paths[number], options) for number in numbers)
        yield prepared_table(table, False, setup.shuffle)

    return _loop(read, len(paths), _OPEN_BLOCKS, threads, setup)


def open_pyarrow_take(threads: int, setup: Setup) -> OpenLoader:
    """The table is copied into one chunk beforehand, since `take` is far slower on several."""
    import pyarrow as pa

    mapped = map(pa.memory_map, files_in(setup.format_folder, ".arrow"))
    table = pa.concat_tables(pa.ipc.open_file(file).read_all() for file in mapped).combine_chunks()
    return _loop(lambda rows: [table.take(rows)], len(table), ROW_GROUP, threads, setup)


def _unnested(batch: Any) -> Batch:
    """Hugging Face's batch is one row, with a list in each column."""
    import pyarrow.compute as pc

    return _arrays(map(pc.list_flatten, batch.columns))


def open_hugging_face(lists: bool, workers: int, setup: Setup) -> OpenLoader:
    import pyarrow as pa

    rows = streamed_parquet(setup).with_format("arrow")
    in_bulk = {"batched": True, "batch_size": ROW_GROUP // _OPEN_BLOCKS}
    if lists:
        rows = rows.filter(lambda table: pa.array(tables.is_kept(table)), **in_bulk)
    if setup.shuffle:
        rows = rows.shuffle(seed=0, buffer_size=ROW_GROUP, max_buffer_input_shards=_OPEN_BLOCKS)
    if lists:
        rows = rows.map(tables.scaled_table, features=rows.features, **in_bulk)
    batches = rows.batch(BATCH_SIZE)
    return torch_loader(batches, workers, WithEpochs, batch_size=None, collate_fn=_unnested)


@cache
def _ray_on_loopback() -> Any:
    """By default Ray probes a public address, reports usage and asks cloud metadata services.

    It runs until this process ends.
    """
    home = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # a short path, since it holds sockets
    Finalize(None, shutil.rmtree, (home, True), exitpriority=0)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",  # also stops Ray Data's queries to Prometheus
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_worker_niceness="0",
    )
    import ray  # it reads some of those variables on import

    Finalize(None, ray.shutdown, exitpriority=1)
    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        num_cpus=WORKERS,
        num_gpus=0,
        object_store_memory=3 << 30,
        _temp_dir=home,
        logging_level="ERROR",
        log_to_driver=False,
    )
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # The newer reader starts eight actors in each epoch, which only short epochs would feel.
    context.use_datasource_v2 = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    return ray


def open_ray(lists: bool, setup: Setup) -> OpenLoader:
    """Its workers permute each block, which spares the trainer a shuffle buffer."""
    paths = files_in(setup.format_folder, ".parquet")
    # A task for each file. By default it cuts the data into many small blocks.
    rows = _ray_on_loopback().data.read_parquet(
        paths, shuffle="files" if setup.shuffle else None, override_num_blocks=len(paths)
    )
    rows = rows.map_batches(
        prepared_table,
        fn_args=(lists, setup.shuffle),
        batch_size=None,
        batch_format="pyarrow",
        zero_copy_batch=True,
    )
    batches = rows.iter_batches(batch_size=BATCH_SIZE, batch_format="pyarrow", prefetch_batches=4)
    return nullcontext(Converted(batches, lambda table: _arrays(table.columns)))
