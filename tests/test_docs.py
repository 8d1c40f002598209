"""The manual: its examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
from real_processes import SUPPORT

import feedline as fl

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Its blocks are separate files, which test_tutorial.py runs.
TUTORIAL = ROOT / "docs" / "tutorial.md"

LIGHT_MODULES = ["audio", "batchify", "datasets", "decoding", "iterators", "registry", "text"]
LIGHT_MODULES += ["transforms", "video", "vision"]
# Each imports a framework, which takes seconds.
HEAVY_MODULES = ["accelerate", "ray", "torch", "transformers", "trl"]
PUBLIC_MODULES = [
    "feedline",
    *(f"feedline.{name}" for name in LIGHT_MODULES),
    *(pytest.param(f"feedline.{name}", marks=pytest.mark.slow) for name in HEAVY_MODULES),
]


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def names_shown(page):
    """The names whose docstrings the site puts on this page."""
    return re.findall(r"^::: (\S+)", prose(page), re.MULTILINE)


def has_anchor(page, anchor):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    shown = names_shown(page)
    # A class brings its members. Only `make docs` knows which of them get an anchor.
    return anchor in slugs or anchor in shown or anchor.rpartition(".")[0] in shown


def modules_with_examples():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for package, folder in setuptools["package-dir"].items():
        for file in sorted((ROOT / folder).rglob("*.py")):
            if ">>> " in file.read_text():
                parts = file.relative_to(ROOT / folder).with_suffix("").parts
                yield ".".join([package, *parts]).removesuffix(".__init__")


def public_names(module_name):
    """Each public class and function of the module, and with `Pipe` its methods."""
    module = import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isroutine(value):
            yield f"{module_name}.{name}", value
        if value is fl.Pipe:
            yield from pipe_methods()


def pipe_methods():
    for name, method in inspect.getmembers(fl.Pipe, inspect.isroutine):
        if name != method.__name__:  # a second name, which the docstring mentions
            continue
        # An operation that another test has registered is a closure.
        if not name.startswith("_") and "<locals>" not in method.__code__.co_qualname:
            yield f"feedline.Pipe.{name}", method


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page.parent == ROOT else pytest.mark.slow)
        for page in PAGES
        if examples(page) and page != TUTORIAL
    ],
    ids=name_of,
)
def test_examples_run(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_examples_in_docstrings_run(tmp_path):
    modules = list(modules_with_examples())
    assert modules
    command = [sys.executable, SUPPORT / "docstring_examples.py", *modules]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_every_public_name_has_an_example(module_name):
    names = public_names(module_name)
    assert [name for name, value in names if ">>> " not in (value.__doc__ or "")] == []


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_every_public_name_is_in_the_reference_once(module_name):
    shown = [name for page in PAGES for name in names_shown(page)]
    assert [name for name, _ in public_names(module_name) if shown.count(name) != 1] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or has_anchor(target, anchor))

    links = re.findall(r"\]\((?!http)([^)\s]+)\)", re.sub("`[^`]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_navigation_of_the_site_has_every_page_and_no_other():
    listed = re.findall(r'"(\S+\.md)"', (ROOT / "docs/site/zensical.toml").read_text())
    assert set(listed) == {"CHANGELOG.md", *map(name_of, PAGES)}
