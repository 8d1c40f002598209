"""The pipes whose scaling is measured, with epochs that are long for any count of workers."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import feedline as fl
from benchmarks import mnist
from benchmarks.gpu.options import Options
from benchmarks.photo_recipe import cropped_photos, normalized
from benchmarks.ranks import corpus
from benchmarks.user_datasets import LargeImages, SmallImages
from benchmarks.workload import Setup

_SMALL_BATCH, _IMAGE_BATCH = 256, 64
# The files are listed so many times, since `repeat` would add a stage to the sequencer.
_CORPUS_PASSES = 50


class Workload(NamedTuple):
    open: Callable[[Options], contextlib.AbstractContextManager[fl.Pipe]]
    unit: str
    units_a_batch: int
    # For each worker. One that only copies is slow until it has mapped the data and every slot.
    warm_up_batches: int = 2
    # Longer tasks come in longer bursts, and so need more than the usual time.
    time_factor: float = 1


def _batches(pipe: fl.Pipe, size: int) -> fl.Pipe:
    return pipe.repeat().batch(size).collate()


@contextlib.contextmanager
def _small(options: Options) -> Iterator[fl.Pipe]:
    with mnist.default_folder() as folder:
        images = SmallImages(Setup(folder, options.photo_folder))
        yield _batches(fl.source(images).shuffle(), _SMALL_BATCH)


@contextlib.contextmanager
def _large(options: Options) -> Iterator[fl.Pipe]:
    images = LargeImages(Setup(None, options.photo_folder))
    yield _batches(fl.source(images).shuffle(), _IMAGE_BATCH)


@contextlib.contextmanager
def _photos(options: Options) -> Iterator[fl.Pipe]:
    yield _batches(normalized(cropped_photos(Setup(None, options.photo_folder))), _IMAGE_BATCH)


@contextlib.contextmanager
def _pretrain(options: Options) -> Iterator[fl.Pipe]:
    with tempfile.TemporaryDirectory(prefix="feedline-corpus-") as folder:
        text = corpus.write_corpus(Path(folder), options.sizes.documents)
        yield corpus.pretraining_pipe(text._replace(files=text.files * _CORPUS_PASSES))


WORKLOADS = {
    "small": Workload(_small, "Samples", _SMALL_BATCH),
    "large": Workload(_large, "Samples", _IMAGE_BATCH, warm_up_batches=100),
    "photos": Workload(_photos, "Samples", _IMAGE_BATCH),
    "pretrain": Workload(_pretrain, "Tokens", corpus.BATCH_SIZE * corpus.ROW_LENGTH, time_factor=2),
}
