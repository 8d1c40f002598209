"""The page on the commands agrees with the commands."""

import re
import shlex
from pathlib import Path

import click
import pytest

from feedline.cli import main

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "reference" / "commands.md").read_text()
SECTIONS = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", PAGE, re.DOTALL | re.MULTILINE))
# The page explains these once, for all the commands that talk to a service.
COMMON = {"--connect", "--key"}


def test_every_command_has_a_section():
    assert SECTIONS.keys() == main.commands.keys()


@pytest.mark.parametrize("name", main.commands)
def test_a_section_names_every_option_and_its_example_parses(name):
    command, section = main.commands[name], SECTIONS[name]
    options = {flag for each in command.params for flag in each.opts if flag.startswith("--")}
    of_others = {"--workers"} if name == "worker" else set()
    assert set(re.findall(r"--\w[\w-]*", section)) - COMMON - of_others == options - COMMON
    (example,) = re.findall(rf"^\$ feedline {name}(.*)", section, re.MULTILINE)
    command.make_parser(click.Context(command)).parse_args(shlex.split(example))
