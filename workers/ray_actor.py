"""A pool inside a Ray actor."""

import os
import threading

from feedline.protocol import system
from feedline.protocol.addresses import Endpoint
from feedline.workers.pool import Pool


class PoolActor:
    """It works from the moment it is made, so Ray's restart is all that it needs after a death."""

    def __init__(self, url: str, key: bytes, processes: int) -> None:
        # The key gets no name on disk, so a killed actor leaves no copy.
        descriptor = system.anonymous_file("feedline-key")
        os.fchmod(descriptor, 0o600)
        os.write(descriptor, key)
        pool = Pool(Endpoint(url, f"/proc/{os.getpid()}/fd/{descriptor}"), processes)
        threading.Thread(target=pool.run, daemon=True).start()

    def check(self) -> None:
        """Calling it raises if the actor could not be started."""
