"""The public interface as JSON data, and what in a later one would break a program."""

import dataclasses
import importlib
import inspect
import json

import feedline as fl
from feedline.cli import main

LIGHT_MODULES = [
    "feedline",
    "feedline.audio",
    "feedline.batchify",
    "feedline.datasets",
    "feedline.decoding",
    "feedline.iterators",
    "feedline.registry",
    "feedline.text",
    "feedline.transforms",
    "feedline.video",
    "feedline.vision",
]
# Each imports a framework, which takes seconds.
HEAVY_MODULES = [
    "feedline.accelerate",
    "feedline.ray",
    "feedline.torch",
    "feedline.transformers",
    "feedline.trl",
]
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"}
# The engine calls these. They have no underscore, but no page of the manual names them.
ENGINE_HOOKS = {"builtin", "combine"}
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
NAMED = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"


def shown(default):
    return default.__name__ if callable(default) else repr(default)


def parameters(function, is_method=False):
    """For each its name, its kind, and its default if it has one."""
    found = list(inspect.signature(function).parameters.values())[is_method:]
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [shown(p.default)])] for p in found
    ]


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "feedline"


def members(cls):
    """Those that Feedline defines: the members of other libraries' classes are theirs to change."""
    names = {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}
    names |= (
        {field.name for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else set()
    )
    for name in sorted(names - ENGINE_HOOKS):
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(cls, name, None)
            if inspect.isroutine(member):
                is_static = isinstance(inspect.getattr_static(cls, name), staticmethod)
                is_method = inspect.isfunction(member) and not is_static
                yield name, {"parameters": parameters(member, is_method)}
            else:
                yield name, {}


def public_classes():
    modules = map(importlib.import_module, LIGHT_MODULES)
    return [getattr(module, name) for module in modules for name in module.__all__]


def of_class(name, cls, is_made_by_users=True):
    public = public_classes()
    bases = [base for base in cls.__mro__[1:] if base in public or not is_ours(base)]
    entry = {
        "bases": [
            base.__name__ for base in bases if base.__name__ not in ("ABC", "Generic", "object")
        ],
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
    }
    if hasattr(cls, "_fields"):
        entry["tuple"] = list(cls._fields)
    if is_made_by_users and (inspect.isfunction(cls.__init__) or hasattr(cls, "_fields")):
        constructor = cls.__new__ if hasattr(cls, "_fields") else cls.__init__
        entry["parameters"] = parameters(constructor, is_method=True)
    yield name, entry
    for member, described in members(cls):
        yield f"{name}.{member}", described


def of_module(module_name):
    module = importlib.import_module(module_name)
    for short_name in module.__all__:
        name, value = f"{module_name}.{short_name}", getattr(module, short_name)
        if isinstance(value, type):
            yield from of_class(name, value, is_made_by_users=value is not fl.Pipe)
        else:
            yield name, {"parameters": parameters(value)} if callable(value) else {}
        if isinstance(value, fl.registry.Registry):
            for entry in value.names():
                yield f"{name}[{entry}]", {"parameters": parameters(value.find(entry))}


def of_results():
    """What users are handed, and reach by no import."""
    seen = []
    pipe = fl.source(range(2)).map(lambda n: seen.append(fl.context()) or 1 / n).batch(2)
    with fl.Loader(pipe, workers=0, on_error="skip") as loader:
        next(iter(loader))
        results = {
            "loader.info": loader.info,
            "loader.errors[0]": loader.errors[0],
            "loader.stats()": loader.stats(),
            "context()": seen[0],
            "traced pipe": fl.source(range(2)).to_dataframes_pipe(),
        }
    for name, result in results.items():
        yield from of_class(name, type(result), is_made_by_users=False)
    for name in fl.Pipe.functions:
        yield f"Pipe.functions[{name}]", {"parameters": parameters(getattr(pipe, name))}


def of_commands():
    for name, command in {"": main, **main.commands}.items():
        prefix, required, place = f"feedline {name}".strip(), [], 0
        for parameter in command.params:
            facts = parameter.to_info_dict()
            keys = "nargs", "multiple", "is_flag", "envvar", "default"
            entry = {
                "equal": {key: facts[key] for key in keys if is_constant(facts.get(key))},
                "choices": list(facts["type"].get("choices", ())),
            }
            names = [*parameter.opts, *parameter.secondary_opts]
            if parameter.param_type_name == "argument":
                names = [f"argument {(place := place + 1)}"]
            required += names if parameter.required else []
            for each in names:
                yield f"{prefix} {each}", entry
        yield prefix, {"required": required}


def is_constant(value):
    return isinstance(value, int | float | str) and value is not False


def described(part):
    """`part` is one of `PARTS`."""
    describe = {"results": of_results, "commands": of_commands}.get(part)
    return json.loads(json.dumps(dict(describe() if describe else of_module(part))))


PARTS = [*LIGHT_MODULES, *HEAVY_MODULES, "results", "commands"]


def broken_calls(then, now):
    """How calls that fitted the parameters `then` fail or change under those of `now`."""
    by_name = {name: (kind, default) for name, kind, *default in now}
    kinds = {kind for _, kind, *_ in now}
    positional = [name for name, kind, *_ in now if kind in POSITIONAL]
    given = set()
    for place, (name, kind, *default) in enumerate(then):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"it no longer takes any number of {name}"
            elif kind == "VAR_POSITIONAL" and len(positional) > place:
                yield f"{positional[place]} takes the first of {name}"
            continue
        if kind == "POSITIONAL_ONLY" and place < len(positional):
            name = positional[place]
        if kind in POSITIONAL and positional[place : place + 1] != [name]:
            yield f"{name} is no longer argument {place + 1}"
        elif kind in NAMED and by_name.get(name, ("",))[0] not in NAMED:
            yield f"{name} can't be given by name"
        elif default and by_name[name][1] != default:
            yield f"the default of {name} is no longer {default[0]}"
        given.add(name)
    for name, kind, *default in now:
        if name not in given and not default and not kind.startswith("VAR_"):
            yield f"the new parameter {name} has no default"


def broken_uses(then, now):
    if "parameters" in then:
        yield from broken_calls(then["parameters"], now.get("parameters", []))
        if "parameters" not in now:
            yield "it can't be called"
    for key in ("bases", "choices"):
        # No choices at all means that any value is taken.
        if (key == "bases" or now.get(key)) and (
            lost := {*then.get(key, ())} - {*now.get(key, ())}
        ):
            yield f"its {key} lack {sorted(lost)}"
    for key in ("abstract", "required"):
        if added := {*now.get(key, ())} - {*then.get(key, ())}:
            yield f"{sorted(added)} became {key}"
    if "tuple" in then and now.get("tuple", [])[: len(then["tuple"])] != then["tuple"]:
        yield f"it is no longer a tuple that begins with {then['tuple']}"
    for key, value in then.get("equal", {}).items():
        if now["equal"].get(key) != value:
            yield f"its {key} is no longer {value!r}"


def breaks(then, now):
    """A line for each use of the interface `then` that `now` doesn't allow."""
    return [
        f"{name}: {problem}"
        for name, entry in then.items()
        for problem in (broken_uses(entry, now[name]) if name in now else ["it is gone"])
    ]
