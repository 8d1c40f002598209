"""What a rank says of the stream that it takes its share from, and whether two ranks agree.

Feedline's own operations and data must have equal descriptions. The user's objects may hold a
rank, a device or a time that changes no sample, so where they differ, their first elements decide.
"""

import sys
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, TypedDict

from feedline.client.rank_check.first_elements import RANK_VARIABLES, differ
from feedline.fingerprint.digests import difference, digest
from feedline.fingerprint.portable import PortableDescriber
from feedline.graph.graph import Graph
from feedline.graph.node import Node, OneToOne
from feedline.plan.plan import Plan

_KNOWN_PACKAGES = frozenset({"feedline", "numpy", "pyarrow", *sys.stdlib_module_names})
_RANK_CALLS = ("get_rank", ".get_rank", "process_index", ".process_index")


class Operation(TypedDict):
    """One operation in a claim."""

    label: str
    is_source: bool
    order: dict[str, str]
    description: Any
    # Whether another description means other elements.
    is_exact: bool
    # Unless this is equal too, only the elements can tell.
    circumstances: str
    collections: str
    # The digests of its first elements: None until they are read, and empty if they can't be.
    first: list[str] | None


class Claim(TypedDict):
    """JSON data, which holds no string of the user's."""

    seed: int
    operations: list[Operation]


def deciding_nodes(plan: Plan) -> list[Node]:
    """The operations that decide which samples a step has, and that all ranks run alike."""
    return [
        node
        for node in Graph(plan.batch or plan.samples).nodes
        if node.is_in_state
        and not isinstance(node, OneToOne)
        and not any(source.sharded for source in node.inputs)
    ]


def claim_of(plan: Plan) -> Claim:
    operations = [_operation(node, plan) for node in deciding_nodes(plan)]
    return Claim(seed=plan.settings.seed, operations=operations)


def _operation(node: Node, plan: Plan) -> Operation:
    describer = PortableDescriber(plan.graph)
    description = describer.operation(node)
    asks_rank = describer.reads(_RANK_CALLS) or describer.reads_environment(RANK_VARIABLES)
    circumstances = sorted(describer.folders), asks_rank and plan.settings.rank, description.digest
    length = node.index_limit if node.random_access and not node.inputs else None
    return Operation(
        label=plan.graph.operations[node].label,
        is_source=not node.inputs,
        order={} if length is None else {"the length": f"{length:,}"},
        description=description,
        is_exact=not node.user_code or describer.packages <= _KNOWN_PACKAGES,
        circumstances=digest(repr(circumstances)) if node.user_code else "",
        collections=digest(repr(describer.collections)),
        first=None,
    )


def are_unrelated(ours: Claim, theirs: Claim) -> bool:
    """Whether they have neither their operations nor their data in common."""

    def labels(claim: Claim) -> list[str]:
        return [each["label"] for each in claim["operations"]]

    def data(claim: Claim) -> list[Any]:
        sources = [each for each in claim["operations"] if each["is_source"]]
        return [(each["label"], each["order"], each["collections"]) for each in sources]

    return labels(ours) != labels(theirs) and data(ours) != data(theirs)


def doubts(ours: Claim, theirs: Claim) -> list[int]:
    """The operations that only their first elements can clear, where either claim lacks those."""
    pairs = enumerate(zip(ours["operations"], theirs["operations"], strict=False))
    return [
        number
        for number, (here, there) in pairs
        if (here["circumstances"] != there["circumstances"] or here["first"] or there["first"])
        and (here["first"] is None or there["first"] is None)
    ]


def disagreement(ours: Claim, theirs: Claim, our_rank: int, their_rank: int) -> str | None:
    """The first difference that is certain."""
    if our_rank < their_rank:  # so that both ranks say the same
        return disagreement(theirs, ours, their_rank, our_rank)
    places = f"on rank {their_rank}", f"on rank {our_rank}"
    if ours["seed"] != theirs["seed"]:
        return f"rank {our_rank} has seed {ours['seed']} and rank {their_rank} has {theirs['seed']}"
    pairs: Any = zip_longest(theirs["operations"], ours["operations"])
    for there, here in pairs:
        labels = [each["label"] if each else "nothing" for each in (there, here)]
        if labels[0] != labels[1]:
            return f"the pipe has {labels[0]} {places[0]}, where it has {labels[1]} {places[1]}"
        if found := next(_differences(there, here, places), None):
            return f"in {labels[0]}, {found}"
    return None


def _differences(there: Operation, here: Operation, places: tuple[str, str]) -> Iterator[str]:
    def named(theirs: Any, ours: Any) -> str:
        text = difference(theirs, ours, *places)
        return text if text.endswith(places[1]) else f"{text} {places[0]} and {places[1]}"

    if there["order"] != here["order"]:
        yield named(there["order"], here["order"])
    is_same = there["description"] == here["description"]
    part = "" if is_same else named(there["description"], here["description"])
    if part and there["is_exact"] and here["is_exact"]:
        yield part
    if there["first"] is None or here["first"] is None:
        return
    if differ(there["first"], here["first"]):
        yield f"the elements {places[0]} are not those {places[1]}{part and f' ({part})'}"
    if not (there["first"] and here["first"]) and there["collections"] != here["collections"]:
        yield f"the lists or arrays {places[0]} are not those {places[1]}"
