"""Every name, call and command line of each pinned release works, but for the listed breaks."""

import re

import pytest
from pinned_interface import HEAVY_MODULES, breaks, broken_calls, described, parameters
from pinned_streams import stored

# Since 0.1.0. Each has its upgrade step in CHANGELOG.md.
GONE = {"feedline.lightning"}
BROKEN = [
    r"shuffle\]?: the default of buffer_size is no longer 10000",
    r"batch_by_size\]?: the default of buffer_size",
    r"pack\]?: the default of last",
    r"Stack\]?: (lists is|it can't be called)",  # it has no arguments, and so no __init__
    r"CSV\]?: the default of quote",
    r"Parquet\]?: partitions",
    r"imagehandler: the default of apply_exif_orientation",
    r"the default of share is no longer False",
]
INTERFACES = {
    name: each for name, each in stored("interface").items() if name.partition("/")[2] not in GONE
}


def part_of(name):
    return name.partition("/")[2]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if part_of(name) in HEAVY_MODULES else ())
        for name in INTERFACES
    ],
)
def test_the_released_interface_still_works(name):
    found = breaks(INTERFACES[name], described(part_of(name)))
    if name.startswith("0.1.0"):
        found = [line for line in found if not re.search("|".join(BROKEN), line)]
    assert found == []


@pytest.mark.parametrize(
    ("now", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, c=2, d=3, *more, e=4, **options: 0, True),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_only_changes_that_break_a_call_count(now, is_compatible):
    then = parameters(lambda a, b=1, *, c=2: 0)
    assert (not list(broken_calls(then, parameters(now)))) == is_compatible


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("feedline serve", {"required": ["--key"]}),
        ("feedline preview --count", {"equal": {"nargs": 1, "default": 9}}),
        ("feedline list argument 1", {"choices": ["datasets"]}),
        ("feedline top --once", None),
    ],
)
def test_a_change_to_a_command_is_seen(name, change):
    then = INTERFACES["0.1.0/commands"]
    now = {key: entry for key, entry in then.items() if key != name}
    now |= {name: then[name] | change} if change else {}
    assert [line.partition(":")[0] for line in breaks(then, now)] == [name]
