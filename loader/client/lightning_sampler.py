"""Lightning chooses an epoch through `loader.sampler.set_epoch`, never `loader.set_epoch`."""

import warnings
import weakref
from typing import Any

from feedline.errors import FeedlineWarning


class LightningSampler:
    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)
        # Whether `feedline.lightning.Resume` saves the loader's state.
        self._is_looked_after = False

    def set_epoch(self, epoch: int) -> None:
        loader: Any = self._loader()
        # A loader with no length has been read already, so only a loaded state can steer it.
        if has_length(loader):
            loader.set_epoch(epoch)
        elif loader._current and not self._is_looked_after:
            warnings.warn(
                "Lightning reads a loader that has no length one batch ahead, so a resumed run "
                "would get other batches. Add feedline.lightning.Resume(loader) to its callbacks.",
                FeedlineWarning,
                stacklevel=2,
            )


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True
