"""Giving a fresh interpreter the trainer's module variables, patches and process-wide settings.

The settings are those that change results. No library is imported for their sake: each gets its
settings when something else imports it.
"""

import importlib
import pickle
import sys
import types
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from feedline.protocol.messages import Frame
from feedline.workers import variables
from feedline.workers.inheritance import Inheritance
from feedline.workers.own_code import is_own
from feedline.workers.pickling import Pickler
from feedline.workers.reach import SCALARS, Reach, attributes_of, is_generator, is_long
from feedline.workers.variables import ABSENT, Item, UnsentError, Variable

_MOST_STEPS = 6


class Assignment(NamedTuple):
    """A variable's value in the trainer."""

    variable: Variable
    kind: str
    # None if it can't be pickled. Its arrays are these of the sender's buffers.
    pickled: bytes | None = None
    buffers: range = range(0)
    problem: str = ""


def _kind_of(value: Any) -> str:
    """Enough to tell whether an import has made the like of a value that can't be pickled."""
    if type(value) is types.FunctionType:
        return value.__code__.co_qualname
    name = attributes_of(value).get("filename")
    with suppress(Exception):
        name = value.name if hasattr(type(value), "fileno") else name
    return f"{type(value).__qualname__} {name if isinstance(name, str) else ''}"


def _pickled(value: Any, inheritance: Inheritance, known: dict[int, Variable]) -> Pickler:
    with Pickler(inheritance, known) as pickler:
        pickler.dump(value)
    return pickler


def _note(known: dict[int, Variable], variable: Variable, value: Any, imports: Any) -> None:
    """Let later pickles refer to the value by its variable, unless it has a name of its own."""
    if variable.module in imports and type(value) not in SCALARS:
        is_module = issubclass(type(value), types.ModuleType)
        if not is_module and not (callable(value) and variables.home_of(value)):
            known.setdefault(id(value), variable)


class Sender:
    """Collects the state that the reached code depends on."""

    def __init__(self, reach: Reach, inheritance: Inheritance) -> None:
        self._reach, self._inheritance = reach, inheritance
        self.assignments: list[Assignment] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.copied_classes: list[type] = []
        # By id, the values that whatever is pickled later can refer to by their variables.
        self.known: dict[int, Variable] = {}
        with Pickler(inheritance) as pickler:
            modules = variables.imported_modules(reach)
            # The user's modules that the job needs. The others may never be imported.
            self.imports = sorted(name for name in modules if not pickler.travels_by_value(name))
            late = {place.key for place in reach.places if place.holder is None}
            read = variables.read_by(reach, modules | late)
            found = {v: value for v, value in read if not pickler.travels_by_value(v.module)}

        def order(variable: Variable) -> tuple[bool, ...]:
            """What others may hold comes first, so that they refer to it and not to a copy."""
            value = found[variable]
            is_leaf = is_generator(value) or type(value) is object or type(value) in SCALARS
            is_late, is_inner = variable.module not in self.imports, len(variable.steps) > 1
            return is_late, not is_leaf, callable(value), is_inner

        for variable in sorted(found, key=order):
            self._add(variable, found[variable])
        for variable, value in variables.patches():
            self._add(variable, value)

    def _add(self, variable: Variable, value: Any) -> None:
        try:
            pickler = _pickled(value, self._inheritance, self.known)
        except Exception as error:
            return self._add_in_parts(variable, value, str(error).rstrip("."))
        first = len(self.buffers)
        self.buffers += pickler.buffers
        self.copied_classes += pickler.copied_classes
        pickled, buffers = pickler.file.getvalue(), range(first, len(self.buffers))
        self.assignments.append(Assignment(variable, _kind_of(value), pickled, buffers))
        return _note(self.known, variable, value, self.imports)

    def _add_in_parts(self, variable: Variable, value: Any, problem: str) -> None:
        """A worker's own import may well make its like, as it does of a lock or a logger."""
        if self._reach.state_names.intersection(s for s in variable.steps if isinstance(s, str)):
            return  # the pipe's code fills it, as with a file that is opened at first use
        self.assignments.append(Assignment(variable, _kind_of(value), problem=problem))
        if len(variable.steps) < _MOST_STEPS:
            for step, part in self._parts(value):
                self._add(variable.then(step), part)

    def _parts(self, value: Any) -> Iterator[tuple[str | Item, Any]]:
        kind = type(value)
        if issubclass(kind, dict | list) and not is_long(value):
            items = value.items() if issubclass(kind, dict) else enumerate(value)
            yield from ((Item(key), item) for key, item in items if type(key) in SCALARS)
        elif kind.__module__ == "multiprocessing.sharedctypes":
            yield "_obj", value.get_obj()
        elif is_own(kind) or kind.__name__ in ("Namespace", "SimpleNamespace"):
            parts = attributes_of(value).items()
            yield from ((key, part) for key, part in parts if self._reach.is_read(value, key, part))


class _Unsent:
    """Stands in for a value that couldn't be sent, and raises if it is ever used."""

    def __init__(self, message: str) -> None:
        object.__setattr__(self, "message", message)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsentError(object.__getattribute__(self, "message"))

    __getattribute__ = __setattr__ = __call__ = __getitem__ = __setitem__ = __iter__ = _refuse
    __bool__ = __len__ = __contains__ = __next__ = __enter__ = __exit__ = __repr__ = _refuse
    __eq__ = _refuse


class Receiver:
    """Makes the assignments in this process. A value that is the same here already is kept."""

    def __init__(self, due: list[Assignment], imports: list[str], buffers: Sequence[Frame]) -> None:
        self._waiting, self._imports, self._buffers = due, imports, buffers
        self._known: dict[int, Variable] = {}
        self._unsent: list[Variable] = []
        self.modules = self._awaited_modules()

    def _awaited_modules(self) -> set[str]:
        return {assignment.variable.module for assignment in self._waiting}

    def import_modules(self) -> None:
        for name in self._imports:
            with suppress(ImportError):  # if the job needs it, loading that will say so
                importlib.import_module(name)
        self.assign_in(self._imports)

    def assign_in(self, modules: Collection[str]) -> None:
        """In those of the modules that have been imported."""
        # Unpickling a value may import further modules.
        while ready := self._awaited_modules().intersection(modules) & sys.modules.keys():
            due = [each for each in self._waiting if each.variable.module in ready]
            self._waiting = [each for each in self._waiting if each.variable.module not in ready]
            for assignment in due:
                self._assign(assignment)

    def _assign(self, assignment: Assignment) -> None:
        variable, kind, pickled, numbers, problem = assignment
        if any(map(variable.is_within, self._unsent)):
            return
        value = own = variable.get()
        buffers = [self._buffers[number] for number in numbers]
        is_set = pickled is not None and self._is_same(own, pickled, buffers)
        if pickled is not None and not is_set:
            try:
                value, is_set = pickle.loads(pickled, buffers=buffers), True
            except Exception as error:
                problem = repr(error)
        if not is_set and (own is ABSENT or _kind_of(own) != kind):
            self._unsent.append(variable)
            value = _Unsent(
                f"{variable} was set in the trainer, and can't be sent to the workers: {problem}. "
                "Open that object in each worker with feedline.per_worker, or pass "
                'start_method="fork".'
            )
        if value is not own:
            variables.displaced[variable] = own
            with suppress(AttributeError, LookupError):  # this machine's version has no such place
                variable.set(value)
        if is_set:
            _note(self._known, variable, value, self._imports)

    def _is_same(self, own: Any, pickled: bytes, buffers: Sequence[Frame]) -> bool:
        with suppress(Exception):
            here = _pickled(own, Inheritance(for_own_workers=False), self._known)
            pairs = zip(here.buffers, buffers, strict=True)
            is_alike = own is not ABSENT and here.file.getvalue() == pickled
            return is_alike and all(zlib.crc32(a.raw()) == zlib.crc32(b) for a, b in pairs)
        return False


# By module and name. Each is pickled on its own, since unpickling one may import its library.
Values = Mapping[str, Mapping[str, bytes]]


class _Setting(NamedTuple):
    """How to read one of a library's process-wide settings, and how to set it."""

    # Both are given the module and the setting's name. By default it is the module's attribute.
    get: Callable[[Any, str], Any] = getattr
    set: Callable[[Any, str, Any], object] = setattr


def _setter_for(getter: str) -> _Setting:
    """For a setting that goes by the name of the function that sets it."""
    return _Setting(lambda m, _: getattr(m, getter)(), lambda m, name, v: getattr(m, name)(v))


def _pandas_option(pandas: Any, name: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of its deprecation
        return pandas.get_option(name)


def _numpy_errors(numpy: Any, _: str) -> dict[str, str]:
    # The other two modes need a callback, which stays in the trainer.
    return {kind: way for kind, way in numpy.geterr().items() if way not in ("call", "log")}


def _set_locale(locale: Any, _: str, names: str) -> None:
    with suppress(locale.Error):  # another machine may lack it
        locale.setlocale(locale.LC_ALL, names)


_ATTRIBUTE = _Setting()
_PANDAS_OPTION = _Setting(_pandas_option, lambda m, name, value: m.set_option(name, value))
_JAX_OPTION = _Setting(lambda m, n: getattr(m.config, n), lambda m, n, on: m.config.update(n, on))
_SETTINGS: dict[str, dict[str, _Setting]] = {
    "sys": {
        "argv": _ATTRIBUTE,
        "setrecursionlimit": _setter_for("getrecursionlimit"),
        "set_int_max_str_digits": _setter_for("get_int_max_str_digits"),
    },
    "csv": {"field_size_limit": _setter_for("field_size_limit")},
    "decimal": {"setcontext": _setter_for("getcontext")},
    "locale": {"setlocale": _Setting(lambda m, _: m.setlocale(m.LC_ALL), _set_locale)},
    "numpy": {"seterr": _Setting(_numpy_errors, lambda m, _, ways: m.seterr(**ways))},
    "PIL.Image": {"MAX_IMAGE_PIXELS": _ATTRIBUTE},
    "PIL.ImageFile": {"LOAD_TRUNCATED_IMAGES": _ATTRIBUTE},
    "PIL.PngImagePlugin": {"MAX_TEXT_CHUNK": _ATTRIBUTE, "MAX_TEXT_MEMORY": _ATTRIBUTE},
    "PIL.GifImagePlugin": {"LOADING_STRATEGY": _ATTRIBUTE},
    "fsspec.config": {"conf": _Setting(getattr, lambda m, _, conf: m.conf.update(conf))},
    "cv2": {"setUseOptimized": _setter_for("useOptimized")},
    "pandas": {"future.infer_string": _PANDAS_OPTION, "mode.string_storage": _PANDAS_OPTION},
    "jax": {"jax_enable_x64": _JAX_OPTION},
    "torch": {
        "set_default_dtype": _setter_for("get_default_dtype"),
        "set_float32_matmul_precision": _setter_for("get_float32_matmul_precision"),
    },
    "torchvision": {"set_image_backend": _setter_for("get_image_backend")},
}


def current_settings(for_own_workers: bool = True) -> Values:
    values: dict[str, dict[str, bytes]] = {}
    # It may hold credentials for any store, and the hosts of a service have their own.
    withheld = set() if for_own_workers else {"fsspec.config"}
    for module in (_SETTINGS.keys() & sys.modules.keys()) - withheld:
        for name, setting in _SETTINGS[module].items():
            with suppress(Exception):  # this version of the library lacks it
                value = pickle.dumps(setting.get(sys.modules[module], name))
                values.setdefault(module, {})[name] = value
    return values


def apply_settings(values: Values, modules: Collection[str]) -> None:
    for module in values.keys() & modules:
        for name, pickled in values[module].items():
            setting, value = _SETTINGS[module][name], pickle.loads(pickled)
            if setting.get(sys.modules[module], name) != value:
                setting.set(sys.modules[module], name, value)
