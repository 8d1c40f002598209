"""The rules of the package's structure: who may import whom, and what gets installed."""

import ast
import subprocess
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
PACKAGE_OF_FOLDER = {folder: package for package, folder in SETUPTOOLS["package-dir"].items()}

# A layer may import itself and those after it.
LAYERS = ["cli", "loader", "workers", "protocol"]
EXTRAS = {"torch", "pandas", "pyarrow", "cv2", "PIL", "fsspec", "scipy", "ray"}


def source_files(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files, f"{folder} has no source"
    return files


def package_of(file):
    layer, *folders = file.parent.relative_to(ROOT).parts
    return ".".join([PACKAGE_OF_FOLDER[layer], *folders])


def imported_names(source, package):
    """The full name of everything imported, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(source)):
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


def test_graph_nodes_never_import_pipe():
    faces = {"pipe.py", "dataset.py"}
    imports = imports_of(file for file in source_files("loader/pipes") if file.name not in faces)
    assert [(file, name) for file, name in imports if is_within(name, "feedline.pipes.pipe")] == []


@pytest.mark.parametrize("module", ["feedline", "feedline.cli"])
def test_importing_loads_no_extra(module):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert module in loaded
    assert EXTRAS.intersection(loaded) == set()


def test_every_package_is_listed_for_installation():
    packages = {package_of(file) for layer in LAYERS for file in source_files(layer)}
    assert packages == set(SETUPTOOLS["packages"])


def test_it_imports_where_python_was_built_without_lzma():
    program = "import sys; sys.modules['_lzma'] = None; import feedline"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
