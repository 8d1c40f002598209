"""Small files and short programs that would take all memory are refused, under a cap on it."""

import gzip
import json
import lzma
import struct
import subprocess
import sys
import tarfile

import pytest
from compressors import COMPRESSORS
from record_files import record

import feedline as fl

MIB, GIB = 1 << 20, 1 << 30
pack = COMPRESSORS["zst"]

PROGRAM = """
import resource, sys, numpy, psutil, feedline as fl
from feedline import datasets

limit = psutil.Process().memory_info().vms + (int(sys.argv[2]) << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    list(eval(sys.argv[1]))
except fl.FeedlineError as error:
    print(error)
"""
TAR, MDS, TFRECORD = 'datasets.TarShards("a")', 'datasets.MDS(".")', 'datasets.TFRecord("a")'


def zeros(size):
    """Frames that are joined are one stream, so this costs little."""
    return pack(bytes(8 * MIB)) * (size // (8 * MIB)) + pack(bytes(size % (8 * MIB)))


def header(name, size=0, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def member(name, size=0, kind=tarfile.REGTYPE):
    return pack(header(name, size, kind)) + zeros(size)


def tar_of(content, names):
    padded = content + bytes(-len(content) % 512)
    return b"".join(header(name, len(content)) + padded for name in names) + bytes(1024)


def mds(shard, samples=1, encoding="bytes"):
    entry = {"format": "mds", "compression": "zstd", "samples": samples, "column_names": ["x"]}
    entry |= {"column_encodings": [encoding], "column_sizes": [None]}
    entry |= {"zip_data": {"basename": "a"}, "raw_data": {"bytes": 4 * GIB - 1}}
    return {"a": shard, "index.json": json.dumps({"version": 2, "shards": [entry]}).encode()}


def mds_value(encoding, start, size):
    head = struct.pack("<4I", 1, 12, 16 + len(start) + size, len(start) + size)
    return mds(pack(head + start) + zeros(size), 1, encoding)


def field(number, data):
    size = bytes(len(data) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + b"\0"
    return bytes([number << 3 | 2]) + size + data


def example(feature):
    return pack(record(field(1, field(1, field(1, b"x") + field(2, feature)))))


def zstd_with_window(bits):
    return b"\x28\xb5\x2f\xfd\0" + bytes([bits - 10 << 3]) + b"\x08\0\0x"


def lzma_with_window(size):
    data = lzma.compress(b"x", lzma.FORMAT_ALONE, preset=0)
    return data[:1] + struct.pack("<I", size) + data[5:]


# What to read, the MiB that it may take and words of the refusal; then the file "a", or all files.
CASES = {
    "a tar's sample": (
        (TAR, 1500, "'a' is over the limit of 2 GiB"),
        lambda: b"".join(member(f"a.{n}", GIB) for n in range(8)),
    ),
    "a tar's members": (
        (TAR, 200, "over the limit of 100,000 members"),
        lambda: pack(b"".join(header(f"a.{n}") for n in range(100_001))),
    ),
    "a tar's hidden files": (
        (TAR, 200, "no samples are over the limit of 2 GiB"),
        lambda: member(".a", GIB) * 64,
    ),
    "a tar's headers": (
        (TAR, 200, "over the limit of 16 MiB"),
        lambda: member("x", MIB, tarfile.XHDTYPE) * 64_000,
    ),
    "a tar's padding": (
        (TAR, 200, "over the limit of 64 MiB"),
        lambda: member("a.x") + zeros(64 * GIB),
    ),
    "too little memory": ((TAR, 200, "ran out of memory"), lambda: member("a.x", GIB)),
    "compressed members": (
        (f"{TAR}.decode()", 800, "over the limit of 256 MiB"),
        lambda: tar_of(zeros(200 * MIB), [f"a.{n}.txt.zst" for n in range(50)]),
    ),
    "zstd's window": ((TAR, 200, "window is over the limit"), lambda: zstd_with_window(32)),
    "LZMA's window": ((TAR, 200, "window is over the limit"), lambda: lzma_with_window(3 * GIB)),
    "no room for a window": ((TAR, 200, "MemoryError: Unable"), lambda: zstd_with_window(31)),
    "MDS samples": (
        (MDS, 200, "over the limit of 67,108,864"),
        lambda: mds(pack(struct.pack("<I", 10**9)) + zeros(4 * GIB - 5), 10**9),
    ),
    "an MDS sample": ((MDS, 200, "limit of 1 GiB"), lambda: mds_value("bytes", b"", 3 * GIB)),
    "MDS items": (
        (MDS, 200, "over the limit of 1,048,576"),
        lambda: mds_value("jpeg_array", struct.pack("<I", 8 * MIB), 32 * MIB),
    ),
    "MDS pixels": (
        (MDS, 300, "over the limit of 268,435,456"),
        lambda: mds_value("pil", struct.pack("<3I", 20_000, 20_000, 1) + b"1", 50_000_000),
    ),
    "a record's fields": (
        (TFRECORD, 1200, "over the limit of 4,000,000 fields"),
        lambda: example(field(1, b"\x0a\0" * 20_000_000)),
    ),
    "a record's integers": (
        (TFRECORD, 500, "over the limit of 64 MiB"),
        lambda: example(field(3, field(1, bytes(65 * MIB)))),
    ),
    "IDX": (
        ('datasets.IDX("a")', 200, "over the limit of 2 GiB"),
        lambda: gzip.compress(b"\0\0\x08\1\xc0\0\0\0") + gzip.compress(bytes(MIB)) * 3072,
    ),
    "an array's header": (
        ('datasets.Npy("a")', 200, "reading array header"),
        lambda: b"\x93NUMPY\2\0\xff\xff\xff\xff{}",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_small_file_is_refused_under_a_cap(tmp_path, name):
    (source, room, words), make = CASES[name]
    made = make()
    for file, content in (made if isinstance(made, dict) else {"a": made}).items():
        (tmp_path / file).write_bytes(content)
    command = [sys.executable, "-c", PROGRAM, source, str(room)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert words in result.stdout, result.stderr


def named(pipe):
    return fl.mix({"a": pipe, "b": pipe}, {"a": 1, "b": 1})


@pytest.mark.parametrize(
    "twice",
    [
        pytest.param(named, marks=pytest.mark.slow),
        lambda pipe: fl.mix([pipe, pipe], [1, 1]),
        lambda pipe: fl.mix([pipe.map(abs), pipe.filter(bool)], [1, 1]),
        lambda pipe: pipe.concat(pipe),
        lambda pipe: fl.Pipe.zip(*pipe.fork(2)).map(sum),
    ],
)
def test_nested_uses_of_one_pipe_are_refused_while_it_is_built(twice):
    pipe = fl.source(range(9)).map(abs)
    with pytest.raises(fl.ArgumentError, match="over the limit of 100,000 operations"):
        for _ in range(17):
            pipe = twice(pipe)
