"""A pipe's fingerprint, which is equal for two pipes only if they do the same with the same data.

A hash of the pickled job wouldn't do. It differs between runs of one script, it leaves out what
workers import, and it can't say what the difference is.

Ranks are compared by `PortableDescriber`, whose descriptions are the same on hosts that keep their
copies of the data in other folders.
"""

import json
import os
import re
import secrets
import sys
import zlib
from itertools import zip_longest
from typing import Any

from feedline.fingerprint.descriptions import Describer
from feedline.fingerprint.digests import Description, difference, digest, digest_of_file, leaf
from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.ops.sources import FileList


def fingerprint(graph: Graph, timeout: float | None) -> bytes:
    """All the data, options, code and user's modules that the pipe reaches, as digests.

    One that has a `gap` is equal to no other.
    """
    operations, missing = described_operations(graph, Describer(graph))
    gaps = [missing, secrets.token_hex(16)] if missing else []
    loader = {"timeout": repr(timeout and float(timeout)), "torch's default dtype": default_dtype()}
    return zlib.compress(json.dumps([loader, operations, gaps], sort_keys=True).encode())


def described_operations(graph: Graph, describer: Describer) -> tuple[list[Any], str | None]:
    """Each operation's label and parts, and the first thing that couldn't be described."""
    operations, missing = [], None
    for number, node in enumerate(graph.nodes):
        label = graph.operations[node].label
        operations.append([label, describer.operation(node)])
        if describer.gaps and not missing:
            missing = f"operation {number}, {label}, reaches {describer.gaps[0]}"
    return operations, missing


def default_dtype() -> str:
    torch = sys.modules.get("torch")
    return str(torch.get_default_dtype()) if torch else "torch.float32"


def gap(fingerprint: bytes) -> str | None:
    """Why it is incomplete, if it is."""
    gaps: list[str] = _opened(fingerprint)[2]
    return gaps[0] if gaps else None


def refusal(share: str, theirs: bytes, ours: bytes) -> str:
    if missing := gap(ours) or gap(theirs):
        return (
            f"Loader: share={share!r} is in use by another pipe, and the two can't be compared: "
            f"{missing}. Keep that out of the pipe's reach, or open it with feedline.per_worker; "
            "or give this loader a name of its own."
        )
    return (
        f"Loader: share={share!r} is in use by another pipe: {_difference(theirs, ours)}. Build "
        "the same pipe in every process, and let the loader split it among the ranks; or give "
        "this one a name of its own."
    )


def _opened(fingerprint: bytes) -> Any:
    return json.loads(zlib.decompress(fingerprint))


def _difference(theirs: bytes, ours: bytes) -> str:
    (their_loader, there, _), (our_loader, here, _) = _opened(theirs), _opened(ours)
    in_operations = operations_difference(there, here, "there", "here")
    return in_operations or difference(their_loader, our_loader, "there", "here")


def operations_difference(theirs: Any, ours: Any, there: str, here: str) -> str | None:
    """`there` and `here` are what the message calls the two sides."""
    pairs: Any = zip_longest(theirs, ours, fillvalue=("nothing", {}))
    for number, ((their_label, their_parts), (label, parts)) in enumerate(pairs):
        if their_label != label:
            return f"operation {number} is {their_label} {there}, and {label} {here}"
        if their_parts != parts:
            return f"in operation {number}, {label}, {difference(their_parts, parts, there, here)}"
    return None


# Files in different folders often have equal names, so the first few are also known by their heads.
_FILES_OPENED, _HEAD_BYTES = 16, 4096
# A mirror has another host, and each signing gives another query.
_URL = re.compile(r"[\w+]+://[^/\s]*([^?\s]*)\S*")


class PortableDescriber(Describer):
    """Knows a file by its name, and not by its folder or its time."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # The folders that were left out.
        self.folders: set[str] = set()
        # The description of each list and array, as opposed to single settings.
        self.collections: list[str] = []
        self._heads: dict[str, str] = {}

    def describe(self, value: Any) -> Description:
        return self._noted(super().describe(value), is_collection=type(value) is range)

    def _items(self, items: Any) -> Description:
        return self._noted(super()._items(items), type(items) is not tuple and len(items) > 1)

    def _array(self, array: Any) -> Description:
        return self._noted(super()._array(array), array.size > 1)

    def _noted(self, description: Description, is_collection: bool) -> Description:
        if is_collection:
            self.collections.append(leaf(description))
        return description

    def _node(self, node: Node) -> str:
        return "an operation"  # one rank may have a map more, which shifts the numbers

    def _stores(self, files: FileList) -> tuple[Any, ...]:
        return ()  # a mirror has another endpoint

    def _version(self, package: str) -> str:
        return ""

    def _place(self, text: str) -> str:
        return ""

    def _string(self, text: str) -> str:
        if self._is_in_reader and text[:1] == "/" and os.path.isdir(text):
            self.folders.add(text)
            return "a folder"
        return f"a string#{digest(self._strings([text])[0])}"

    def _strings(self, texts: list[str]) -> list[str]:
        are_paths = "/" in texts[0] and os.path.exists(texts[0])
        return [self._portable(text, are_paths) if "/" in text else text for text in texts]

    def _portable(self, text: str, is_path: bool) -> str:
        if is_path or text[0] == "/":
            return self._file(text)
        if url := _URL.fullmatch(text):
            self.folders.add(text[: url.start(1)])
            return url[1]
        return text

    def _file(self, path: str) -> str:
        folder, _, name = path.rstrip("/").rpartition("/")
        self.folders.add(folder)
        if len(self._heads) < _FILES_OPENED and path not in self._heads:
            self._heads[path] = _head(path)
        return name + self._heads.get(path, "")


def _head(path: str) -> str:
    try:
        is_file = os.path.isfile(path)
        return f"{os.path.getsize(path)} {digest_of_file(path, _HEAD_BYTES)}" if is_file else ""
    except OSError:
        return ""
