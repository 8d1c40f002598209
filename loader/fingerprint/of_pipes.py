"""A pipe's fingerprint, which is equal for two pipes only if they do the same with the same data.

A hash of the pickled job wouldn't do. It differs between runs of one script, it leaves out what
workers import, and it can't say what the difference is.
"""

import json
import secrets
import sys
import zlib
from itertools import zip_longest
from typing import Any

from feedline.fingerprint.descriptions import Describer
from feedline.fingerprint.digests import difference
from feedline.graph.graph import Graph


def fingerprint(graph: Graph, timeout: float | None) -> bytes:
    """All the data, options, code and user's modules that the pipe reaches, as digests.

    One that has a `gap` is equal to no other.
    """
    describer = Describer(graph)
    operations, gaps = [], list[str]()
    for number, node in enumerate(graph.nodes):
        label = graph.operations[node].label
        operations.append([label, describer.operation(node)])
        if describer.gaps and not gaps:
            what = f"operation {number}, {label}, reaches {describer.gaps[0]}"
            gaps = [what, secrets.token_hex(16)]
    torch = sys.modules.get("torch")
    dtype = str(torch.get_default_dtype()) if torch else "torch.float32"
    loader = {"timeout": repr(timeout and float(timeout)), "torch's default dtype": dtype}
    return zlib.compress(json.dumps([loader, operations, gaps], sort_keys=True).encode())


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
    pairs: Any = zip_longest(there, here, fillvalue=("nothing", {}))
    for number, ((their_label, their_parts), (label, parts)) in enumerate(pairs):
        if their_label != label:
            return f"operation {number} is {their_label} there, and {label} here"
        if their_parts != parts:
            part = difference(their_parts, parts, "there", "here")
            return f"in operation {number}, {label}, {part}"
    return difference(their_loader, our_loader, "there", "here")
