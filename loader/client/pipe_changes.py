"""What becomes of a loader's job when the trainer changes the pipe's data or settings."""

from feedline.errors import FeedlineError
from feedline.graph.graph import Graph
from feedline.ops.sources import Source
from feedline.service.launch import Placement
from feedline.workers.changes import Watch


class PipeChanges:
    """Compares the pipe, before each epoch, with what it was when its job started."""

    def __init__(self, graph: Graph, placement: Placement) -> None:
        self._is_shared, self._runs_here = placement.is_shared, placement.workers == 0
        nodes = [node for node in graph.nodes if not node.runs_in_trainer]
        local = [each for node in graph.nodes if node.runs_in_trainer for each in node.user_code]
        code = [each for node in nodes for each in node.user_code]
        # Without workers only caches can go stale, and what was found in the user's code.
        has_copies = not self._runs_here or not all(node.is_in_state for node in nodes)
        roots = [*code, *nodes] if has_copies else code
        self._watch = Watch(roots, local) if roots else None

    def need_new_job(self) -> bool:
        """Raises if one is needed and can't be had."""
        counts_own_state = not (self._is_shared or self._runs_here)
        name = self._watch and self._watch.first_change(counts_own_state)
        if name and self._is_shared:
            raise FeedlineError(
                f"{name} has changed since this loader started, but the workers of a shared job "
                "serve other loaders too, and keep the old value. Derive it from "
                "feedline.context().epoch in the pipe's code, or leave out share."
            )
        return bool(name)


def require_same_lengths(graph: Graph) -> None:
    """Positions, states and `len(loader)` all rest on the lengths that the sources had."""
    for node in graph.nodes:
        if isinstance(node, Source) and node.user_code:
            then, now = node.index_limit, len(node.user_code[0])
            if then != now:
                raise FeedlineError(
                    f"{node.label} had {then:,} samples when the pipe was built, and has {now:,} "
                    "now. Build the pipe and its loader again, and call set_epoch."
                )
