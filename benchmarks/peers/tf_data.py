"""tf.data: parallel maps, vectorized where they can be, and prefetch, all autotuned."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import mnist
from benchmarks.peers.epochs import Epochs, read_batch
from benchmarks.workload import WORKERS, Batch, OpenLoader, Setup

# As in the other libraries. The default gives other pixels.
_DCT = "INTEGER_ACCURATE"
# TensorFlow copies an array that doesn't begin at a multiple of this many bytes.
_ALIGNMENT = 64
# For smaller samples that copy costs less than filling an aligned batch row by row.
_LARGE_SAMPLE_BYTES = 1 << 16


def _tensorflow() -> Any:
    import tensorflow

    return tensorflow


def _indices(samples: int, setup: Setup) -> Any:
    tf = _tensorflow()
    indices = tf.data.Dataset.range(samples)
    return indices.shuffle(samples, seed=0) if setup.shuffle else indices


def _index_batches(samples: int, batch_size: int, setup: Setup) -> Any:
    """One shuffle of a tensor for each epoch, which is far faster than one element at a time."""
    tf = _tensorflow()
    sizes = np.diff([*range(0, samples, batch_size), samples])

    def epoch(_: Any) -> Any:
        order = tf.range(samples, dtype=tf.int64)
        order = tf.random.shuffle(order) if setup.shuffle else order
        return tf.data.Dataset.from_tensor_slices(tf.RaggedTensor.from_row_lengths(order, sizes))

    return tf.data.Dataset.range(1).flat_map(epoch)


def _opened(batches: Any, samples: int, batch_size: int) -> OpenLoader:
    def start() -> Iterator[Any]:
        # As tensors, which NumPy reads without a copy.
        return iter(batches.prefetch(_tensorflow().data.AUTOTUNE))

    return contextlib.nullcontext(Epochs(start, samples, batch_size))


def _read_aligned(dataset: Any, indices: np.ndarray) -> Batch:
    images, labels = zip(*map(dataset.__getitem__, indices.tolist()), strict=True)
    size = len(images) * images[0].nbytes
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    batch = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(images[0].dtype)
    return np.stack(images, out=batch.reshape(-1, *images[0].shape)), np.array(labels)


def open_python(make_dataset: Any, batch_size: int, setup: Setup, threads: int) -> OpenLoader:
    """A user's Python code, called once a batch."""
    tf, dataset = _tensorflow(), make_dataset(setup)
    example = read_batch(dataset, np.array([1]))
    is_large = example[0].nbytes >= _LARGE_SAMPLE_BYTES
    read = partial(_read_aligned if is_large else read_batch, dataset)
    dtypes = [field.dtype for field in example]
    batches = _index_batches(len(dataset), batch_size, setup).repeat()
    batches = batches.map(lambda i: tuple(tf.numpy_function(read, [i], dtypes)), threads)
    return _opened(batches, len(dataset), batch_size)


def open_arrays(batch_size: int, setup: Setup) -> OpenLoader:
    tf = _tensorflow()
    images, labels = map(tf.constant, mnist.read_arrays(setup.mnist_folder))

    def read(indices: Any) -> Any:
        pixels = tf.cast(tf.gather(images, indices), tf.float32)
        scaled = pixels * (1 / (255 * mnist.STDDEV)) - mnist.MEAN / mnist.STDDEV
        return scaled, tf.gather(labels, indices)

    batches = _index_batches(len(images), batch_size, setup).repeat().map(read, WORKERS)
    return _opened(batches, len(images), batch_size)


def open_buckets(
    make_dataset: Any, boundaries: list[int], batch_sizes: list[int], setup: Setup
) -> OpenLoader:
    """Groups indices, which is many times faster than `bucket_by_sequence_length` on the rows.

    It has no count of batches to cut a stream by, so each epoch is a new iterator.
    """
    tf, sentences = _tensorflow(), make_dataset(setup)
    tokens, starts = tf.constant(sentences.tokens), tf.constant(sentences.starts)
    lengths = np.diff(sentences.starts)
    buckets = tf.constant(np.searchsorted(boundaries, lengths, "right"))

    def read(indices: Any) -> Any:
        sizes, places = tf.gather(lengths, indices), tf.gather(starts, indices)[:, None]
        is_filled = tf.sequence_mask(sizes, dtype=tf.int64)
        places += tf.range(tf.reduce_max(sizes)) * is_filled
        return tf.gather(tokens, places) * is_filled, sizes

    indices = _index_batches(len(sentences), len(sentences), setup).unbatch()
    groups = indices.group_by_window(
        partial(tf.gather, buckets),
        lambda _, window: window.batch(max(batch_sizes)),
        window_size_func=partial(tf.gather, np.array(batch_sizes)),
    )
    return contextlib.nullcontext(groups.map(read, WORKERS).prefetch(tf.data.AUTOTUNE))


def open_photos(
    make_dataset: Callable[[Setup], Any], batch_size: int, setup: Setup, cached: bool = False
) -> OpenLoader:
    """The recipe of an `OpenCVPhotos` in TensorFlow's operations, decoding only the crop."""
    tf, photos = _tensorflow(), make_dataset(setup)
    paths, labels = (tf.constant(column) for column in zip(*photos.files, strict=True))

    def window(shape: Any) -> Any:
        if not setup.shuffle:
            side = tf.reduce_min(shape[:2])
            return tf.concat([(shape[:2] - side) // 2, [side, side]], 0)
        limits = {"aspect_ratio_range": (3 / 4, 4 / 3), "area_range": (0.08, 1), "max_attempts": 10}
        start, size, _ = tf.image.sample_distorted_bounding_box(
            shape,
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            use_image_if_no_bounding_boxes=True,
            **limits,
        )
        return tf.concat([start[:2], size[:2]], 0)

    def finish(crop: Any, index: Any) -> Any:
        resize = partial(tf.image.resize, crop, (photos.size, photos.size))
        shrinks = tf.reduce_max(tf.shape(crop)) > photos.size * 3 // 2
        image = tf.cond(shrinks, partial(resize, method="area"), resize)
        image = tf.cond(tf.random.uniform([]) < photos.flip, lambda: image[:, ::-1], lambda: image)
        planes = tf.transpose(image, (2, 0, 1)) * photos.scale - photos.shift
        return planes, tf.cast(labels[index], tf.int64)

    def from_file(index: Any) -> Any:
        data = tf.io.read_file(paths[index])
        box = window(tf.image.extract_jpeg_shape(data))
        return finish(tf.io.decode_and_crop_jpeg(data, box, 3, dct_method=_DCT), index)

    def from_cache(image: Any, index: Any) -> Any:
        top, left, height, width = tf.unstack(window(tf.shape(image)), 4)
        return finish(image[top : top + height, left : left + width], index)

    if cached:
        decoded = (
            tf.data.Dataset.range(len(photos))
            .map(
                lambda index: (
                    tf.io.decode_jpeg(tf.io.read_file(paths[index]), 3, dct_method=_DCT),
                    index,
                ),
                WORKERS,
            )
            .cache()
        )
        decoded = decoded.shuffle(len(photos), seed=0) if setup.shuffle else decoded
        samples = decoded.repeat().map(from_cache, tf.data.AUTOTUNE)
    else:
        samples = _indices(len(photos), setup).repeat().map(from_file, tf.data.AUTOTUNE)
    return _opened(samples.batch(batch_size), len(photos), batch_size)
