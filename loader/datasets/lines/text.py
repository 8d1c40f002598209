"""The lines of a text file, or of a part of one."""

import codecs
import io
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.errors import ArgumentError, DataError
from feedline.storage import compression, files

LONGEST_LINE = 1 << 26
# A small compressed file may hold a line that would take hours to pass over.
MOST_PASSED_OVER = 1 << 29
# How far a span's first read goes past its end, where its last line is likely to end.
_OVERHANG_BYTES = 16 << 10
# Text may hold a NUL, but these come from UTF-16, binary data or a hole in the file.
_STRAY_NULS = re.compile(r"^\0|\0[^\0]\0")
QUOTED = re.compile(r'"[^"]*"')
_ERRORS = "feedline.surrogates"
_COMPRESSED = "this is compressed. End its name with {!r}."
_OTHER_KINDS = {
    b"\xff\xfe\0\0": "this is UTF-32 text. Pass encoding='utf-32'.",
    b"\xff\xfe": "this is UTF-16 text. Pass encoding='utf-16'.",
    b"\xfe\xff": "this is UTF-16 text. Pass encoding='utf-16'.",
    b"\x1f\x8b": _COMPRESSED.format(".gz"),
    b"\x28\xb5\x2f\xfd": _COMPRESSED.format(".zst"),
    b"\xfd7zXZ": _COMPRESSED.format(".xz"),
    b"BZh91AY&SY": _COMPRESSED.format(".bz2"),
    b"\x04\x22\x4d\x18": _COMPRESSED.format(".lz4"),
    b"PK\x03\x04": "this is a zip archive or a workbook. Unpack it, or save it as text.",
    b"PAR1\x15": "this is Parquet. Read it with datasets.Parquet.",
}


class Block(NamedTuple):
    """Whole records of a file. Without a size, the whole file as a stream."""

    path: str
    offset: int = 0
    size: int | None = None
    line: int = 1
    # How many of the file's samples come before it.
    row: int = 0


class Span(NamedTuple):
    """The lines of a plain UTF-8 file that begin within these bytes."""

    path: str
    start: int
    stop: int


class Record(NamedTuple):
    """A line with its end, or a row of several. `line` is 0 where its number isn't known."""

    line: int
    offset: int
    size: int
    text: str
    problem: str = ""


def place(path: str, record: Record | Block) -> str:
    line = f"line {record.line}" if record.line else f"the line at byte {record.offset:,}"
    return f"{files.shown(path)}, {line}"


def fault(path: str, record: Record | Block, problem: object) -> DataError:
    return DataError(f"{place(path, record)}: {problem}")


def excerpt(record: Record) -> str:
    return reprlib.repr(record.text.strip())


def codec(owner: str, encoding: str) -> str:
    try:
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError) as error:
        raise ArgumentError(f"{owner}: {encoding!r} is not a known encoding.") from error


def is_streamed(path: str, encoding: str) -> bool:
    return encoding != "utf-8" or compression.is_compressed(path)


def lines(block: Block | Span, encoding: str) -> Iterator[Record]:
    """Every line, with its `problem` if it isn't text. Offsets count UTF-8 bytes.

    Raises DamagedStream where a compressed file breaks off, and DataError for a file of another
    kind.
    """
    if isinstance(block, Span):
        block, data = _whole_lines(block)
        return decoded(block, encoding, data)
    return decoded(block, encoding, None if block.size is None else read(block))


def read(block: Block) -> bytes:
    assert block.size is not None
    if len(data := files.read(block.path, block.offset, block.size)) < block.size:
        raise changed(block)
    return data


def sound_lines(data: bytes) -> list[str]:
    """UTF-8 text as lines without their ends. Raises ValueError if `decoded` must judge one."""
    if len(data) > LONGEST_LINE or b"\0" in data or data.startswith(codecs.BOM_UTF8):
        raise ValueError
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.decode().removesuffix("\n").split("\n")


def changed(block: Block) -> DataError:
    return fault(block.path, block, "the file has shrunk or changed. Make the data set again.")


def _whole_lines(span: Span) -> tuple[Block, bytes]:
    """A line that is too long is cut, once enough has been read to show that."""
    # The byte before the span tells whether a line begins at its start.
    offset = max(span.start - 1, 0)
    size, asked = span.stop - offset, span.stop - offset + _OVERHANG_BYTES
    data = bytearray(files.read(span.path, offset, asked))
    if len(data) < size:
        raise changed(Block(span.path, span.start, line=0))
    first = (_line_end(data, 0) or size) if span.start else 0
    if first >= size:
        return Block(span.path), b""
    decode = codecs.getincrementaldecoder("utf-8")(_ERRORS).decode
    searched, characters = size - 1, 0
    # A CR at the very end may be half of a CRLF.
    while (end := _line_end(data, searched) or len(data)) == len(data) == asked:
        if characters > LONGEST_LINE:
            break
        searched, more = asked - 1, min(asked - size, 1 << 22)
        data += (piece := files.read(span.path, offset + asked, more))
        asked, characters = asked + more, characters + len(decode(piece))
    block = Block(span.path, offset + first, end - first, 0 if span.start else 1)
    return block, bytes(memoryview(data)[first:end])


def _line_end(data: bytearray, start: int) -> int:
    """Where the next line begins, or 0. A regular expression would search 100 times as long."""
    feed = data.find(b"\n", start)
    return data.find(b"\r", start, len(data) if feed < 0 else max(feed - 1, 0)) + 1 or feed + 1


def _as_surrogates(error: Any) -> tuple[str, int]:
    """Like "surrogateescape", which gives up on UTF-16."""
    return "".join(chr(0xDC00 + b) for b in error.object[error.start : error.end]), error.end


codecs.register_error(_ERRORS, _as_surrogates)


def decoded(block: Block, encoding: str, data: bytes | None) -> Iterator[Record]:
    """The lines of `data`, which was read from the block, or without it those of the file."""
    path, offset, _, number, _ = block
    step, passed_over = 1 if number else 0, 0
    raw = files.opened(path) if data is None else io.BytesIO(data)
    with raw, io.TextIOWrapper(compression.decompressed(raw, path), encoding, _ERRORS, "") as file:
        try:
            while text := file.readline(LONGEST_LINE + 1):
                size, problem = len(text), ""
                if not text.isascii():
                    try:
                        size = len(text.encode())
                    except UnicodeEncodeError:
                        size, problem = len(text.encode(errors="replace")), _not_text(encoding)
                if "\0" in text and _STRAY_NULS.search(text):
                    problem = _not_text(encoding)
                if is_too_long := len(text) > LONGEST_LINE:
                    problem = f"over {LONGEST_LINE:,} characters. Split the line."
                if not offset and encoding == "utf-8":
                    _refuse_other_kinds(block, text[:16].encode(errors="surrogateescape"))
                if text := text if offset else text.removeprefix("\ufeff"):
                    # Record(...) would make a scan a quarter slower.
                    yield tuple.__new__(Record, (number, offset, size, text, problem))
                while is_too_long and text and text[-1] not in "\r\n":
                    passed_over += len(text)
                    if passed_over > MOST_PASSED_OVER and compression.is_compressed(path):
                        raise compression.DamagedStream(
                            f"lines that are too long have over {MOST_PASSED_OVER:,} characters "
                            "so far, so the rest of the file isn't read. Split them."
                        )
                    text = file.readline(1 << 20)
                    size += len(text.encode(errors="replace"))
                number, offset = number + step, offset + size
        except UnicodeError as error:  # UTF-16 that lacks its byte order mark
            problem = f"this is not {encoding} text ({error}). Check encoding=."
            raise fault(path, block, problem) from error
        except compression.DamagedStream as error:
            where = place(path, block._replace(line=number))
            raise compression.DamagedStream(f"{where}: {error}") from error


def _not_text(encoding: str) -> str:
    return f"this is not {encoding} text. Correct it, or pass encoding=, such as 'cp1252'."


def _refuse_other_kinds(block: Block, head: bytes) -> None:
    for signature, problem in _OTHER_KINDS.items():
        if head.startswith(signature):
            raise fault(block.path, block, problem)
