"""Running a user's script as a main program."""

import sys
import textwrap

from real_processes import running


def run_script(folder, text, *arguments):
    """The lines that it prints. It must succeed, with nothing on stderr."""
    (script := folder / "train.py").write_text(textwrap.dedent(text))
    # Python 3.12 warns of each fork of a process that has threads, such as ZeroMQ's.
    ignore = "-Wignore:This process:DeprecationWarning"
    with running(sys.executable, ignore, script, *arguments) as process:
        output, errors = process.communicate(timeout=120)
    assert not (process.returncode or errors), errors
    return output.splitlines()
