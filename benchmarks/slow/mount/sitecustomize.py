"""Imitates a slow mount in every interpreter that starts with this folder on its PYTHONPATH."""

import os
import sys
import time

_FOLDER, _SECONDS = os.environ["SLOW_MOUNT_FOLDER"], float(os.environ["SLOW_MOUNT_SECONDS"])


def _delay_open(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open" and _SECONDS and str(arguments[0]).startswith(_FOLDER):
        time.sleep(_SECONDS)


sys.addaudithook(_delay_open)
