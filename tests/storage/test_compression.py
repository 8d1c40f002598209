"""Compressed streams: whole ones are read as their libraries read them, and no others pass."""

import errno
import io
import random
import tracemalloc

import pytest
from compressors import COMPRESSORS, zstd

import feedline as fl
from feedline.graph.failure import may_differ_by_host
from feedline.storage.compression import (
    DamagedStream,
    by_content,
    by_suffix,
    decompressed,
    is_compressed,
)

each_compression = pytest.mark.parametrize("suffix", COMPRESSORS)
TEXT = b"".join(b"line %d\n" % n for n in range(40))


def unpacked(data, suffix):
    return decompressed(io.BytesIO(data), f"a.{suffix}").read()


@pytest.mark.parametrize("name", ["a.GZ", "a.jsonl.Zstd", "a.gzip", "https://h/a.zst?key=a.b"])
def test_suffixes_count_in_any_case(name):
    assert is_compressed(name)


@pytest.mark.parametrize("name", ["gz", "a.gz/b", "a.txt", "https://h/a?name=a.gz"])
def test_a_plain_file_is_given_back(name):
    file = io.BytesIO()
    assert not is_compressed(name)
    assert decompressed(file, name) is file


@each_compression
def test_frames_are_read_in_turn(suffix):
    parts = [TEXT, b"", random.Random(0).randbytes(70_000), bytes(300_000)]
    data = b"".join(map(COMPRESSORS[suffix], parts))
    assert unpacked(data, suffix) == b"".join(parts)
    assert by_content(data) is by_suffix(f"a.{suffix}")


@each_compression
def test_a_cut_anywhere_is_noticed(suffix):
    frame = COMPRESSORS[suffix](TEXT)
    for size in {*range(1, 2 * len(frame))} - {len(frame)}:
        with pytest.raises(DamagedStream, match="cut short or damaged"):
            unpacked((frame * 2)[:size], suffix)


@pytest.mark.parametrize("suffix", sorted(COMPRESSORS.keys() - {"lzma"}))  # it has no checksum
def test_a_changed_byte_is_noticed_or_harmless(suffix):
    data, rng = COMPRESSORS[suffix](TEXT) * 2, random.Random(0)
    for at in range(len(data)):
        changed = data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :]
        try:
            assert unpacked(changed, suffix) == TEXT * 2
        except DamagedStream as error:
            assert not may_differ_by_host(error)


@each_compression
def test_damage_is_raised_at_every_later_read(suffix):
    stream = decompressed(io.BytesIO(COMPRESSORS[suffix](TEXT) + b"trailing"), f"a.{suffix}")
    assert stream.read(len(TEXT)) == TEXT
    for _ in range(2):
        with pytest.raises(DamagedStream):
            stream.read(1)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_padding_with_zeros_is_no_damage(suffix):
    assert unpacked((COMPRESSORS[suffix](TEXT) + bytes(512)) * 2, suffix) == TEXT * 2


def test_zstd_with_a_long_window_and_a_frame_to_skip():
    packer = zstd.ZstdCompressor()
    frame = bytearray(packer.compress(TEXT) + packer.flush())
    frame[5] = (31 - 10) << 3  # the window of `--long=31`, which takes gigabytes to write
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.ZstdDecompressor().decompress(frame, 1)
    data = b"P*M\x18\x04\0\0\0skip" + frame
    assert unpacked(data, "zst") == TEXT
    assert by_content(data).name == "zstd"


@pytest.mark.parametrize("suffix", ["gz", "zst", "lz4"])
def test_memory_does_not_follow_the_unpacked_size(suffix):
    stream = decompressed(io.BytesIO(COMPRESSORS[suffix](bytes(8 << 20))), f"a.{suffix}")
    tracemalloc.start()
    size = sum(map(len, iter(lambda: stream.read(1 << 16), b"")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (size, peak < 1 << 20) == (8 << 20, True)


@each_compression
def test_a_failing_disk_is_not_taken_for_damage(suffix):
    class Failing(io.BytesIO):
        def read(self, size):
            raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(OSError, match="Input/output"):
        decompressed(Failing(), f"a.{suffix}").read()


@pytest.mark.parametrize("source", ["TextLines", "JSONLines", "TFRecord", "TarShards"])
@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2"])
def test_a_compressed_file_of_no_bytes_is_a_bad_sample(tmp_path, source, suffix):
    (path := tmp_path / f"failed.{suffix}").touch()
    with pytest.raises(fl.SampleError, match=f"failed.{suffix}"):
        list(getattr(fl.datasets, source)(path))
