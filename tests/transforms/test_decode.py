"""`decode` and its handlers."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import frozen

import feedline as fl
from feedline.decoding import basichandlers, imagehandler

PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


PNG = written(lambda file: Image.fromarray(PIXELS).save(file, "png"))


def decoded(path, data, *handlers, **options):
    ((same_path, value),) = fl.source([(path, data)]).decode(*handlers, **options)
    assert same_path == path
    return value


@pytest.mark.parametrize(
    ("path", "data", "value"),
    [
        ("a.TXT", "é".encode(), "é"),
        (Path("a.b/c.cls"), b"3\n", 3),
        ("a.id", b"name", b"name"),
        ("a.json", b"null", None),
        ("a.json", bytearray(b"[1]"), [1]),
        ("a.npy", written(lambda file: np.save(file, PIXELS)), PIXELS),
        ("a.Png", PNG, PIXELS.transpose(2, 0, 1) / np.float32(255)),
        ("a.txt", b"", ""),
        ("a.bin", b"", b""),
        *[(path, b"1", b"1") for path in ("a.t", "a.js", "txt", "a.txt/b", "a.txt.gz")],
    ],
    ids=lambda value: repr(value)[:12],
)
def test_defaults(path, data, value):
    assert frozen(decoded(path, data)) == frozen(value)


@pytest.mark.parametrize(
    ("path", "data"),
    [("a.pyd", pickle.dumps([1])), ("a.pt", written(lambda file: torch.save([1], file)))],
    ids=["pyd", "pt"],
)
def test_pickles_are_loaded_only_on_request(path, data):
    assert decoded(path, data) == data
    assert decoded(path, data, allow_pickle=True) == [1]


def test_an_array_of_objects_is_refused():
    with pytest.raises(fl.SampleError, match=r"a\.npy can't be decoded"):
        decoded("a.npy", written(lambda file: np.save(file, np.array([{}]))))


def test_the_first_handler_that_answers_wins():
    assert (
        decoded("a.TXT", b"x", lambda key, data: None, lambda key, data: key, {"txt": len}) == "txt"
    )
    assert decoded("a.txt", b"x", {".TXT md": len}, basichandlers) == 1
    assert decoded("a.txt", b"x", {"md": len}) == b"x"
    assert decoded("a", b"1", key_fn=lambda path: "cls") == 1


def test_dicts_are_decoded_field_by_field():
    sample = {"__key__": "a", "__url__": b"u", "png": PNG, "seg.png": PNG, "cls": b"7", "n": 1}
    (got,) = fl.source([sample]).decode({"seg.png": len}, imagehandler("rgb8"), basichandlers)
    assert frozen(got) == frozen({**sample, "png": PIXELS, "seg.png": len(PNG), "cls": 7})


def test_streams_are_read_and_closed():
    stream = io.BytesIO(b"hello")
    assert list(fl.source(["a.txt"]).map(lambda path: (path, stream)).decode()) == [
        ("a.txt", "hello")
    ]
    assert stream.closed


def test_grey_tensors_have_a_channel():
    assert decoded("a.png", PNG, imagehandler("torchl8")).shape == (1, 2, 3)


def test_a_damaged_file_is_a_bad_sample():
    pipe = fl.source([("a.png", PNG), ("b.png", PNG[:40])]).decode().batch(2)
    with fl.Loader(pipe, workers=0, on_error="skip") as loader:
        assert list(map(len, loader)) == [1]
        (error,) = loader.errors
    assert (error.index, error.stage, "b.png" in error.message) == (1, "decode", True)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda pipe: pipe.decode("rgb"), "must be a function"),
        (lambda pipe: pipe.decode({"txt": "utf-8"}), "handler of 'txt'"),
        (lambda pipe: pipe.decode(allow_pickle="no"), "allow_pickle"),
        (lambda pipe: imagehandler("bgr"), "'rgb8'"),
        (lambda pipe: list(pipe.decode()), "pairs of a path"),
        (lambda pipe: list(pipe.map(lambda path: (path, io.StringIO("x"))).decode()), '"rb"'),
    ],
)
def test_misuse_is_named(misuse, words):
    with pytest.raises(fl.FeedlineError, match=words):
        misuse(fl.source(["a.txt"]))


def test_sixteen_bits_are_scaled_and_not_clipped():
    data = written(
        lambda file: Image.fromarray(np.uint16([[0, 0x8000, 0xFFFF]])).save(file, "tiff")
    )
    assert decoded("a.tif", data, imagehandler("l8")).tolist() == [[0, 128, 255]]
