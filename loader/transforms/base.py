"""The three kinds of transform: of a batch, of an example, and of an example's data.

The decoders of images, sound and video are of the last kind, and take what `encoded_bytes` does.
"""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import AmbiguityError, ArgumentError, DataError
from feedline.transforms import companions
from feedline.transforms.companions import Path, ViewTuple, with_field
from feedline.transforms.field_names import DATA_NAMES, MAPPINGS, data_key
from feedline.transforms.printing import ShowsArguments

# Some of a sample's fields, by name or position.
Fields = dict[Any, Any]


class BatchTransform(ShowsArguments, ABC):
    """The base of a transform of whole batches. Define `apply_batch`, which may return anything.

    It needs a `batch` before it in the pipe.

    Examples:
        >>> class Longest(transforms.BatchTransform):
        ...     def apply_batch(self, batch):
        ...         return max(batch, key=len)
        >>> list(fl.source(["a", "bcd", "ef", "g"]).batch(2).map(Longest()))
        ['bcd', 'ef']
    """

    @abstractmethod
    def apply_batch(self, batch: Any) -> Any: ...

    def __call__(self, batch: Any, /) -> Any:
        return self.apply_batch(batch)

    @property
    def builtin(self) -> bool:
        """Whether applying it runs none of the user's code. False for a user's subclass."""
        return type(self).__module__.startswith("feedline.")


class Transform(BatchTransform):
    """The base of a transform of one sample. Define `apply`.

    Mapped after `batch`, it applies to each sample of the batch.

    Examples:
        >>> class Swap(transforms.Transform):
        ...     def apply(self, example):
        ...         return example[::-1]
        >>> list(fl.source([(1, "a"), (2, "b")]).batch(2).map(Swap()))
        [[('a', 1), ('b', 2)]]
    """

    # Whether it decodes files without being one of the handlers of `Pipe.decode`.
    _decodes = False

    @abstractmethod
    def apply(self, example: Any) -> Any: ...

    def apply_batch(self, batch: Sequence[Any]) -> Any:
        return [self.apply(example) for example in batch]

    def __call__(self, example: Any, /) -> Any:
        return self.apply(example)


class TensorTransform(Transform):
    """The base of a transform of a sample's data alone. Define `__call__`, from array to array.

    The data is a tuple's first field, a dict's key such as "data" or "image", or the sample
    itself if that is an array. The other fields are kept.

    Examples:
        >>> class Negate(transforms.TensorTransform):
        ...     def __call__(self, data):
        ...         return -data
        >>> list(fl.source([{"data": 2, "label": 7}]).map(Negate()))
        [{'data': -2, 'label': 7}]
    """

    # Whether what fits the data, such as a mask, boxes or a paired sound, doesn't fit its result.
    _moves_data = False
    # Whether it changes every view in a sample such as (view, view, label).
    _takes_views = False
    # Whether it draws for an image, so that another view could want the same draw or its own.
    _augments = False
    # If it decodes files: the extensions, which spaces separate, that it handles in `Pipe.decode`.
    _extensions = ""

    @abstractmethod
    def __call__(self, tensor: Any, /) -> Any: ...

    def apply(self, example: Any) -> Any:
        return self._with_data_changed(example, self)

    def _with_data_changed(self, example: Any, change: Callable[..., Any], *rest: Any) -> Any:
        """The example with `change(data, *rest)` in place of its data."""
        if type(example) is np.ndarray:  # as for each step of each view
            return change(example, *rest)
        if self._extensions and is_file_list(example):
            return [change(file, *rest) for file in example]
        if type(example) is ViewTuple:
            return ViewTuple(self._with_data_changed(view, change, *rest) for view in example)
        key = self._data_key(example)
        if key is None:
            return change(example, *rest)
        data = example[key]
        if type(data) is ViewTuple:
            if self._moves_data:
                self._check_others(example, [(key,)])
            return with_field(example, key, self._with_data_changed(data, change, *rest))
        if self._extensions and is_file_list(data):
            return with_field(example, key, [change(file, *rest) for file in data])
        if not companions.has_only_labels(example, data):
            if self._takes_views and (views := self._views(example, key)):
                for path in views:
                    view = companions.field_at(example, path)
                    example = companions.replaced(example, path, self(view))
                return example
            self._check_others(example, [(key,)])
        return with_field(example, key, change(data, *rest))

    def _views(self, example: Any, key: int | str) -> list[Path]:
        """The paths of the images to change, unless there is only the data itself."""
        if key == 0 and getattr(example, "_fields", ("",))[0] != "data":
            views = companions.views_in(self, example)
        elif companions.holds_images(example[key]):  # A sample that names its data has no other.
            views = [(key, *path) for path in companions.views_in(self, example[key])]
        else:
            return []
        return [] if views == [(key,)] else views

    def _check_example(self, example: Any) -> None:
        """Refuse now an example of which `apply` would leave a field behind."""
        if self._moves_data or self._augments:
            self._with_data_changed(example, lambda data: data)

    def _check_fields(self, fields: Fields) -> None:
        """Refuse now the listed fields that it can't change together."""

    def _check_others(self, sample: Any, changed: Sequence[Path]) -> None:
        """Refuse a sample with another field that may have to change with these."""
        if not (self._moves_data or self._augments):
            return
        if (name := companions.left_behind(sample, changed, self._moves_data)) is None:
            return
        problem = "which then no longer fits" if self._moves_data else "which is a second view"
        boxes = ", or name boxes and masks in vision.Torchvision(transform, mask=..., boxes=...)"
        raise self._leaving(sample, changed, name, problem, boxes * self._moves_data)

    def _leaving(
        self, sample: Any, changed: Sequence[Path], name: Any, problem: str, remedy: str = ""
    ) -> AmbiguityError:
        keys = list(dict.fromkeys(path[0] for path in changed))
        only = keys if len(keys) > 1 or isinstance(sample, Mapping) else keys[0]
        return AmbiguityError(
            f"{type(self).__name__} would leave the field {name!r} as it is, {problem}. To change "
            f"fields together, list them in map's input_col=[{keys[0]!r}, ...]{remedy}. To leave "
            f"it, pass input_col={only!r}."
        )

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        """Each field's result. A random transform is given `rng`, and draws once for all."""
        return [self.apply(value) for value in fields.values()]

    def _data_key(self, example: Any) -> int | str | None:
        """Where the example holds its data; None if it is the data."""
        if isinstance(example, (tuple, list)) and example:  # a union would be built each time
            return 0
        if type(example) is not dict and (
            hasattr(type(example), "__array__") or isinstance(example, (bytes, numbers.Number))
        ):
            return None
        if isinstance(example, MAPPINGS):
            if "bytes" in example and is_file_struct(example):
                return None
            if (key := data_key(example, self)) is not None:
                return key
            others = ", ".join(DATA_NAMES[1:])
            found = f'a mapping with the keys {list(example)} and no "data" (nor {others})'
        elif hasattr(example, "__array_interface__"):  # Pillow's images have only this.
            return None
        else:
            found = f"a sample of type {type(example).__name__}"
        raise ArgumentError(
            f"{self!r} can't find the data in {found}. "
            "Name the field to change: .map(fn, input_col=...)."
        )


class RandomTransform(TensorTransform):
    """Changes an example's data with draws that `map` keys by its position. Define `_draw`.

    Called directly, it takes its seed from NumPy's global generator. A pipe seeds that for each
    call of a user's function, so the draws repeat there too.
    """

    # Whether it is given each batch whole, instead of each example in it.
    _takes_batches = False

    @abstractmethod
    def _draw(self, data: Any, rng: np.random.Generator) -> Any: ...

    def _apply_random(self, example: Any, rng: np.random.Generator) -> Any:
        return self._with_data_changed(example, self._draw, rng)

    def _apply_together(self, fields: Fields, rng: np.random.Generator | None) -> list[Any]:
        return [self._apply_random(value, same) for value, same in with_one_draw(fields, rng)]

    def apply(self, example: Any) -> Any:
        return self._apply_random(example, globally_seeded())

    def __call__(self, data: Any, /) -> Any:
        return self._draw(data, globally_seeded())


def is_decoder(function: Any) -> bool:
    """Whether it is a transform that decodes files, such as `audio.Decode`."""
    return isinstance(function, TensorTransform) and bool(function._extensions)


def decodes_files(function: Any) -> bool:
    return is_decoder(function) or (isinstance(function, Transform) and function._decodes)


def with_one_draw(fields: Fields, rng: np.random.Generator | None) -> Iterator[tuple[Any, Any]]:
    """Each value with the generator, which is set back before the next."""
    rng = rng or globally_seeded()
    state = rng.bit_generator.state
    for number, value in enumerate(fields.values()):
        if number:
            rng.bit_generator.state = state
        yield value, rng


def globally_seeded() -> np.random.Generator:
    return np.random.default_rng(np.random.randint(1 << 62))


def is_file_struct(value: Any) -> bool:
    """Whether it is a file as Hugging Face's data sets store one."""
    return (
        isinstance(value, MAPPINGS)
        and "bytes" in value
        and len(value) == 1 + ("path" in value)
        # A listing of files has the same keys, with a size.
        and isinstance(value["bytes"], bytes | bytearray | memoryview | np.ndarray | None)
    )


def is_file_list(value: Any) -> bool:
    """Whether it is a row of a column with any number of such files, of which some may be null."""
    return isinstance(value, list) and all(v is None or is_file_struct(v) for v in value)


def encoded_bytes(data: Any, kind: str) -> bytes:
    """A file's content. `kind` is how the message refers to the file, such as "a sound"."""
    if type(data) is bytes:
        return data
    if is_file_struct(data):
        if data["bytes"] is None and data.get("path"):
            raise AmbiguityError(
                f"it needs {kind} file's bytes, and the data holds only a path, which could name "
                "any file or URL. If you trust the data, read it first: .map(lambda file: "
                'file["bytes"] or Path(file["path"]).read_bytes(), input_col=...).'
            )
        data = data["bytes"]
    if data is None:
        raise DataError(f"it needs {kind} file's bytes, and the value is None. Filter it out.")
    is_byte_array = isinstance(data, np.ndarray) and data.ndim == data.itemsize == 1
    if not is_byte_array and not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"it needs {kind} file's bytes, not a {type(data).__name__}. Read the file first, or "
            "name the field with input_col."
        )
    return bytes(data)
