"""The process-wide settings that change results, carried from the trainer to a fresh interpreter.

No library is imported for their sake: each gets its settings when something else imports it.
"""

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# By module and name. Each is pickled on its own, since unpickling one may import its library.
Values = Mapping[str, Mapping[str, bytes]]


class _Setting(NamedTuple):
    """How to read one of a library's process-wide settings, and how to set it."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _attributes(*names: str) -> dict[str, _Setting]:
    def attribute(name: str) -> _Setting:
        return _Setting(lambda m: getattr(m, name), lambda m, value: setattr(m, name, value))

    return {name: attribute(name) for name in names}


def _functions(getter: str, setter: str) -> dict[str, _Setting]:
    return {setter: _Setting(lambda m: getattr(m, getter)(), lambda m, v: getattr(m, setter)(v))}


def _pandas_options(*names: str) -> dict[str, _Setting]:
    def option(name: str) -> _Setting:
        def get(pandas: Any) -> Any:
            with warnings.catch_warnings(action="ignore"):  # of its deprecation
                return pandas.get_option(name)

        return _Setting(get, lambda m, value: m.set_option(name, value))

    return {name: option(name) for name in names}


def _set_locale(locale: Any, names: str) -> None:
    with contextlib.suppress(locale.Error):  # another machine may lack it
        locale.setlocale(locale.LC_ALL, names)


_SETTINGS: dict[str, dict[str, _Setting]] = {
    "sys": _attributes("argv")
    | _functions("getrecursionlimit", "setrecursionlimit")
    | _functions("get_int_max_str_digits", "set_int_max_str_digits"),
    "csv": _functions("field_size_limit", "field_size_limit"),
    "decimal": _functions("getcontext", "setcontext"),
    "locale": {"setlocale": _Setting(lambda m: m.setlocale(m.LC_ALL), _set_locale)},
    "numpy": {
        "seterr": _Setting(
            # The other two modes need a callback, which stays in the trainer.
            lambda m: {kind: way for kind, way in m.geterr().items() if way not in ("call", "log")},
            lambda m, ways: m.seterr(**ways),
        )
    },
    "PIL.Image": _attributes("MAX_IMAGE_PIXELS"),
    "PIL.ImageFile": _attributes("LOAD_TRUNCATED_IMAGES"),
    "PIL.PngImagePlugin": _attributes("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "PIL.GifImagePlugin": _attributes("LOADING_STRATEGY"),
    "fsspec.config": {"conf": _Setting(lambda m: m.conf, lambda m, conf: m.conf.update(conf))},
    "cv2": _functions("useOptimized", "setUseOptimized"),
    "pandas": _pandas_options("future.infer_string", "mode.string_storage"),
    "jax": {
        "x64": _Setting(
            lambda m: m.config.jax_enable_x64, lambda m, on: m.config.update("jax_enable_x64", on)
        )
    },
    "torch": _functions("get_default_dtype", "set_default_dtype")
    | _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
    "torchvision": _functions("get_image_backend", "set_image_backend"),
}


def current(for_own_workers: bool = True) -> Values:
    values: dict[str, dict[str, bytes]] = {}
    # It may hold credentials for any store, and the hosts of a service have their own.
    withheld = set() if for_own_workers else {"fsspec.config"}
    for module in (_SETTINGS.keys() & sys.modules.keys()) - withheld:
        for name, setting in _SETTINGS[module].items():
            with contextlib.suppress(Exception):  # this version of the library lacks it
                value = pickle.dumps(setting.get(sys.modules[module]))
                values.setdefault(module, {})[name] = value
    return values


def apply(values: Values) -> None:
    """To the libraries that have been imported."""
    for module in values.keys() & sys.modules.keys():
        apply_to(module, values)


def apply_to(module: str, values: Values) -> None:
    for name, pickled in values.get(module, {}).items():
        setting, value = _SETTINGS[module][name], pickle.loads(pickled)
        if setting.get(sys.modules[module]) != value:
            setting.set(sys.modules[module], value)
