"""Tar files in WebDataset's convention: adjacent members with one key are one sample.

Their headers (ustar, pax and GNU) are read here. `tarfile` spends ten times as long on one, and
takes a damaged one for the archive's end.
"""

import contextlib
import io
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any, BinaryIO

from feedline.datasets.blocks import BlockRows
from feedline.datasets.file_sources import RestIsLost, ScannedIndex, scanned
from feedline.errors import DataError
from feedline.graph.user_context import current_epoch
from feedline.ops.sources import Source
from feedline.storage import compression, files

BLOCK = 512
LARGEST_MEMBER = 2 << 30
LARGEST_HEADER = 16 << 20
LARGEST_SAMPLE, MOST_MEMBERS, LONGEST_PADDING = 2 << 30, 100_000, 64 << 20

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
_PLAIN_MAGIC, _MAGIC_OFFSET = b"ustar", 257
_PIECE_BYTES = 1 << 20
_NO_SAMPLES = "none of its members is a sample. Name them KEY.EXTENSION, or leave the shard out."
_METADATA = re.compile(r"(?:\./)?__[^/]*__(?:$|/)")

# Whether the member of this name belongs to a sample.
Rule = Callable[[str], bool]


class Damage(DataError):
    """The bytes are no whole tar file."""


class Unsupported(DataError):
    """The tar file is whole, but no set of samples."""


class _Joined(Unsupported):
    """Something follows the archive's end."""


class _NoSamples(Unsupported):
    """One bad sample even with random access, so that the other shards can be read."""


class TarShards(BlockRows):
    """The samples of WebDataset's tar files: a dict of `"__key__"` and each member's bytes.

    Adjacent members with one key are one sample. The key ends at the first dot of the base name,
    and the rest, in lower case, names the field. Follow it with `decode()`. Plain local tars have
    random access. Compressed or remote ones are streamed.

    Examples:
        >>> import tarfile
        >>> from pathlib import Path
        >>> with tarfile.open("shard.tar", "w") as tar:
        ...     for name, content in {"a.txt": "a cat", "a.cls": "3"}.items():
        ...         _ = Path(name).write_text(content)
        ...         tar.add(name)
        >>> datasets.TarShards("shard.tar")[0]
        {'__key__': 'a', 'txt': b'a cat', 'cls': b'3'}

    Notes:
        A leading `./` is no part of the key. Folders, hidden files, members without an extension
        and top-level names such as `__meta__/` are passed over, up to 2 GiB in a row. A shard with
        nothing else is one bad sample. A cut or a damaged header is one bad sample too, which
        stands for the sample that it interrupts and the rest of the shard.

        A key that comes again later is another sample. If the two share no extension, they are
        taken for one sample of an unsorted tar, and refused.

        Also refused are a link or special file with a sample's name, a sparse file, a second tar
        joined with `cat`, over 16 MiB of headers for one member, and over 64 MiB of zeros after the
        end. A sample may have 2 GiB, in 100,000 members.
    """

    def __init__(self, paths: files.Paths, *, storage_options: files.StorageOptions = None) -> None:
        shards = files.expand("TarShards", paths, storage_options)
        is_plain = not any(map(files.is_url, shards)) and all(map(_is_plain, shards))
        shards = files.all_pinned(shards) if is_plain else shards
        indexed = Source(_Index(shards, _is_field), "TarShards") if is_plain else None
        super().__init__(shards, _Reader(), indexed)


def _is_plain(shard: str) -> bool:
    return files.read(shard, _MAGIC_OFFSET, len(_PLAIN_MAGIC)) == _PLAIN_MAGIC


class _Reader:
    __name__ = "TarShards"  # as `explain`, warnings and errors show it

    def __call__(self, shard: str) -> Iterator[dict[str, Any]]:
        is_earlier = (epoch := current_epoch()) and epoch.settings.as_written
        return read_shard(shard, _was_field if is_earlier else _is_field)


def _is_field(name: str) -> bool:
    base = name.rpartition("/")[2]
    return base.find(".") > 0 and not ("__" in name and _METADATA.match(name))


def _was_field(name: str) -> bool:
    """For the epoch of a state of format 1 or 2, whose positions count all visible files."""
    return name.rpartition("/")[2][:1] not in ("", ".")


def _split(name: str) -> tuple[str, str]:
    """A member's key and extension."""
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, extension = base.partition(".")
    return (folder.rstrip("/") or folder) + slash + stem, extension.lower()


class _Keys:
    """Tells a key that is used again from a sample that is torn apart, whose parts share no field.

    It keeps hashes, since names may be long.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._fields: dict[int, frozenset[int]] = {}
        self._shared: dict[frozenset[int], frozenset[int]] = {}

    def checked(self, sample: dict[str, Any]) -> dict[str, Any]:
        key, fields = sample["__key__"], frozenset(map(hash, sample))
        if earlier := self._fields.get(hash(key)):
            if len(earlier & fields) == 1:  # "__key__"
                raise Unsupported(
                    f"the members of {key!r} are not adjacent. Pack the shard with "
                    "`tar --sort=name`, or give other samples other keys."
                )
            if self._rule is _was_field:
                raise Unsupported(
                    f"the key {key!r} comes again, which ended the shard in the release that saved "
                    'the loaded state. Pass on_error="skip" for this epoch, or begin the next.'
                )
        self._fields[hash(key)] = self._shared.setdefault(fields, fields)
        return sample


def _samples(
    file: BinaryIO, rule: Rule, with_content: bool
) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each sample, with the offsets of its first header and of its end."""
    keys, has_members = _Keys(rule), False
    take = compression.read_up_to if with_content else _seek_past
    skip = _drop if with_content else _seek_past
    sample: dict[str, Any] = {}
    current, first, last, limit = None, 0, 0, 0
    for name, start, offset, stop in _members(file, rule):
        if name is None:
            has_members = True
            skip(file, stop - offset)
            continue
        key, extension = _split(name)
        if key != current:
            if sample:
                yield keys.checked(sample), first, last
            sample, current, first, limit = {"__key__": key}, key, start, offset + LARGEST_SAMPLE
        if extension in sample:
            raise Unsupported(f"the sample {key!r} has {extension!r} twice. Rename {name}.")
        if stop > limit or len(sample) > MOST_MEMBERS:
            what = "2 GiB" if stop > limit else f"{MOST_MEMBERS:,} members"
            raise Unsupported(f"the sample {key!r} is over the limit of {what}. Split it.")
        size, last = stop - offset, stop
        # A content that is cut short shows at the next header, before its sample is given.
        sample[extension] = take(file, size)
    # A compressed file's checksum is checked only at its end.
    padding = 0
    while rest := file.read(_PIECE_BYTES):
        if rest.count(0) < len(rest):
            raise _Joined
        if (padding := padding + len(rest)) > LONGEST_PADDING:
            raise Unsupported("the zeros after its end are over the limit of 64 MiB. Pack it anew.")
    if sample:
        yield keys.checked(sample), first, last
    elif has_members and rule is _is_field:
        raise _NoSamples(_NO_SAMPLES)


def _seek_past(file: BinaryIO, size: int) -> None:
    file.seek(size, os.SEEK_CUR)


def _drop(file: BinaryIO, size: int) -> None:
    for done in range(0, size, _PIECE_BYTES):
        file.read(min(size - done, _PIECE_BYTES))


def _fault(shard: str, error: DataError) -> DataError:
    shown = files.shown(shard)
    if isinstance(error, _Joined):
        return DataError(
            f"{shown} goes on after its end, as files joined with `cat` do. Join them with "
            "`tar --concatenate`."
        )
    if isinstance(error, Unsupported):
        return DataError(f"{shown}: {error}")
    reason = error.reason if isinstance(error, compression.DamagedStream) else error
    return DataError(f"{shown} is no whole tar file ({reason}). Copy it again.")


def read_shard(shard: str, rule: Rule = _is_field) -> Iterator[dict[str, Any]]:
    with files.reading(shard) as file:
        beginning = file.read(BLOCK)
        file.seek(0)
        # By content, since names such as .tgz are many, and often wrong.
        packed = None if _is_header(beginning) else compression.by_content(beginning)
        try:
            for sample, _, _ in _samples(packed.opened(file) if packed else file, rule, True):
                yield sample
        except (Damage, Unsupported, compression.DamagedStream) as error:
            raise _fault(shard, error) from None


def _extents(rule: Rule, shard: str) -> Iterator[tuple[int, int]]:
    with files.reading(shard) as file:
        try:
            for _, start, stop in _samples(file, rule, False):
                yield start, stop
        except (Damage, _NoSamples) as error:
            raise RestIsLost(str(_fault(shard, error))) from None
        except Unsupported as error:
            raise _fault(shard, error) from None


class _Index(ScannedIndex):
    """It holds no names: each sample is read with its headers."""

    def __init__(self, shards: list[str], rule: Rule) -> None:
        # The disk cache knows a scan by this name.
        owner = "TarShards" if rule is _is_field else "TarShards, for an earlier state"
        found = scanned(owner, shards, partial(_extents, rule))
        if all(scan.damage.endswith(_NO_SAMPLES) for scan in found):
            raise DataError(found[0].damage)
        super().__init__(shards, found)
        self._rule = rule

    def _as_it_was(self) -> "_Index":
        return _Index(self._paths, _was_field)

    def _parse(self, shard: str, start: int, data: bytes) -> dict[str, Any]:
        file = io.BytesIO(data)
        sample: dict[str, Any] = {}
        try:
            for name, _, offset, stop in _members(file, self._rule):
                content = file.read(stop - offset)
                if name is not None:
                    sample["__key__"], extension = _split(name)
                    sample[extension] = content
                    if stop == len(data):
                        return sample
        except (Damage, Unsupported):
            pass
        raise DataError(f"{shard} has changed since it was indexed. Make the data set again.")

    def _describe(self, shard: str, start: int) -> str:
        with contextlib.suppress(DataError, OSError), files.opened(shard) as file:
            file.seek(start)
            for name, *_ in islice(_members(file, self._rule), 1):
                if name is not None:
                    return f"key {_split(name)[0]}"
        return super()._describe(shard, start)


def _is_header(block: bytes) -> bool:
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


@lru_cache(4096)  # few sizes and checksums occur, and parsing them is slow
def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for large numbers
        return int.from_bytes(field[1:])
    try:
        if (number := int(field.partition(b"\0")[0].strip() or b"0", 8)) >= 0:
            return number
    except ValueError:
        pass
    raise Damage("a header's size is no number")


def _members(file: BinaryIO, is_wanted: Rule) -> Iterator[tuple[str | None, int, int, int]]:
    """Each member's name, and the offsets of its first header, its content and its end.

    The name is None unless it is a wanted file. The caller reads or skips each content.
    """
    at = start = last_wanted = 0
    extended: dict[bytes, bytes] = {}
    while True:
        padding = -at % BLOCK
        header = file.read(padding + BLOCK)[padding:]
        at += padding + BLOCK
        if header == _END and start + BLOCK == at:
            return
        if not _is_header(header):
            if len(header) < BLOCK:
                raise Damage("it ends too soon")
            raise Damage(f"the header at byte {at - BLOCK:,} is damaged")
        kind, size = header[156], _number(header[124:136])
        if kind in _EXTENDING:
            if at + size - start > LARGEST_HEADER:
                raise Damage(f"the headers at byte {start:,} are over the limit of 16 MiB")
            extended = _extension(file.read(size), kind) | extended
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
            yield None, start, at, at + size
        elif kind in _REGULAR:
            yield name, start, at, (last_wanted := at + size)
        else:
            raise Unsupported(
                f"{name} is a link or a special file. Pack the shard with "
                "`tar --dereference --hard-dereference`, and without `--sparse`."
            )
        at += size
        start = at + -at % BLOCK


def _extension(data: bytes, kind: int) -> dict[bytes, bytes]:
    """What a header says about the member after it, by pax's keys."""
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
