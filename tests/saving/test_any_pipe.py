"""Saving random graphs, and every format from a disk and from a server."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import remote_stores
from every_format import SOURCES, with_every_format
from random_graphs import Builder, outline

import feedline as fl
from feedline.saving import writing

pytestmark = pytest.mark.slow
TOKEN = "Bearer made-up-token"


def shown(element):
    return repr(outline(element))


def test_random_graphs_are_saved_as_they_iterate_although_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_FILE", 600)
    note, stops = writing.write_record, 0

    def note_and_stop(folder, record):
        note(folder, record)
        if len(record.files) in (1, 3):
            raise KeyboardInterrupt

    monkeypatch.setattr(writing, "write_record", note_and_stop)
    for seed in range(25):
        builder = Builder(seed)
        pipe, saved = builder.graph(builder.number(1, 6)).pipe.map(shown), None
        # Its sources note their reads, and so change.
        monkeypatch.setattr("feedline.fingerprint.lasting.change", lambda then, now: None)
        while saved is None:
            try:
                saved = pipe.save(tmp_path / str(seed), workers=0)
            except KeyboardInterrupt:
                stops += 1
        assert list(saved) == list(pipe), seed
    assert stops > 10


@pytest.mark.parametrize("is_remote", [False, True])
def test_every_format_matches_until_a_file_changes(is_remote, tmp_path, monkeypatch):
    folder, answer = with_every_format(tmp_path / "data"), remote_stores._Handler.do_HEAD

    def checked(handler):
        is_known = handler.headers["Authorization"] == TOKEN
        return answer(handler) if is_known else handler.send_error(401)

    monkeypatch.setattr(remote_stores._Handler, "do_HEAD", checked)
    with remote_stores.serving_folder(folder) as web:

        def pipe(name):
            source, path, options = SOURCES[name]
            if is_remote:
                options = options | {"storage_options": {"headers": {"Authorization": TOKEN}}}
            return source(f"{web.url if is_remote else folder}/{path}", **options).map(shown)

        for name in SOURCES:
            for each in (used := pipe(name), used, pipe(name)):
                each.save(tmp_path / name, workers=0)
            manifest = (tmp_path / name / "feedline.json").read_text()
            assert "made-up" not in manifest and "+http" not in manifest
        for file in folder.rglob("*"):
            os.utime(file, (1e9, 1e9))
        unnoticed = []
        for name in SOURCES:
            try:
                pipe(name).save(tmp_path / name, workers=0)
                unnoticed.append(name)
            except fl.ArgumentError as error:
                assert "has changed" in str(error), name
        # These are downloaded when they are made, and known by their contents.
        assert unnoticed == ["IDX", "Npy"] * is_remote


def test_a_service_does_the_work(service, tmp_path):
    pids = fl.source(range(50)).map(lambda n: os.getppid()).save(tmp_path, address=service)
    assert len(pids) == 50 and not {os.getpid(), os.getppid()} & set(pids)


def test_memory_is_flat(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_FILE", 1 << 20)

    def peak(count):
        pipe = fl.source(range(count)).map(lambda n: np.zeros(50_000, np.uint8))
        tracemalloc.start()
        try:
            pipe.save(Path(tmp_path, str(count)), workers=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < 25e6  # of 50 MB
