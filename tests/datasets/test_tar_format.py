"""Tar files of every dialect and compression, against `tarfile`."""

import io
import random
import re
import subprocess
import tarfile
import tracemalloc

import pytest
from compressors import COMPRESSORS
from remote_stores import serving_folder

import feedline as fl
from feedline.datasets import TarShards
from feedline.datasets.records import tar_shards


def archive(contents, dialect=tarfile.PAX_FORMAT, **fields):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=dialect) as tar:
        for name, content in contents.items() if isinstance(contents, dict) else contents:
            member = tarfile.TarInfo(name)
            member.size = len(content or b"")
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            for field, value in fields.items():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(content or b""))
    return file.getvalue()


def as_tarfile_reads(data):
    """Grouped by WebDataset's rules, but without hidden files, and without "./" in the keys."""
    samples = [{"__key__": None}]
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        for member in tar:
            name = member.name.removeprefix("./")
            parts = re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]*)", name)
            if member.isreg() and parts and not re.match(r"__[^/]*__($|/)", name):
                if parts[1] != samples[-1]["__key__"]:
                    samples.append({"__key__": parts[1]})
                samples[-1][parts[2].lower()] = tar.extractfile(member).read()
    return samples[1:]


def both_ways(tmp_path, data):
    """The samples and the errors with random access, and streamed."""
    results = []
    for name, content in {"s.tar": data, "s.tgz": COMPRESSORS["gz"](data, 1)}.items():
        (tmp_path / name).write_bytes(content)
        loader = fl.Loader(TarShards(tmp_path / name), workers=0, on_error="skip")
        results.append((list(loader), [error.message for error in loader.errors]))
    return results


def random_archive(seed, dialect):
    rng, members, keys = random.Random(seed), [], []
    others = ["._a.jpg", "d/._a.jpg", ".DS_Store", "README", "v1.0/LICENSE", "__index__", "__a.b__"]
    others += ["__meta__/info.json", "./__meta__/d/a.json", "__MACOSX/d/._a.jpg"]
    for n in range(25):
        folder = rng.choice(["", "./", "v1.0/", "é\udcff/", "x path=y/", "long" * 30 + "/"])
        folder = rng.choice([folder, folder, "d/__meta__/", ".d/", "__"])
        stem = str(n) + "k" * rng.choice([0, 80] if dialect == tarfile.USTAR_FORMAT else [0, 600])
        keys.append(rng.choice([folder + stem, *(set(keys[:1]) - set(keys[-1:]))]))
        endings = rng.sample(["", ".", ".a", ".Seg.PNG", ".É"], rng.randrange(3))
        endings.insert(rng.randrange(3), rng.choice([".JPG", ".jpg"]))
        for ending in endings:
            members += [(keys[-1] + ending, rng.randbytes(rng.choice([0, 1, 511, 512, 513])))]
            members += rng.choice([[], [(rng.choice(others), bytes(700))], [(f"d.{n}", None)]])
    return archive(members, dialect, mtime=1.5)


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("seed", range(3))
def test_random_archives(tmp_path, dialect, seed):
    samples = as_tarfile_reads(data := random_archive(seed, dialect))
    assert len({sample["__key__"] for sample in samples}) < len(samples) == 25
    assert both_ways(tmp_path, data) == [(samples, [])] * 2


@pytest.mark.slow
def test_a_url_gives_the_same_samples(tmp_path):
    (tmp_path / "s.tar").write_bytes(data := random_archive(0, tarfile.PAX_FORMAT))
    with serving_folder(tmp_path) as web:
        assert list(TarShards(f"{web.url}/s.tar")) == as_tarfile_reads(data)


def test_labels_listings_and_links_that_are_no_samples_are_passed_over(tmp_path):
    (folder := tmp_path / "d").mkdir()
    for name in ("a.x", "a.y", "README"):
        (folder / name).write_text(name)
    (folder / "latest").symlink_to("a.x")
    options = ["--format=gnu", "--label=v1.0", "--incremental", "--sort=name"]
    data = subprocess.check_output(["tar", "-c", *options, "-C", tmp_path, "d"])
    assert both_ways(tmp_path, data) == [([{"__key__": "d/a", "x": b"a.x", "y": b"a.y"}], [])] * 2


@pytest.mark.parametrize("dialect", ["v7", "oldgnu", "gnu", "ustar", "posix"])
def test_what_gnu_tar_writes(tmp_path, dialect):
    (tmp_path / "d").mkdir()
    for name in ("a.x", "a.y", "é.x"):
        (tmp_path / "d" / name).write_text(name)
    command = ["tar", "-c", f"--format={dialect}", "--sort=name", "-C", tmp_path, "./d"]
    data = subprocess.check_output(command)
    assert len(as_tarfile_reads(data)) == 2
    assert both_ways(tmp_path, data) == [(as_tarfile_reads(data), [])] * 2


def test_a_size_in_a_pax_header_counts(tmp_path):
    member = tarfile.TarInfo("a.x")
    member.pax_headers = {"size": "3"}
    data = member.tobuf() + b"abc".ljust(1536, b"\0")
    assert both_ways(tmp_path, data) == [([{"__key__": "a", "x": b"abc"}], [])] * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_compression_is_read_whatever_the_name_and_a_cut_is_noticed(tmp_path, suffix):
    data = archive({f"{n}.txt": b"%d" % n for n in range(9)})
    packed = COMPRESSORS[suffix](data[:3000]) + COMPRESSORS[suffix](data[3000:])
    (path := tmp_path / "s.tar").write_bytes(packed)
    assert list(TarShards(path)) == as_tarfile_reads(data)
    path.write_bytes(packed[:-3])
    with pytest.raises(fl.SampleError, match=r"s\.tar is no whole tar file"):
        list(TarShards(path))


def test_a_name_may_look_like_a_magic_number(tmp_path):
    (tmp_path / "a.tar").write_bytes(archive({"BZh.x": b"1"}))
    (tmp_path / "b.tar").write_bytes(COMPRESSORS["gz"](archive({})))
    assert list(TarShards(tmp_path / "*.tar")) == [{"__key__": "BZh", "x": b"1"}]


@pytest.mark.slow
def test_damage_is_one_bad_sample_after_the_whole_ones(tmp_path):
    data = archive({f"{n}.{kind}": b"x" * 9 for n in range(3) for kind in "ab"})
    whole, rng = as_tarfile_reads(data), random.Random(0)
    for _ in range(25):
        at = 1024 * rng.randrange(1, 6) + rng.choice([rng.randrange(148), rng.randrange(156, 512)])
        changed = data[:at] + bytes([data[at] ^ rng.randrange(1, 128)]) + data[at + 1 :]
        indexed, streamed = both_ways(tmp_path, rng.choice([changed, data[:at]]))
        # A sample is known to be whole once the next has begun.
        assert indexed[0] == streamed[0] == whole[: (at // 1024 - 1) // 2]
        for (message,) in (indexed[1], streamed[1]):
            assert "is no whole tar file" in message


@pytest.mark.parametrize(
    ("kind", "size", "words"),
    [
        (tarfile.REGTYPE, 1 << 40, "over the limit of 2 GiB"),
        (tarfile.REGTYPE, 2 << 30, "ends too soon"),
        (tarfile.XHDTYPE, 1 << 30, "over the limit of 16 MiB"),
        (tarfile.GNUTYPE_LONGNAME, 1 << 30, "over the limit of 16 MiB"),
        (tarfile.SYMTYPE, 0, "a link or a special file"),
        (tarfile.GNUTYPE_SPARSE, 0, "a link or a special file"),
    ],
)
@pytest.mark.parametrize("pack", [bytes, COMPRESSORS["gz"]])
def test_headers_are_refused_without_a_large_allocation(tmp_path, kind, size, words, pack):
    member = tarfile.TarInfo("a.x")
    member.type, member.size = kind, size
    (tmp_path / "s.tar").write_bytes(pack(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)))
    tracemalloc.start()
    with pytest.raises(fl.FeedlineError, match=rf"s\.tar.*{words}"):
        list(TarShards(tmp_path / "s.tar"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_a_stream_holds_little_more_than_a_sample(tmp_path):
    contents = {".hidden": bytes(8 << 20)} | {f"{n}.x": bytes(100_000) for n in range(100)}
    (tmp_path / "s.tar").write_bytes(COMPRESSORS["zst"](archive(contents)))
    tracemalloc.start()
    count = sum(1 for _ in tar_shards.read_shard(str(tmp_path / "s.tar")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 3 << 20) == (100, True)


def test_the_index_is_made_from_the_headers_alone(tmp_path):
    (tmp_path / "s.tar").write_bytes(archive({f"{n}.x": bytes(1 << 20) for n in range(8)}))

    def bytes_read():
        with open("/proc/thread-self/io") as file:
            return int(file.readline().split()[1])

    TarShards(tmp_path / "s.tar")  # for its imports
    before = bytes_read()
    assert len(TarShards(tmp_path / "s.tar")) == 8
    assert bytes_read() - before < 2 << 20


def test_a_failure_names_the_key_and_a_changed_shard_is_noticed(tmp_path):
    (path := tmp_path / "s.tar").write_bytes(archive({"a.json": b"1", "b.json": b"{"}))
    samples = TarShards(path)
    with pytest.raises(fl.SampleError, match=r"s\.tar, key b\)"):
        list(samples.decode())
    path.write_bytes(archive({"a.json": bytes(5000)}))
    with pytest.raises(fl.SampleError, match=r"s\.tar has changed"):
        list(samples)
