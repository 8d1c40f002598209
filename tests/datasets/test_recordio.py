"""RecordIO files, their writer, and ImageRecordIter."""

import io
import json
import random
import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import datasets
from feedline.datasets.records.recordio import MAGIC

FROM_MXNET = Path(__file__).resolve().parents[3] / "shared/data/recordio"
PAYLOADS = [b"hello", b"", b"abcd" + MAGIC + b"efg", MAGIC * 3, b"x" + MAGIC, bytes(range(256))]


def written(path, payloads):
    with datasets.RecordIOWriter(path) as writer:
        for payload in payloads:
            writer.write(payload)
    return path


@pytest.mark.parametrize("indexed", [True, False])
def test_records_come_back_from_several_files(tmp_path, service, indexed):
    for name, payloads in (("a", PAYLOADS), ("b", []), ("c", PAYLOADS[::-1])):
        written(tmp_path / f"{name}.rec", payloads)
        if not indexed:
            (tmp_path / f"{name}.idx").unlink()
    records = datasets.RecordIO(tmp_path / "*.rec")
    assert records[-1] == b"hello"
    with fl.Loader(records, address=service) as loader:
        assert list(loader) == PAYLOADS + PAYLOADS[::-1]


def test_a_magic_number_in_a_payload_begins_a_new_part(tmp_path):
    stored = written(tmp_path / "a.rec", [PAYLOADS[2]]).read_bytes()
    assert stored.hex(" ", 4) == "0a23d7ce 04000020 61626364 0a23d7ce 03000060 65666700"


@pytest.mark.skipif(not FROM_MXNET.is_dir(), reason="needs files written by MXNet")
@pytest.mark.parametrize("name", ["raw", "images", "multilabel"])
def test_agrees_with_mxnet(tmp_path, name):
    path = FROM_MXNET / f"{name}.rec"
    expected = json.loads((FROM_MXNET / "expected.json").read_text())[name]["records"]
    expected.sort(key=lambda record: record["offset"])
    payloads = [bytes.fromhex(record["payload_hex"]) for record in expected]
    assert list(datasets.RecordIO(path)) == payloads
    assert list(datasets.RecordIO(shutil.copy(path, tmp_path / "bare.rec"))) == payloads
    assert written(tmp_path / "again.rec", payloads).read_bytes() == path.read_bytes()
    if name != "raw":
        images = datasets.ImageRecord(path).map(fl.vision.Decode())
        for (image, label), record in zip(images, expected, strict=True):
            assert list(image.shape) == record["rgb_shape"]
            assert np.allclose(label, record["label"])


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ("0,0\n", "line 1: '0,0' is not a key"),
        ("0\t0\n1\t9999\n", "line 2: the offset is past the end"),
        ("0\t0\n", "leaves out the record"),
        ("", "leaves out the record"),
        ("0\t0\n1\t4\n", "byte 0: the file ends within"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(tmp_path, index, cause):
    written(tmp_path / "a.rec", PAYLOADS)
    (tmp_path / "a.idx").write_text(index)
    with pytest.raises(fl.FeedlineError, match=cause):
        list(datasets.RecordIO(tmp_path / "a.rec"))


def test_a_header_that_claims_too_much_allocates_nothing(tmp_path):
    (tmp_path / "a.rec").write_bytes(MAGIC + struct.pack("<I", 2**29 - 1))
    tracemalloc.start()
    try:
        with pytest.raises(fl.DataError, match=r"a\.rec, byte 0: .* runs past the end"):
            datasets.RecordIO(tmp_path / "a.rec")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("indexed", [True, False])
def test_damaged_files_give_data_errors(tmp_path, indexed):
    path, rng, refused = written(tmp_path / "a.rec", PAYLOADS[:5]), random.Random(0), 0
    original = path.read_bytes()
    if not indexed:
        (tmp_path / "a.idx").unlink()
    for _ in range(600):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data[: rng.choice([len(data), rng.randrange(len(data))])])
        try:
            records = datasets.RecordIO(path)
            assert all(type(records[n]) is bytes for n in range(len(records)))
        except fl.DataError as error:
            assert "a.rec" in str(error)
            refused += 1
    assert refused > 400


@pytest.fixture
def pictures(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 12, 3), np.uint8)
    with datasets.RecordIOWriter(tmp_path / "images.rec") as writer:
        for label, image in enumerate(pixels):
            Image.fromarray(image).save(file := io.BytesIO(), "PNG")
            writer.write_image(file.getvalue(), label)

    def create(**options):
        path = str(tmp_path / "images.rec")
        options = {"data_shape": "(3, 4, 4)", "batch_size": "4", **options}
        return fl.registry.iterators.create("ImageRecordIter", path_imgrec=path, **options)

    return pixels, create


def test_the_iterator_crops_mirrors_and_normalizes(pictures):
    pixels, create = pictures
    first, last = create(mirror="True", mean_r="10", std_g="2", scale="0.5")
    expected = (pixels[:, 2:6, 4:8][:, :, ::-1] - [10, 0, 0]) * 0.5 / [1, 2, 1]
    assert np.allclose(first.data[0], expected[:4].transpose(0, 3, 1, 2))
    assert (last.data[1].tolist(), last.num_batch_padd) == ([4, 5, 0, 1], 2)


def test_the_iterator_resizes_and_takes_its_part(pictures):
    options = {"num_parts": 2, "part_index": 1, "rand_crop": True, "shuffle": True}
    (batch,) = pictures[1](data_shape=(1, 9, 9), resize=4, batch_size=3, **options)
    assert (batch.data[0].shape, sorted(batch.data[1])) == ((3, 1, 9, 9), [3, 4, 5])


def test_the_iterator_refuses_an_unsupported_option_by_name(pictures):
    with pytest.raises(fl.ArgumentError, match="max_shear_ratio"):
        pictures[1](max_shear_ratio=0.1)
