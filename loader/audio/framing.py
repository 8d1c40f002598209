"""Splits joined sound files, and checks that each is whole.

Of most files that are joined or cut, the libraries silently give a part.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from feedline import ffmpeg
from feedline.errors import DataError

# What FFmpeg, SoX and arecord state as the size of a sound that they write to a pipe.
_UNKNOWN_SIZES = range(0xFFFF_0000, 1 << 32), range(0x7EFF_0000, 0x8000_0001)
_WAV = b"RIFF", b"RIFX", b"RF64"
_WAV_OF_MPEG = b"\x50\0", b"\x55\0"
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
# How files of other formats begin, and so where one was appended to another.
_HEADS = [
    re.compile(head, re.DOTALL)
    for head in (
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # WMA
        rb"FLV\x01.\0\0\0\x09",
        rb"FORM....(?:AIF[FC]|8SVX|16SV)",
        rb"caff\0\x01\0\0",
        rb"\.snd\0\0.{6}\0\0\0",  # AU
        rb"NIST_1A\n",
        rb"riff\x2e\x91\xcf\x11\xa5\xd6",  # Wave64
        rb"TTA1\x01\0.\0.\0",
        rb"#!AMR(?:-WB)?\n",
        rb"Creative Voice File\x1a",
        rb"MATLAB 5\.0 MAT-file",
        rb".{20}samplerate\0",  # MAT4
        rb"\xf0\x7e.\x01.{16}\xf7",  # SDS
        rb"(?: paf|fap )\0\0\0\0",
        rb"PVF1\n\d+ \d+ ",
        rb"\x64\xa3[\1-\4]\0.{16}\0{32}",  # IRCAM
        rb"2BIT.{8}(?:\0\0|\xff\xff)\0[\x08\x10]",  # AVR
        rb"ALawSoundFile\*\*",
        rb"Extended Instrument: ",
        rb"\.SoX..\0\0",
        rb"nut/multimedia container\0",
    )
]
FLAC_HEAD = re.compile(rb'fLaC[\0\x80]\0\0"')

# Its flags, stream, number, checksum and count of segments.
_OGG_PAGE = struct.Struct("<5xB8xII4sB")
_OGG_LAST_PAGE = 4
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_LAYER_2_KBITS = 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384
_MPEG_1_KBITS = 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320
_MPEG_2_KBITS = 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160
# An MP3 or MP2 frame's bytes, and its samples and rate, by the first three bytes of its header.
_MPEG_FRAMES = {
    bytes([0xFF, 0xE0 | version << 3 | layer << 1 | unprotected, bits << 4 | rate << 2 | flags]): (
        samples * 125 * kbits // (hertz // divisor) + (flags >> 1),
        (samples, hertz // divisor),
    )
    for version, layer, divisor, samples, bit_rates in (
        (3, 1, 1, 1152, _MPEG_1_KBITS),
        (2, 1, 2, 576, _MPEG_2_KBITS),
        (0, 1, 4, 576, _MPEG_2_KBITS),
        (3, 2, 1, 1152, _LAYER_2_KBITS),
        (2, 2, 2, 1152, _MPEG_2_KBITS),
    )
    for bits, kbits in enumerate(bit_rates, 1)
    for rate, hertz in enumerate((44100, 48000, 32000))
    for unprotected in range(2)
    for flags in range(4)
}
_ID3 = re.compile(rb"ID3[\2-\4]\0(.)([\0-\x7f]{4})", re.DOTALL)
_TAG = re.compile(rb"ID3|TAG")  # also APE's "APETAGEX"
_FRAME_OR_ID3 = re.compile(rb"\xff[\xe2-\xfd]|ID3")
# The frame with which an encoder begins a file, and states its length.
_XING = re.compile(
    rb"\xff.{5}(?:\0{7}|\0{15}|\0{30})(?:Xing|Info)...(?P<flags>.)(?P<frames>....)", re.DOTALL
)

_CLUSTER = b"\x1f\x43\xb6\x75"


class Part(NamedTuple):
    """One of the files that were joined, or the only one."""

    data: bytes
    # The framing proves that nothing is missing, whatever length libsndfile expects.
    is_whole: bool = False
    # The samples in the frames of an MP3 that doesn't state them.
    length: int | None = None


def damaged(reason: str) -> DataError:
    return DataError(f"the sound file is damaged or cut short: {reason}. Replace or remove it.")


def check_size(found: int, stated: int, unit: str = "bytes of sound") -> None:
    if found < stated and not any(stated in sizes for sizes in _UNKNOWN_SIZES):
        raise damaged(f"it has {found:,} of its {stated:,} {unit}")


def parts(data: bytes) -> list[Part]:
    """FLAC needs no check here, since its decoder checks each frame."""
    start = _after_id3(data, 0)
    if data.startswith(_WAV, start):
        return list(_wav_parts(data, start))
    if data.startswith(ffmpeg.EBML, start):
        return list(_matroska_parts(data, start))
    if data.startswith(b"OggS", start):
        return list(_ogg_parts(data, start))
    if data.startswith(b"ftyp", start + 4):
        boxes = ffmpeg.mp4_boxes(data[start:])
        return _cut_at(data[start:], [at for name, at, _ in boxes if name == b"ftyp"] or [0])
    for head in _HEADS:
        if head.match(data, start):
            return split(data[start:], head)
    if data[start : start + 3] in _MPEG_FRAMES:
        return list(_mpeg_parts(data, start))
    # Taggers leave padding that a tag's size doesn't count.
    if start and (first := _next_frames(data, start, start + 4096)):
        return list(_mpeg_parts(data, first))
    return [Part(data[start:])]


def split(data: bytes, head: re.Pattern[bytes]) -> list[Part]:
    return _cut_at(data, [found.start() for found in head.finditer(data)])


def _cut_at(data: bytes, starts: list[int]) -> list[Part]:
    return [Part(data[start:end]) for start, end in pairwise([*starts, len(data)])]


def _after_id3(data: bytes, at: int) -> int:
    while tag := _ID3.match(data, at):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[2])))
        has_footer = tag[1][0] & 16
        at += size + (20 if has_footer else 10)
    return at


def _wav_parts(data: bytes, start: int) -> Iterator[Part]:
    while start < len(data):
        chunk = struct.Struct(">4sI" if data.startswith(b"RIFX", start) else "<4sI")
        at, is_mpeg, has_sound = start + 12, False, False
        while at + chunk.size <= len(data) and not data.startswith(_WAV, at):
            name, size = chunk.unpack_from(data, at)
            at += chunk.size
            is_mpeg |= name == b"fmt " and data.startswith(_WAV_OF_MPEG, at)
            if name == b"data" and not has_sound:
                has_sound, field = True, slice(at - 4, at)
                if data.startswith(b"RF64", start):
                    field = slice(start + 28, start + 36)
                    size = int.from_bytes(data[field], "little")
                if not size and not _is_chunk(data, at, chunk):  # the recorder never filled it in
                    size = len(data) - at
                    stated = chunk.pack(name, size)[4:].ljust(field.stop - field.start, b"\0")
                    data = data[: field.start] + stated + data[field.stop :]
                check_size(len(data) - at, size)
                sound = slice(at, at + size)
            elif has_sound and not _CHUNK_NAME.match(name):
                break
            at += size
            at += size % 2 and not data.startswith(_WAV, at)
        end = at if data.startswith(_WAV, at) else len(data)
        if is_mpeg and has_sound and data[sound][:3] in _MPEG_FRAMES:
            yield from _mpeg_parts(data[sound], 0)
        else:
            yield Part(data[start:end])
        start = end


def _is_chunk(data: bytes, at: int, chunk: struct.Struct) -> bool:
    if at + chunk.size > len(data) or not _CHUNK_NAME.match(data, at):
        return False
    return bool(at + chunk.size + chunk.unpack_from(data, at)[1] <= len(data))


def _matroska_parts(data: bytes, at: int) -> Iterator[Part]:
    """FFmpeg passes over a broken block, and the rest of its cluster."""
    start, segment_end = at, None
    while at < len(data):
        if data.startswith(ffmpeg.EBML, at) and at > start:
            yield Part(data[start:at])
            start, segment_end = at, None
        elif at == segment_end:
            break
        name, at, size = ffmpeg.matroska_element(data, at)
        if not name or (size is None and name not in (ffmpeg.SEGMENT, _CLUSTER)):
            raise damaged(f"it has no block at byte {at:,}")
        if (end := at + (size or 0)) > len(data):
            raise damaged(f"it has {len(data):,} of at least {end:,} bytes")
        if name == ffmpeg.SEGMENT:
            segment_end = end if size else None
        elif name != _CLUSTER:
            at = end
    yield Part(data[start:at])


def _ogg_parts(data: bytes, at: int) -> Iterator[Part]:
    """A link of the chain ends when all its streams have."""
    while (start := at) >= 0:
        next_pages: dict[int, int] = {}
        is_whole = True
        while next_pages or at == start:
            if (table := at + _OGG_PAGE.size) > len(data):
                raise damaged("its last page is missing")
            flags, stream, number, checksum, segments = _OGG_PAGE.unpack_from(data, at)
            end = table + segments + sum(data[table : table + segments])
            if _ogg_checksum(data[at : at + 22] + bytes(4) + data[at + 26 : end]) != checksum:
                raise damaged(f"the page at byte {at:,} fails its checksum")
            is_whole &= next_pages.pop(stream, 0) == number
            if not flags & _OGG_LAST_PAGE:
                next_pages[stream] = number + 1
            at = end
        yield Part(data[start:at], is_whole)
        at = data.find(b"OggS", at)


def _ogg_checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with the bits in the other order, and without the inversions."""
    crc = zlib.crc32(page.translate(_BITS_REVERSED), 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return crc.to_bytes(4, "big").translate(_BITS_REVERSED)


def _mpeg_parts(data: bytes, at: int | None) -> Iterator[Part]:
    """A file begins at a Xing frame, after a file that has one, or with another kind of frame."""
    runs, count = [], 0
    while at is not None:
        start, kind = at, _mpeg_kind(data, at)
        form, is_mono = kind
        while (frame := _MPEG_FRAMES.get(data[at : at + 3])) and frame[1] == form:
            if (end := at + frame[0]) > len(data):
                raise damaged("it ends within a frame")
            # Testing one of a Xing frame's zeros first spares most frames the pattern.
            is_xing = not data[at + 8] and at > start and _XING.match(data, at)
            if is_xing or (data[at + 3] >= 0xC0) != is_mono:
                break
            at, count = end, count + 1
        runs.append(data[start:at])
        end, at = at, _next_frames(data, at, len(data))
        is_continued = at and not _XING.match(data, at)
        if is_continued and at != end and not _TAG.search(data[end:at]):
            raise damaged(f"it has no frames from byte {end:,} to {at:,}")
        if not (at and is_continued and _mpeg_kind(data, at) == kind) or _XING.match(runs[0]):
            yield _mpeg_part(b"".join(runs), count)
            runs, count = [], 0


def _mpeg_kind(data: bytes, at: int) -> tuple[object, bool]:
    """The frame's samples and rate, and whether it is mono."""
    return _MPEG_FRAMES[data[at : at + 3]][1], data[at + 3 : at + 4] >= b"\xc0"


def _mpeg_part(frames: bytes, count: int) -> Part:
    size, (samples, _) = _MPEG_FRAMES[frames[:3]]
    if xing := _XING.match(frames):
        stated = int.from_bytes(xing["frames"]) * (xing["flags"][0] & 1)
        if stated + 2 >= count:  # encoders differ in which frames they count
            return Part(frames)
        return _mpeg_part(frames[size:], count - 1)
    # libsndfile reads no further than if all frames had the size of the first.
    return Part(frames.ljust((count + 1) * size, b"\0"), True, count * samples)


def _next_frames(data: bytes, at: int, limit: int) -> int | None:
    """Where frames begin again. It takes three in a row, since a picture may hold one by chance."""
    while found := _FRAME_OR_ID3.search(data, at, limit):
        start = end = found.start()
        for _ in range(3):
            if not (frame := _MPEG_FRAMES.get(data[end : end + 3])):
                break
            end += frame[0]
        if frame or end == len(data):
            return start
        at = max(start + 1, _after_id3(data, start))
    return None
