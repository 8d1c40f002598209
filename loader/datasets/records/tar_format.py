"""The headers of tar files: ustar, pax and GNU.

`tarfile` spends ten times as long on a header, and takes a damaged one for the archive's end.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from feedline.errors import DataError

BLOCK = 512
LARGEST_MEMBER = 2 << 30
LARGEST_HEADER = 16 << 20

_END = bytes(BLOCK)
_REGULAR = b"0\x007"
# Links, devices, folders and pipes, whose size field says nothing of the archive.
_WITHOUT_CONTENT = b"123456"
# Folders, GNU's listings of folders, and the archive's label.
_NO_FILES = b"5DV"
_SPARSE, _LONG_NAME = b"SL"
_PAX, _EXTENDING = b"xX", b"xXgLK"
_PAX_KEYS_IN_USE = re.compile(rb" (?:path=|size=|GNU\.sparse\.)")
_PAX_RECORD = re.compile(rb"(\d{1,10}) ([^=]+)=")
_ADLER_MODULUS = 65521


class Damage(DataError):
    """The bytes are no whole tar file."""


class Unsupported(DataError):
    """The tar file is whole, but no set of samples."""


def is_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    field = block[148:156]
    try:
        # The sum counts its own field as spaces.
        stated = _number(field) - 8 * ord(" ")
    except Damage:
        return False
    # Adler-32's lower half is one more than the sum of the bytes, and far quicker than `sum`.
    total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(field)
    is_unsigned = (total - stated) % _ADLER_MODULUS == 0
    return is_unsigned or stated == sum(struct.unpack("148b8x356b", block))


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for large numbers
        return int.from_bytes(field[1:], "big")
    try:
        if (number := int(field.partition(b"\0")[0].strip() or b"0", 8)) >= 0:
            return number
    except ValueError:
        pass
    raise Damage("a header's size is no number")


def members(
    file: BinaryIO, skip: Callable[[int], object], is_wanted: Callable[[str], object]
) -> Iterator[tuple[str, int, int, int]]:
    """Each wanted file's name, and the offsets of its first header, its content and its end.

    The caller reads or skips each content. All else is passed over with `skip`.
    """
    at = start = last_wanted = 0
    extended: dict[bytes, bytes] = {}
    while True:
        padding = -at % BLOCK
        header = file.read(padding + BLOCK)[padding:]
        at += padding + BLOCK
        if header == _END and start + BLOCK == at:
            return
        if not is_header(header):
            if len(header) < BLOCK:
                raise Damage("it ends too soon")
            raise Damage(f"the header at byte {at - BLOCK:,} is damaged")
        kind, size = header[156], _number(header[124:136])
        if kind in _EXTENDING:
            if at + size - start > LARGEST_HEADER:
                raise Damage(f"the headers at byte {start:,} are over the limit of 16 MiB")
            extended = _extension(file, kind, size) | extended
            at += size
            continue
        raw_name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] != b"ustar ":  # GNU's headers have times there
            raw_name = header[345:500].partition(b"\0")[0] + b"/" + raw_name
        if extended:
            raw_name = extended.get(b"GNU.sparse.name") or extended.get(b"path", raw_name)
            size = int(extended.get(b"size", size))
            kind = _SPARSE if b"GNU.sparse" in extended else kind
            extended = {}
        name = raw_name.decode("utf-8", "surrogateescape")
        size = 0 if kind in _WITHOUT_CONTENT else size
        if size > LARGEST_MEMBER:
            raise Unsupported(f"{name} is over the limit of 2 GiB. Split it.")
        if kind != _SPARSE and (kind in _NO_FILES or not is_wanted(name)):
            if start + size - last_wanted > LARGEST_MEMBER:
                raise Unsupported(
                    f"the members up to {name} that are no samples are over the limit of 2 GiB in "
                    "a row. Pack the shard without them."
                )
            skip(size)
        elif kind in _REGULAR:
            yield name, start, at, (last_wanted := at + size)
        else:
            raise Unsupported(
                f"{name} is a link or a special file. Pack the shard with "
                "`tar --dereference --hard-dereference`, and without `--sparse`."
            )
        at += size
        start = at + -at % BLOCK


def _extension(file: BinaryIO, kind: int, size: int) -> dict[bytes, bytes]:
    """What a header says about the member after it, by pax's keys."""
    data = file.read(size)
    if kind == _LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    fields: dict[bytes, bytes] = {}
    if kind in _PAX and _PAX_KEYS_IN_USE.search(data):  # most hold only times
        at = 0
        while at < len(data) and data[at]:
            record = _PAX_RECORD.match(data, at)
            if not record or not record.end() < (at := at + int(record[1])) <= len(data):
                raise Damage("a pax header is cut short or damaged")
            if record[2] in (b"path", b"size", b"GNU.sparse.name"):
                fields[record[2]] = data[record.end() : at - 1]
            if record[2].startswith(b"GNU.sparse."):
                fields[b"GNU.sparse"] = b""
        if not re.fullmatch(rb"\d{1,20}", fields.get(b"size", b"0")):
            raise Damage("a pax header's size is no number")
    return fields
