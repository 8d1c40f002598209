"""Pickling a job for a fresh interpreter, which has nothing of the trainer's main script.

It copies what scripts commonly define, where cloudpickle fails or loses a part of it.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import io
import os
import pickle
import struct
import sys
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from feedline.protocol.mapped_files import map_array, mapped_file
from feedline.workers import variables
from feedline.workers.inheritance import Inheritance
from feedline.workers.libraries import module_of
from feedline.workers.own_code import MAIN, captured_by, is_own, look_up, nested_code
from feedline.workers.reach import attributes_of, global_generators, is_patch
from feedline.workers.variables import Variable

_LRU_CACHE = type(functools.cache(int))
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY")}
_MOST_STEPS = 8
_NAMED = type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType
_FUNCTION_TYPES = frozenset(
    {"function", "builtin_function_or_method", "_ArrayFunctionDispatcher", "_lru_cache_wrapper"}
)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, extended to shared memory, tensors and more of what scripts define.

    Use it in a `with` block. `known` has, by id, the values that the other process finds in its
    own variables.
    """

    def __init__(self, inheritance: Inheritance, known: Mapping[int, Variable] = {}) -> None:
        self._known = known
        self._generators = {id(each): number for number, each in enumerate(global_generators())}
        self.file, self.buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        super().__init__(self.file, 5, buffer_callback=self.buffers.append)
        self.copied_classes: list[type] = []
        self.script_globals: dict[str, Any] = {}
        # The names of the modules that unpickling imports.
        self.named_modules: set[str] = set()
        self._inheritance = inheritance
        self._is_copied = dict.fromkeys(MAIN, True)
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Pickler":
        # This is never undone, since samples and indices that are sent later may be of the script's
        # classes.
        if sys.modules["__main__"].__name__ == "__mp_main__":
            cloudpickle.register_pickle_by_value(sys.modules["__main__"])
        self._stack.enter_context(self._inheritance.spawning())
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if variable := self._known.get(id(value)):
            return Variable.get, (variable,)
        if issubclass(kind, _NAMED):
            self.named_modules.add(module_of(value))
        if id(value) in self._generators:  # which `from random import random` brings along
            return _global_generator, (self._generators[id(value)],)
        if callable(value) and (home := _displaced_from(value)):
            return variables.original, (home,)
        if issubclass(kind, type | types.FunctionType):
            return self._reduce_definition(value)
        if kind is types.CodeType:  # cloudpickle 3.1.3 drops its file's name, which tracebacks need
            return _code, (*self.dispatch_table[kind](value), value.co_filename)
        if issubclass(kind, np.memmap) and (place := mapped_file(value)):
            return map_array, (*place, value.shape, value.dtype, value.strides)
        if issubclass(kind, np.ndarray | memoryview):
            return self._inheritance.reduce_array(value) or _reduce_view(value) or NotImplemented
        if kind is getattr(sys.modules.get("h5py"), "Dataset", None) and _can_reopen(value):
            return _open_hdf5, (os.path.abspath(value.file.filename), value.name)
        if issubclass(kind, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            # cloudpickle would give each worker a copy of the text, with a position of its own.
            raise TypeError(f"it holds the open file {getattr(value, 'name', '')!r}")
        return (
            self._reduce_torch(value)
            or self._inheritance.reduce_object(value)
            or reduce_unpicklable(value)
            or self._reduce_instance(value)
        )

    def _reduce_definition(self, value: Any) -> Any:
        self.travels_by_value(value.__module__)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and _is_disguised(value):
            reduced = self._dynamic_function_reduce(value)
        if reduced is NotImplemented:
            return reduced
        self._note_global(value, value.__qualname__)
        if not isinstance(value, type):
            return reduced
        self.copied_classes.append(value)
        return _complete_class(value, reduced) if len(reduced) > 2 else reduced

    def _reduce_torch(self, value: Any) -> Any:
        torch, inheritance = sys.modules.get("torch"), self._inheritance
        if not torch:
            return None
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            storage = getattr(value, "_untyped_storage", value)
            dtype = None if storage is value else value.dtype
            return inheritance.is_shared(storage) and inheritance.reduce_storage(storage, dtype)
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise TypeError(f"it holds a tensor on {value.device}, which .cpu() would mend")
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):
                if not inheritance.is_shared(value.untyped_storage()):
                    # As an array its memory is shared among workers.
                    return torch.from_numpy, (value.numpy(),)
        return None

    def _reduce_instance(self, value: Any) -> Any:
        """Some objects, such as a function under `lru_cache`, are pickled as a mere name."""
        if type(value) in self.dispatch_table:
            return NotImplemented
        reduced = value.__reduce_ex__(5)
        if not isinstance(reduced, str):
            return reduced
        module = getattr(value, "__module__", None)
        is_copied = self.travels_by_value(module)
        if not is_copied and look_up(module, reduced) is value:
            return reduced
        self._note_global(value, reduced)
        if (copy := _reduce_named(value)) or not is_copied:
            return copy or reduced
        raise TypeError(
            f"{reduced}, a {type(value).__name__}, is pickled by its name, so it must be defined "
            "in a module that the workers can import"
        )

    def _note_global(self, value: Any, name: str) -> None:
        if getattr(value, "__module__", None) in MAIN and look_up("__main__", name) is value:
            self.script_globals[name] = value

    def travels_by_value(self, name: Any) -> bool:
        """Whether a module must be copied, as one must that was loaded from off the import path."""
        module = sys.modules.get(name)
        if module and name not in self._is_copied:
            package = module.__name__.partition(".")[0]
            is_found = any(finder.find_spec(package, None) for finder in sys.meta_path)
            is_source = str(getattr(module, "__file__", "")).endswith(".py")
            registered = cloudpickle.list_registry_pickle_by_value()
            if not is_found and is_source and module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                self._stack.callback(cloudpickle.unregister_pickle_by_value, module)
                registered.add(module.__name__)
            self._is_copied[name] = any(f"{name}.".startswith(f"{outer}.") for outer in registered)
        return self._is_copied.get(name, False)


def _global_generator(number: int) -> Any:
    if number >= len(global_generators()):
        importlib.import_module("torch")
    return global_generators()[number]


def _displaced_from(value: Any) -> Variable | None:
    """For a library's function or class whose place a patch has taken, and which that may call."""
    if not issubclass(type(value), type) and type(value).__name__ not in _FUNCTION_TYPES:
        return None
    home = variables.home_of(value)
    if not home or is_patch(value) or is_own(sys.modules[home.module]):
        return None
    return home if is_patch(home.get()) else None


def _is_disguised(value: Any) -> bool:
    """With `functools.wraps`, a patch has the name under which a worker finds the original."""
    if type(value) is not types.FunctionType or not is_own(value):
        return False
    module = sys.modules.get(value.__module__)
    return value.__globals__.get("__name__") in MAIN or not (module and is_own(module))


def reduce_unpicklable(value: Any) -> Any:
    """How to pickle one of the standard library's objects that need help, or else None."""
    kind = type(value)
    if issubclass(kind, functools.cached_property):
        state = {name: item for name, item in vars(value).items() if name != "lock"}
        return _cached_property, (kind, value.func), state
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):  # as in singledispatch
        return kind, (), None, None, iter(list(value.items()))
    if kind is functools.partialmethod:  # since Python 3.14
        return kind, (value.func,), vars(value)
    if kind is struct.Struct:
        return kind, (value.format,)
    if kind is contextlib._GeneratorContextManager and hasattr(value, "func"):  # not yet entered
        return kind, (value.func, value.args, value.kwds)
    if id(value) in _SENTINELS:
        return getattr, (dataclasses, _SENTINELS[id(value)])
    return None


def _reduce_named(value: Any) -> Any:
    """How to copy an object that pickle would look up by its name, or None if there is no way."""
    kind: Any = type(value)
    if kind is _LRU_CACHE:
        made_anew = ("cache_parameters", "__annotate__")
        state = {name: item for name, item in vars(value).items() if name not in made_anew}
        return _lru_cache, (value.__wrapped__, value.cache_parameters()), state
    if kind is typing.NewType:
        return kind, (value.__name__, value.__supertype__), vars(value)
    if kind.__name__ in ("ParamSpec", "TypeVarTuple"):
        return kind, (value.__name__,)
    if kind.__name__ == "TypeAliasType":
        alias = functools.partial(kind, type_params=value.__type_params__)
        return alias, (value.__name__, value.__value__)
    return None


def _complete_class(kind: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add to cloudpickle's copy of a class what that leaves out."""
    make, arguments, state, _, _, set_state = reduced
    if issubclass(kind, enum.Enum):
        # Unlike iteration, this includes aliases and named combinations of flags.
        for name, member in kind.__members__.items():
            arguments[3][name] = member.value
            state[0].pop(name, None)
        # Such as the attributes that its `__init__` gave them.
        members = [(member, vars(member)) for member in kind.__members__.values()]
        return make, arguments, (set_state, state, members), None, None, _set_enum_state
    # Its instances would get a `__dict__`, and with one they can't return to the trainer.
    if "__slots__" in vars(kind) and not issubclass(kind, tuple):
        arguments[3]["__slots__"] = vars(kind)["__slots__"]
    return reduced


def _code(make: Callable[..., types.CodeType], arguments: Any, filename: str) -> types.CodeType:
    return make(*arguments).replace(co_filename=filename)


def _lru_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(kind: Any, function: Callable[[Any], Any]) -> Any:
    made = kind.__new__(kind)
    functools.cached_property.__init__(made, function)
    return made


def _set_enum_state(kind: type, whole: tuple[Any, ...]) -> None:
    set_state, state, members = whole
    set_state(kind, state)
    for member, attributes in members:
        vars(member).update(attributes)


def spanned_bytes(array: Any) -> Any:
    """The memory from a strided view's lowest byte to its highest."""
    first, stop = byte_bounds(array)
    lowest = array[tuple(slice(-1, None) if step < 0 else slice(1) for step in array.strides)]
    return as_strided(lowest.reshape(1).view(np.uint8), (stop - first,), (1,))


def _reduce_view(array: Any) -> Any:
    """A strided view travels as the memory that it spans, which workers share and don't copy.

    NumPy would pickle its values, and those of overlapping windows are many times that size.
    """
    if type(array) is not np.ndarray or array.flags.forc or array.dtype.hasobject:
        return None
    span = spanned_bytes(array)
    if span.nbytes > 2 * array.nbytes:  # one column mustn't bring its whole table
        return np.asarray, (array.copy("K"),)
    offset = array.ctypes.data - span.ctypes.data
    return np.ndarray, (array.shape, array.dtype, span, offset, array.strides)


def _can_reopen(dataset: Any) -> bool:
    """A file that is open for writing is locked, and may hold more than is on the disk."""
    file = dataset.file
    return bool(dataset.name) and file.mode == "r" and file.driver == "sec2"


def _open_hdf5(path: str, name: str) -> Any:
    return importlib.import_module("h5py").File(path)[name]


class _RecordingPickler(Pickler):
    """Lists the objects that it meets, so that after a failure the last is the one to blame."""

    def __init__(self, inheritance: Inheritance) -> None:
        super().__init__(inheritance)
        self.seen: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        self.seen.append(value)
        return super().reducer_override(value)


def find(value: object, for_own_workers: bool) -> str | None:
    """Where in `value` the unpicklable object is, such as "tokenizer.lock in encode".

    It is "" if that can't be told, and None if `value` can be pickled.
    """
    with _RecordingPickler(Inheritance(for_own_workers)) as pickler:
        try:
            pickler.dump(value)
        except Exception:
            return _path_to_last(pickler.seen)
    return None


def _path_to_last(seen: list[Any]) -> str:
    held, names, outermost = seen.pop() if seen else None, list[str](), ""
    for holder in reversed(seen):
        name = next((key for key, item in _contents(holder).items() if _holds(item, held)), None)
        if name is None:
            continue
        kind = holder if isinstance(holder, type | types.FunctionType) else type(holder)
        if str(kind.__module__).startswith("feedline.") or len(names) == _MOST_STEPS:
            break
        names.insert(0, name)
        if isinstance(holder, types.FunctionType):
            return f"{'.'.join(names)} in {holder.__qualname__}"
        held, outermost = holder, kind.__name__
        if holder is kind:
            break
    return ".".join([outermost, *names])


def _contents(holder: Any) -> dict[str, Any]:
    if isinstance(holder, types.FunctionType):
        names = (name for code in nested_code(holder.__code__) for name in code.co_names)
        return {name: holder.__globals__.get(name) for name in names} | captured_by(holder)
    return {} if isinstance(holder, types.ModuleType) else attributes_of(holder)


def _holds(item: Any, held: Any) -> bool:
    inner = item.values() if type(item) is dict else item if type(item) in (list, tuple) else ()
    return item is held or any(each is held for each in inner)
