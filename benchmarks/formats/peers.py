"""Each format's own loader under torch's DataLoader. A library is imported when it is opened.

Batches of tokens leave the workers as NumPy arrays where they can: at that size, a tensor's shared
memory costs twice as much.
"""

import atexit
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler
from torchvision import transforms as tv

from benchmarks.contenders import torch_loader
from benchmarks.formats.data import WINDOW, files_in, megatron
from benchmarks.formats.pipes import BATCH_SIZE, CROP, SHUFFLE_BUFFER, WINDOWS_A_BATCH, crop_options
from benchmarks.formats.widening import widened
from benchmarks.opencv_photos import resized_crop
from benchmarks.workload import WORKERS, Batch, OpenLoader, Setup


def _webdataset(setup: Setup) -> Any:
    from webdataset import WebDataset

    tars = files_in(setup.format_folder, ".tar")
    if not setup.shuffle:
        return WebDataset(tars, shardshuffle=False)
    return WebDataset(tars, shardshuffle=len(tars)).shuffle(SHUFFLE_BUFFER)


def open_webdataset_photos(setup: Setup) -> OpenLoader:
    crop = tv.RandomResizedCrop(CROP, **crop_options(setup.shuffle))
    photos = _webdataset(setup).decode("pil").to_tuple("jpg", "cls")
    crops = photos.map_tuple(lambda image: np.asarray(crop(image)), int)
    return torch_loader(crops.batched(BATCH_SIZE), WORKERS, batch_size=None)


def open_webdataset_opencv(setup: Setup) -> OpenLoader:
    def cropped(jpeg: bytes) -> Any:
        image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
        return resized_crop(image, setup.shuffle)

    crops = _webdataset(setup).to_tuple("jpg", "cls").map_tuple(cropped, int)
    return torch_loader(crops.batched(BATCH_SIZE), WORKERS, batch_size=None)


def open_webdataset_tokens(setup: Setup) -> OpenLoader:
    batches = _webdataset(setup).decode().to_tuple("cls", "npy").batched(BATCH_SIZE)
    return widened(torch_loader(batches, WORKERS, batch_size=None, collate_fn=tuple), 0, 1)


def _stacked(rows: list[dict[str, Any]]) -> Batch:
    return np.array([row["id"] for row in rows]), np.array([row["tokens"] for row in rows])


def _mosaic(folder: Path, batch_size: int, shuffle: bool, collate: Any) -> OpenLoader:
    from streaming import StreamingDataset

    local = tempfile.tempdir = str(folder)  # it leaves lock files there
    rows = StreamingDataset(local=local, batch_size=batch_size, shuffle=shuffle)
    # It frees its shared memory in exit handlers, which multiprocessing's children don't run.
    Finalize(None, atexit._run_exitfuncs, exitpriority=-1)
    return torch_loader(rows, WORKERS, batch_size=batch_size, collate_fn=collate)


def open_mosaic(setup: Setup) -> OpenLoader:
    return widened(_mosaic(setup.format_folder, BATCH_SIZE, setup.shuffle, _stacked), 0, 1)


def open_mosaic_windows(setup: Setup) -> OpenLoader:
    def collate(rows: list[dict[str, Any]]) -> Any:
        return np.array([row["tokens"] for row in rows])

    folder = setup.format_folder / "mds"
    return widened(_mosaic(folder, WINDOWS_A_BATCH, setup.shuffle, collate), ...)


def _open_windows(windows: Any, setup: Setup, collate: Any) -> OpenLoader:
    options = {"batch_size": WINDOWS_A_BATCH, "shuffle": setup.shuffle, "collate_fn": collate}
    return widened(torch_loader(windows, WORKERS, **options), ...)


def gpt_dataset(folder: Path, length: int) -> Any:
    """With no attention mask, as for flash attention."""
    gpt, prefix = megatron("gpt_dataset"), str(folder / "a")
    config = gpt.GPTDatasetConfig(
        random_seed=0,
        sequence_length=length,
        blend=([prefix], None),
        split="1,0,0",
        tokenizer=SimpleNamespace(vocab_size=1 << 16, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    indexed = gpt.GPTDataset.build_low_level_dataset(prefix, config)
    documents = np.arange(len(indexed), dtype=np.int32)
    return gpt.GPTDataset(indexed, prefix, documents, None, gpt.Split.train, config)


def open_megatron_gpt(setup: Setup) -> OpenLoader:
    """Only the tokens leave the workers."""

    def collate(samples: list[dict[str, Any]]) -> Any:
        batch = np.empty((len(samples), WINDOW + 1), np.uint16)
        for row, sample in zip(batch, samples, strict=True):
            row[:-1], row[-1] = sample["tokens"].numpy(), sample["labels"].numpy()[-1]
        return batch

    return _open_windows(gpt_dataset(setup.format_folder, WINDOW), setup, collate)


def open_megatron_indexed(setup: Setup) -> OpenLoader:
    """Slices of its memory map and nothing else, which is the least that a data set can do."""
    indexed = megatron("indexed_dataset").IndexedDataset(str(setup.format_folder / "a"))

    class Windows:
        def __len__(self) -> int:
            return (int(indexed.sequence_lengths[0]) - 1) // WINDOW

        def __getitem__(self, index: int) -> Any:
            return indexed.get(0, index * WINDOW, WINDOW + 1)

    return _open_windows(Windows(), setup, np.array)


def _from_arrow(table: Any) -> dict[str, Any]:
    """Views of the table's numbers, which spares the library's conversion of each row."""
    import pyarrow.compute as pc

    ids, tokens = (
        (pc.list_flatten(column, recursive=True) if column.type.num_fields else column).to_numpy()
        for column in (table["id"], table["tokens"])
    )
    return {"id": ids, "tokens": tokens.reshape(len(ids), -1)}


# For each of Hugging Face's formats, what makes a batch of its output.
_COLLATE = {"torch": dict, "arrow": _from_arrow}


def open_hugging_face_arrow(form: str, setup: Setup) -> OpenLoader:
    """It is asked for a batch of indices at a time, which spares it the work for each row."""
    from datasets import load_from_disk

    rows = load_from_disk(setup.format_folder).with_format(form)
    order = (RandomSampler if setup.shuffle else SequentialSampler)(rows)
    options = {"sampler": BatchSampler(order, BATCH_SIZE, drop_last=False), "batch_size": None}
    loader = torch_loader(rows, WORKERS, collate_fn=_COLLATE[form], **options)
    return widened(loader, "id", "tokens")


class WithEpochs(DataLoader):
    epoch = 0

    def __iter__(self) -> Any:
        self.dataset.set_epoch(self.epoch)
        self.epoch += 1
        return super().__iter__()


def streamed_parquet(setup: Setup) -> Any:
    from datasets import config, load_dataset

    # Its shuffle sleeps 5 s at the end of each epoch, which only epochs this short would feel.
    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    folder = setup.format_folder
    return load_dataset(
        "parquet",
        data_files=files_in(folder, ".parquet"),
        split="train",
        streaming=True,
        cache_dir=str(folder / "cache"),
    )


def open_hugging_face_parquet(form: str, setup: Setup) -> OpenLoader:
    """It makes its own batches, from Arrow tables, which spares it the work for each row."""
    rows = streamed_parquet(setup)
    rows = rows.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER) if setup.shuffle else rows
    batches = rows.with_format(form).batch(BATCH_SIZE)
    loader = torch_loader(batches, WORKERS, WithEpochs, batch_size=None, collate_fn=_COLLATE[form])
    return widened(loader, "id", "tokens")
