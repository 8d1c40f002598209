"""MXNet's iterators: `DataIter` over any pipe, and those over arrays and files."""

import math
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedline import arguments, transforms, vision
from feedline.client.control import control_of, has_length
from feedline.client.loader import Loader
from feedline.datasets.any_data import source
from feedline.datasets.arrays.array_files import read_idx
from feedline.datasets.lines.libsvm import LibSVM
from feedline.datasets.lines.line_rows import LineFormat, LineRows
from feedline.datasets.records.recordio import ImageRecord
from feedline.errors import ArgumentError, DataError, FeedlineError
from feedline.example import Example
from feedline.graph.node import Expansion, Node
from feedline.ops.batch import Last
from feedline.ops.zipping import Zip
from feedline.pipes.pipe import Pipe, nodes_of
from feedline.storage import files
from feedline.vision.images import opencv

__all__ = [
    "CSVIter",
    "DataBatch",
    "DataInst",
    "DataIter",
    "ImageRecordIter",
    "LibSVMIter",
    "MNISTIter",
    "NDArrayIter",
]

_END = object()
_DATA_AND_LABEL = "data", "softmax_label"
_LAST: dict[str, Last] = {"pad": "pad", "discard": "drop", "roll_over": "rollover"}


@dataclass(eq=False)
class DataInst:
    """One sample, as an iterator over a pipe without `batch` gives it.

    `data` lists the sample's fields, and `index` is its index in the source.

    Examples:
        >>> from feedline.iterators import DataIter
        >>> next(DataIter(fl.source([("cat", 3)])))
        DataInst(index=0, data=['cat', 3], extra_data='')
    """

    index: int
    data: list[Any]
    extra_data: str = ""


@dataclass(eq=False)
class DataBatch:
    """One batch, as an iterator gives it.

    `data` has an array for each field, labels included, and `index` has each row's index in the
    source. The last `num_batch_padd` rows repeat other samples, only to fill the batch.

    Examples:
        >>> from feedline.iterators import NDArrayIter
        >>> _, last = NDArrayIter(np.array([10, 20, 30]), batch_size=2)
        >>> last.data, last.index.tolist(), last.num_batch_padd
        ([array([30, 10])], [2, 0], 1)
    """

    data: list[Any]
    index: NDArray[np.uint64]
    extra_data: str = ""
    num_batch_padd: int = 0


class DataIter:
    """Gives any pipe the interface of MXNet's iterators.

    Each batch becomes a `DataBatch`, and each single sample a `DataInst`. Call `next` and then
    `value`, or use a `for` loop, which does both.

    Args:
        pipe: If it ends in `batch`, the iterator collates the batches.
        data_names: The fields' names. By default those of the first dict or named tuple.
        **options: Those of `Loader`, and `prefetch_buffer` for `prefetch`. Without them the
            iterator works in this process as the only rank, whatever `RANK` says.

    Examples:
        >>> from feedline.iterators import DataIter
        >>> with DataIter(fl.source(range(4)).batch(2)) as iterator:
        ...     while iterator.next():
        ...         print(iterator.value().data)
        [array([0, 1])]
        [array([2, 3])]
    """

    _value: DataBatch | DataInst | None

    def __init__(self, pipe: Pipe, data_names: Sequence[str] = (), **options: Any) -> None:
        owner = type(self).__name__
        (node,) = nodes_of(owner, [pipe])
        own = arguments.named_parameters(type(self))
        known = [name for name in arguments.named_parameters(Loader) if name != "pipe"]
        arguments.refuse_unknown(owner, options, [*own, *known, "prefetch_buffer"])
        if isinstance(data_names, str):
            raise ArgumentError(f"{owner}: data_names must be a list, such as [{data_names!r}].")
        if "prefetch_buffer" in options:
            if "prefetch" in options:
                raise ArgumentError(f"{owner}: prefetch_buffer is prefetch. Give only one.")
            options["prefetch"] = options.pop("prefetch_buffer")
        if options.keys().isdisjoint(("address", "cluster")):
            options.setdefault("workers", 0)
        # MXNet's scripts divide the data themselves, and must not have it divided again.
        if options.keys().isdisjoint(("rank", "world_size", "group")):
            options.update(rank=0, world_size=1)

        self.data_names = list(data_names)
        self._gives_batches = _gives_batches(node)
        options["pipe"] = pipe.collate() if node.batched else pipe
        self._loader: Loader = arguments.call(owner, Loader, options)
        self._rewind()

    @classmethod
    def init(cls, kwargs: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Self:
        """An iterator from pairs of a name and a value, where values may be strings."""
        iterator: Self = arguments.call(cls.__name__, cls, dict(kwargs))
        return iterator

    def before_first(self) -> None:
        """Go to the start of the next epoch, unless this one is unread. `reset` does the same."""
        if self._value is not None:
            control_of(self._loader).end_epoch()
        self._rewind()

    reset = before_first

    def hard_reset(self) -> None:
        """Go to the start of the first epoch, which forgets samples that were rolled over."""
        control_of(self._loader).go_to_epoch(0)
        self._rewind()

    def next(self) -> bool:
        """Move to the next value. False at the end of the epoch, until `before_first`."""
        self._value = None
        element = next(self._elements, _END)
        if element is _END:
            return False
        info, fields = self._loader.info, _fields(element)
        assert info
        if not self.data_names:
            names = element if isinstance(element, Mapping) else getattr(element, "_fields", ())
            self.data_names = list(map(str, names))
        index = np.asarray(info.index).astype(np.uint64)
        if self._gives_batches:
            self._value = DataBatch(fields, index, "", info.padding)
        else:
            self._value = DataInst(int(index.flat[0]), fields)
        return True

    def value(self) -> DataBatch | DataInst:
        """What `next` moved to. It stays valid after later calls."""
        if self._value is None:
            raise FeedlineError("There is no value here. Call value() after next() returns True.")
        return self._value

    def set_data_name(self, name: str) -> None:
        """Add a name to `data_names`."""
        self.data_names.append(name)

    def len_hint(self) -> int:
        """The number of values in the epoch, or -1 if that is unknown."""
        return len(self._loader) if has_length(self._loader) else -1

    def state_dict(self) -> dict[str, Any]:
        """The position, as `Loader.state_dict` gives it."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a saved position, as `Loader.load_state_dict` does."""
        self._loader.load_state_dict(state_dict, strict)
        self._rewind()

    def close(self) -> None:
        """End any workers. Leaving a `with` block does so too."""
        self._loader.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataBatch | DataInst:
        if not self.next():
            raise StopIteration
        return self.value()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rewind(self) -> None:
        self._elements = iter(self._loader)
        self._value = None


def _gives_batches(node: Node) -> bool:
    """Whether its elements are batches, collated or not."""
    if node.batched or isinstance(node, Expansion):
        return node.batched
    return any(map(_gives_batches, node.inputs))


def _fields(element: Any) -> list[Any]:
    if isinstance(element, Mapping):
        return list(element.values())
    is_record = isinstance(element, tuple) or (
        # Stacking leaves strings and other objects in a list, which is one field.
        isinstance(element, list) and all(hasattr(field, "shape") for field in element)
    )
    return list(element) if is_record else [element]


def _part_of(owner: str, rows: Pipe, num_parts: int, part_index: int) -> Pipe:
    """One of `num_parts` runs of rows, as equal as they go."""
    parts = arguments.integer(f"{owner}: num_parts", num_parts, 1)
    part = arguments.integer(f"{owner}: part_index", part_index)
    if part >= parts:
        raise ArgumentError(f"{owner}: part_index must be below num_parts={parts}.")
    if parts == 1:
        return rows
    return rows.take(len(rows) * (part + 1) // parts).skip(len(rows) * part // parts)


class NDArrayIter(DataIter):
    """Batches of the rows of dense arrays in memory.

    `data` and `label` are each an array, or a list or dict of arrays. A batch's `data` holds them
    all, with the labels last. For ten samples in batches of four, `last_batch_handle` gives:

    | `last_batch_handle` | First epoch | Second epoch |
    |---|---|---|
    | `"pad"` | 0123 4567 8901, with 2 fillers | The same |
    | `"discard"` | 0123 4567 | The same |
    | `"roll_over"` | 0123 4567 | 8901 2345 6789 |

    Examples:
        >>> from feedline.iterators import NDArrayIter
        >>> images, labels = next(NDArrayIter(np.ones((10, 3)), np.arange(10), batch_size=4)).data
        >>> images.shape, labels
        ((4, 3), array([0, 1, 2, 3]))

    Notes:
        With `"roll_over"`, `num_batch_padd` is 0. MXNet counts the samples that are carried in at
        the front as padding, so code that strips padding loses real rows there.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        **options: Any,
    ) -> None:
        arguments.choice("NDArrayIter: shuffle", shuffle, (True, False))
        arguments.choice("NDArrayIter: last_batch_handle", last_batch_handle, list(_LAST))
        fields = _named_arrays(data, data_name)
        if not fields:
            raise ArgumentError("NDArrayIter: data must hold at least one array.")
        fields += _named_arrays(label, label_name)
        if len({len(array) for _, array in fields}) > 1:
            lengths = ", ".join(f"{name} has {len(array):,}" for name, array in fields)
            raise ArgumentError(f"NDArrayIter: the arrays need equally many rows, but {lengths}.")
        rows = source(tuple(array for _, array in fields))
        rows = rows.shuffle() if shuffle else rows
        batches = rows.batch(batch_size, last=_LAST[last_batch_handle])
        super().__init__(batches, [name for name, _ in fields], **options)


def _named_arrays(given: Any, name: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if not isinstance(given, Mapping):
        arrays = given if isinstance(given, list | tuple) else [given]
        given = {f"_{i}_{name}" if len(arrays) > 1 else name: a for i, a in enumerate(arrays)}
    return [(key, _dense(key, array)) for key, array in given.items()]


def _dense(key: str, given: Any) -> Any:
    if hasattr(given, "toarray"):
        raise ArgumentError(f"NDArrayIter: {key} is sparse, which isn't supported. Use .toarray().")
    array = np.asanyarray(given)
    if not array.ndim:
        raise ArgumentError(
            f"NDArrayIter: {key} must be an array with a row for each sample, not one "
            f"{type(given).__name__}. A list means several arrays; use numpy.array(...) for one."
        )
    return array


class ImageRecordIter(DataIter):
    """Batches of float32 (N, C, H, W) images and their labels, from a RecordIO file.

    Pixels run from 0 to 255 before `(x - mean) * scale / std`. `resize` sets the shorter side. An
    image that is then smaller than `data_shape` is enlarged. It is cropped in the middle, or with
    `rand_crop` at random. `preprocess_threads` is the number of workers.

    Examples:
        >>> import struct
        >>> from feedline.iterators import ImageRecordIter
        >>> header = struct.pack("<IfQQ", 0, 7.0, 0, 0)  # MXNet's, with the label 7
        >>> with datasets.RecordIOWriter("photos.rec") as writer:
        ...     _ = writer.write(header + vision.Encode()(np.zeros((40, 60, 3), np.uint8)))
        >>> images, labels = next(ImageRecordIter("photos.rec", (3, 32, 32), 1)).data
        >>> images.shape, labels.item()
        ((1, 3, 32, 32), 7.0)
    """

    def __init__(
        self,
        path_imgrec: str | os.PathLike[str],
        data_shape: Sequence[int],
        batch_size: int,
        *,
        path_imgidx: str | os.PathLike[str] | None = None,
        label_width: int = 1,
        shuffle: bool = False,
        resize: int = -1,
        rand_crop: bool = False,
        mirror: bool = False,
        rand_mirror: bool = False,
        mean_r: float = 0,
        mean_g: float = 0,
        mean_b: float = 0,
        std_r: float = 1,
        std_g: float = 1,
        std_b: float = 1,
        scale: float = 1,
        num_parts: int = 1,
        part_index: int = 0,
        round_batch: bool = True,
        preprocess_threads: int | None = None,
        **options: Any,
    ) -> None:
        if len(data_shape) != 3 or data_shape[0] not in (1, 3):
            raise ArgumentError("ImageRecordIter: data_shape must be (1 or 3, height, width).")
        channels, height, width = data_shape
        records = ImageRecord(path_imgrec, path_imgidx or None)
        rows = _part_of("ImageRecordIter", records, num_parts, part_index)
        rows = (rows.shuffle() if shuffle else rows).map(vision.Decode())
        rows = rows.map(vision.Resize(resize)) if resize > 0 else rows
        labels = arguments.integer("ImageRecordIter: label_width", label_width, 1)
        rows = rows.map(_Fitted(channels, height, width, labels))
        rows = rows.map((vision.RandomCrop if rand_crop else vision.CenterCrop)((height, width)))
        if mirror or rand_mirror:
            rows = rows.map(vision.RandomHorizontalFlip(1 if mirror else 0.5))
        mean, std = [mean_r, mean_g, mean_b][:channels], np.array([std_r, std_g, std_b][:channels])
        rows = rows.map(transforms.TensorLambda(_channels_first))
        rows = rows.map(transforms.Normalize(mean, std / scale))
        if preprocess_threads is not None:
            options.setdefault("workers", preprocess_threads)
        super().__init__(rows.batch(batch_size, last="pad"), _DATA_AND_LABEL, **options)


class _Fitted:
    """Fits an example's image and label to the shapes that the iterator was given."""

    def __init__(self, channels: int, height: int, width: int, labels: int) -> None:
        self._channels, self._height, self._width, self._labels = channels, height, width, labels

    def __call__(self, example: Example) -> Example:
        image, label = example
        if label.size != self._labels:
            raise ValueError(f"it has {label.size} labels. Pass label_width={label.size}.")
        rows, columns = image.shape[:2]
        if (growth := max(self._height / rows, self._width / columns)) > 1:
            height = max(round(rows * growth), self._height)
            width = max(round(columns * growth), self._width)
            image = vision.Resize((height, width))(image)
        if self._channels == 1:
            image = opencv().cvtColor(image, opencv().COLOR_RGB2GRAY)[..., None]
        return Example(image, label)


def _channels_first(image: Any) -> Any:
    return image.transpose(2, 0, 1)


class MNISTIter(DataIter):
    """Batches of float32 pixels divided by 256, and float32 labels, from two IDX files.

    The files may be gzipped. It shuffles once for all epochs, and drops a short last batch.
    `silent` has no effect, since it prints nothing.

    Examples:
        >>> import struct
        >>> from pathlib import Path
        >>> from feedline.iterators import MNISTIter
        >>> _ = Path("images").write_bytes(struct.pack(">4I", 0x803, 2, 28, 28) + bytes(2 * 784))
        >>> _ = Path("labels").write_bytes(struct.pack(">2I", 0x801, 2) + bytes([4, 9]))
        >>> images, labels = next(MNISTIter("images", "labels", 2, shuffle=False)).data
        >>> images.shape, labels.tolist()
        ((2, 1, 28, 28), [4.0, 9.0])
    """

    def __init__(
        self,
        image: str | os.PathLike[str] = "train-images-idx3-ubyte",
        label: str | os.PathLike[str] = "train-labels-idx1-ubyte",
        batch_size: int = 128,
        *,
        shuffle: bool = True,
        flat: bool = False,
        seed: int = 0,
        silent: bool = False,
        num_parts: int = 1,
        part_index: int = 0,
        **options: Any,
    ) -> None:
        arguments.choice("MNISTIter: shuffle", shuffle, (True, False))
        arguments.choice("MNISTIter: flat", flat, (True, False))
        images, labels = read_idx(image), read_idx(label)
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise DataError(
                f"{image} has the shape {images.shape} and {label} has {labels.shape}, not "
                "(N, H, W) and (N,). Check that they are from one data set and aren't swapped."
            )
        count, height, width = images.shape
        shape = (height * width,) if flat else (1, height, width)
        rows = source((images.reshape(count, *shape), labels))
        rows = _part_of("MNISTIter", rows, num_parts, part_index)
        rows = rows.shuffle(seed=seed, reshuffle=False) if shuffle else rows
        batches = rows.batch(batch_size, drop_last=True).collate().map(_as_floats)
        super().__init__(batches, _DATA_AND_LABEL, **options)


def _as_floats(batch: tuple[Any, Any]) -> tuple[Any, Any]:
    images, labels = batch
    return np.divide(images, 256, dtype=np.float32), labels.astype(np.float32)


_QUOTED = re.compile(r'"([^",]*)"')


class CSVIter(DataIter):
    """Batches from files of comma-separated numbers, with no header.

    Each line becomes an array of `data_shape`. Without `label_csv` the labels are zeros.

    Examples:
        >>> from feedline.iterators import CSVIter
        >>> np.savetxt("data.csv", [[1, 2], [3, 4]], delimiter=",")
        >>> next(CSVIter("data.csv", (2,), batch_size=2)).data[0].tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """

    def __init__(
        self,
        data_csv: str | os.PathLike[str],
        data_shape: Sequence[int],
        batch_size: int,
        *,
        label_csv: str | os.PathLike[str] = "NULL",
        label_shape: Sequence[int] = (1,),
        dtype: str = "float32",
        round_batch: bool = True,
        **options: Any,
    ) -> None:
        arguments.choice("CSVIter: dtype", dtype, ("float32", "int32", "int64"))
        rows = _arrays(data_csv, "data_shape", data_shape, dtype)
        if label_csv == "NULL":
            rows = rows.map(lambda row: (row, np.zeros(label_shape, dtype)))
        else:
            labels = _arrays(label_csv, "label_shape", label_shape, dtype)
            if sum(1 for _ in labels) < sum(1 for _ in rows):
                raise DataError(f"{label_csv} has fewer rows than {data_csv}. Check label_csv.")
            rows = Pipe(Zip(*nodes_of("CSVIter", [rows, labels])))  # MXNet allows labels to spare
        super().__init__(rows.batch(batch_size, last="pad"), _DATA_AND_LABEL, **options)


class LibSVMIter(DataIter):
    """Dense batches from a LibSVM file with zero-based indices.

    Examples:
        >>> from pathlib import Path
        >>> from feedline.iterators import LibSVMIter
        >>> with Path("data.svm").open("w") as file:
        ...     print("1 0:0.5 2:4", file=file)
        >>> next(LibSVMIter("data.svm", (3,), batch_size=1)).data[0].tolist()
        [[0.5, 0.0, 4.0]]
    """

    def __init__(
        self,
        data_libsvm: str | os.PathLike[str],
        data_shape: Sequence[int],
        batch_size: int,
        *,
        num_parts: int = 1,
        part_index: int = 0,
        round_batch: bool = True,
        **options: Any,
    ) -> None:
        if len(data_shape) != 1:
            raise ArgumentError("LibSVMIter: data_shape must be (number of features,).")
        rows: Pipe = LibSVM(data_libsvm, data_shape[0], zero_based=True)
        rows = _part_of("LibSVMIter", rows, num_parts, part_index)
        super().__init__(rows.batch(batch_size, last="pad"), _DATA_AND_LABEL, **options)


def _arrays(path: files.Path, option: str, shape: Sequence[int], dtype: str) -> Pipe:
    found = files.expand("CSVIter", os.path.join(path, "*") if os.path.isdir(path) else path)
    parse = partial(_array, option, tuple(shape), dtype)
    return LineRows(found, LineFormat("CSVIter", "utf-8", parse, str.strip))


def _array(option: str, shape: tuple[int, ...], dtype: str, line: str) -> Any:
    unquoted = _QUOTED.sub(r"\1", line) if '"' in line else line
    cells = unquoted.rstrip().removesuffix(",").split(",")
    if len(cells) != math.prod(shape):
        wanted = f"{math.prod(shape)} numbers with commas between, as {option}={shape} needs"
        raise ValueError(f"{reprlib.repr(line)} is not {wanted}. Correct the line, or the shape.")
    try:
        return np.array(cells, dtype).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{error}. Remove any header or empty cell, and check dtype.") from error
