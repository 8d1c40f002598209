"""Finding out which rank this process is."""

import os
import sys
from typing import Any

from feedline.errors import ArgumentError


def running_distributed() -> Any:
    """torch.distributed if it has a process group, or else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def find_ranks(rank: int | None, world_size: int | None, group: Any = None) -> tuple[int, int]:
    """The arguments, or else torch.distributed's values, the environment's, or 0 of 1."""
    if rank is None and world_size == 1:
        return 0, 1
    if distributed := running_distributed():
        rank = distributed.get_rank(group) if rank is None else rank
        world_size = world_size or distributed.get_world_size(group)
        if rank < 0:
            raise ArgumentError(
                "Loader: this process is not in the group. Pass the one that it is in."
            )
    elif group is not None:
        raise ArgumentError("Loader: group needs torch.distributed.init_process_group() first.")
    rank = _from_environment("RANK") if rank is None else rank
    world_size = world_size or _from_environment("WORLD_SIZE") or 1
    if rank is None and world_size > 1:
        raise ArgumentError(
            f"Loader: the world size is {world_size}, but this process's rank is unknown, so all "
            "would get the same samples. Pass rank=, or set RANK."
        )
    if (rank or 0) >= world_size:
        raise ArgumentError(
            f"Loader: rank {rank} needs a world size above it, not {world_size}. Pass world_size=, "
            "or check RANK and WORLD_SIZE."
        )
    return rank or 0, world_size


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"Loader: {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else None
