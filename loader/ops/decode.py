"""`decode`: offering the content of each file to handlers, of which the first to answer wins."""

import contextlib
import io
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline import arguments, decompression
from feedline.errors import ArgumentError, DataError
from feedline.ops.maps import Map, RandomMap
from feedline.protocol.errors import public_url
from feedline.transforms.base import RandomTransform, TensorTransform

Handler = Callable[[Any, bytes], Any]
Rng = np.random.Generator | None

LARGEST_UNPACKED = 256 << 20
_UNHANDLED = object()


def extension(path: Any) -> str:
    """What follows the last dot of a file's name, in lower case."""
    return os.path.splitext(os.fsdecode(path))[1][1:].lower()


class ByExtension:
    """A handler made of a function of bytes for each extension."""

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self._functions: dict[str, Callable[[bytes], Any]] = {}
        for names, function in functions.items():
            if not isinstance(names, str) or not names.split():
                raise ArgumentError(f'decode: an extension is text such as "txt", not {names!r}.')
            arguments.function(f"decode: the handler of {names!r}", function)
            self._functions |= {name.lstrip("."): function for name in names.lower().split()}

    def decoders(self) -> list[Any]:
        return [function for function in self._functions.values() if is_decoder(function)]

    def find(self, key: Any) -> Callable[[bytes], Any] | None:
        """The function for the longest ending of a key such as "seg.png"."""
        ending, dot = str(key).lower(), "."
        while dot and ending not in self._functions:
            _, dot, ending = ending.partition(".")
        return self._functions[ending] if dot else None

    def __call__(self, key: Any, data: bytes) -> Any:
        function = self.find(key)
        return None if function is None else function(data)


def is_decoder(function: Any) -> bool:
    """Whether it is a transform that decodes files, such as `audio.Decode`."""
    return isinstance(function, TensorTransform) and bool(function._extensions)


class DecodeMap(Map):
    """The node of `Pipe.decode`: a map whose function is a `Decoder`."""

    name = "decode"

    @property
    def label(self) -> str:
        return self.name


class RandomDecodeMap(RandomMap):
    """The same where a handler draws, as `video.Clip` does."""

    name = "decode"

    @property
    def label(self) -> str:
        return self.name


class Decoder:
    """Decodes a pair of a path and its content, or each field of a dict."""

    def __init__(self, handlers: list[Handler], key_fn: Any) -> None:
        self._key_fn = arguments.function("decode: key_fn", key_fn)
        self._handlers = handlers
        tables = [handler for handler in handlers if isinstance(handler, ByExtension)]
        self.draws = any(isinstance(d, RandomTransform) for t in tables for d in t.decoders())

    def __call__(self, element: Any, rng: Rng = None) -> Any:
        if isinstance(element, Mapping):
            stem = element.get("__key__", "sample")
            return {
                name: self._decoded(f"{stem}.{name}", data, rng) if _is_file(name, data) else data
                for name, data in element.items()
            }
        if not isinstance(element, tuple | list) or len(element) != 2:
            raise TypeError(
                "it needs pairs of a path and its bytes or stream, or dicts of bytes by extension, "
                f"and met a {type(element).__name__}. Read files with "
                ".map(lambda path: (path, open(path, 'rb')))."
            )
        path, data = element
        return path, self._decoded(path, data, rng) if _is_content(data) else data

    def _decoded(self, path: Any, content: Any, rng: Rng) -> Any:
        data = _read(content)
        if self._key_fn is extension and isinstance(path, str) and "://" in path:
            path = public_url(path)  # a signature follows the extension
        key, ending = self._keys(path)
        try:
            if (value := self._handled(key, ending, data, rng)) is _UNHANDLED:
                value = self._handled_unpacked(path, data, rng)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}" if data else "the file is empty"
            raise DataError(f"{path} can't be decoded: {reason}") from error
        return data if value is _UNHANDLED else value

    def _keys(self, path: Any) -> tuple[Any, Any]:
        """What functions are given, and what tables are."""
        key = self._key_fn(path)
        # Tables see every extension of the name, so that they can tell "seg.png" from "png".
        name = os.path.basename(os.fsdecode(path)) if self._key_fn is extension else ""
        return key, name.partition(".")[2] if name else key

    def _handled(self, key: Any, ending: Any, data: bytes, rng: Rng) -> Any:
        for handler in self._handlers:
            if isinstance(handler, ByExtension):
                if (function := handler.find(ending)) is not None:
                    if rng and isinstance(function, RandomTransform) and is_decoder(function):
                        return function._draw(data, rng)
                    return function(data)
            elif (value := handler(key, data)) is not None:
                return value
        return _UNHANDLED

    def _handled_unpacked(self, path: Any, data: bytes, rng: Rng) -> Any:
        """The value of a file such as "a.json.gz", as if it were "a.json"."""
        name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        packed = decompression.by_suffix(name)
        if not packed or (data and packed is not decompression.by_content(data)):
            return _UNHANDLED
        inner = name.rpartition(".")[0]
        key, ending = self._keys(inner)
        if all(isinstance(h, ByExtension) and h.find(ending) is None for h in self._handlers):
            return _UNHANDLED
        data = decompression.read_up_to(packed.opened(io.BytesIO(data)), LARGEST_UNPACKED + 1)
        if len(data) > LARGEST_UNPACKED:
            raise DataError("it unpacks to over the limit of 256 MiB. Give its suffix a handler.")
        return self._handled(key, ending, data, rng)


def _is_content(data: Any) -> bool:
    return isinstance(data, bytes | bytearray | memoryview) or hasattr(data, "read")


def _is_file(name: Any, data: Any) -> bool:
    return _is_content(data) and not str(name).startswith("__")


def _read(content: Any) -> bytes:
    if not hasattr(content, "read"):
        return bytes(content)
    with contextlib.closing(content):
        data = content.read()
    if not isinstance(data, bytes):
        raise TypeError('it reads bytes, and met a stream of text. Open the file with "rb".')
    return data
