"""Local files, read by Feedline and by the format's own loader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import FEEDLINE
from benchmarks.formats import data, episodes, peers, pipes, speech, table_peers, tables, video
from benchmarks.workload import WORKERS, Contender, OpenLoader, Setup, Workload

TARGET, _WINDOWS_TARGET, _TABLE_TARGET = 1.5, 2, 2
_PHOTO_TARS = 4
_GREY_LEVELS = 2
_TOKENS = f"rows of {data.ROW_LENGTH:,} tokens, shuffle, batch {pipes.BATCH_SIZE}"

Open = Callable[[Setup], OpenLoader]


class Format(NamedTuple):
    # It is given an empty folder, and that of the photographs.
    write: Callable[[Path, Path], None]
    workload: Workload


def _workload(
    name: str, what: str, ours: Open, theirs: dict[str, Open], target: float = TARGET, **checks: Any
) -> Workload:
    others = tuple(Contender(f"{peer}, {WORKERS} workers", theirs[peer], target) for peer in theirs)
    return Workload(name, what, Contender(FEEDLINE, ours), others, same_batches=False, **checks)


def _in_both_formats(theirs: Callable[[str, Setup], OpenLoader]) -> dict[str, Open]:
    return {f"Hugging Face, {form} format": partial(theirs, form) for form in ("torch", "arrow")}


def _loops(name: str, theirs: Callable[..., OpenLoader], target: float) -> list[Contender]:
    return [
        Contender(f"pyarrow, {name}", partial(theirs, 0), target),
        Contender(f"pyarrow, {name}, {WORKERS} threads", partial(theirs, WORKERS), target),
    ]


def _parquet_peers(lists: bool, loop_target: float) -> list[Contender]:
    streaming = partial(table_peers.open_hugging_face, lists)
    return [
        *_loops("a loop", partial(table_peers.open_pyarrow_parquet, lists), loop_target),
        Contender(f"Hugging Face, {WORKERS} workers", partial(streaming, WORKERS), _TABLE_TARGET),
        Contender("Hugging Face, 0 workers", partial(streaming, 0), _TABLE_TARGET),
        Contender("Ray Data", partial(table_peers.open_ray, lists), _TABLE_TARGET),
    ]


def _table(name: str, what: str, ours: Open, theirs: list[Contender]) -> Workload:
    return Workload(
        name,
        f"{what}, batch {tables.BATCH_SIZE:,}",
        Contender(FEEDLINE, ours),
        tuple(theirs),
        same_batches=False,
        comparable=tables.as_matrices,
    )


FORMATS = {
    each.workload.name: each
    for each in (
        Format(
            partial(data.write_photo_tars, _PHOTO_TARS),
            _workload(
                "tars",
                f"JPEGs in tars, shuffle, random resized crop to 224, batch {pipes.BATCH_SIZE}",
                pipes.open_photo_tars,
                {
                    "WebDataset with torchvision": peers.open_webdataset_photos,
                    "WebDataset with OpenCV": peers.open_webdataset_opencv,
                },
                pixel_tolerance=_GREY_LEVELS,
            ),
        ),
        Format(
            data.write_token_tars,
            _workload(
                "token-tars",
                f".npy files in tars, {_TOKENS}",
                pipes.open_token_tars,
                {"WebDataset": peers.open_webdataset_tokens},
            ),
        ),
        Format(
            data.write_mds,
            _workload("mds", f"MDS, {_TOKENS}", pipes.open_mds, {"Mosaic": peers.open_mosaic}),
        ),
        Format(
            data.write_windows,
            _workload(
                "token-windows",
                f"windows of {data.WINDOW + 1:,} tokens, shuffle, batch {pipes.WINDOWS_A_BATCH}",
                pipes.open_windows,
                {
                    "Megatron's GPTDataset": peers.open_megatron_gpt,
                    "Megatron's IndexedDataset": peers.open_megatron_indexed,
                    "Mosaic": peers.open_mosaic_windows,
                },
                _WINDOWS_TARGET,
            ),
        ),
        Format(
            data.write_arrow,
            _workload(
                "arrow",
                f"a folder from save_to_disk, {_TOKENS}",
                pipes.open_arrow,
                _in_both_formats(peers.open_hugging_face_arrow),
            ),
        ),
        Format(
            data.write_parquet,
            _workload(
                "parquet",
                f"Parquet, streamed, {_TOKENS}",
                pipes.open_parquet,
                _in_both_formats(peers.open_hugging_face_parquet),
            ),
        ),
        Format(
            tables.write_parquet,
            _table(
                "table",
                "Parquet with 13 floats, 26 integers and a label, shuffle",
                tables.open_parquet,
                _parquet_peers(lists=False, loop_target=1),
            ),
        ),
        Format(
            partial(tables.write_parquet, lists=True),
            _table(
                "table-lists",
                "Parquet with 40 columns and 3 of lists, shuffle, a batched filter and map",
                tables.open_lists,
                _parquet_peers(lists=True, loop_target=0.8),
            ),
        ),
        Format(
            tables.write_arrow,
            _table(
                "table-arrow",
                "Arrow files with 40 columns, fully shuffled",
                tables.open_arrow,
                _loops("Table.take", table_peers.open_pyarrow_take, 1),
            ),
        ),
        Format(
            tables.write_csv,
            _table(
                "table-csv",
                "CSV files with 40 columns, shuffle",
                tables.open_csv,
                _loops("read_csv", table_peers.open_pyarrow_csv, 0.5),
            ),
        ),
        Format(speech.write_utterances, speech.SPEECH),
        Format(video.write_videos, video.VIDEO),
        Format(episodes.write_episodes, episodes.EPISODES),
    )
}
