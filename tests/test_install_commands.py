"""The `pip install` commands in the documentation and in errors name what pip can find."""

import re
import shlex
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from feedline import lazy

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def advice(extra):
    with pytest.raises(ImportError) as caught:
        lazy.require("not_installed", extra)
    return str(caught.value).partition("Install it with: ")[2]


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_names_its_libraries(extra):
    def names(requirements):
        return [re.match(r"[\w-]+", requirement)[0] for requirement in requirements]

    assert names(shlex.split(advice(extra))) == ["pip", "install", *names(EXTRAS[extra])]


def test_a_feedline_that_pip_did_not_install_names_the_clone(monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert advice("vision") == "pip install '.[vision]', in a clone of Feedline"


def test_no_page_installs_feedline_by_name():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        assert not re.search(r"feedline\[|pip install\W+feedline", page.read_text()), page
