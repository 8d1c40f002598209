"""A second loader doesn't import a large library again, and all else is current for it."""

import sys
import textwrap

import psutil
import pytest
from real_processes import running, wait_for_exit
from scripts import run_script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")]

# The library notes the process that imported it, and what that could see.
LIBRARY = """
import os, sys, types
sys.modules.update({f"large.m{n}": types.ModuleType(f"large.m{n}") for n in range(150)})
kept_open = open(__file__)
_importer = os.getpid()
_seen = os.environ.get("COLOUR"), os.getcwd(), os.sched_getaffinity(0), sys.path[-1]
def importer(_): return _importer
def seen(_): return _seen
def double(n): return 2 * n
"""
TRAINER = """
import importlib, multiprocessing, os, pathlib, signal, sys
import psutil
import feedline as fl

sys.dont_write_bytecode = os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
here = pathlib.Path(__file__).parent
sys.path.insert(0, str(here / "site-packages"))
import large

def first(function):
    with fl.Loader(fl.source([1]).map(function), workers=1) as loader:
        return next(iter(loader))

def children():
    return psutil.Process().children(recursive=True)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "site-packages").mkdir()

    def run(text, library=""):
        (tmp_path / "site-packages/large.py").write_text(LIBRARY + library)
        return run_script(tmp_path, TRAINER + textwrap.dedent(text))

    return run


def test_one_process_imports_it_for_all_loaders_that_need_it(run):
    run("""
        import socket
        socket.setdefaulttimeout(30)
        assert first(abs) == 1 and not children()
        importer, descriptors = first(large.importer), psutil.Process().num_fds()
        assert first(lambda n: (large.importer(n), os.getppid() != importer)) == (importer, True)
        assert first(lambda n: "large" in sys.modules) is False
        assert first(large.importer) == importer
        assert [child.pid for child in children()] == [importer]
        assert psutil.Process().num_fds() == descriptors
        os.environ["FEEDLINE_KEEP_IMPORTS"] = "0"
        assert first(large.importer) != first(large.importer)
    """)


def test_the_users_code_and_patches_are_current(run):
    run("""
        code = "import large\\ndef f(n): return large.importer(n), large.double(n) + {}"
        (here / "mine.py").write_text(code.format(10))
        importlib.invalidate_caches()
        import mine
        importer, value = first(mine.f)
        assert value == 12
        (here / "mine.py").write_text(code.format(200))
        assert first(importlib.reload(mine).f) == (importer, 202)
        double, large.double = large.double, lambda n: 3 * n
        assert first(mine.f) == (importer, 203)
        large.double = double
        assert first(mine.f) == (importer, 202)
    """)


def test_a_module_of_the_users_that_the_library_imports_is_current(run, tmp_path):
    (tmp_path / "plugin.py").write_text("def f(): return 1")
    library = "import plugin\ndef ask(_): return plugin.f()"
    script = """
        assert first(large.ask) == 1
        (here / "plugin.py").write_text("def f(): return 22")
        importlib.reload(large.plugin)
        assert first(large.ask) == 22 and len(children()) == 1
    """
    run(script, library)


def test_the_library_sees_the_present_surroundings(run):
    run("""
        first(large.seen)
        os.environ["COLOUR"] = "red"
        assert first(large.seen)[0] == "red"
        os.chdir(here)
        assert first(large.seen)[1] == os.getcwd()
        os.sched_setaffinity(0, cpus := {min(os.sched_getaffinity(0))})
        assert first(large.seen)[2] == cpus
        sys.path.append(str(here / "more"))
        assert first(large.seen)[3] == sys.path[-1]
        assert len(children()) == 1
    """)


def test_descriptors_and_output_are_current_and_not_held(run):
    lines = run("""
        importer = first(lambda n: print("one") or large.importer(n))
        ours, theirs = multiprocessing.Pipe()
        assert first(lambda n: theirs.send(n) or large.importer(n)) == importer
        assert ours.recv() == 1
        (reading, writing), usual = os.pipe(), os.dup(1)
        os.dup2(writing, 1)
        assert first(lambda n: print("two") or large.importer(n)) == importer
        os.dup2(usual, 1)
        os.close(writing)
        assert open(reading).read().startswith("two")
    """)
    # A worker may have begun the next epoch too.
    assert lines[0] == "one" and "two" not in "".join(lines)


def test_a_library_that_needs_the_users_code_first_is_imported_after_it(run, tmp_path):
    (tmp_path / "site-packages/needy.py").write_text(
        LIBRARY.replace("large", "needy") + "import shim"
    )
    (tmp_path / "mine.py").write_text(
        "import sys\nsys.modules['shim'] = sys\nimport needy\ndef f(n): return needy.double(n)"
    )
    run("import mine; assert first(mine.f) == 2 and not children()")


def test_a_killed_template_and_a_killed_job_are_replaced(run):
    run("""
        import logging
        logging.disable()
        os.kill(killed := first(large.importer), signal.SIGKILL)
        with fl.Loader(fl.source(range(40)).map(large.importer), workers=1, prefetch=2) as loader:
            importer = next(batches := iter(loader))
            (job,) = [child for child in psutil.Process().children() if child.children()]
            job.kill()
            assert [*batches, *loader] == [importer] * 79 and importer != killed
        assert [child.pid for child in children()] == [importer]
    """)


def test_a_fork_of_the_trainer_has_its_own(run):
    run("""
        importer = first(large.importer)
        if not (child := os.fork()):
            sys.exit(first(large.importer) == importer)
        assert os.waitpid(child, 0)[1] == 0 and first(large.importer) == importer
    """)


@pytest.mark.parametrize("is_killed", [False, True])
def test_nothing_outlives_the_trainer(is_killed, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/large.py").write_text(LIBRARY)
    text = "loader = fl.Loader(fl.source([1]).map(large.importer), workers=1)\n"
    text += "print(*loader, flush=True); sys.stdin.read()"
    (script := tmp_path / "train.py").write_text(TRAINER + text)
    with running(sys.executable, script) as trainer:
        template = psutil.Process(int(trainer.stdout.readline()))
        family = psutil.Process(trainer.pid).children(recursive=True)
        assert template in family and len(family) == 4
        if is_killed:
            trainer.kill()
        assert trainer.communicate(timeout=60) == ("", "")
    wait_for_exit(family)
