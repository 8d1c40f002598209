"""Describing an operation's arguments and code in terms that are the same in every process."""

import argparse
import contextlib
import copyreg
import enum
import functools
import hashlib
import json
import os
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from typing import Any

import numpy as np

from feedline.batchify.tensors import is_tensor
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.compact import CompactList
from feedline.ops.sources import Sequences
from feedline.workers.by_value import nested_code

# A value as text, or its parts by name.
Description = str | dict[str, "Description"]

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice)
_JSON_SCALARS = frozenset({type(None), bool, int, float, str})
_LONGEST_TEXT = 200
# Past these, parts are compared by a digest, and so aren't named.
_NAMED_PARTS, _NAMED_DEPTH = 64, 8
# Past these, evenly spaced samples stand for the whole.
_MOST_ITEMS, _MOST_BYTES = 4096, 64 << 20
_MOST_DEPTH, _MOST_OBJECTS = 40, 200_000
# Draws don't depend on these, since workers seed them anew.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_OPTIONS = (argparse.Namespace, types.SimpleNamespace)
_NOT_COMPARED = ("inputs", "depth", "user_code", "_upstream")
# What a Hugging Face stream has learnt of the Hub, under keys that differ by process.
_HUB_CACHE = "_IterableDataset__hffs_cache"


def _digest(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def _digest_of(description: Any) -> str:
    return _digest(json.dumps(description, sort_keys=True).encode())


@functools.cache
def _is_library(module: str | None) -> bool:
    """Whether it is installed, so that its name says what its code is."""
    if (module or "").partition(".")[0] == "feedline":
        return True
    if module in ("__main__", "__mp_main__"):
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    folders = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    return not file or file.startswith(folders) or "site-packages" in file


def _name(definition: Any) -> str:
    module = str(getattr(definition, "__module__", "")).replace("__mp_main__", "__main__")
    return f"{module}.{getattr(definition, '__qualname__', '')}"


def _is_compared(definition: Any, value: Any) -> bool:
    """Whether a function's global or a class's attribute counts.

    Workers import any module but the script themselves, so what it has gathered here isn't sent.
    """
    is_constant = isinstance(value, (*_SCALARS, tuple, os.PathLike, type, types.FunctionType))
    return is_constant or _name(definition).startswith("__main__.")


def _describe_array(array: Any) -> str:
    kind = f"a {array.dtype} array {array.shape}"
    if isinstance(array, np.memmap) and array.filename:
        kind += f" in {array.filename}"
    if array.nbytes > _MOST_BYTES or isinstance(array, np.memmap):
        array = array.flat[:: max(array.size // _MOST_ITEMS, 1)]
    return f"{kind} with digest {_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8))}"


def _describe_tensor(tensor: Any) -> str:
    # As bytes, since NumPy lacks some of torch's types.
    data = tensor.detach().cpu().reshape(-1).contiguous().view(sys.modules["torch"].uint8)
    return f"a {tensor.dtype} tensor {tuple(tensor.shape)} of {_describe_array(data.numpy())}"


def _is_many_scalars(values: Collection[Any]) -> bool:
    return len(values) > _NAMED_PARTS and set(map(type, values)) <= _JSON_SCALARS


def _describe_scalar(value: Any, may_be_path: bool) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if may_be_path and isinstance(value, str) and len(value) <= _LONGEST_TEXT:
        # Workers have one loader's working folder. A bare word is seldom meant as a path.
        is_path = ("/" in value or "." in value[1:]) and os.path.exists(value)
        value = os.path.abspath(value) if is_path else value
    if isinstance(value, str | bytes) and len(value) > _LONGEST_TEXT:
        data = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
        return f"{len(value):,} characters with digest {_digest(data)}"
    return repr(value)


class Describer:
    """Follows what pickling would send to the workers."""

    def __init__(self) -> None:
        # By id, each object with its description. It is kept so that its id isn't used again.
        self._done: dict[int, tuple[Any, Description]] = {}
        self._names_in_code: set[str] = set()
        self._options: dict[int, Any] = {}
        # False within long collections, where a look at the disk for each item would take long.
        self._finds_paths = True

    def operation(self, node: Node, graph: Graph) -> Description:
        fields = {name: field for name, field in vars(node).items() if name not in _NOT_COMPARED}
        for number, code in enumerate(node.user_code):
            if not any(code is field for field in fields.values()):
                fields[f"code{number}" if number or "function" in fields else "function"] = code
        parts = self._parts(fields.items(), 0)
        parts["inputs"] = repr([graph.numbers[source] for source in node.inputs])
        # A script's options hold the rank and the learning rate too. Only those in use matter.
        for number in count():  # options may hold further options
            if number == len(self._options):
                break
            options = list(self._options.values())[number]
            used = [pair for pair in vars(options).items() if pair[0] in self._names_in_code]
            parts[f"options{number or ''}"] = self._parts(used, 1)
        return parts

    def _parts(self, pairs: Iterable[tuple[str, Any]], depth: int) -> dict[str, Description]:
        return {name: self._describe(value, depth + 1) for name, value in pairs}

    def _describe(self, value: Any, depth: int) -> Description:
        if isinstance(value, _OPTIONS):
            self._options[id(value)] = value
            return "options"
        if type(value) in _SCALARS or isinstance(value, os.PathLike | np.generic | np.dtype):
            return _describe_scalar(value, self._finds_paths)
        if id(value) not in self._done:
            self._done[id(value)] = value, f"a {type(value).__name__}"
            if depth < _MOST_DEPTH and len(self._done) < _MOST_OBJECTS:
                # What can't be described, pickling refuses with a better message.
                with contextlib.suppress(Exception):
                    self._done[id(value)] = (
                        value,
                        self._shortened(self._object(value, depth), depth),
                    )
        return self._done[id(value)][1]

    @staticmethod
    def _shortened(description: Description, depth: int) -> Description:
        if isinstance(description, dict) and (
            depth > _NAMED_DEPTH or len(description) > _NAMED_PARTS
        ):
            return f"{len(description):,} items with digest {_digest_of(description)}"
        return description

    def _object(self, value: Any, depth: int) -> Description:
        if isinstance(value, (Node, *_GENERATORS)) or _name(type(value)) == "torch._C.Generator":
            return f"a {type(value).__name__}"
        if isinstance(value, enum.Enum):
            return repr(value)
        if isinstance(value, types.ModuleType):
            return f"the module {value.__name__}"
        if isinstance(value, type):
            return self._class(value, depth)
        if isinstance(value, types.FunctionType):
            return self._function(value, depth)
        if isinstance(value, types.MethodType):
            return self._parts([("method", value.__func__), ("self", value.__self__)], depth)
        if isinstance(value, property | staticmethod | classmethod):
            return self._describe(getattr(value, "fget", None) or value.__func__, depth)  # type: ignore[union-attr]
        if is_tensor(value):
            return _describe_tensor(value)
        if isinstance(value, np.ndarray):
            is_plain = not value.dtype.hasobject
            return _describe_array(value) if is_plain else self._items(value.ravel(), depth)
        if isinstance(value, bytearray | memoryview | pickle.PickleBuffer):
            return _describe_array(np.frombuffer(memoryview(value), np.uint8))
        if type(value) in (list, tuple, CompactList):
            return self._items(value, depth)
        if isinstance(value, set | frozenset):
            is_plain = _is_many_scalars(value)
            items = value if is_plain else [self._describe(item, depth + 1) for item in value]
            return f"a set of {len(value):,} with digest {_digest_of(sorted(map(repr, items)))}"
        if isinstance(value, Sequences):  # pickling compacts them, into bytes that vary
            return self._mapping(vars(value), depth)
        if type(value) is dict:
            return self._mapping(value, depth)
        return self._instance(value, depth)

    def _items(self, items: Any, depth: int) -> Description:
        if len(items) <= _NAMED_PARTS:
            return self._parts(((str(n), item) for n, item in enumerate(items)), depth)
        first = self._describe(items[0], depth + 1)
        if type(items) is not CompactList and _is_many_scalars(items):
            content: Any = list(items)
        else:
            finds_paths, self._finds_paths = self._finds_paths, False
            numbers = range(0, len(items), len(items) // _MOST_ITEMS + 1)
            content = [self._describe(items[n], depth + 1) for n in numbers]
            self._finds_paths = finds_paths
        return {"0": first, "all": f"{len(items):,} items with digest {_digest_of(content)}"}

    def _mapping(self, mapping: Mapping[Any, Any], depth: int) -> Description:
        if _is_many_scalars(mapping.keys()):
            # Sorted, since a library's vocabulary comes in another order in each process.
            keys = sorted(mapping, key=repr)
            values = self._items([mapping[key] for key in keys], depth)
            return f"{len(keys):,} items with digest {_digest_of([keys, values])}"

        def name(key: Any) -> str:
            return key if isinstance(key, str) else str(self._describe(key, depth + 1))

        return self._parts(((name(key), value) for key, value in mapping.items()), depth)

    def _instance(self, value: Any, depth: int) -> Description:
        reduce = copyreg.dispatch_table.get(type(value))
        if isinstance(reduced := reduce(value) if reduce else value.__reduce_ex__(5), str):
            return self._describe(getattr(value, "__wrapped__", f"{_name(value)} {reduced}"), depth)
        padded: list[Any] = [*reduced, None, None, None]
        arguments, state, items, pairs = padded[1:5]
        fields = {"class": type(value), **(state if type(state) is dict else {"state": state})}
        fields.pop(_HUB_CACHE, None)
        if len(arguments) != 1 or arguments[0] is not type(value):
            fields["arguments"] = arguments
        if items or pairs:
            fields["items"] = list(items) if items else dict(pairs)
        return self._mapping(fields, depth)

    def _class(self, kind: type, depth: int) -> Description:
        if _is_library(kind.__module__):
            return _name(kind)
        members = [
            (name, member)
            for name, member in vars(kind).items()
            if isinstance(member, types.FunctionType | property | staticmethod | classmethod)
            or (_is_compared(kind, member) and not name.startswith(("__", "_abc_")))
        ]
        return {"name": _name(kind), **self._parts([*members, ("bases", kind.__bases__)], depth)}

    def _function(self, function: types.FunctionType, depth: int) -> Description:
        captured: dict[str, Any] = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # an empty cell
                captured[name] = cell.cell_contents
        if _is_library(function.__module__):
            is_local = "<locals>" in function.__qualname__
            return {
                "name": _name(function),
                **self._parts(captured.items() if is_local else (), depth),
            }
        codes = list(nested_code(function.__code__))
        constants = [
            c for code in codes for c in code.co_consts if not isinstance(c, types.CodeType)
        ]
        names = [name for code in codes for name in code.co_names]
        self._names_in_code.update(names, (c for c in constants if isinstance(c, str)))
        for name in function.__globals__.keys() & names:
            if _is_compared(function, value := function.__globals__[name]):
                captured[name] = value
        defaults = function.__defaults__, function.__kwdefaults__
        code = [[each.co_code.hex() for each in codes], names, self._describe(constants, depth)]
        return {
            **self._parts(sorted(captured.items()), depth),
            "name": _name(function),
            "code": f"that with digest {_digest_of(code)}",
            "defaults": self._describe(defaults, depth + 1),
        }
