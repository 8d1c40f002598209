"""What a state says of its pipe and its data, and whether a loader's pipe agrees with that."""

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from feedline.columns.kinds import Ragged
from feedline.columns.values import is_tensor
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.packing.pack import Pack
from feedline.ops.sampling import Sample
from feedline.ops.sources import FileList, Source
from feedline.plan.plan import Plan
from feedline.state.earlier_pipes import MAPS, name_in
from feedline.storage.options import OPTIONS_LABEL

# The operations that leave each sample one sample.
_KEEPING_SAMPLES = MAPS | {"source", "shuffle", "select", "sample", "take", "skip", "repeat"}
_MOST_NAMES, _MOST_ROWS, _MOST_VALUES_A_ROW, _MOST_CHARACTERS, _DEEPEST = 100_000, 1024, 32, 256, 4
# The names in the lines of a streamed file source, which is several operations within.
_BLOCK_SOURCE = re.compile(
    r"source (sharding_filter )?"
    r"(flat_map |(?P<shuffled>shuffle (sharding_filter )?batch source shuffle zip read_blocks ))"
)
_WORDS_OF_FILES = 3
# Digests are kept apart from the nodes, which must stay equal in processes that never save.
_known: WeakKeyDictionary[Node, str] = WeakKeyDictionary()


def identity(plan: Plan, without: Collection[Node] = ()) -> list[str]:
    """One line for each operation, with all that decides the order of the samples."""
    graph, nodes = plan.graph, _nodes(plan, without)
    numbers = {graph.saved_numbers[node]: number for number, node in enumerate(nodes)}
    lines: list[str] = []
    for number, node in enumerate(nodes):
        line = line_of(plan, node)
        inputs = [numbers[graph.saved_numbers[each]] for each in node.inputs if each not in without]
        lines.append(line if inputs in ([], [number - 1]) else f"{line} of operations {inputs}")
    return lines


def line_of(plan: Plan, node: Node) -> str:
    return call_of(node, node is plan.batch)


def call_of(node: Node, is_split: bool = False) -> str:
    arguments = node.order_arguments()
    if is_split:
        del arguments["batch_size"]
    return f"{node.name}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def layout(plan: Plan) -> str:
    """Empty, unless the order of the samples depends on how they are shared out."""
    sharded, settings = plan.graph.output.sharded, plan.settings
    if plan.shards:
        return f"batch size {plan.batch_size}"
    if sharded or (plan.batch and plan.batch.last == "rollover"):
        rank = f"rank {settings.rank}, " if sharded and plan.stream else ""
        return f"{rank}world size {settings.world_size} and batch size {plan.batch_size}"
    return ""


def other_seed(plan: Plan, state: dict[str, Any]) -> str | None:
    then, now = state["seed"], plan.settings.seed
    return None if then == now else f"it was saved with seed {then}, not {now}"


def other_operation(plan: Plan, state: dict[str, Any], added: Collection[Node]) -> str | None:
    """The `added` nodes are those of a mix's new inputs, which don't count."""
    nodes = dict(enumerate(_nodes(plan, added)))
    operations = zip_longest(state["pipe"], identity(plan, added), fillvalue="nothing")
    for number, (then, now) in enumerate(operations):
        if then != now:
            inner = _within_source(plan, nodes.get(number), then, now)
            inner = inner or _replaced_stream(plan, state, added)
            return inner or f"its operation {number} was {then}, and is now {now}"
    return None


def _within_source(plan: Plan, node: Node | None, then: str, now: str) -> str | None:
    """The difference in the user's terms, if the node is an inner part of a source of blocks."""
    if node is None or not (reader := plan.graph.operations[node]).summary:
        return None
    first = Graph(reader).nodes[0]
    source = source_name(first) if isinstance(first, Source) and first.files else reader.label
    if name_in(then) == node.name == "source":
        return f"{source} has another length"
    if name_in(then) == node.name:
        verb = "shuffled" if node.name in ("shuffle", "read_blocks") else "read"
        old, new = (line.partition("(")[2].rpartition(")")[0] for line in (then, now))
        return f"{source} was {verb} with {old}, and now is with {new}"
    return f"{source} was another source, or was shuffled or sharded otherwise"


def _replaced_stream(plan: Plan, state: dict[str, Any], added: Collection[Node]) -> str | None:
    """The difference in the user's terms, if it begins within the state's source of blocks."""
    lines, nodes = state["pipe"], _nodes(plan, added)
    pairs = enumerate(zip_longest(lines, identity(plan, added)))
    first_odd = next((number for number, (then, now) in pairs if then != now), len(lines))
    names = [f"{name_in(line)} " for line in lines]
    for start, node, digest in zip(range(first_odd + 1), nodes, state["data"], strict=False):
        found = _BLOCK_SOURCE.match("".join(names[start:])) if digest else None
        if not found or first_odd >= start + len(found[0].split()):
            continue
        # Unshuffled blocks have the lines of any source that the user's own flat_map follows.
        has_files = len(digest.split()) == _WORDS_OF_FILES
        is_kept = isinstance(node, Source) and node.files and begins_with(node, digest)
        if found["shuffled"] or (has_files and not is_kept):
            now = source_name(node) if isinstance(node, Source) else node.label
            now = "data in memory" if now == "source" else now
            return f"it was saved with another source of files, where this pipe has {now}"
    return None


def other_layout(plan: Plan, state: dict[str, Any]) -> str | None:
    if state["layout"] == layout(plan):
        return None
    return (
        f"it was saved with {state['layout']}, not {layout(plan)}, on which the order after "
        'sharding_filter or last="rollover" depends'
    )


def other_data(plan: Plan, state: dict[str, Any], added: Collection[Node]) -> str | None:
    """For a state with the pipe's operations. One of format 1 or 2 knows no data."""
    for number, (node, then) in enumerate(zip(_nodes(plan, added), state["data"], strict=False)):
        if then and not _agree(then, digest_of(node)):
            if not isinstance(node, Source):
                what = "another eos" if node.name == "pack" else "other weights"
                return f"its operation {number}, {node.name}, had {what}"
            what = "other files, of other sizes or in another order" if node.files else "other rows"
            return f"its operation {number}, {source_name(node)}, had {what}"
    return None


def other_kind_of_sample(plan: Plan, state: dict[str, Any]) -> str | None:
    """Why the state's count of samples would be a count of something else in this pipe."""
    nodes = dict(enumerate(n for n in plan.graph.saved_nodes if _is_shaping(line_of(plan, n))))
    before = (line.partition(" of operations")[0] for line in state["pipe"] if _is_shaping(line))
    lines = (line_of(plan, node) for node in nodes.values())
    for number, (then, now) in enumerate(zip_longest(before, lines, fillvalue="nothing")):
        if then != now:
            inner = _within_source(plan, nodes.get(number), then, now)
            inner = inner or _replaced_stream(plan, state, ())
            return inner or f"it had {then} where this pipe has {now}"
    sources = (node for node in plan.graph.saved_nodes if node.name == "source")
    saved = (line for line in state["pipe"] if name_in(line) == "source")
    for node, then in zip(sources, saved, strict=False):
        if isinstance(node, Source) and node.files and then != line_of(plan, node):
            return f"{source_name(node)} has another length"
    return None


def source_name(source: Source) -> str:
    if not source.files or not len(source.files.paths):
        return source.label
    name = source.files.paths[0].partition("?")[0].rpartition("/")[2]
    return f"the source that begins with {name}"


def _nodes(plan: Plan, without: Collection[Node]) -> list[Node]:
    return [node for node in plan.graph.saved_nodes if node not in without]


def _is_shaping(line: str) -> bool:
    # Only the split's line lacks the size of its batches.
    return name_in(line) not in _KEEPING_SAMPLES and not line.startswith("batch(last=")


def digest_of(node: Node) -> str:
    """Enough to tell other data, and nothing that moving the data changes.

    It is words: a count of files or rows, and then hashes of that many. It is empty for an
    operation without data, and for a user's own data set.
    """
    if node not in _known:
        _known[node] = _digest(node)
    return _known[node]


def _agree(first: str, second: str) -> bool:
    """A word that one of two digests lacks is unknown there, and so no difference."""
    return all(a == b for a, b in zip(first.split(), second.split(), strict=False))


def begins_with(source: Source, saved: str) -> bool:
    """Whether the data with that digest is the source's first files or rows."""
    return _agree(saved, _of_source(source, int(saved.split()[0])))


def _digest(node: Node) -> str:
    if isinstance(node, Source):
        return _of_source(node, sys.maxsize)
    if isinstance(node, Sample) and node._weights is not None:
        # Rounded, since weights are often computed, and hosts may differ in the last bit.
        return _hash((node._weights / node._weights.max()).astype("<f4").tobytes())
    if isinstance(node, Pack) and (eos := node._eos) is not None:
        return _hash_of(sorted(eos.items()) if isinstance(eos, Mapping) else [eos])
    return ""


def _of_source(source: Source, count: int) -> str:
    if source.files:
        return _of_files(source.files, count)
    if not source.gives_origins or not (columns := list(filter(_is_cheap, source.columns))):
        return ""
    count = min(len(columns[0]), count)
    rows = [_values(column[n], 0) for column in columns for n in _spread(count, _MOST_ROWS)]
    return f"{count} {_hash_of(list(islice(row, _MOST_VALUES_A_ROW)) for row in rows)}"


def _of_files(files: FileList, count: int) -> str:
    count = min(len(files.paths), count)
    some = (files.paths[n] for n in _spread(count, _MOST_NAMES))
    paths = [_without_query(OPTIONS_LABEL.sub("", path)) for path in some]
    folder = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    words = f"{count} {_hash_of(path[folder:] for path in paths)}"
    sizes = files.sizes[:count]
    if not sizes or None in sizes:
        return words
    return f"{words} {_hash_of([*sizes, *files.checksums[:count]])}"


def _spread(count: int, most: int) -> Sequence[int]:
    return range(count) if count <= most else [n * (count - 1) // (most - 1) for n in range(most)]


def _is_cheap(column: Any) -> bool:
    """Whether its rows are in memory. Those of an HDF5 file, say, would have to be read."""
    is_on_host = is_tensor(column) and column.is_cpu and str(column.layout) == "torch.strided"
    is_of_table = hasattr(type(column), "is_in_memory")
    return is_on_host or is_of_table or isinstance(column, list | range | np.ndarray | Ragged)


def _values(value: Any, depth: int) -> Iterator[Any]:
    """Those of its values that are equal in every run: not objects, sets or a path's folders."""
    if isinstance(value, str | os.PathLike):
        name = _without_query(os.fsdecode(value)).rpartition("/")[2]
        yield name[:_MOST_CHARACTERS], len(name)
    elif isinstance(value, bytes):
        yield value[:_MOST_CHARACTERS], len(value)
    elif isinstance(value, np.generic) and depth < _DEEPEST:
        yield from _values(value.item(), depth + 1)
    elif type(value) in (bool, float) or (type(value) is int and value.bit_length() <= 64):
        yield value
    elif depth < _DEEPEST:
        for part in _parts(value):
            yield from _values(part, depth + 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return len(value), *value[:_MOST_VALUES_A_ROW]
    if isinstance(value, dict):
        return map(value.get, sorted(key for key in value if type(key) is str))
    if not _is_cheap(value) or isinstance(value, range | Ragged):
        return ()
    if not value.ndim:
        return [value.item()]
    flat = value.reshape(-1) if is_tensor(value) else np.asarray(value).flat
    # From the middle, since the edges of pictures and sounds are often blank.
    start = max(len(flat) - _MOST_VALUES_A_ROW, 0) // 2
    return len(flat), *flat[start : start + _MOST_VALUES_A_ROW].tolist()


def _without_query(path: str) -> str:
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def _hash_of(values: Iterable[Any]) -> str:
    return _hash(ascii(list(values)).encode())


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()
