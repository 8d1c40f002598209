"""Finding the object that keeps a job from being pickled, and naming it as its user would."""

import types
from collections.abc import Iterator
from typing import Any

from feedline.workers.by_value import nested_code
from feedline.workers.inheritance import Inheritance
from feedline.workers.pickling import Pickler

_MOST_STEPS = 8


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
        name = next((name for name, item in _contents(holder) if _holds(item, held)), None)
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


def _contents(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, types.FunctionType):
        code = holder.__code__
        names = (name for each in nested_code(code) for name in each.co_names)
        yield from ((name, holder.__globals__.get(name)) for name in names)
        for name, cell in zip(code.co_freevars, holder.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield name, cell.cell_contents
    elif not isinstance(holder, types.ModuleType):
        try:
            yield from object.__getattribute__(holder, "__dict__").items()
        except AttributeError:
            return


def _holds(item: Any, held: Any) -> bool:
    inner = item.values() if type(item) is dict else item if type(item) in (list, tuple) else ()
    return item is held or any(each is held for each in inner)
