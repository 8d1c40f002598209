"""Reads that wait are made side by side, and ahead of their turn. Others get no threads."""

import contextlib
import functools
import io
import random
import shutil
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import remote_stores
from every_format import source_at, with_every_format
from PIL import Image
from remote_stores import serving_folder
from support import frozen

import feedline as fl
from feedline import datasets, vision
from feedline.graph.contexts import Runtime, Settings, TaskContext, TooLarge, plain_epoch
from feedline.graph.graph import Graph
from feedline.plan.job import PipeJob
from feedline.plan.plan import Plan
from feedline.plan.tasks import TaskSpec
from feedline.protocol.messages import Task
from feedline.storage import overlap, threads
from feedline.workers.job import TaskResources

COUNT = 96
# By folder, what is called before a file in it is opened. An audit hook can't be removed.
_before_open = {}


def _audit(event, arguments):
    if _before_open and event == "open" and isinstance(path := arguments[0], str):
        for folder, before in list(_before_open.items()):
            if path.startswith(folder):
                before(path)


# Not a module's fixture, which is set up again when a process returns from another module's tests.
@functools.cache
def _add_hook():
    sys.addaudithook(_audit)


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    _add_hook()
    overlap._pace_of.cache_clear()
    monkeypatch.setattr(overlap, "_WAITS_BETWEEN_PROBES", 10**6)
    yield
    overlap._pace_of.cache_clear()


@contextlib.contextmanager
def mount(folder, before=lambda path: time.sleep(0.003)):
    """Gives the path and the thread of each opening."""
    opened = []

    def noted(path):
        opened.append((path, threading.current_thread()))
        before(path)

    _before_open[str(folder)] = noted
    try:
        yield opened
    finally:
        _before_open.clear()


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "a").mkdir()
    paths = [tmp_path / "a" / f"{n:03}.png" for n in range(COUNT)]
    for number, path in enumerate(paths):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(file := io.BytesIO(), "PNG")
        path.write_bytes(file.getvalue())
    return list(map(str, paths))


def decoded(pipe, column=None):
    return pipe.map(vision.Decode(), column)


PIPES = {
    "folder": lambda root, _: decoded(datasets.ImageFolder(root).shuffle()),
    "sliced": lambda root, _: decoded(datasets.ImageFolder(root)).skip(3).take(80).repeat(2),
    "concat": lambda root, _: decoded((one := datasets.ImageFolder(root)).take(9).concat(one)),
    "mix": lambda root, paths: decoded(
        fl.mix({"a": datasets.ImageFolder(root), "b": datasets.ImageList(paths)}, {"a": 1, "b": 2})
    ),
    "zip": lambda root, _: decoded(datasets.ImageFolder(root)).zip(fl.source(range(COUNT))),
    "Files": lambda _, paths: decoded(datasets.Files(paths).sharding_filter(), 1),
    "read_files": lambda _, paths: decoded(fl.source(paths).map(str).shuffle().read_files(), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPES)
def test_all_of_a_batchs_reads_are_under_way_at_once(tmp_path, paths, name):
    pipe = PIPES[name](tmp_path, paths).take(64).batch(64)
    expected = frozen(list(pipe))
    with mount(tmp_path):
        assert frozen(list(pipe)) == expected
    together = threading.Barrier(64, timeout=20)
    with mount(tmp_path, lambda _: together.wait()) as opened:
        assert frozen(list(pipe)) == expected
    assert len(opened) == 64


@pytest.mark.parametrize("name", ["folder", "Files", "read_files"])
def test_fast_files_get_no_thread(tmp_path, paths, monkeypatch, name):
    monkeypatch.setattr(overlap, "_LEAST_WAIT", 5)  # for a loaded machine
    monkeypatch.setattr(threads, "started", None)
    with mount(tmp_path, id) as opened:
        assert len(list(PIPES[name](tmp_path, paths).batch(48))) == 2
    assert len(opened) == COUNT


def test_one_wait_is_chance_and_files_may_become_fast_again(monkeypatch):
    monkeypatch.setattr(overlap, "_WAITS_BETWEEN_PROBES", 100)
    pace = overlap.Pace()
    for waited in [0.005, *[0] * 20] * 3:
        pace.note(waited, 0)
        assert not pace.is_slow
    for waited in (0.03, 0, 0, 0.03):
        pace.note(waited, 0)
    assert pace.is_slow
    assert [pace.wants_timing(now) for now in (2.9, 3.1)] == [False, True]
    pace.note(0.03, 3.1)
    assert not pace.wants_timing(6)
    pace.note(0, 7)
    assert not pace.is_slow


def test_neither_work_nor_a_busy_cpu_is_waiting():
    then = overlap._Clocks(0, 0, 0, 0)
    assert overlap._Clocks(3, 1, 1, 0).waited_since(then) == 2
    assert overlap._Clocks(3, 3, 1, 0).waited_since(then) == 0
    assert overlap._Clocks(3, 1, 0, 1).waited_since(then) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RecordIO", "ImageRecord", "Tokens", "MDS", "TextLines"])
def test_records_on_a_slow_mount_are_read_in_threads(tmp_path, name):
    pipe = source_at(with_every_format(tmp_path), name).select([1, 0] * 16).batch(8)
    expected = frozen(list(pipe))
    with mount(tmp_path) as opened:
        assert [frozen(list(pipe)) for _ in range(4)] == [expected] * 4
    assert {thread for _, thread in opened} - {threading.current_thread()}


@pytest.mark.parametrize("base", [datasets.Files, datasets.ImageList])
def test_a_subclasss_own_reads_are_not_made_ahead(paths, monkeypatch, base):
    class Own(base):
        def __getitem__(self, index):
            with open(paths[index], "rb") as file:
                return random.random(), file.read()

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    monkeypatch.setattr(overlap, "is_slow", lambda _: True)
    pipe = decoded(fl.source(Own(paths)), 1).batch(48)
    with mount(paths[0].rpartition("/")[0], id) as opened:
        assert len(list(pipe)) == 2
    assert opened == [(path, threading.current_thread()) for path in paths]


def test_paths_are_made_once_and_with_the_same_draws(tmp_path, paths):
    def pipe_to(last):
        return last(fl.source(range(64)).map(lambda _: random.choice(paths))).batch(64)

    def opened(path):
        with open(path, "rb") as file:
            return path, file.read()

    expected = frozen(list(pipe_to(lambda pipe: decoded(pipe.map(opened), 1))))
    with mount(tmp_path):
        for _ in range(2):
            assert frozen(list(pipe_to(lambda pipe: decoded(pipe.read_files(), 1)))) == expected


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [datasets.Files, lambda paths: fl.source(paths).read_files()])
def test_a_missing_file_is_a_named_bad_sample(tmp_path, paths, make, workers):
    paths[70] = str(tmp_path / "gone.png")
    pipe = decoded(make(paths), 1).batch(48)
    with mount(tmp_path), fl.Loader(pipe, workers=workers, on_error="skip") as loader:
        names = [path for batch in loader for path, _ in batch]
        (error,) = loader.errors
    assert names == paths[:70] + paths[71:]
    assert error.index == 70
    assert "gone.png" in error.message


def test_files_takes_patterns_and_feeds_decode(tmp_path, paths):
    found = list(datasets.Files([tmp_path / "a/00{1,2}.png", paths[0]]).decode())
    reds = [(path, round(255 * image[0, 0, 0])) for path, image in found]
    assert reds == [(paths[n], n) for n in (1, 2, 0)]
    assert len(datasets.Files(tmp_path / "*/*.png")) == COUNT
    with pytest.raises(fl.DataError, match="is a folder"):
        datasets.Files(tmp_path)
    with pytest.raises(fl.ArgumentError, match="at least one"):
        datasets.Files([])


def test_read_files_fills_a_column_of_a_stream(tmp_path):
    (path := tmp_path / "one").write_bytes(b"1")
    rows = fl.source(lambda: iter([{"path": path}] * 2))
    assert list(rows.read_files("path")) == [{"path": b"1"}] * 2
    assert list(rows.read_files("path", "data")) == [{"path": path, "data": b"1"}] * 2
    with pytest.raises(fl.SampleError, match="input_col"):
        list(rows.read_files())
    with pytest.raises(fl.ArgumentError, match="one input_col"):
        rows.read_files(["a", "b"])


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make", [datasets.Files, lambda urls, **given: fl.source(urls).read_files(**given)]
)
def test_urls_are_retried_and_cached_and_show_no_secret(tmp_path, monkeypatch, make, workers):
    answer = remote_stores._Handler.do_HEAD

    def checked(handler):
        is_known = handler.headers["Authorization"] == "Bearer made-up-token"
        return answer(handler) if is_known else handler.send_error(401)

    monkeypatch.setattr(remote_stores._Handler, "do_HEAD", checked)
    options = {"headers": {"Authorization": "Bearer made-up-token"}}
    with serving_folder(tmp_path / "web") as web:
        urls = [web.write(f"{n}.bin", bytes([n])) + "?signature=made-up-sign" for n in range(4)]
        # No HEAD fails, since fsspec would then ask with a GET, at any time in the next epoch.
        web.before = lambda _, path: 503 if [p for _, p in web.requests].count(path) == 1 else None
        pipe = make(urls, storage_options=options).batch(4)
        with fl.Loader(pipe, workers=workers, cache_dir=tmp_path / "cache") as loader:
            (batch,) = loader
            downloads = Counter(method for method, _ in web.requests)["GET"]
            assert list(loader) == [batch]
            shown = repr([batch, loader.state_dict(), loader.stats(), pipe.explain()])
        assert Counter(method for method, _ in web.requests)["GET"] == downloads
        assert [data for _, data in batch] == [bytes([n]) for n in range(4)]
        with pytest.raises(fl.SampleError, match=r"no\.bin") as caught:
            list(make([urls[0].replace("0.bin", "no.bin")], storage_options=options))
    shown += "".join(traceback.format_exception(caught.value)[-1:])
    assert "made-up" not in shown


def answers(pipe, tasks, is_told=True):
    """Does the tasks as a worker that holds two. Each is an epoch and one step."""
    graph = Graph(pipe._node)
    job, plan = PipeJob(graph, None, Runtime(graph)), Plan.of(graph, Settings())
    specs = [TaskSpec(epoch, 0, 0, 0, plan.encoded_settings).to_bytes() for epoch, _ in tasks]
    queue = [
        Task(epoch, plan.last_stage, step, step + 1, 0, spec, "", 0, ())
        for (epoch, step), spec in zip(tasks, specs, strict=True)
    ]
    for task, later in zip(queue, [*queue[1:], None], strict=True):
        resources = TaskResources(next_task=lambda later=later: later if is_told else None)
        (step,) = job.execute(task, None, resources).outputs
        yield frozen(step.value), resources.reads_ahead


@pytest.fixture
def begun(monkeypatch):
    """Every place is slow, and this list has an entry for each group that was begun."""
    groups = []

    def started(read):
        groups.append(read)
        (future := Future()).set_result(read())
        return future

    monkeypatch.setattr(overlap, "is_slow", lambda _: True)
    monkeypatch.setattr(overlap, "_LEAST_WAIT", 5)
    monkeypatch.setattr(threads, "started", started)
    return groups


@pytest.mark.parametrize("name", ["folder", "Files", "mix"])
@pytest.mark.parametrize("second", [(0, 2), (1, 0)])
def test_the_next_tasks_files_are_read_once_and_early(tmp_path, paths, begun, name, second):
    pipe, tasks = PIPES[name](tmp_path, paths).batch(32), [(0, 0), second]
    expected = list(answers(pipe, tasks, is_told=False))
    with mount(tmp_path, id) as opened:
        found = [(answer, len(opened)) for answer in answers(pipe, tasks)]
    assert found == [(answer, 64) for answer in expected]
    assert all(reads_ahead for _, reads_ahead in expected)


def test_only_the_start_of_a_large_next_batch_is_read(tmp_path, paths, begun):
    pipe = decoded(fl.source(paths * 4).read_files(), 1).batch(160)
    with mount(tmp_path, id) as opened:
        assert [len(opened) for _ in answers(pipe, [(0, 0), (0, 1)])] == [160 + 64, 320]


def test_the_users_code_does_not_run_for_the_next_task(paths, begun):
    called = []
    pipe = fl.source(range(64)).map(lambda n: called.append(n) or paths[n]).read_files()
    made = answers(decoded(pipe, 1).batch(32), [(0, 0), (0, 1)])
    assert [max(called) for _ in made] == [31, 63]


def test_fast_files_ask_for_no_second_task(tmp_path, paths, monkeypatch):
    monkeypatch.setattr(overlap, "_LEAST_WAIT", 5)
    made = answers(PIPES["folder"](tmp_path, paths).batch(32), [(0, 0), (0, 1)])
    assert [reads_ahead for _, reads_ahead in made] == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize("make", [datasets.Files, lambda urls: fl.source(urls).read_files()])
def test_a_worker_with_long_tasks_fetches_for_its_next_one(tmp_path, paths, make):
    with serving_folder(tmp_path / "web") as web:
        urls = [web.write(f"{n}.png", Path(path).read_bytes()) for n, path in enumerate(paths)]
        urls[70] = urls[70].replace("70.png", "gone.png")
        asked = tmp_path / "asked"
        asked.mkdir()
        web.before = lambda _, path: (asked / path.rpartition("/")[2]).touch()

        def waiting(sample):
            """The third batch can't end before the fourth is asked for."""
            time.sleep(0.003)
            deadline = time.monotonic() + 20
            while sample[0].endswith("/71.png") and not (asked / "72.png").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return sample

        pipe = decoded(make(urls), 1).map(waiting).batch(24)
        with fl.Loader(pipe, workers=1, on_error="skip", max_errors=9) as loader:
            names = [url for batch in loader for url, _ in batch]
            assert [error.index for error in loader.errors] == [70]
    assert names == urls[:70] + urls[71:]


@pytest.mark.parametrize("make", [datasets.Files, lambda paths: fl.source(paths).read_files()])
def test_a_task_stops_reading_files_that_turn_out_large(tmp_path, monkeypatch, make):
    monkeypatch.setattr(overlap, "_LEAST_WAIT", 5)
    (path := tmp_path / "large").write_bytes(bytes(1000))
    node = make([str(shutil.copy(path, tmp_path / str(n))) for n in range(100)])
    node = (node if isinstance(node, fl.Pipe) else fl.source(node))._node
    epoch = plain_epoch(node)
    context = TaskContext(epoch, Runtime(epoch.graph), TaskResources())
    context.byte_limit = 50_500
    with mount(tmp_path, id) as opened, pytest.raises(TooLarge):
        node.read(context, np.arange(100), 0)
    assert len(opened) == 51
