"""Lightning chooses an epoch through `loader.sampler.set_epoch`, never `loader.set_epoch`."""

import weakref
from typing import Any

from feedline.client.control import control_of


class LightningSampler:
    """What frameworks ask of a loader's `sampler` and `batch_sampler`. It gives no indices."""

    def __init__(self, loader: Any) -> None:
        # Weak, so that a loader which is dropped stops its workers at once.
        self._loader = weakref.proxy(loader)
        # Lightning names a fit's first epoch when the loader is in it already.
        self.ignores_next_epoch = False

    @property
    def batch_size(self) -> int:
        return int(control_of(self._loader).batch_size)

    def set_epoch(self, epoch: int) -> None:
        is_ignored, self.ignores_next_epoch = self.ignores_next_epoch, False
        if not is_ignored:
            self._loader.set_epoch(epoch)
