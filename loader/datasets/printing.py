"""What a source of files prints. It reads nothing, and shows no secret of a URL."""

from collections.abc import Sequence
from functools import partial

from feedline.graph.graph import Graph
from feedline.ops.sources import Source
from feedline.pipes.description import extent
from feedline.pipes.pipe import Pipe
from feedline.protocol.errors import scrubbed
from feedline.terminal import plain

_COLUMNS_SHOWN = 8


class PrintsFiles(Pipe):
    """Prints as `<CSV /data/a.csv and 2 more files: a stream of unknown length; columns x, y>`."""

    # Where making the source has found them.
    _column_names: Sequence[str] = ()

    def __repr__(self) -> str:
        try:
            node = self._node
            listing = Graph(node).nodes[0]
            named = _files(listing) if isinstance(listing, Source) else ""
            size = extent(node, partial(self._size, counts_stored_rows=True))
        except Exception:  # a debugger may print a source that is only half built
            return object.__repr__(self)
        text = f"{type(self).__name__}{named}: {size}{_columns(self._column_names)}"
        return f"<{plain(scrubbed(text))}>"


def _files(source: Source) -> str:
    paths = source.files.paths if source.files else ()
    # An origin has the whole path, where a list of images has only its end.
    first = source.origin_at(0, 0)[0] if source.index_limit else None
    if not (first := first or (paths[0] if len(paths) else None)):
        return ""
    others = len(paths) - 1
    more = f" and {others:,} more file{'s' * (others > 1)}" if others > 0 else ""
    return f" {first}{more}"


def _columns(names: Sequence[str]) -> str:
    more = f" and {len(names) - _COLUMNS_SHOWN:,} more" if len(names) > _COLUMNS_SHOWN else ""
    return f"; columns {', '.join(map(str, names[:_COLUMNS_SHOWN]))}{more}" if names else ""
