"""What a pipe prints: its operations with their main arguments, and its length.

It reads no data. Of the user's text it shows only the names of functions and of a mix's inputs.
"""

import reprlib
from collections.abc import Callable
from typing import Any

from feedline.graph.graph import Graph
from feedline.graph.node import ENDLESS, Node
from feedline.ops.mixing.mix import Mix
from feedline.ops.sampling import Shuffle
from feedline.protocol.errors import scrubbed
from feedline.terminal import plain

TO_GET_A_LENGTH = (
    "Count a finite pipe once with pipe.count(), or end a pipe with .repeat().take(n)."
)
# By operation, those of its `order_arguments` that are shown by value alone.
_MAIN_ARGUMENTS = {
    "batch": ["batch_size"],
    "batch_by_size": ["max_size"],
    "bucket_by_length": ["boundaries"],
    "demux": ["branch"],
    "group_by_window": ["window_size"],
    "interleave": ["cycle_length"],
    "pack": ["length"],
    "pack_samples": ["max_size"],
    "random_split": ["from", "to"],
    "repeat": ["times"],
    "sample": ["n"],
    "skip": ["n"],
    "take": ["n"],
    "window": ["size"],
}
# By operation, those that are shown by name unless they have this default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "batch": {"last": "keep"},
    "groupby": {"group_size": None},
    "mix": {"stop": "first"},
    "pack": {"split": True},
    "sharding_filter": {"shards": None},
    "window": {"stride": 1},
}
_SHUFFLE_OPTIONS = {"buffer_size": None, "seed": None, "reshuffle": True, "open_blocks": None}
_MOST_OPERATIONS, _MOST_INPUTS, _DEEPEST = 16, 4, 2
# Finding a length rewrites the graph, which copies an input for each use of it.
_MOST_USES_FOR_LENGTH = 5000


def described(output: Node, size: Callable[[], int | None]) -> str:
    """`size` gives the length, `ENDLESS` or None. It may raise, for a pipe that can't work."""
    return plain(scrubbed(f"{_chain(output, 0)}: {extent(output, size)}"))


def extent(output: Node, size: Callable[[], int | None]) -> str:
    try:
        length = size() if _uses(output) <= _MOST_USES_FOR_LENGTH else None
    except Exception:  # using the pipe will say what is wrong
        length = None
    if output.endless or length == ENDLESS:
        return "endless" if output.random_access else "an endless stream"
    if length is None:
        return "random access" if output.random_access else "a stream of unknown length"
    return counted(length) if output.random_access else f"a stream of {counted(length)}"


def counted(length: int) -> str:
    return f"{length:,} element{'s' * (length != 1)}"


def _uses(output: Node) -> int:
    """The number of operations, where an input counts again for each use of it."""
    uses: dict[Node, int] = {}
    for node in Graph(output).nodes:
        uses[node] = 1 + sum(uses[each] for each in node.inputs)
    return uses[output]


def _chain(node: Node, depth: int) -> str:
    """The operations up to `node`. One that joins several pipes has those as its arguments."""
    calls: list[str] = []
    while len(node.inputs) == 1 and not (node.summary or node.input_names or node.name == "source"):
        functions, source = _function_of(node), node.input
        while _prepares(source, node):
            functions, source = _function_of(source) or functions, source.input
        calls.append(_call(node.name, [*functions, *_arguments(node)]))
        node = source
    calls = [*_first_calls(node, depth), *reversed(calls)]
    if len(calls) > _MOST_OPERATIONS:
        half = _MOST_OPERATIONS // 2
        calls[half : 1 - half] = [f"({len(calls) - 2 * half + 1:,} more)"]
    return " > ".join(calls)


def _first_calls(node: Node, depth: int) -> list[str]:
    if node.summary:
        return _calls_of_block_source(node)
    if node.name == "source":
        return [node.label]
    return [_call(node.name, [*_joined(node, depth), *_arguments(node)])]


def _prepares(first: Node, node: Node) -> bool:
    """Whether the two nodes are one operation of the user's."""
    is_helper = getattr(first, "is_auxiliary", False) or getattr(first, "runs_alone", False)
    return bool(is_helper) and first.name == node.name and not first.summary


def _calls_of_block_source(reader: Node) -> list[str]:
    """Such a source takes over a `shuffle` and a `sharding_filter` that follow it."""
    calls = [reader.label]
    if options := getattr(reader, "shuffling", None):
        calls.append(_call("shuffle", _named(options._asdict(), _SHUFFLE_OPTIONS)))
    deals = [node for node in Graph(reader).nodes if node.name == "sharding_filter"]
    return calls + [_call(deal.name, _arguments(deal)) for deal in deals[:1]]


def _joined(node: Node, depth: int) -> list[str]:
    if depth >= _DEEPEST:
        return [f"{len(node.inputs):,} pipes"]
    inputs = node.inputs[:_MOST_INPUTS]
    if isinstance(node, Mix) and node.by_size:
        inputs = tuple(each.input for each in inputs)  # without the node that measures it
    shown = [_chain(each, depth + 1) for each in inputs]
    if isinstance(node, Mix):
        shares = node.weights[0][1]
        total = sum(shares.values())
        for number, label in enumerate(node.labels[:_MOST_INPUTS]):
            name = f"{label} " if node.input_names else ""
            shown[number] = f"{name}{100 * shares.get(label, 0) / total:.3g}%: {shown[number]}"
    more = len(node.inputs) - len(shown)
    return [*shown, f"{more:,} more"] if more else shown


def _function_of(node: Node) -> list[str]:
    """What its label has in parentheses, if anything."""
    inner = node.label.partition("(")[2][:-1]
    return [inner] if inner else []


def _arguments(node: Node) -> list[str]:
    if isinstance(node, Shuffle):
        return _named(node.options._asdict(), _SHUFFLE_OPTIONS)
    main, options = _MAIN_ARGUMENTS.get(node.name, []), _OPTIONS.get(node.name, {})
    values = node.order_arguments() if main or options else {}
    shown = [reprlib.repr(values[name]) for name in main if values.get(name) is not None]
    return shown + _named(values, options)


def _named(values: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    changed = [name for name, default in defaults.items() if values.get(name, default) != default]
    return [f"{name}={values[name]!r}" for name in changed]


def _call(name: str, arguments: list[str]) -> str:
    return f"{name}({', '.join(arguments)})" if arguments else name
