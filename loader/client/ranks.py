"""Finding out which rank this process is."""

import os
from collections.abc import Callable
from typing import Any

from feedline.errors import ArgumentError, FeedlineError
from feedline.launchers import launchers_tasks, running_distributed, running_jax
from feedline.plan.plan import Plan


def find_ranks(rank: int | None, world_size: int | None, group: Any = None) -> tuple[int, int]:
    """The arguments, or else torch.distributed's values, JAX's, the environment's, or 0 of 1."""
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
    elif (rank is None or world_size is None) and (jax := running_jax()):
        rank = jax.process_index() if rank is None else rank
        world_size = world_size or jax.process_count()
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


def have_changed(plan: Plan, rank: int | None, world_size: int | None, group: Any) -> bool:
    """Whether the plan is for other ranks than are found now.

    Its ranks outlast the process group or the variables from which they came.
    """
    before = plan.settings.rank, plan.settings.world_size
    if not running_distributed() and (group is not None or (before[1] > 1 and not running_jax())):
        return False
    return find_ranks(rank, world_size, group) != before


def require_known(rank: int | None, world_size: int | None) -> None:
    """Refuse to guess whether a launcher's tasks are ranks or independent runs."""
    if rank is not None or world_size is not None or running_distributed() or running_jax():
        return
    if _from_environment("RANK") is not None or _from_environment("WORLD_SIZE") is not None:
        return
    if (tasks := launchers_tasks()) and (count := int(os.environ[tasks.total])) > 1:
        raise ArgumentError(
            f"Loader: this process is one of {count} tasks of {tasks.launcher}, and there is no "
            "process group, so all of them would get the same batches. If they train one model, "
            f'start the process group first, or pass rank=int(os.environ["{tasks.number}"]) and '
            f"world_size={count}. If each runs by itself, pass world_size=1."
        )


class Answers:
    """What a loader has told its user, which must still hold if its ranks turn out to be others."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Plan, Callable[[Plan], Any]]] = {}

    def note(self, call: str, plan: Plan, question: Callable[[Plan], Any]) -> None:
        """`question` gives the call's answer for any plan. It mustn't keep the loader alive."""
        self._latest[call] = plan, question

    def verify(self, plan: Plan) -> None:
        now = plan.settings
        for call, (earlier, question) in list(self._latest.items()):
            then = earlier.settings
            if (then.rank, then.world_size) == (now.rank, now.world_size):
                continue
            try:
                still_holds = question(earlier) == question(plan)
            except FeedlineError:
                still_holds = False
            if not still_holds:
                raise ArgumentError(
                    f"Loader: {call} was called before the ranks were known, and answered for rank "
                    f"{then.rank} of {then.world_size}. This is rank {now.rank} of "
                    f"{now.world_size}. Call it after init_process_group, or pass rank= and "
                    "world_size= to the loader."
                )
            del self._latest[call]


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"Loader: {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else None
