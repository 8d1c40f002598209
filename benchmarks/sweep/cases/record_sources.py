"""Sources of whole files and of records. A `small` one has 200 bytes, and a `large` one 100 kB."""

import io
import json
import struct
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.cases.sources import in_order, shuffled
from benchmarks.sweep.samples import WIDE_FIELDS, batches, stacked
from feedline import datasets

_CLASSES = 4
_EXAMPLE_PROTO = """
name: "example.proto" syntax: "proto3"
message_type {name: "Bytes" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES}}
message_type {name: "Floats" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT}}
message_type {name: "Ints" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64}}
message_type {
  name: "Feature" oneof_decl {name: "kind"}
  field {name: "bytes_list" number: 1 type_name: "Bytes" oneof_index: 0}
  field {name: "float_list" number: 2 type_name: "Floats" oneof_index: 0}
  field {name: "int64_list" number: 3 type_name: "Ints" oneof_index: 0}
}
message_type {
  name: "Features" field {name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry"}
  nested_type {
    name: "FeatureEntry" options {map_entry: true}
    field {name: "key" number: 1 type: TYPE_STRING}
    field {name: "value" number: 2 type_name: "Feature"}
  }
}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
"""


def _payload(given: Input) -> bytes:
    return np.random.default_rng(0).bytes(100_000 if given.shape == "large" else 200)


def _files(given: Input) -> list[str]:
    """In a folder for each class, and in sorted order."""
    payload = _payload(given)
    paths = [given.folder / str(n % _CLASSES) / f"{n:06}.jpg" for n in range(given.count)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(payload)
    return sorted(map(str, paths))


def _contents(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _pairs(paths: list[str]) -> Iterator[Any]:
    return batches((path, _contents(path)) for path in paths)


@case("Files", small=200)
def whole_files(given: Input) -> Work:
    paths = _files(given)
    return in_order(lambda: datasets.Files(f"{given.folder}/*/*.jpg"), lambda: _pairs(paths))


@case("read_files", small=200, large=64)
def read_files(given: Input) -> Work:
    paths = _files(given)
    return in_order(lambda: fl.source(paths).read_files(), lambda: _pairs(paths))


def _labelled(given: Input) -> tuple[list[str], list[int]]:
    paths = _files(given)
    return paths, [int(Path(path).parent.name) for path in paths]


@case("ImageFolder", small=200)
def image_folder(given: Input) -> Work:
    paths, labels = _labelled(given)
    return in_order(
        lambda: datasets.ImageFolder(given.folder),
        lambda: batches(zip(map(_contents, paths), labels, strict=True)),
    )


@case("ImageList", small=200)
def image_list(given: Input) -> Work:
    paths, labels = _labelled(given)
    return in_order(
        lambda: datasets.ImageList(paths, labels),
        lambda: batches(zip(map(_contents, paths), labels, strict=True)),
    )


def _recordio(given: Input, source: type[datasets.RecordIO]) -> Work:
    path, payload = given.folder / "data.rec", _payload(given)
    with datasets.RecordIOWriter(path) as writer:
        for number in range(given.count):
            writer.write_image(payload, number)
    offsets = np.loadtxt(path.with_suffix(".idx"), np.int64)[:, 1]

    def record(file: Any) -> Any:
        data = file.read(struct.unpack("<2I", file.read(8))[1])
        if source is datasets.RecordIO:
            return data
        return data[24:], struct.unpack_from("<If", data)[1]

    def read(rows: Any) -> Any:
        with open(path, "rb") as file:
            return stacked([record(file) for _ in map(file.seek, offsets[rows])])

    return shuffled(lambda: source(path), given.count, read)


@case("RecordIO", small=500)
def recordio(given: Input) -> Work:
    return _recordio(given, datasets.RecordIO)


@case("ImageRecord", small=500, large=64)
def image_record(given: Input) -> Work:
    return _recordio(given, datasets.ImageRecord)


def _tars(given: Input, compression: str) -> Work:
    path, members = given.folder / "data.tar", {"cls": b"7", "jpg": _payload(given)}
    with tarfile.open(path, f"w:{compression}") as tar:
        for number in range(given.count):
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{number:06}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))

    def plain() -> Iterator[Any]:
        with tarfile.open(path) as tar:
            contents = ((member.name, tar.extractfile(member).read()) for member in tar)
            for (name, label), (_, image) in zip(contents, contents, strict=True):
                yield {"__key__": name.partition(".")[0], "cls": label, "jpg": image}

    return in_order(lambda: datasets.TarShards(path), lambda: batches(plain()))


@case("TarShards", small=128, large=64)
def tars(given: Input) -> Work:
    return _tars(given, "")


@case("TarShards, gzipped", small=128)
def gzipped_tars(given: Input) -> Work:
    return _tars(given, "gz")


def _example_class() -> Any:
    """TensorFlow's `Example`, parsed by protobuf as it is there."""
    from google.protobuf import descriptor_pb2, message_factory, text_format

    file = text_format.Parse(_EXAMPLE_PROTO, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([file])["Example"]


@case("TFRecord", small=256, wide=32)
def tfrecord(given: Input) -> Work:
    import google_crc32c

    def checksum(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    message = _example_class()
    example, path = message(), given.folder / "data.tfrecord"
    features = example.features.feature
    features["image"].bytes_list.value.append(_payload(given))
    features["label"].int64_list.value.append(7)
    for number in range(WIDE_FIELDS if given.shape == "wide" else 1):
        features[f"field{number}"].float_list.value.append(number / 2)
    length = struct.pack("<Q", len(data := example.SerializeToString()))
    path.write_bytes((length + checksum(length) + data + checksum(data)) * given.count)

    def value(feature: Any) -> Any:
        values = getattr(feature, kind := feature.WhichOneof("kind")).value
        return values[0] if kind == "bytes_list" else np.array(values)

    def plain() -> Iterator[Any]:
        with open(path, "rb") as file:
            while header := file.read(12):
                record = file.read(struct.unpack_from("<Q", header)[0])
                if checksum(record) != file.read(4):
                    raise ValueError("A record is damaged.")
                found = message.FromString(record).features.feature
                yield {name: value(feature) for name, feature in found.items()}

    return in_order(lambda: datasets.TFRecord(path), lambda: batches(plain()))


@case("MDS", small=500, wide=128)
def mds(given: Input) -> Work:
    payload, path = _payload(given), given.folder / "shard.mds"
    names = [f"field{n}" for n in range(WIDE_FIELDS if given.shape == "wide" else 1)]
    head = struct.Struct(f"<I{len(names)}q")
    sample = head.pack(len(payload), *range(len(names))) + payload
    offsets = 4 * (given.count + 2) + len(sample) * np.arange(given.count + 1)
    path.write_bytes(np.array([given.count, *offsets], "<u4").tobytes() + sample * given.count)
    shard = {
        "format": "mds",
        "samples": given.count,
        "raw_data": {"basename": path.name, "bytes": path.stat().st_size},
        "column_names": [*names, "image"],
        "column_encodings": ["int"] * len(names) + ["jpeg"],
        "column_sizes": [8] * len(names) + [None],
    }
    (given.folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))

    def record(file: Any) -> Any:
        size, *numbers = head.unpack(file.read(head.size))
        return dict(zip(names, numbers, strict=True), image=file.read(size))

    def read(rows: Any) -> Any:
        with open(path, "rb") as file:
            return stacked([record(file) for _ in map(file.seek, offsets[rows])])

    return shuffled(lambda: datasets.MDS(given.folder), given.count, read)
