"""A user's reads that wait. Workers import this module, so it imports no peer's library."""

import asyncio
import time

import numpy as np
from numpy.typing import NDArray

DELAY_SECONDS, BATCH_SIZE = 0.03, 32
# Reads at once, in all of a loader's processes together.
IN_FLIGHT = 128


def read(index: int) -> tuple[NDArray[np.float32], int]:
    time.sleep(DELAY_SECONDS)
    return np.full(16, index / 1e4, np.float32), index


async def read_async(index: int) -> tuple[NDArray[np.float32], int]:
    await asyncio.sleep(DELAY_SECONDS)
    return np.full(16, index / 1e4, np.float32), index
