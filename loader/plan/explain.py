"""A plan in words."""

from feedline.graph.graph import Graph
from feedline.graph.node import Node
from feedline.plan.plan import Plan


def explain(plan: Plan) -> str:
    """A line for each stage, and then for each place where a rule of the optimizer applies."""
    lines = [
        f"  {name}: {', '.join(node.label for node in nodes)}"
        for name, places in plan.shortcuts.applied.items()
        for nodes in places
    ]
    if not plan.settings.optimizes:
        return f"{_stages(plan)}\nOptimizations are off, since FEEDLINE_OPTIMIZE=0."
    return "\n".join([_stages(plan), *(["Optimizations:", *lines] if lines else [])])


def _stages(plan: Plan) -> str:
    """Where each stage runs, what it reads, and its operations."""
    stages = _Lines(plan)
    split = f"{plan.batch.label} (the split)" if plan.batch else "(dealt to the ranks in turn)"
    counting = [node.label for node in reversed(plan.rank_counting + plan.counting)]
    after = [node.label for node in plan.step_maps]
    if plan.stream is None:
        labels = [node.label for node in Graph(plan.samples).nodes]
        stages.add("workers, by range of steps", [], [*labels, split, *counting, *after])
        return stages.text()
    shared = stages.of(plan.stream)
    maps = [node.label for node in plan.share_maps] + after
    if plan.only_collates:
        stages.add(stages.in_order, [shared], [split, *counting, *maps])
    else:
        steps = stages.add(stages.in_order, [shared], [split, *counting])
        stages.add("workers, on this rank's share", [steps], maps)
    return stages.text()


class _Lines:
    """Collects the numbered lines of `explain`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.in_order = f"{'sequencer' if plan.needs_sequencer(False) else 'client'}, in order"
        self._lines: list[tuple[str, str]] = []

    def add(self, where: str, inputs: list[int], labels: list[str]) -> int:
        reads = [" and ".join(f"stage {number}" for number in inputs)] if inputs else []
        self._lines.append((where, " > ".join(reads + labels)))
        return len(self._lines)

    def of(self, node: Node) -> int:
        """Add the stages that make this node's elements, and return the number of the last."""
        if node.runs_in_order:
            inputs = [self.of(source) for source in node.inputs]
            return self.add(self.in_order, inputs, [node.label])
        stage = self._plan.stages[node]
        labels = [operation.label for operation in stage.operations]
        if stage.input is None:
            return self.add("one worker, as a long task", [], labels)
        if stage.is_given_elements:
            where = self.in_order if stage.is_light else "workers, on elements"
            return self.add(where, [self.of(stage.input)], labels)
        if summary := next((each.summary for each in stage.operations[:1]), ""):
            return self.add("workers, by block", [], [summary, *labels[1:]])
        read = [source.label for source in Graph(stage.input).nodes]
        return self.add("workers, by index range", [], read + labels)

    def text(self) -> str:
        width = max(len(where) for where, _ in self._lines)
        numbered = enumerate(self._lines, 1)
        return "\n".join(f"{n}. {where:{width}}  {what}" for n, (where, what) in numbered)
