"""Describing all that an operation reaches, in terms that are the same in every process."""

import contextlib
import enum
import functools
import importlib.util
import marshal
import os
import pickle
import random
import re
import stat
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import Any

import cloudpickle
import numpy as np

from feedline.columns.values import is_tensor
from feedline.fingerprint import digests, kinds
from feedline.fingerprint.digests import FILES, Description, Parts, digest, leaf
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.sources import CompactList, FileList, Sequences, Source
from feedline.protocol.mapped_files import mapped_file
from feedline.storage.options import OPTIONS_LABEL
from feedline.transforms.printing import SHOWN_ARGUMENTS
from feedline.workers import own_code
from feedline.workers.own_code import is_library
from feedline.workers.pickling import reduce_unpicklable
from feedline.workers.reach import is_generator, is_options

_MARSHALLED = frozenset({type(None), bool, int, float, complex})
_NUMBERS = _MARSHALLED | {type(...), range}
# The last version of marshal whose bytes don't depend on which objects are the same one.
_MARSHAL_VERSION = 2
# The items of a longer collection have no names, and are digested in columns, a chunk at a time.
_NAMED_ITEMS, _CHUNK = 64, 4096
# Columns hold an object once for each reference to it. Past these limits, as with shared or
# circular items, the objects are described one by one instead, and so each only once.
_DEEPEST_COLUMN, _MOST_CHARACTERS = 8, 1 << 24
_LONGEST_PATH = 1024
_DERIVED = ("user_code", "depth")
# Any other key of a dict might be a secret.
_SHOWN_KEY = re.compile(r"[a-z_]{1,24}")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
# With these, code can reach anything; and with the next, any attribute.
_OPAQUE_CALLS = frozenset({"eval", "exec", "globals", "locals", "__import__", "import_module"})
_REFLECTION = ("getattr", "vars", ".__dict__", "attrgetter", ".attrgetter", "asdict", ".asdict")
_ENVIRONMENT = ("environ", ".environ", "getenv", ".getenv")
# What a Hugging Face stream has learnt of the Hub, under keys that differ by process.
_HUB_CACHE = "_IterableDataset__hffs_cache"


_cached_name = functools.lru_cache(maxsize=256)(str)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes longer to write it than a small array takes to digest."""
    # Two structured dtypes may be equal and yet be written differently.
    return _cached_name(dtype) if dtype.isbuiltin == 1 else str(dtype)


class Describer:
    """Follows data, code and the user's modules. It leaves nothing out without noting a gap."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # What couldn't be described, for a message.
        self.gaps: list[str] = []
        # The modules that were met or imported, and the qualified names of classes and functions.
        self.modules: set[str] = set()
        self.definitions: set[str] = set()
        # By id, each object with its description. It is kept so that its id isn't used again.
        self._done: dict[int, tuple[Any, Description]] = {}
        self._depth = 0
        # By each look-up in the user's code, the attributes that it takes. None stands for all.
        self._uses: dict[str, set[str | None]] = defaultdict(set)
        self._words: set[str] = set()
        # Options and modules, with the names under which code reads them.
        self._held: dict[tuple[str, int], Any] = {}
        self._fields_done: set[tuple[str, int, str | None]] = set()
        # True within the items of a long collection, where a look at the disk for each is too slow.
        self._is_in_bulk = False
        # True within a built-in source, whose strings name the files that it has indexed.
        self._is_in_reader = False
        # True within a library's object.
        self._is_in_library = False

    def operation(self, node: Node) -> Parts:
        fields = {name: field for name, field in vars(node).items() if name not in _DERIVED}
        for number, code in enumerate(node.user_code):
            if not any(code is field for field in fields.values()):
                fields[f"code{number}" if number or "function" in fields else "function"] = code
        parts = {name: self.describe(fields[name]) for name in sorted(fields)}
        if isinstance(node, Source) and node.files:
            parts[FILES] = leaf(parts.pop("files"))
        parts["class"] = self.describe(type(node))
        # Which of the options count is known only when all the code has been seen.
        while read := list(self._fields_read()):
            for name, description in read:
                parts[f"{name} ({len(parts)})" if name in parts else name] = description
        if self.reads(_ENVIRONMENT):
            for name in sorted(self._words & os.environ.keys()):
                parts[f"environ[{name!r}]"] = self.describe(os.environ[name])
        return Parts(parts)

    @property
    def packages(self) -> set[str]:
        return {module.partition(".")[0] for module in self.modules}

    @property
    def names_met(self) -> set[str]:
        """The variables and attributes that the user's code loads, and all definitions reached.

        A function that is held under another name, as in a `partial`, is among the latter.
        """
        return self.definitions | {name.lstrip(".") for name in self._uses}

    def reads(self, names: Iterable[str]) -> bool:
        """Whether the user's code loads one of these variables or, after a dot, attributes."""
        return any(name in self._uses for name in names)

    def reflects(self) -> bool:
        """Whether the user's code may read attributes that it doesn't name."""
        return self.reads(_REFLECTION)

    def reads_environment(self, names: Iterable[str]) -> bool:
        return self.reads(_ENVIRONMENT) and not self._words.isdisjoint(names)

    def describe(self, value: Any) -> Description:
        kind = type(value)
        if kind in _NUMBERS:
            return repr(value) if kind is not int or value.bit_length() < 999 else hex(value)
        if kind is str and len(value) <= _LONGEST_PATH:
            if not self._is_in_bulk:
                self._words.add(value)
            return self._string(OPTIONS_LABEL.sub("", value))
        if id(value) not in self._done:
            self._depth += 1
            self._done[id(value)] = value, f"what holds it at depth {self._depth}"
            try:
                self._done[id(value)] = value, self._object(value)
            except Exception:
                self._done[id(value)] = value, self._gap(f"a {kind.__name__}")
            finally:
                self._depth -= 1
        return self._done[id(value)][1]

    def _gap(self, what: str) -> str:
        self.gaps.append(what)
        return what

    @contextlib.contextmanager
    def _within(self, flag: str, is_on: bool = True) -> Iterator[None]:
        before = getattr(self, flag)
        setattr(self, flag, is_on)
        try:
            yield
        finally:
            setattr(self, flag, before)

    def _parts(self, /, **values: Any) -> Parts:
        return Parts({name: self.describe(value) for name, value in values.items()})

    def _object(self, value: Any) -> Description:
        kind = type(value)
        if kind in (str, bytes, bytearray):
            return f"a string#{kind.__name__} {digest(value)}"
        if kind in (list, tuple, CompactList):
            return self._items(value)
        if kind is dict:
            return self._mapping(value)
        if kind in (set, frozenset):
            return self._set(value)
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if kind in (memoryview, pickle.PickleBuffer):
            return self._array(np.asarray(memoryview(value)))
        if issubclass(kind, np.number | np.bool_ | np.dtype):
            return repr(value)
        if issubclass(kind, os.PathLike) and is_library(kind.__module__):
            # Without `str`, a path that is itself a string would be described as holding itself.
            return f"{leaf(self.describe(str(os.fsdecode(value))))} as a {kind.__name__}"
        if issubclass(kind, type):
            return self._class(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return self._parts(method=value.__func__, self=value.__self__)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if issubclass(kind, Node) and value in self._graph.numbers:
            return self._node(value)
        # Draws don't depend on a generator's state, since workers seed it anew.
        if is_generator(value) or issubclass(kind, (random.SystemRandom, *_LOCKS)):
            return f"a {kind.__name__}#{type(getattr(value, 'bit_generator', None)).__name__}"
        if any(value is stream for stream in (sys.stdout, sys.stderr, os.environ)):
            if value is os.environ:
                self._uses["environ"].add(None)
            return "the process's own"
        if kinds.is_channel(value):
            return self._gap(f"a {kind.__name__}")
        if is_tensor(value) and value.layout is sys.modules["torch"].strided:
            return self._tensor(value)
        if issubclass(kind, enum.Enum):
            return self._parts(kind=kind, name=value.name, value=value.value)
        if kind is FileList:
            return self._parts(paths=value.paths, sizes=value.sizes, stores=self._stores(value))
        if kind is Sequences:  # pickling compacts them, into bytes that vary
            return self._parts(**vars(value))
        return self._instance(value)

    def _stores(self, files: FileList) -> tuple[Any, ...]:
        """Ranks may each have credentials of their own, but another endpoint has other data."""
        return tuple(carrier.without_credentials() for carrier in files.carriers)

    def _node(self, node: Node) -> str:
        return f"operation {self._graph.numbers[node]}"

    def _string(self, text: str) -> str:
        """Workers have one loader's working folder, so a path counts with where it leads."""
        if self._is_in_bulk and not self._is_in_reader:
            return f"a string#{digest(text)}"
        return f"a string#{digest(text + self._place(text))}"

    def _place(self, text: str) -> str:
        try:
            found = os.stat(text)
        except (OSError, ValueError):
            return ""
        if self._is_in_reader and stat.S_ISREG(found.st_mode):
            return f"\0{os.path.abspath(text)} {found.st_size} {found.st_mtime_ns}"
        # A file that the user's own code names may be one that it writes, or is yet to make.
        return "" if os.path.isabs(text) else f"\0{os.path.abspath(text)}"

    def _strings(self, texts: list[str]) -> list[str]:
        """What is digested of a column of strings."""
        if not self._is_in_reader:
            return [*texts, self._place(texts[0])]
        return [*texts, *(self._place(text) for text in dict.fromkeys(texts) if text[:1] == "/")]

    def _file(self, path: str) -> str:
        with self._within("_is_in_reader"):
            return self._place(path)

    def _array(self, array: Any) -> Description:
        shown = f"a {_dtype_name(array.dtype)} array {array.shape}"
        if array.dtype.hasobject:
            return Parts({"kind": shown, "items": self.describe(array.ravel().tolist())})
        if mapped := mapped_file(array):
            return f"{shown}#{digest(self._file(mapped[0]))} {mapped[1]} {array.strides}"
        return f"{shown}#{digests.digest_of_array(array) if array.nbytes else ''}"

    def _tensor(self, tensor: Any) -> Description:
        torch = sys.modules["torch"]
        data = tensor.detach().cpu().resolve_conj().resolve_neg()
        try:
            array = data.numpy()
        except TypeError:  # NumPy lacks some of torch's types
            array = data.reshape(-1).contiguous().view(torch.uint8).numpy()
        is_plain = type(tensor) is torch.Tensor and not vars(tensor)
        rest = "" if is_plain else self._parts(kind=type(tensor), attributes=vars(tensor)).digest
        return f"a {tensor.dtype} tensor {tuple(tensor.shape)}#{leaf(self._array(array))} {rest}"

    def _items(self, items: Any) -> Description:
        if len(items) <= _NAMED_ITEMS:
            parts = {str(number): self.describe(item) for number, item in enumerate(items)}
            return Parts({**parts, "type": type(items).__name__})
        return f"a {type(items).__name__} of {len(items):,}#{self._bulk(items)}"

    def _mapping(self, mapping: dict[Any, Any]) -> Description:
        # A library's vocabulary comes in another order in each process.
        if self._is_in_library and set(map(type, mapping)) == {str}:
            mapping = dict(sorted(mapping.items(), key=lambda pair: pair[0]))
        if len(mapping) > _NAMED_ITEMS:
            return f"a dict of {len(mapping):,}#{self._bulk(mapping)}{self._bulk(mapping.values())}"
        parts: dict[str, Description] = {"the keys": leaf(self.describe(tuple(mapping)))}
        for number, (key, value) in enumerate(mapping.items()):
            is_shown = type(key) is str and _SHOWN_KEY.fullmatch(key)
            parts[key if is_shown else f"item {number}"] = self.describe(value)
        return Parts(parts)

    def _set(self, items: Any) -> Description:
        if set(map(type, items)) in ({str}, {int}, {bytes}):
            content = self._bulk(sorted(items))
        else:
            with self._within("_is_in_bulk"):
                content = digest(repr(sorted(leaf(self.describe(item)) for item in items)))
        return f"a {type(items).__name__} of {len(items):,}#{content}"

    def _bulk(self, items: Iterable[Any]) -> str:
        columns, rest = [], iter(items)
        with self._within("_is_in_bulk"):
            while chunk := list(islice(rest, _CHUNK)):
                columns.append(self._column(chunk, 0))
        return digest(" ".join(columns))

    def _column(self, values: list[Any], depth: int) -> str:
        """The digest of many values, taken with no Python code for each where they are plain."""
        present = set(map(type, values))
        if present <= _MARSHALLED:
            return digest(marshal.dumps(values, _MARSHAL_VERSION))
        if len(present) > 1:
            numbers = {kind: n for n, kind in enumerate(dict.fromkeys(map(type, values)))}
            places = np.fromiter(map(numbers.__getitem__, map(type, values)), np.int32)
            groups = (list(compress(values, (places == n).tolist())) for n in numbers.values())
            return digest(repr([digest(places), *(self._column(each, depth) for each in groups)]))
        (kind,) = present
        if kind is str and OPTIONS_LABEL.match(values[0]):
            values = [OPTIONS_LABEL.sub("", value) for value in values]
        if kind in (str, bytes) and sum(map(len, values)) <= _MOST_CHARACTERS:
            plain = self._strings(values) if kind is str else values
            return digest(marshal.dumps(plain, _MARSHAL_VERSION))
        if depth < _DEEPEST_COLUMN and (members := kinds.columns_of(kind, values)):
            with self._within("_is_in_bulk", False):
                described = [leaf(self.describe(kind))]
            described += [self._column(column, depth + 1) for column in members]
            return digest(repr(described))
        return digest(repr([leaf(self.describe(value)) for value in values]))

    def _instance(self, value: Any) -> Description:
        kind = type(value)
        reduce = cloudpickle.Pickler.dispatch_table.get(kind)
        reduced = reduce_unpicklable(value) or (reduce(value) if reduce else value.__reduce_ex__(5))
        if isinstance(reduced, str):
            return self._named(value, reduced)
        padded: list[Any] = [*reduced, None, None, None]
        make, arguments, state, items, pairs = padded[:5]
        is_reader = self._is_in_reader or kind.__module__.startswith("feedline.datasets.")
        with (
            self._within("_is_in_library", kinds.is_foreign(kind)),
            self._within("_is_in_reader", is_reader and kind.__module__.startswith("feedline")),
        ):
            parts = {"its class": self.describe(kind), "its maker": leaf(self.describe(make))}
            if len(arguments) != 1 or arguments[0] is not kind:
                parts["arguments"] = self.describe(arguments)
            if items or pairs:
                parts["items"] = self.describe(list(items) if items else dict(pairs))
            if type(state) is not dict or len(state) > _CHUNK or set(map(type, state)) - {str}:
                return Parts({**parts, "its state": self.describe(state)})
            is_own = not self._is_in_bulk and kinds.has_only_users_code(kind)
            for name in sorted(state.keys() - {_HUB_CACHE, SHOWN_ARGUMENTS}):
                parts[name] = self._attribute(value, name, state[name], is_own)
        return Parts(parts)

    def _attribute(self, holder: Any, name: str, value: Any, is_own: bool) -> Description:
        """`is_own` says that only the user's code reads the holder's attributes."""
        return self._holding(f".{name}", value) if is_own else self.describe(value)

    def _named(self, value: Any, name: str) -> Description:
        """One that pickle would look up by its name, such as a function under `lru_cache`."""
        module = getattr(value, "__module__", None) or type(value).__module__
        parts: dict[str, Description] = {"name": self._library_name(module, name)}
        if not is_library(module):
            parts["its class"] = self.describe(type(value))
            parts["attributes"] = self.describe(dict(getattr(value, "__dict__", {})))
            parts["file"] = kinds.compiled_file(sys.modules.get(module))
        return Parts(parts)

    def _library_name(self, module: str, name: str) -> str:
        self.modules.add(module)
        self.definitions.add(name)
        package = module.partition(".")[0]
        return f"{module.replace('__mp_main__', '__main__')}.{name}#{self._version(package)}"

    def _version(self, package: str) -> str:
        return str(getattr(sys.modules.get(package), "__dict__", {}).get("__version__", ""))

    def _class(self, kind: type) -> Description:
        name = self._library_name(kind.__module__, kind.__qualname__)
        if is_library(kind.__module__) and kinds.is_importable(kind):
            return name
        if kinds.is_compiled(kind):
            return name + kinds.compiled_file(sys.modules.get(kind.__module__))
        with self._within("_is_in_bulk", False), self._within("_is_in_library", False):
            parts = self._parts(**kinds.members_of(kind))
            bases = self.describe((type(kind), *kind.__bases__))
        return Parts({**parts, "its name": name, "its bases": bases})

    def _function(self, function: types.FunctionType) -> Description:
        # A decorator's wrapper has the `__module__` of what it wraps.
        home = function.__globals__.get("__name__")
        name = self._library_name(str(function.__module__), function.__qualname__)
        is_installed = is_library(home)
        if is_installed and is_library(function.__module__) and kinds.is_importable(function):
            return name
        with self._within("_is_in_bulk", False), self._within("_is_in_library", False):
            parts = {"its name": name, "its code": self._code(function.__code__)}
            if is_installed:
                parts |= self._parts(**own_code.captured_by(function))
            else:
                parts |= self._reached_by(function)
            parts["defaults"] = self.describe((function.__defaults__, function.__kwdefaults__))
            parts["its attributes"] = self.describe(vars(function))
        return Parts(parts)

    def _code(self, function_code: types.CodeType) -> Description:
        """Without its file's name and its lines' numbers, which change nothing that it does."""
        described = []
        for code in own_code.nested_code(function_code):
            constants = [None if type(c) is types.CodeType else c for c in code.co_consts]
            words = [each for each in constants if type(each) is str]
            self._words.update(words)
            with self._within("_is_in_bulk"):
                values = [leaf(self.describe(each)) for each in constants]
            places = [self._place(word) for word in words if word.strip("./")]
            names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
            counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
            flow = code.co_code, code.co_exceptiontable, code.co_flags
            described.append((values, places, names, counts, flow))
        return f"code#{digest(repr(described))}"

    def _reached_by(self, function: types.FunctionType) -> dict[str, Description]:
        reads, namespace = own_code.reads(function.__code__), function.__globals__
        for name, taken in reads.uses:
            self._uses[name].add(taken[1:] if taken and taken[0] == "." else None)
        called = {name[1:] for name, _ in reads.uses if name == ".import_module"}
        for name in sorted(called.union(reads.globals) & _OPAQUE_CALLS):
            self._gap(f"a call of {name}() in {function.__name__}")
        held = {name: namespace[name] for name in reads.globals if name in namespace}
        held |= own_code.captured_by(function)
        parts = {name: self._holding(name, held[name]) for name in sorted(held)}
        for module, names in reads.imports:
            module = importlib.util.resolve_name(module, namespace.get("__package__"))
            parts[" ".join(["import", module, *names])] = self._import(module, names)
        return parts

    def _import(self, name: str, names: Sequence[str]) -> Description:
        """An import within a function."""
        self.modules.add(name)
        if is_library(name):
            return "a library"
        module = sys.modules.get(name)
        if not module or not vars(module).keys() >= set(names):
            return f"source#{digests.digest_of_source(name.partition('.')[0])}"
        if names:
            return self._parts(**{each: vars(module)[each] for each in names})
        return self.describe(sys.modules[name.partition(".")[0]])

    def _module(self, module: types.ModuleType) -> Description:
        if is_library(module.__name__):
            return self._library_name(module.__name__, "")
        with self._within("_is_in_bulk", False):
            parts = self._parts(**kinds.members_of(module))
        return Parts({**parts, "its file": kinds.compiled_file(module)})

    def _holding(self, name: str, value: Any) -> Description:
        """Options hold the rank and the learning rate too, and modules much else.

        So only the fields that the code takes from them count, unless it also uses them whole.
        """
        is_module = isinstance(value, types.ModuleType)
        if not is_module and not (is_options(type(value)) and hasattr(value, "__dict__")):
            return self.describe(value)
        self._held[key := (name, id(value))] = value
        kind = self._library_name(value.__name__, "") if is_module else kinds.full_name(type(value))
        return f"{kind}#{list(self._held).index(key)}"

    def _fields_read(self) -> Iterator[tuple[str, Description]]:
        """The fields of held options and modules that code reads, unless they were given before."""
        for (name, identity), value in list(self._held.items()):
            fields, attributes = self._uses.get(name, set()), vars(value)
            is_module = isinstance(value, types.ModuleType)
            is_installed = is_module and is_library(value.__name__)
            is_whole = (
                not all(kinds.is_only_data(value, field) for field in fields)
                or (name.startswith(".") and self.reflects())
                or (is_module and "__getattr__" in attributes)
            )
            wanted: Sequence[str | None] = sorted(attributes.keys() & fields, key=str)
            if is_installed:
                wanted = [field for field in wanted if kinds.may_be_patched(attributes[field])]
            for field in [None] if is_whole and not is_installed else wanted:
                if (name, identity, field) in self._fields_done:
                    continue
                self._fields_done.add((name, identity, field))
                shown = name.lstrip(".")
                if field is None:
                    yield shown, self.describe(value)
                else:
                    yield f"{shown}.{field}", self._holding(f".{field}", attributes[field])
