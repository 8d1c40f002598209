"""`decode`: offering the content of each file to handlers, of which the first to answer wins."""

import contextlib
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline import arguments, ffmpeg
from feedline.batchify.containers import rebuild
from feedline.errors import ArgumentError, DataError
from feedline.graph.failure import described
from feedline.lazy import MissingExtraError
from feedline.ops.maps import Map, RandomMap
from feedline.protocol.errors import public_url
from feedline.storage import compression
from feedline.transforms import base
from feedline.transforms.base import RandomTransform
from feedline.transforms.field_names import MAPPINGS
from feedline.vision import images

Handler = Callable[[Any, bytes], Any]
Rng = np.random.Generator | None

LARGEST_UNPACKED = 256 << 20
_UNHANDLED = object()
_STILLS = set(images.EXTENSIONS) - {"gif", "apng"}


def extension(path: Any) -> str:
    """Returns what follows the last dot of a file's name, in lower case.

    Examples:
        >>> from feedline.decoding import extension
        >>> extension("photos/cat.seg.PNG")
        'png'
    """
    return _last_extension(_file_name(path))


# These two are called for each field of each sample, where `os.path` takes longer than most
# handlers do.
def _file_name(path: Any) -> str:
    return (path if type(path) is str else os.fsdecode(path)).rpartition("/")[2]


def _last_extension(name: str) -> str:
    stem, _, last = name.rpartition(".")
    return last.lower() if stem.strip(".") else ""


class ByExtension:
    """A handler made of a function of bytes for each extension.

    With a `kind` it has one function, which also takes other files that prove to be of that kind.
    """

    def __init__(self, functions: Mapping[str, Any], kind: str | None = None) -> None:
        self.by_kind = {kind: next(iter(functions.values()))} if kind else {}
        self._functions: dict[str, Callable[[bytes], Any]] = {}
        for names, function in functions.items():
            if not isinstance(names, str) or not names.split():
                raise ArgumentError(f'decode: an extension is text such as "txt", not {names!r}.')
            arguments.function(f"decode: the handler of {names!r}", function)
            self._functions |= {name.lstrip("."): function for name in names.lower().split()}

    def decoders(self) -> list[Any]:
        return [function for function in self._functions.values() if base.is_decoder(function)]

    def find(self, key: Any) -> Callable[[bytes], Any] | None:
        """The function for the longest ending of a key such as "seg.png"."""
        ending, dot = str(key).lower(), "."
        while dot and ending not in self._functions:
            _, dot, ending = ending.partition(".")
        return self._functions[ending] if dot else None

    def __call__(self, key: Any, data: bytes) -> Any:
        function = self.find(key)
        return None if function is None else function(data)


class DecodeMap(Map):
    """The node of `Pipe.decode`: a map whose function is a `Decoder`."""

    name = label = "decode"


class RandomDecodeMap(RandomMap):
    """The same where a handler draws, as `video.Clip` does."""

    name = label = "decode"


@dataclass(slots=True)
class _Sample:
    """What the fields of one sample share: a generator, and the bytes left to unpack to."""

    rng: Rng
    room: int


class Decoder:
    """Decodes a pair of a path and its content, each field of a dict, or Hugging Face's files."""

    def __init__(self, handlers: list[Handler], key_fn: Any) -> None:
        self._key_fn = arguments.function("decode: key_fn", key_fn)
        self._handlers = handlers
        tables = [handler for handler in handlers if isinstance(handler, ByExtension)]
        self.draws = any(isinstance(d, RandomTransform) for t in tables for d in t.decoders())
        self._by_kind = {kind: f for table in tables[::-1] for kind, f in table.by_kind.items()}

    def __call__(self, element: Any, rng: Rng = None) -> Any:
        sample = _Sample(rng, LARGEST_UNPACKED)
        if isinstance(element, MAPPINGS) and not base.is_file_struct(element):
            stem = element.get("__key__", "sample")
            return {
                name: data if _is_meta(name) else self._field(f"{stem}.{name}", data, sample)
                for name, data in element.items()
            }
        if _holds_structs(element):
            return self._field("sample", element, sample)
        if isinstance(element, tuple | list) and any(map(_holds_structs, element)):
            fields = (self._field("sample", v, sample) if _holds_structs(v) else v for v in element)
            return rebuild(element, dict(enumerate(fields)))
        if not isinstance(element, tuple | list) or len(element) != 2:
            raise TypeError(
                "it needs pairs of a path and its bytes or stream, or dicts of bytes by extension, "
                f"and met a {type(element).__name__}. Read files with "
                ".map(lambda path: (path, open(path, 'rb')))."
            )
        path, data = element
        return path, self._field(path, data, sample)

    def _field(self, path: Any, value: Any, sample: _Sample) -> Any:
        if isinstance(value, (bytes, bytearray, memoryview)) or hasattr(value, "read"):
            data = value if type(value) is bytes else _read(value)
            found = self._decoded(path, data, sample)
            return data if found is _UNHANDLED else found
        if not _holds_structs(value):
            return value
        if isinstance(value, list):
            return [self._field(path, each, sample) for each in value]
        # Hugging Face writes a member of an archive as "zip://a.jpg::https://host/all.zip?query".
        name = os.path.basename(str(value.get("path") or "").partition("::")[0].partition("?")[0])
        if value["bytes"] is None and not self._may_handle(name):
            return value
        path = name if extension(name) else path
        found = self._decoded(path, base.encoded_bytes(value, "a"), sample, is_media=True)
        return value if found is _UNHANDLED else found

    def _decoded(self, path: Any, data: bytes, sample: _Sample, is_media: bool = False) -> Any:
        if self._key_fn is extension and isinstance(path, str) and "://" in path:
            path = public_url(path)  # a signature follows the extension
        key, ending = self._keys(path)
        try:
            if (value := self._handled(key, ending, data, sample.rng)) is _UNHANDLED:
                value = self._handled_unpacked(path, data, sample)
            if value is _UNHANDLED and (function := self._by_content(key, data, is_media)):
                value = _called(function, data, sample.rng)
        except Exception as error:
            reason = str(error) if type(error) is DataError else described(error)
            reason = reason if data else "the file is empty"
            raise DataError(f"{path} can't be decoded: {reason}") from error
        return value

    def _by_content(self, key: Any, data: bytes, is_media: bool) -> Any:
        """A library is asked only if it knows the extension, or if the file `is_media`."""
        kinds, key = self._by_kind, str(key)
        is_asked = "image" in kinds and (is_media or key in images.readable_extensions())
        if is_asked and images.is_image_file(data):
            return kinds["image"]
        if ("sound" in kinds or "video" in kinds) and key not in _STILLS:
            with contextlib.suppress(MissingExtraError):  # sound may do without PyAV
                if is_media or key in ffmpeg.extensions():
                    if not (kind := ffmpeg.kind_of(data)) and is_media:
                        ffmpeg.check_whole(data, "media")  # a cut MP4 may have lost its index
                    return kinds.get(kind or "")
        return None

    def _may_handle(self, path: str) -> bool:
        ending = self._keys(path)[1]
        return any(not isinstance(h, ByExtension) or h.find(ending) for h in self._handlers)

    def _keys(self, path: Any) -> tuple[Any, Any]:
        """What functions are given, and what tables are."""
        if self._key_fn is not extension:
            return (key := self._key_fn(path)), key
        # Tables see every extension of the name, so that they can tell "seg.png" from "png".
        name = _file_name(path)
        return _last_extension(name), name.partition(".")[2]

    def _handled(self, key: Any, ending: Any, data: bytes, rng: Rng) -> Any:
        for handler in self._handlers:
            if isinstance(handler, ByExtension):
                if (function := handler.find(ending)) is not None:
                    return _called(function, data, rng) if rng else function(data)
            elif (value := handler(key, data)) is not None:
                return value
        return _UNHANDLED

    def _handled_unpacked(self, path: Any, data: bytes, sample: _Sample) -> Any:
        """The value of a file such as "a.json.gz", as if it were "a.json"."""
        name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        packed = compression.by_suffix(name)
        if not packed or (data and packed is not compression.by_content(data)):
            return _UNHANDLED
        inner = name.rpartition(".")[0]
        if not self._may_handle(inner):
            return _UNHANDLED
        data = compression.read_up_to(packed.opened(io.BytesIO(data)), sample.room + 1)
        sample.room -= len(data)
        if sample.room < 0:
            raise DataError(
                "its sample unpacks to over the limit of 256 MiB. Give its suffix a handler."
            )
        return self._handled(*self._keys(inner), data, sample.rng)


def _called(function: Any, data: bytes, rng: Rng) -> Any:
    if rng and isinstance(function, RandomTransform) and base.is_decoder(function):
        return function._draw(data, rng)
    return function(data)


def _is_meta(name: Any) -> bool:
    return str(name).startswith("__")


def _holds_structs(value: Any) -> bool:
    return base.is_file_struct(value) or (base.is_file_list(value) and any(value))


def _read(content: Any) -> bytes:
    if not hasattr(content, "read"):
        return bytes(content)
    with contextlib.closing(content):
        data = content.read()
    if not isinstance(data, bytes):
        raise TypeError('it reads bytes, and met a stream of text. Open the file with "rb".')
    return data
