"""A trainer's running totals, by which pools size themselves."""

from typing import NamedTuple

# A trainer that waits for less of its time than this has workers enough.
_WAITING = 0.05


class Totals(NamedTuple):
    """Of `elapsed` seconds a trainer `waited` so many for `batches`, on which workers `worked`."""

    elapsed: float = 0.0
    waited: float = 0.0
    batches: int = 0
    worked: float = 0.0
    bytes: int = 0
    results: int = 0

    def since(self, earlier: "Totals") -> "Totals":
        return Totals._make(now - then for now, then in zip(self, earlier, strict=True))

    @property
    def waits(self) -> bool:
        return self.waited > _WAITING * self.elapsed

    @property
    def cost(self) -> float:
        """A worker's seconds for a batch. Unlike a rate, it doesn't depend on the trainer."""
        return self.worked / self.batches

    @property
    def result_bytes(self) -> float:
        """At least a batch's. With concurrent calls a result has many batches, however large."""
        return self.bytes / min(max(self.results, 1), self.batches)
