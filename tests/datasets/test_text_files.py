"""What the text formats share: damage, compression, scans and doing without them."""

import bz2
import gzip
import io
import lzma
import os
import random
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from remote_stores import serving_s3
from text_files import saved, skipping

import feedline as fl
from feedline.datasets import CSV, ImageList, JSONLines, LibSVM, TextLines
from feedline.datasets.lines import line_rows, scans, text
from feedline.iterators import CSVIter
from feedline.storage import files

# How to make the source, the line for a number, and the number in a sample.
FORMATS = {
    "JSONLines": (JSONLines, b'{"n": %d}\n', lambda row: row["n"]),
    "CSV": (lambda p, **o: CSV(p, names=["n", "s"], **o), b"%d,x\n", lambda row: row["n"]),
    "TextLines": (TextLines, b"%d\n", int),
    "LibSVM": (lambda p, **o: LibSVM(p, 1, **o), b"%d 1:1\n", lambda row: int(row.target)),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
every_format = pytest.mark.parametrize("kind", FORMATS)
scan_is_optional = pytest.mark.parametrize("kind", ["JSONLines", "CSV", "TextLines"])


def body_of(kind, numbers):
    return b"".join(FORMATS[kind][1] % n for n in numbers)


def outcome(kind, paths, workers=0, **options):
    make, _, number = FORMATS[kind]
    rows, errors = skipping(make(paths, **options), workers)
    return list(map(number, rows)), errors


@pytest.fixture
def opened(monkeypatch):
    """The paths that have been opened or read."""
    paths = []
    for name in ("opened", "read"):
        real = getattr(files, name)
        monkeypatch.setattr(files, name, lambda p, *a, real=real: paths.append(p) or real(p, *a))
    return paths


@every_format
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_whole_and_truncated(tmp_path, kind, suffix):
    parts = [COMPRESSORS[suffix](body_of(kind, range(n, n + 10))) for n in (0, 10)]
    whole = saved(tmp_path, b"".join(parts), f"whole.{suffix}")
    cut = saved(tmp_path, parts[0] + parts[1][:8], f"cut.{suffix}")
    numbers, (error,) = outcome(kind, [cut, whole])
    assert numbers == [*range(10), *range(20)]
    assert f"{cut}, line 11: " in error


@scan_is_optional
@pytest.mark.parametrize("scan", [True, False])
def test_a_gz_file_cut_anywhere_gives_its_whole_lines(tmp_path, kind, scan):
    data = gzip.compress(body_of(kind, range(1000, 1012)))
    for size in range(1, len(data), 4):
        count = zlib.decompressobj(31).decompress(data[:size]).count(b"\n")
        numbers, (error,) = outcome(kind, saved(tmp_path, data[:size], "a.gz"), scan=scan)
        assert numbers == list(range(1000, 1000 + count))
        assert f"a.gz, line {count + 1}: " in error


def test_a_csv_file_cut_within_its_header_is_one_bad_sample(tmp_path):
    data = gzip.compress(b"a,b\n1,2\n")
    paths = [saved(tmp_path, data[:12], "cut.gz"), saved(tmp_path, data, "whole.gz")]
    for scan in (True, False):
        rows, (error,) = skipping(CSV(paths, scan=scan))
        assert (rows, "cut.gz, line 1: " in error) == ([{"a": 1, "b": 2}], True)
        assert len(skipping(CSV(paths[0], scan=scan))[1]) == 1


@every_format
@pytest.mark.parametrize("name", ["data", "data.gz"])
@pytest.mark.parametrize("bad", [b"7\xe9\n", b"\xe2\x82\n", b"\0\0\0\0\n"])
def test_undecodable_bytes_spoil_one_line(tmp_path, kind, name, bad):
    body = bad + body_of(kind, [1, 2]) + bad + body_of(kind, [3])
    path = saved(tmp_path, gzip.compress(body) if ".gz" in name else body, name)
    numbers, errors = outcome(kind, path)
    assert numbers == [1, 2, 3]
    for line, error in zip([1, 4], errors, strict=True):
        assert f"{path}, line {line}: this is not utf-8 text" in error


def test_workers_skip_the_same(tmp_path):
    body = body_of("JSONLines", range(9)) + b'{"n": \n\xff\n' + body_of("JSONLines", [9])
    paths = [saved(tmp_path, gzip.compress(body)[:-4], "a.gz"), saved(tmp_path, body)]
    numbers, errors = outcome("JSONLines", paths, workers=2, scan=False)
    assert (numbers, len(errors)) == ([*range(10)] * 2, 5)
    assert (numbers, errors) == outcome("JSONLines", paths)


def test_damage_in_other_encodings(tmp_path):
    data = "a\n".encode("utf-16") + b"\x00\xd8" + "\nb\nc".encode("utf-16-le")[:-1]
    rows, errors = skipping(TextLines(saved(tmp_path, data), encoding="utf-16"))
    assert (rows, ["line 2" in errors[0], "line 4" in errors[1]]) == (["a", "b"], [True, True])
    with pytest.raises(fl.SampleError, match=r"line 1: .*encoding="):
        list(TextLines(saved(tmp_path, "a\nb\n".encode("utf-16-le")), encoding="utf-16"))


def zipped(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a", data)
    return out.getvalue()


@every_format
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.decode().encode("utf-16"), "encoding='utf-16'"),
        (lambda data: data.decode().encode("utf-16-be"), "encoding="),
        (lambda data: data.replace(b"\n", b"\xe9\n"), "encoding="),
        (zipped, "zip archive"),
        *((compress, f"name with '.{suffix}'") for suffix, compress in COMPRESSORS.items()),
    ],
)
def test_a_file_of_another_kind_is_refused_with_the_cause(tmp_path, kind, change, message):
    with pytest.raises(fl.DataError, match=f"line 1: .*{message}"):
        FORMATS[kind][0](saved(tmp_path, change(body_of(kind, range(9)))))


def test_a_line_over_the_limit_is_one_bad_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_LINE", 10)
    path = saved(tmp_path, f"a\n{'é' * 50}\nb\n")
    for scan in (True, False):
        rows, (error,) = skipping(TextLines(path, scan=scan))
        assert (rows, "line 2: over 10 characters" in error) == (["a", "b"], True)


def test_a_bad_line_in_a_listing_is_one_bad_sample(tmp_path):
    saved(tmp_path, b"image", "a.jpg")
    body = b"0\t7\n1\t3\ta.jpg\n2\t9\t\xe9.jpg\n3\t4\ta.jpg\n"
    images = ImageList(saved(tmp_path, gzip.compress(body)[:-4], "all.lst.gz"))
    rows, errors = skipping(images)
    assert (rows, images.classes) == ([(b"image", 3), (b"image", 4)], [3, 4])
    assert [f"gz, line {n}: " in e for n, e in zip([1, 3, 5], errors, strict=True)] == [True] * 3
    with pytest.raises(fl.DataError, match=r"line 1: '0,1,a.jpg' is not .* tabs"):
        ImageList(saved(tmp_path, "0,1,a.jpg\n1,1,b.jpg\n"))


def test_a_listing_whose_ids_were_saved_as_floats(tmp_path):
    images = ImageList(saved(tmp_path, "0.0\t5\ta.jpg\n1.0E+00\t6\tb.jpg\n"))
    assert images.targets.tolist() == [5, 6]


def test_csv_iter_takes_quoted_numbers_and_a_last_comma(tmp_path):
    (batch,) = CSVIter(saved(tmp_path, '"1","2.5"\n3,4,\r\n'), (2,), 2, workers=0)
    assert batch.data[0].tolist() == [[1, 2.5], [3, 4]]
    with pytest.raises(fl.FeedlineError, match="line 1: '1;2' is not 2 numbers with commas"):
        list(CSVIter(saved(tmp_path, "1;2\n"), (2,), 1, workers=0))
    with pytest.raises(fl.FeedlineError, match="line 1: could not convert"):
        list(CSVIter(saved(tmp_path, '"1,234"\n'), (2,), 1, workers=0))


def test_any_indices_give_their_lines(tmp_path):
    paths = [saved(tmp_path, body, str(n)) for n, body in enumerate(["0\n\n1\n2", "", "3\r4\r\n"])]
    lines = TextLines([*paths, paths[0]])
    assert list(lines) == [lines[n] for n in range(8)] == list("01234012")
    assert lines[-1] == "2"
    assert sorted(lines.shuffle()) == sorted("01234012")
    saved(tmp_path, "a\nb\nc\nd", "0")
    with pytest.raises(fl.SampleError, match="changed"):
        list(TextLines(paths[0]).map(lambda line: saved(tmp_path, "\n" * 9, "0")).repeat(999))


@pytest.mark.parametrize("span_bytes", [1, 2, 3, 7, 64])
def test_spans_give_each_line_once(tmp_path, monkeypatch, span_bytes):
    monkeypatch.setattr(line_rows, "SPAN_BYTES", span_bytes)
    monkeypatch.setattr(text, "_OVERHANG_BYTES", 1)
    rng = random.Random(span_bytes)
    for _ in range(15):
        body = "".join(rng.choices(["a", "é", "€", "long" * 4, "\n", "\r", "\r\n"], k=25))
        path = saved(tmp_path, rng.choice(["", "\ufeff"]) + body)
        expected = [line.rstrip("\n") for line in io.StringIO(body, newline=None)]
        assert list(TextLines(path, keep_blank=True, scan=False)) == expected


def test_a_bad_line_in_a_later_span_is_named_by_its_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(line_rows, "SPAN_BYTES", 4)
    _, (error,) = skipping(JSONLines(saved(tmp_path, "1\n2\n3\n{\n"), scan=False))
    assert "data, the line at byte 6: not JSON" in error


@scan_is_optional
def test_without_a_scan_nothing_is_read_ahead(tmp_path, opened, kind):
    body = body_of(kind, range(50))
    paths = [saved(tmp_path, body), saved(tmp_path, gzip.compress(body), "a.gz")]
    make, _, number = FORMATS[kind]
    rows = make(paths, scan=False, **({"types": {"n": int, "s": str}} if kind == "CSV" else {}))
    assert opened == []
    with pytest.raises(TypeError, match="no length"):
        len(rows)
    with fl.Loader(rows.shuffle(8).map(number).batch(10), workers=0) as loader:
        expected = list(loader)
        loader.set_epoch(0)
        first, state = next(iter(loader)), loader.state_dict()
        loader.load_state_dict(state)
        assert [first, *loader] == expected
    assert sorted(n for batch in expected for n in batch) == sorted([*range(50)] * 2)


def test_only_what_is_needed_is_read_ahead(tmp_path, opened):
    paths = [saved(tmp_path, gzip.compress(b"1 1:1\n2 1:1\n"), f"{n}.gz") for n in range(3)]
    TextLines(paths), LibSVM(paths, 1)
    assert opened == []
    CSV(paths, scan=False)
    assert opened == [str(paths[0])]
    CSV(paths)
    assert opened[1:] == list(map(str, paths))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(scans, "LEAST_KEPT_BYTES", 0)
    return tmp_path / "cache"


@every_format
def test_the_disk_cache_keeps_a_scan_until_the_file_changes(tmp_path, cache, opened, kind):
    make, _, number = FORMATS[kind]
    paths = [saved(tmp_path, body_of(kind, [n]), str(n)) for n in range(2)]
    make(paths)
    opened.clear()
    rows = make(paths)
    assert (list(opened), list(map(number, rows))) == ([], [0, 1])
    saved(tmp_path, body_of(kind, [5, 6]), "1")
    opened.clear()
    rows = make(paths)
    assert (list(opened), list(map(number, rows))) == ([str(paths[1])], [0, 5, 6])


def test_the_scan_of_a_small_file_is_not_worth_keeping(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(scans, "LEAST_KEPT_BYTES", 10)
    TextLines([saved(tmp_path, "a\n" * n, str(n)) for n in (1, 2, 5)])
    assert len(list(cache.rglob("*.cached"))) == 1


def test_ranks_that_start_together_scan_each_file_once(tmp_path, cache, opened):
    paths = [str(saved(tmp_path, body_of("JSONLines", range(500)), str(n))) for n in range(4)]
    with ThreadPoolExecutor(3) as ranks:
        assert list(map(len, ranks.map(JSONLines, [paths] * 3))) == [2000] * 3
    assert sorted(opened) == paths


@pytest.mark.slow
@scan_is_optional
def test_files_on_s3(monkeypatch, cache, opened, kind):
    monkeypatch.setattr(line_rows, "SPAN_BYTES", 50)
    monkeypatch.setattr(scans, "BLOCK_BYTES", 50)
    body = body_of(kind, range(20)) + b"\xff\n" + body_of(kind, [20])
    with serving_s3() as store:
        store.empty()
        urls = [store.write("a", body), store.write("b.gz", gzip.compress(body)[:-4])]
        for scan in (True, False):
            numbers, errors = outcome(kind, urls, scan=scan)
            assert (numbers, len(errors)) == ([*range(21)] * 2, 3)
            assert f"{urls[1]}, line 21: " in errors[1]
        opened.clear()
        FORMATS[kind][0](urls)
        assert opened == []
        store.write("a", body_of(kind, [7, 8]))
        assert outcome(kind, urls[0]) == ([7, 8], [])


def test_a_kept_scan_serves_only_the_same_arguments(tmp_path, cache):
    path = saved(tmp_path, "x\n1\n\n-999\n")
    assert (len(TextLines(path)), len(TextLines(path, keep_blank=True))) == (3, 4)
    assert [type(next(iter(CSV(path, missing=m)))["x"]) for m in ([], ["-999"])] == [int, float]
    path = saved(tmp_path, 'a\tb\n1\t"x"\n', "tabs")
    for _ in range(2):
        assert [next(iter(CSV(path, quote=q)))["b"] for q in (None, '"')] == ['"x"', "x"]


@every_format
def test_a_long_scan_shows_its_progress(tmp_path, monkeypatch, caplog, kind):
    path = saved(tmp_path, body_of(kind, range(9)))
    monkeypatch.setattr(scans, "_QUIET_SECONDS", 1e9)
    FORMATS[kind][0](path)
    assert caplog.messages == []
    monkeypatch.setattr(scans, "_QUIET_SECONDS", 0)
    FORMATS[kind][0](path)
    (message,) = caplog.messages
    assert f"{kind}: scanning file 1 of 1" in message
    assert ("scan=False" in message) == (kind != "LibSVM")


@scan_is_optional
def test_memory_does_not_follow_the_size_of_a_file(tmp_path, kind):
    line = {"JSONLines": b'{"n": "%s"}\n', "CSV": b"1,%s\n", "TextLines": b"%s\n"}[kind]
    path = saved(tmp_path, gzip.compress(line % (b"x" * 50_000) * 40, 1) * 10, "20 MB.gz")
    tracemalloc.start()
    try:
        rows = FORMATS[kind][0](path)
        count = sum(1 for _ in rows._node._read(text.Block(os.fspath(path))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (count, peak < 4 << 20) == (400, True)


@pytest.mark.parametrize("keep_blank", [False, True])
def test_any_choice_of_lines_is_read_as_in_a_stream(tmp_path, keep_blank):
    bodies = ["\ufeffa\r\n\r\n \n\ufeffb\rc\x0bd\u2028e\r\r\nf\0g\né", "\nh\ni\r"]
    paths = [tmp_path / f"{number}.txt" for number in range(len(bodies))]
    for path, body in zip(paths, bodies, strict=True):
        path.write_bytes(body.encode())
    lines = list(TextLines(paths, keep_blank=keep_blank, scan=False))
    source = TextLines(paths, keep_blank=keep_blank)
    assert (len(lines), list(source)) == (11 if keep_blank else 7, lines)
    assert [source[number] for number in range(len(lines))] == lines
    assert list(source.shuffle()) == list(fl.source(lines).shuffle())
