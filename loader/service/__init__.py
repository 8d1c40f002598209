"""Starting or finding a coordinator and workers, and the connection to them."""

from collections.abc import Sequence

from feedline.protocol.addresses import Endpoint
from feedline.protocol.errors import ServiceError
from feedline.protocol.messages import Frame, PoolPart
from feedline.protocol.totals import Totals
from feedline.workers.sizing import Limit


class Service:
    """The coordinator and workers that a session uses. By default, others look after them."""

    # What the coordinator passes to its pools.
    bundle: Sequence[Frame] = ()
    # What this client adds to the pool, where each does.
    pool_part: PoolPart | None = None

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def after_silence(self, seconds: float, is_connected: bool) -> None:
        """Called when no answer has come for `seconds`, to restart any process that has died.

        Raises ServiceError if waiting is of no use.
        """

    def after_answer(self) -> None:
        """Called for each part that arrives."""

    def follow(self, totals: Totals) -> Limit | None:
        """Called about once a second while batches come, to resize the loader's own workers.

        Returns what keeps them from being more, or None while nothing does.
        """
        return Limit.UNKNOWN

    def scale(self, workers: int) -> None:
        raise ServiceError("A running service is resized with `feedline scale N`.")

    def close(self) -> None:
        """End the processes that this one has started."""
