"""Reading a pipe's first samples, and the object that shows them."""

import io
import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rich.console import Console, RenderableType

from feedline import arguments, terminal
from feedline.client.loader import Loader
from feedline.errors import ArgumentError
from feedline.graph.graph import Graph
from feedline.ops.maps import Collate
from feedline.pipes.pipe import Pipe
from feedline.preview import drawing
from feedline.preview.captions import described
from feedline.preview.media_fields import Sample, fields_of, rows_of

MOST_SAMPLES = 1024
_TEXT_WIDTH = 120


class Preview:
    """Some samples. A notebook shows their picture, or their table if there is nothing to draw.

    `picture` is a Pillow image, or None. `doubts` says what of the samples it can't show.
    """

    def __init__(self, samples: list[Sample], graph: Graph) -> None:
        self.count = len(samples)
        self.noun, self.picture, self.doubts = drawing.draw(samples, graph)
        # Only text is kept: a notebook holds on to each cell's result.
        shown = samples if self.picture is None else []
        names = list(dict.fromkeys(name for sample in shown for name in sample))
        self._rows = [{n: described(each[n]) if n in each else "" for n in names} for each in shown]

    def table(self) -> RenderableType:
        return terminal.table(self._rows, "No samples.", overflow="fold")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture in the format of the path's extension, or the table to a .txt file."""
        if self.picture is not None:
            self.picture.save(path)
        elif Path(path).suffix.lower() == ".txt":
            Path(path).write_text(f"{self!r}\n", encoding="utf-8")
        else:
            raise ArgumentError(
                "preview: these samples have no images, clips or sounds to draw. "
                "Save their table to a file whose name ends in .txt."
            )

    def __repr__(self) -> str:
        if self.picture is not None:
            return f"<Preview of {self.count} {self.noun}>"
        text = io.StringIO()
        # In a notebook, a console would otherwise display the table itself, as HTML.
        console = Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
        console.print(self.table())
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_png_(self) -> bytes | None:
        if self.picture is None:
            return None
        self.picture.save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def of_pipe(pipe: Pipe, count: int, seed: int) -> Preview:
    count = arguments.integer("preview: count", count, 1)
    arguments.at_most("preview: count", count, MOST_SAMPLES, "For later ones, use .skip(n).")
    seed = arguments.integer("preview: seed", seed, None)
    with Loader(pipe, workers=0, seed=seed, rank=0, world_size=1) as loader:
        return of_loader(loader, count)


def of_loader(loader: Loader, count: int) -> Preview:
    """It also prints what the preview doesn't show."""
    preview = Preview(list(islice(_samples(loader), count)), loader._plan.graph)
    if bad := loader.errors:
        print(f"Bad samples were skipped or replaced: {len(bad)}.", file=sys.stderr, flush=True)
    for doubt in preview.doubts:
        print(doubt, file=sys.stderr, flush=True)
    return preview


def _samples(loader: Loader) -> Iterator[Sample]:
    graph = loader._plan.graph
    collates = [node for node in graph.nodes if isinstance(node, Collate)]
    is_by_user = not collates or any(node.user_code for node in collates)
    for element in loader:
        assert loader.info
        if graph.output.batched and isinstance(element, list):
            yield from map(fields_of, element)
        elif collates or graph.output.batched:
            yield from rows_of(element, len(loader.info.index), is_by_user) or [fields_of(element)]
        else:
            yield fields_of(element)
