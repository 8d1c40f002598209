"""The rules of the package's structure: who may import whom, and what gets installed."""

import ast
import graphlib
import pkgutil
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
PACKAGE_OF_FOLDER = {folder: package for package, folder in SETUPTOOLS["package-dir"].items()}

# A layer may import itself and those after it.
LAYERS = ["cli", "loader", "workers", "protocol"]
# The folders and modules of loader/, lowest first. Each may import itself and those before it.
LOADER_LAYERS = [
    *["errors", "lazy", "arguments", "example", "terminal", "launchers", "progress"],
    *["storage", "ffmpeg"],
    *["columns", "batchify", "transforms", "audio", "vision", "video", "text"],
    *["graph", "ops", "decoding", "frames", "plan", "stream", "state"],
    *["coordinator", "fingerprint", "service", "pipes", "client"],
    *["datasets", "saving", "preview", "iterators", "registry"],
    *["torch", "accelerate", "transformers", "trl", "ray"],
]
EXTRAS = {"torch", "pandas", "pyarrow", "cv2", "PIL", "fsspec", "scipy", "ray"}
EXTRAS |= {"av", "soundfile", "soxr", "torchvision", "tokenizers", "fastokens", "transformers"}
IMPORT_ALL = "from feedline import *; from feedline.datasets import *"


def source_files(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files, f"{folder} has no source"
    return files


def package_of(file):
    layer, *folders = file.parent.relative_to(ROOT).parts
    return ".".join([PACKAGE_OF_FOLDER[layer], *folders])


def module_of(file):
    return f"{package_of(file)}.{file.stem}".removesuffix(".__init__")


def nodes_that_run(node):
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from nodes_that_run(child)


def imported_names(source, package, walk=ast.walk):
    """The full name of everything imported, inside functions and for type checking too."""
    for node in walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_of(files):
    for file in files:
        for name in imported_names(file.read_bytes(), package_of(file)):
            yield str(file.relative_to(ROOT)), name


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def layer_of(name):
    """The folder that holds `name`, or None if it isn't Feedline's."""
    layers = [layer for layer in LAYERS if is_within(name, PACKAGE_OF_FOLDER[layer])]
    return max(layers, key=lambda layer: len(PACKAGE_OF_FOLDER[layer]), default=None)


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("import feedline as fl", "loader"),
        ("from feedline import cli", "cli"),
        ("from feedline.client import anything", "loader"),
        ("def late():\n    import feedline.protocol.slots", "protocol"),
        ("from . import pool", "workers"),
        ("from ..errors import DataError", "loader"),
        ("import numpy", None),
    ],
)
def test_every_form_of_import_is_seen(source, layer):
    assert [layer_of(name) for name in imported_names(source, "feedline.workers")] == [layer]


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_run_one_way(layer):
    above = LAYERS[: LAYERS.index(layer)]
    imports = imports_of(source_files(layer))
    assert [(file, name) for file, name in imports if layer_of(name) in above] == []


def test_every_part_of_the_loader_has_a_layer():
    files = source_files("loader")
    parts = {file.relative_to(ROOT).parts[1].removesuffix(".py") for file in files}
    assert parts - {"__init__"} == set(LOADER_LAYERS)


@pytest.mark.parametrize("layer", LOADER_LAYERS)
def test_imports_within_the_loader_run_one_way(layer):
    allowed = [*LOADER_LAYERS[: LOADER_LAYERS.index(layer) + 1], "workers", "protocol"]
    files = [f for f in source_files("loader") if is_within(module_of(f), f"feedline.{layer}")]
    own = [(file, name) for file, name in imports_of(files) if is_within(name, "feedline")]
    assert [
        (file, name) for file, name in own if name.partition(".")[2].split(".")[0] not in allowed
    ] == []


@pytest.fixture(scope="module")
def run_time_imports():
    """For each of Feedline's modules, those that it imports. Others' go by their top package."""
    files = {module_of(file): file for layer in LAYERS for file in source_files(layer)}

    def module_with(name):
        return name if name in files or "." not in name else module_with(name.rpartition(".")[0])

    def imported_by(file):
        return imported_names(file.read_bytes(), package_of(file), nodes_that_run)

    return {name: set(map(module_with, imported_by(file))) for name, file in files.items()}


def reached_from(folder, imports):
    reached = {module_of(file) for file in source_files(folder)}
    while more := {name for module in reached for name in imports.get(module, ())} - reached:
        reached |= more
    return reached


def test_no_modules_import_each_other_in_a_circle(run_time_imports):
    assert "feedline.graph.node" in run_time_imports["feedline.graph.contexts"]
    graphlib.TopologicalSorter(run_time_imports).prepare()  # its CycleError lists the circle


def test_the_stream_knows_nothing_of_sockets(run_time_imports):
    assert "zmq" in reached_from("loader/service", run_time_imports)
    assert "zmq" not in reached_from("loader/stream", run_time_imports)
    imports = imports_of(source_files("loader/stream"))
    assert [file for file, name in imports if is_within(name, "socket")] == []


def test_the_coordinator_knows_only_the_protocol():
    imports = imports_of(source_files("loader/coordinator"))
    parts = {name.split(".")[1] for _, name in imports if is_within(name, "feedline")}
    assert parts == {"coordinator", "protocol"}


def loaded_by(program):
    script = f"{program}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_no_extra():
    loaded = loaded_by(f"{IMPORT_ALL}; import feedline.cli")
    assert {"feedline.datasets.tables.parquet", "feedline.video.clip", "feedline.cli"} <= loaded
    assert EXTRAS & loaded == set()


@pytest.mark.slow
def test_threads_may_use_names_for_the_first_time_together():
    script = """
import os, random, sys, numpy, zmq, feedline as fl
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
sys.setswitchinterval(1e-5)
names = ["audio", "batchify", "transforms", "video", "Loader", "datasets.Parquet", "datasets.CSV"]
for seed in range(12):
    if not (child := os.fork()):
        random.Random(seed).shuffle(names)
        list(ThreadPoolExecutor(len(names)).map(lambda name: attrgetter(name)(fl), names))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_coordinator_loads_no_numpy():
    assert "numpy" not in loaded_by("import feedline.workers.lifetime, feedline.coordinator.server")


def test_a_job_loads_neither_the_client_nor_other_data_sets():
    loaded = loaded_by(
        "import feedline.workers.supervisor, feedline.service.sequencer, "
        "feedline.datasets.arrays.mnist"
    )
    unneeded = {
        "feedline.client",
        "feedline.coordinator",
        "feedline.datasets.tables.parquet",
        "psutil",
    }
    assert unneeded & loaded == set()


def test_pipes_reach_up_only_for_save_and_preview():
    names = imported_names((ROOT / "loader/pipes/__init__.pyi").read_bytes(), "feedline.pipes")
    assert {name.split(".")[1] for name in names} == {"pipes", "saving", "preview"}


def test_no_module_of_the_loader_is_imported_by_a_string():
    calls = 'import_module("feedline', '__import__("feedline'
    files = source_files("loader")
    assert [file.name for file in files if any(call in file.read_text() for call in calls)] == []


@pytest.mark.parametrize(
    "file", ["loader/__init__.pyi", "loader/datasets/__init__.pyi", "loader/pipes/__init__.pyi"]
)
def test_type_checkers_see_the_names_that_are_imported_at_first_use(file):
    package = import_module(package_of(ROOT / file))
    seen = set(imported_names((ROOT / file).read_bytes(), package.__name__))
    assert {name.rpartition(".")[2] for name in seen} == set(package.__all__) <= set(dir(package))
    for name in seen:
        assert getattr(package, name.rpartition(".")[2]) is pkgutil.resolve_name(name)
    with pytest.raises(AttributeError, match="no attribute 'Missing'"):
        _ = package.Missing


def test_decoding_and_errors_need_no_import_of_their_own():
    assert "feedline.decoding" in loaded_by("import feedline as fl; fl.errors, fl.decoding")


def test_every_package_is_listed_for_installation():
    packages = {package_of(file) for layer in LAYERS for file in source_files(layer)}
    assert packages == set(SETUPTOOLS["packages"])


def test_it_imports_where_python_was_built_without_lzma():
    program = f"import sys; sys.modules['_lzma'] = None; {IMPORT_ALL}"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
