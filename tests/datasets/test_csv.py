"""CSV against `csv` and pyarrow."""

import csv
import gzip
import io
import math
import random
import re
import struct
import sys
import tracemalloc

import pyarrow.csv
import pytest
from text_files import saved, skipping

import feedline as fl
from feedline.datasets import CSV
from feedline.datasets.lines import csv_rows, delimited, scans

pytestmark = pytest.mark.filterwarnings("error::feedline.errors.FeedlineWarning")
either_way = pytest.mark.parametrize("scan", [True, False])


@either_way
@pytest.mark.parametrize("quote", ['"', "'"])
def test_whatever_csv_writes_is_read_back(tmp_path, monkeypatch, quote, scan):
    monkeypatch.setattr(scans, "BLOCK_BYTES", 40)
    rng, out = random.Random(0), io.StringIO()
    rows = [
        {"n": n, **{c: "".join(rng.choices("ab ,\"'\n\r\té", k=rng.randrange(6))) for c in "xy"}}
        for n in range(300)
    ]
    writer = csv.DictWriter(out, "nxy", quotechar=quote)
    writer.writeheader()
    writer.writerows(rows)
    assert list(CSV(saved(tmp_path, out.getvalue()), quote=quote, scan=scan)) == rows


@either_way
def test_a_quotation_mark_in_a_tab_separated_file(tmp_path, scan):
    body = 'n\ttext\n1\t"Well\n2\tmore\n3\tthe end"\n4\tx\n'
    path = saved(tmp_path, body)
    plain = csv.DictReader(io.StringIO(body), delimiter="\t", quoting=csv.QUOTE_NONE)
    assert list(CSV(path, delimiter="\t", quote=None, types={"n": str}, scan=scan)) == list(plain)
    rows = CSV(path, delimiter="\t", quote='"', types={"n": str}, scan=scan)
    assert list(rows) == list(csv.DictReader(io.StringIO(body), delimiter="\t"))


@either_way
@pytest.mark.parametrize(
    ("mark", "cell"),
    [("\t", '"Quoted"'), ("\t", '"Wow" they said'), ("\t", '"a\n2\tb"'), ("|", '"a\n2|b"')],
)
def test_a_quotation_mark_that_may_be_text_is_refused(tmp_path, mark, cell, scan):
    with pytest.raises(fl.DataError, match=r"""line 2: .*quote=None.*quote='"'"""):
        CSV(saved(tmp_path, f"n{mark}text\n1{mark}{cell}\n"), delimiter=mark, scan=scan)


def test_a_quotation_mark_that_has_one_meaning_is_read(tmp_path):
    assert list(CSV(saved(tmp_path, 'n\ts\n1\t12" long\n'))) == [{"n": 1, "s": '12" long'}]
    assert list(CSV(saved(tmp_path, 'n|s\n1|"a|\nb"\n'))) == [{"n": 1, "s": "a|\nb"}]


@either_way
@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_a_quoted_header_shows_that_marks_enclose_cells(tmp_path, monkeypatch, quoting, scan):
    monkeypatch.setattr(scans, "BLOCK_BYTES", 1)
    rows, out = [{"n": 1, "s": '"a"\tb'}, {"n": 2, "s": "c\nd"}], io.StringIO()
    writer = csv.DictWriter(out, "ns", delimiter="\t", quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert list(CSV(saved(tmp_path, out.getvalue()), scan=scan)) == rows


def test_without_a_scan_a_later_file_is_refused_when_it_is_read(tmp_path):
    paths = [saved(tmp_path, "a\tb\n1\tx\n", "1"), saved(tmp_path, 'a\tb\n1\t"x\n2\ty"\n', "2")]
    rows = CSV(paths, delimiter="\t", scan=False)
    with pytest.raises(fl.SampleError, match=r"2, line 2: .*quote=None"):
        list(rows)


def test_text_after_a_closing_quote_is_a_bad_sample(tmp_path):
    rows, (error,) = skipping(CSV(saved(tmp_path, 'n,text\n1,"Hi" she said\n2,"a,b"\n')))
    assert (rows, "line 2: text follows" in error) == ([{"n": 2, "text": "a,b"}], True)


@either_way
@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("t.tsv", "n\ts, t\n1\ta,b\n2\tc,d\n"),
        ("t.TAB.gz", "n\ts, t\n1\ta,b\n2\tc,d\n"),
        ("t.tsv", 'n,"s, t"\n1,"a,b"\n2,"c,d"\n'),
        ("t.csv", "\ufeffsep=;\r\nn;s, t\r\n1;a,b\r\n2;c,d\r\n"),
        ("t.csv", "sep=:\nn:s, t\n1:a,b\n2:c,d\n"),
        ("t.csv", '\n"n";"s, t"\n1;a,b\n;\n2;"c,d"\n'),
        ("t.txt", 'n|"s, t"\n1|a,b\n2|c,d\n'),
    ],
)
def test_a_delimiter_that_the_file_shows_needs_no_argument(tmp_path, monkeypatch, name, body, scan):
    monkeypatch.setattr(scans, "BLOCK_BYTES", 1)
    path = saved(tmp_path, gzip.compress(body.encode()) if name.endswith("gz") else body, name)
    assert list(CSV(path, scan=scan)) == [{"n": 1, "s, t": "a,b"}, {"n": 2, "s, t": "c,d"}]


@either_way
def test_each_file_has_its_own_delimiter(tmp_path, scan):
    paths = [saved(tmp_path, f"1{mark}x\n2{mark}y\n", str(ord(mark))) for mark in ",;\t|"]
    rows = CSV(paths, names=["n", "s"], scan=scan)
    assert list(rows) == [{"n": 1, "s": "x"}, {"n": 2, "s": "y"}] * 4


def test_one_column_and_excels_line_with_arguments(tmp_path):
    assert list(CSV(saved(tmp_path, "s\na,b\n", "t.tsv"))) == [{"s": "a,b"}]
    assert list(CSV(saved(tmp_path, "a;b\n"), names=["s"])) == [{"s": "a;b"}]
    for options in {"delimiter": ";"}, {"delimiter": ";", "skip_rows": 1}:
        assert list(CSV(saved(tmp_path, "sep=;\na;b\n1;2\n"), **options)) == [{"a": 1, "b": 2}]


@either_way
def test_missing_words(tmp_path, scan):
    path = saved(tmp_path, "x,s\n1,a\nNA,NA\n n/a ,b\n2,\n")
    with pytest.raises(fl.DataError, match=r"line 3: 'x' has 'NA'.*missing=\['NA', 'n/a'\]"):
        CSV(path, scan=scan)
    rows = CSV(path, missing=["NA", "n/a"], scan=scan)
    assert repr([tuple(row.values()) for row in rows]) == repr(
        [(1.0, "a"), (math.nan, ""), (math.nan, "b"), (2.0, "")]
    )
    assert [row["x"] for row in CSV(path, types={"x": str}, scan=scan)] == ["1", "NA", " n/a ", "2"]


def test_text_that_here_and_there_looks_like_a_number(tmp_path):
    path = saved(
        tmp_path, "title,country\nEmma,NA\n1984,DE\nInfinity,FR\nDune,US\n3.14,NA\nIt,IT\n"
    )
    assert list(CSV(path)) == pyarrow.csv.read_csv(path).to_pylist()


@pytest.mark.parametrize("cell", ["about 3", "#DIV/0!", "\uff13", '"1,234.5"'])
def test_a_word_among_numbers_is_refused_until_the_type_is_given(tmp_path, cell):
    path = saved(tmp_path, f"x\n1\n2.5\n{cell}\n")
    with pytest.raises(fl.DataError, match=r"line 4: 'x' has .* types="):
        CSV(path)
    assert list(CSV(path, types={"x": str})) == pyarrow.csv.read_csv(path).to_pylist()


@either_way
@pytest.mark.parametrize(
    "body",
    [
        "a,b\n1,x\n,\n2,y\n,\n,\n",
        ',\r\na,b\r\n1,x\r\n"",""\r\n2,y\r\n,,,\r\n',
        "a,b,,\n1,x,,\n,,,\n2,y,,\n",
        "a,b\n1,x,\n2,y\n",
    ],
)
def test_empty_rows_and_columns_as_spreadsheets_save_them(tmp_path, body, scan):
    rows = CSV(saved(tmp_path, body), scan=scan)
    assert repr(list(rows)) == repr([{"a": 1, "b": "x"}, {"a": 2, "b": "y"}])


@either_way
@pytest.mark.parametrize("block_bytes", [1, 30, 1000])
@pytest.mark.parametrize("later", ["w", '"w"'])
@pytest.mark.parametrize("line", [b"3", b"3,x,y", b'3,"cut', b"3,caf\xe9", b"\0\0\0\0"])
def test_a_bad_line_is_one_bad_sample(tmp_path, monkeypatch, line, later, block_bytes, scan):
    monkeypatch.setattr(scans, "BLOCK_BYTES", block_bytes)
    body = b"n,s\n1,w\n" + line + "".join(f"\n{n},{later}" for n in range(2, 9)).encode()
    rows, (error,) = skipping(CSV(path := saved(tmp_path, body), scan=scan))
    assert rows == [{"n": n, "s": "w"} for n in range(1, 9)]
    assert f"{path}, line 3: " in error


def test_an_open_quote_holds_few_lines_and_takes_linear_time(tmp_path, monkeypatch):
    rows, errors = skipping(CSV(saved(tmp_path, "a,b\n1,x\n" + 'a","b\n' * 5000)))
    assert (rows, len(errors)) == ([{"a": 1, "b": "x"}], 2)
    assert "line 4: up to line 5002" in errors[1]
    monkeypatch.setattr(csv_rows, "MOST_LINES_IN_ROW", 3)
    with pytest.raises(fl.DataError, match=r"line 2: .* not closed within 3 lines.*quote=None"):
        CSV(saved(tmp_path, 'a,b\n0,"x\n' + "1,y\n" * 9))


@either_way
@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([-(2**63), 2**63 - 1, 0, -1], "int64"),
        ([2**64 - 1, 2**63, 0, 1], "uint64"),
        ([True, False, False, True], "bool"),
        ([10**20, 0.5, -(10**19), 1], "float64"),
    ],
)
def test_a_column_keeps_its_values_and_has_one_dtype(tmp_path, cells, dtype, scan):
    path = saved(tmp_path, "".join(f"{cell}\n" for cell in ["x", *cells]))
    options = pyarrow.csv.ConvertOptions(column_types={"x": dtype})
    assert pyarrow.csv.read_csv(path, convert_options=options)["x"].to_pylist() == cells
    batches = [batch["x"] for batch in CSV(path, scan=scan).batch(2).collate()]
    assert [(x.dtype, x.tolist()) for x in batches] == [(dtype, cells[:2]), (dtype, cells[2:])]


@pytest.mark.parametrize("cells", [(2**64, 1), (2**63, -1), (-(2**63) - 1, 1), ("9" * 5000, 1)])
def test_integers_that_no_dtype_holds_stay_text(tmp_path, cells):
    rows = CSV(saved(tmp_path, "x\n{}\n{}\n".format(*cells)))
    assert [row["x"] for row in rows] == list(map(str, cells))


def test_booleans_with_gaps_and_among_words(tmp_path):
    path = saved(tmp_path, "a,b\nTRUE,true\n,perhaps\nfalse,false\n")
    assert repr(list(CSV(path))) == repr(pyarrow.csv.read_csv(path).to_pylist())


@pytest.mark.parametrize(
    ("first", "later"), [(1, "2024_01"), (0.5, "1_0.5"), (2**63, -1), (True, "perhaps")]
)
def test_a_later_cell_is_not_bent_to_fit(tmp_path, monkeypatch, first, later):
    monkeypatch.setattr(delimited, "FIRST_ROWS", 1)
    rows, (error,) = skipping(CSV(saved(tmp_path, f"x\n{first}\n{later}\n"), scan=False))
    assert (rows, f"line 3: 'x' is '{later}'" in error) == ([{"x": first}], True)


@either_way
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"a;b\n1;2;3\n", "line 1.*delimiter=';'"),
        (b"a;b, c\n1;2,5\n", "line 1.*delimiter=';' or delimiter=','"),
        (b"Title\na,b\n1,2\n", "line 2.*skip_rows"),
        (b"Title,,\n,,\na,b,c\n1,2,3\n", "line 3.*skip_rows"),
        (b"By,me\n" + b"a,b,c\n" * 9, "line 2.*skip_rows"),
        (b"a,\xe9\n1,2\n", "line 1.*encoding"),
        (b"a,a\n1,2\n", "line 1.*repeated"),
        (b"1,2\n3,4\n", "line 1.*names="),
        (b"", "no header"),
    ],
)
def test_another_layout_is_refused_with_its_option(tmp_path, body, message, scan):
    with pytest.raises(fl.DataError, match=message):
        CSV(saved(tmp_path, body), scan=scan)


@pytest.mark.parametrize(("given", "used"), [("\t", ","), (",", "\t"), (";", "|")])
def test_a_wrong_delimiter_is_refused(tmp_path, given, used):
    path = saved(tmp_path, f"a{used}b\nx{used}y\n")
    with pytest.raises(fl.DataError, match=re.escape(f"Pass delimiter={used!r}")):
        CSV(path, delimiter=given)
    assert len(list(CSV(path, delimiter=given, names=["a"], skip_rows=1))) == 1


def test_a_scan_holds_little_of_each_file(tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "_FILES_AT_ONCE", 2)
    header = ",".join(f"c{n}" for n in range(200))
    paths = [saved(tmp_path, f"{header}\n{'1,' * 200}\n", str(n)) for n in range(20)]
    paths.append(saved(tmp_path, f"{header}\n{'0.5,' * 200}\n"))
    tracemalloc.start()
    try:
        rows, peak = CSV(paths), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (repr(next(iter(rows))["c7"]), peak < 1 << 20) == ("1.0", True)


@either_way
def test_files_are_matched_by_their_headers(tmp_path, scan):
    bodies = ["", "a,b\n1,x\n", "b,a\ny,2\n", "a,c\n3,z\n"]
    paths = [saved(tmp_path, body, str(n)) for n, body in enumerate(bodies)]
    assert repr(list(CSV(paths[:3], scan=scan))) == repr([{"a": 1, "b": "x"}, {"a": 2, "b": "y"}])
    assert [row["a"] for row in CSV(paths, ["a"], scan=scan)] == [1, 2, 3]
    with pytest.raises(fl.FeedlineError, match=r"3: the header is \['a', 'c'\].*columns="):
        list(CSV(paths, scan=scan))


def test_without_a_scan_types_come_from_the_first_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "FIRST_ROWS", 2)
    path = saved(tmp_path, gzip.compress(b"Title\nx\n1\n2\n2.5\n3\n"), "a.gz")
    rows, (error,) = skipping(CSV(path, skip_rows=1, scan=False))
    assert repr([row["x"] for row in rows]) == "[1, 2, 3]"
    assert "line 5: 'x' is '2.5', no int. Check types=" in error
    floats = CSV(path, skip_rows=1, types={"x": float}, scan=False)
    assert list(floats) == list(CSV(path, skip_rows=1)) == [{"x": x} for x in (1, 2, 2.5, 3)]


@pytest.mark.parametrize(
    "option",
    [{"quote": ""}, {"quote": ","}, {"missing": "NA"}, {"missing": [-999]}, {"scan": "no"}],
)
def test_a_wrong_option_is_named(tmp_path, option):
    with pytest.raises(fl.ArgumentError, match=next(iter(option))):
        CSV(saved(tmp_path, "a\n1\n"), **option)


@pytest.mark.slow
def test_fuzzed_files_lose_no_row_without_a_word(tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "BLOCK_BYTES", 25)
    rng = random.Random(0)
    for _ in range(100):
        body = bytearray(b"".join(b'%d,"a,b",c\n' % n for n in range(8)))
        body[rng.randrange(len(body))] = rng.choice(b'",\n\r\0\xffx')
        source = CSV(saved(tmp_path, bytes(body)), names=["n", "s", "t"], types={"n": str})
        rows, errors = skipping(source)
        assert len(rows) >= (6 if errors else 8)
        assert all(", line " in error for error in errors)


USUAL_CELLS = [
    ["0", "1", "17", "-3", "250"],
    ["0.5", "-1e-3", "2", "3.25E2", "0.1234567890123456789", "1.7976931348623157e308"],
    ["0.5", "", "7", "NA"],
    ["true", "False", "TRUE"],
    ["true", "", "false"],
    ["1", str(2**63), str(2**64 - 1)],
    ["-1", str(2**63 - 1), str(-(2**63))],
    ["a", "b c", "", "é", '"x,y"', '"say ""hi"""', "NA"],
]
AWKWARD_CELLS = [
    *["+5", "-0", "+0", "007", "-07", "00.5", "0e0", "1_0", "0x1F", "0X1f", "1.", ".5"],
    *[".", "-", "+", "+-5", "--5", "1e", "1e+", "1e999", "1e-999", "1d5"],
    *["nan", "-nan", "NaN", "+nan", "nan(1)", "inf", "-Infinity", "+INF"],
    *["infinit", "NA", "null", "-999", "tRuE", "yes", "\uff13"],
    *map(str, [2**53 + 1, -(2**53) - 1, 2**63, 2**64, -(2**63) - 1, "9" * 400]),
    *["", " ", " 1", "1 ", "\t1", "1 2", "\xa01", "\x1c", "\x85", "\u2003", " NA ", " -999"],
    *['"1"', '""', '" "', '"1,5"', '"a\nb"', '"a\r\n\r\nb"', '"1"2', '"open', '12"', ' "1"'],
    *["\0", "a\0b", "\0a\0", "\ufeff1", "\udcff", "\\", "#"],
]


def awkward_table(rng, folder):
    """The path of a table with a few awkward cells and lines, and the options for reading it."""
    kinds, mark = rng.choices(USUAL_CELLS, k=rng.randint(1, 3)), rng.choice(",,,;\t|")
    names = list("abc"[: len(kinds)])
    rows = [[rng.choice(cells) for cells in kinds] for _ in range(rng.randint(1, 40))]
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        rng.choice(rows)[rng.randrange(len(names))] = rng.choice(AWKWARD_CELLS)
    for _ in range(rng.choice([0, 0, 1])):
        odd = [[], [" "], [""] * len(names), ['""'] * len(names), [" "] * len(names), ["1"] * 4]
        rows.insert(rng.randrange(len(rows) + 1), rng.choice(odd))
    options = {"delimiter": mark, "scan": rng.random() < 0.8}
    for name, value, chance in [
        ("names", names, 0.2),
        ("missing", ["NA", "-999"], 0.7),
        ("quote", rng.choice([None, '"', '"']), 0.4),
        ("columns", rng.sample(names, rng.randint(1, len(names))), 0.3),
        ("types", {"a": rng.choice([int, float, float, bool, str])}, 0.3),
        ("encoding", rng.choice(["utf-16", "cp1252"]), 0.1),
    ]:
        if rng.random() < chance:
            options[name] = value
    end = mark * (rng.random() < 0.05) + rng.choice(["\n", "\n", "\r\n", "\r"])
    body = end.join(map(mark.join, rows if "names" in options else [names, *rows]))
    body = "\ufeff" * (rng.random() < 0.1) + body + rng.choice([end, ""])
    encoding = options.get("encoding", "utf-8")
    data = body.encode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")
    if rng.random() < 0.15:
        return saved(folder, gzip.compress(data)[: rng.choice([None, -12])], "t.gz"), options
    return saved(folder, data, "t"), options


def all_that_shows(path, options, shuffles):
    """Each sample's exact values and origin, and the bad samples; or else the refusal."""

    def exact(value):
        return type(value), struct.pack("d", value) if type(value) is float else value

    try:
        rows = CSV(path, **options)
    except fl.FeedlineError as error:
        return str(error)
    rows = rows.shuffle(24, seed=0) if shuffles else rows
    with fl.Loader(rows, workers=0, seed=0, on_error="skip") as loader:
        found = []
        try:
            for row in loader:
                found.append(([(k, exact(v)) for k, v in row.items()], repr(loader.info.origins)))
        except fl.FeedlineError as error:
            found.append(str(error))
        return found, [error.message for error in loader.errors]


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 200), marks=pytest.mark.slow)])
def test_awkward_tables_are_read_alike_with_and_without_pyarrow(tmp_path, monkeypatch, seeds):
    monkeypatch.setattr(csv_rows, "LEAST_RUN_BYTES", 1)
    monkeypatch.setattr(csv_rows, "LEAST_RUN_LINES", 1)
    read_csv, calls = pyarrow.csv.read_csv, []
    monkeypatch.setattr(pyarrow.csv, "read_csv", lambda *a: calls.append(1) or read_csv(*a))
    for seed in seeds:
        rng = random.Random(seed)
        case = *awkward_table(rng, tmp_path), rng.random() < 0.3
        monkeypatch.setattr(scans, "BLOCK_BYTES", rng.choice([30, 150, 1 << 20]))
        monkeypatch.setattr(csv_rows, "_RUN_LINES", rng.choice([1, 5, 100]))
        with monkeypatch.context() as plain:
            plain.setitem(sys.modules, "pyarrow", None)
            plain.setattr(delimited, "_LEAST_TABLE_ROWS", rng.choice([1, 1000]))
            expected = all_that_shows(*case)
        assert all_that_shows(*case) == expected, seed
    assert len(calls) > len(seeds)


@pytest.mark.parametrize(("name", "scan"), [("t", True), ("t", False), ("t.gz", True)])
def test_a_clean_table_is_not_cut_row_by_row(tmp_path, monkeypatch, name, scan):
    body = "n,x,s\n" + "".join(f'{n},{n / 4 if n % 9 else ""},"a,{n}"\r\n' for n in range(2500))
    path = saved(tmp_path, gzip.compress(body.encode()) if name == "t.gz" else body, name)
    monkeypatch.setattr(delimited, "FIRST_ROWS", 2)
    reader, cut = csv.reader, []
    monkeypatch.setattr(
        csv, "reader", lambda *a, **k: (cut.append(r) or r for r in reader(*a, **k))
    )
    (batch,) = CSV(path, scan=scan).batch(2500).collate()
    expected = pyarrow.csv.read_csv(path)
    assert (batch["n"].dtype, batch["n"].tolist()) == ("int64", expected["n"].to_pylist())
    assert batch["x"].tobytes() == expected["x"].to_numpy().tobytes()
    assert batch["n"].flags.writeable
    assert (batch["s"], len(cut) < 10) == (expected["s"].to_pylist(), True)


@pytest.mark.slow
@pytest.mark.parametrize("missing", [[], ["-999", "NA"]])
def test_each_awkward_cell_is_read_alike_among_all_usual_ones(tmp_path, monkeypatch, missing):
    monkeypatch.setattr(csv_rows, "LEAST_RUN_BYTES", 1)
    monkeypatch.setattr(csv_rows, "LEAST_RUN_LINES", 1)

    def values(path, types):
        try:
            rows = [row["a"] for row in CSV(path, types=types, missing=missing)]
        except fl.FeedlineError as error:
            return str(error)
        return [(repr(x), type(x) is float and math.copysign(1, x)) for x in rows]

    given = [(USUAL_CELLS[n], {"a": kind}) for n, kind in [(0, int), (1, float), (4, bool)]]
    for cells, types in [*((cells, None) for cells in USUAL_CELLS[:3]), *given]:
        for cell in AWKWARD_CELLS:
            body = "a,b\n" + "".join(f"{each},1\n" for each in [*cells, cell, cells[0]])
            path = saved(tmp_path, body.encode(errors="surrogateescape"))
            with monkeypatch.context() as plain:
                plain.setitem(sys.modules, "pyarrow", None)
                expected = values(path, types)
            assert values(path, types) == expected, (cell, types)
