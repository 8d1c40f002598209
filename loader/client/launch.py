"""Choosing and starting what will do a loader's work."""

import os
import secrets

from feedline.client.lane import Executor
from feedline.client.local import LocalExecutor
from feedline.client.services import EmbeddedService, RunningService, Service
from feedline.client.session import Session
from feedline.errors import ArgumentError
from feedline.plan.job import PipeJob
from feedline.plan.plan import Plan
from feedline.protocol import system
from feedline.workers import bundle

# Beyond this a default costs more memory than most pipes win in speed.
_MOST_DEFAULT_WORKERS = 32


def launch(plan: Plan, workers: int | None, endpoint: str | None, prefetch: int | None) -> Executor:
    if workers == 0:
        return LocalExecutor(plan)
    name, (frames, codec) = secrets.token_hex(6), _pack(plan)
    service: Service
    if endpoint:
        service = RunningService(endpoint, frames)
    else:
        service = EmbeddedService(name, frames, workers or default_workers())
    try:
        return Session(name, plan, codec, service, prefetch or 0)
    except BaseException:
        service.close()
        raise


def default_workers() -> int:
    """This rank's share of the CPUs; of many, one is left to the training loop."""
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cpus = system.usable_cpus() // max(int(local_ranks) if local_ranks.isdecimal() else 1, 1)
    return min(max(cpus - (cpus > 4), 1), _MOST_DEFAULT_WORKERS)


def _pack(plan: Plan) -> bundle.Bundle:
    try:
        return bundle.pack(PipeJob(plan))
    except Exception as error:
        # Inputs come first, so the first node that fails is the one to blame.
        culprit = next((node.label for node in plan.graph.nodes if not _packs(node)), "The pipe")
        raise ArgumentError(
            f"{culprit} can't be sent to the workers: {error}. Create that object on first use "
            "instead of storing it, or run the pipe with workers=0."
        ) from error


def _packs(value: object) -> bool:
    try:
        bundle.pack(value)
    except Exception:
        return False
    return True
