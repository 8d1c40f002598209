"""Generated data that lasts from run to run."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.isolation import in_bare_process

CACHE = Path.home() / ".cache" / "feedline-benchmarks"


def write_once(folder: Path, write: Any, *arguments: Any) -> Path:
    """Calls `write(a_folder, *arguments)` in a new process, unless an earlier run finished that."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            in_bare_process(write, unfinished, *arguments)
            unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return folder
