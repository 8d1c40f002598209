"""Encoded bytes to samples: with libsndfile, which is faster, or else with FFmpeg."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments, ffmpeg
from feedline.audio.framing import FLAC_HEAD, Part, check_size, damaged, parts, split
from feedline.errors import ArgumentError, DataError
from feedline.lazy import require
from feedline.transforms.base import TensorTransform, encoded_bytes

Sound = NDArray[np.float32]
# Samples of (samples, channels), and their rate.
Piece = tuple[Sound, int]
# Raises if so many more samples, of so many channels and at this rate, would be too many.
Limit = Callable[[int, int, int], object]

# Of all channels together: 1 GiB of float32, or 46 minutes of stereo at 48 kHz.
MOST_SAMPLES = 1 << 28
# Far above any microphone's. The resampler's buffers grow with the ratio of the rates.
HIGHEST_RATE = 10_000_000

_UNKNOWN_LENGTH = (1 << 63) - 1
# Twice what libFLAC reads at a time.
_FLAC_READ_AHEAD = 16_384
# Of a cut file libsndfile gives what is left, and tells only its log.
_LOGGED_CUT = re.compile(
    r"^ *(?:(?:SSND|BODY|riff|data|Data Size) *:|Data length) (\d+) \(?should be (\d+)"
    r"|^(?:\*\*\* File seems to be|Seems to be a) truncated",
    re.MULTILINE,
)
_SPHERE_LENGTH = re.compile(rb"\nsample_count -i (\d+)")
# Where Vorbis and Opus keep WAV's channels, by their number.
_VORBIS_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}
_FIRST_CHANNELS = {"FL": 0, "FR": 1, "FC": 2, "LFE": 3}
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
# For other formats FFmpeg may guess the length from the bit rate.
_STATE_LENGTH = "aiff", "ape", "au", "flac", "nistsphere", "tak", "tta", "wv"
_STATE_SIZES = "asf", "avi", "caf", "flv", "mov", "mpeg", "mpegts", "rm", "voc", "w64"
# Without "explode" a decoder paints over damage. Without "max_pixels" FFmpeg decodes cover art.
_DECODER_OPTIONS = {"threads": "1", "err_detect": "crccheck+explode", "max_pixels": "1"}


class Decode(TensorTransform):
    """Decodes a sound file's bytes to float32 samples, with a full scale of 1.

    Nothing is clipped, so peaks can pass 1.

    Args:
        rate: The rate to resample to, at soxr's high quality. It must be given, since files may
            differ in theirs. With None, each file keeps its own.
        mono: Averages the channels to a 1-D array. Without it the shape is (samples, channels).

    Examples:
        >>> import pathlib, soundfile
        >>> soundfile.write("second.flac", np.zeros((44_100, 2)), 44_100)
        >>> audio.Decode(16_000)(pathlib.Path("second.flac").read_bytes()).shape
        (16000,)
    """

    _extensions = "wav wave flac mp3 ogg oga opus m4a aac weba wma amr aif aiff caf sph w64 rf64"

    def __init__(self, rate: int | EllipsisType | None = ..., mono: bool = True) -> None:
        if rate is ...:
            raise ArgumentError(
                "audio.Decode needs a rate, since files may differ in theirs. Pass one such as "
                "16_000, or rate=None to keep each file's own."
            )
        self._rate = arguments.optional_integer("Decode: rate", rate, 1)
        self._mono = arguments.choice("Decode: mono", mono, (True, False))
        require("soundfile", "audio")
        if rate:
            require("soxr", "audio")

    def __call__(self, data: Any, /) -> Sound:
        if not (data := encoded_bytes(data, "a sound")):
            raise DataError("the sound file is empty. Replace or remove it.")
        # Pieces of one rate are joined first, since resampling each would leave seams.
        runs = groupby(self._pieces(data), lambda piece: (piece[1], piece[0].shape[1:]))
        sounds, first = [], None
        for (rate, channels), pieces in runs:
            first = first or (rate, channels)
            if rate != first[0] and not self._rate:
                raise DataError(
                    f"the sound changes its rate from {first[0]:,} to {rate:,}, as joined files "
                    "may. Give audio.Decode a rate, or split the file."
                )
            if channels != first[1]:
                raise DataError(
                    f"the sound changes from {first[1][0]} to {channels[0]} channels, as joined "
                    "files may. Decode it with mono=True, or split the file."
                )
            sound = _joined([sound for sound, _ in pieces])
            if self._rate not in (None, rate):
                sound = require("soxr", "audio").resample(sound, rate, self._rate)
            sounds.append(sound)
        if not any(map(len, sounds)):
            raise DataError("the sound is too short to give one sample. Replace or remove it.")
        return _joined(sounds)

    def _pieces(self, data: bytes) -> Iterator[Piece]:
        decoded = resampled = 0.0

        def limit(length: int, channels: int, rate: int) -> tuple[float, float]:
            if self._rate and rate > HIGHEST_RATE:
                raise DataError(
                    f"the sound has a rate of {rate:,}, and the limit for resampling is "
                    f"{HIGHEST_RATE:,}. Decode it with rate=None, or remove it."
                )
            kept = length * (1 if self._mono else channels) * (self._rate or rate) / rate
            totals = decoded + length * channels, resampled + kept
            for count, when in zip(totals, ("", " after resampling"), strict=True):
                if count > MOST_SAMPLES:
                    raise DataError(
                        f"the sound has at least {count:,.0f} samples in all channels{when}, and "
                        f"the limit is {MOST_SAMPLES:,}. Cut it into shorter files."
                    )
            return totals

        for part in parts(data):
            for sound, rate in _read(part, limit, orders_channels=not self._mono):
                decoded, resampled = limit(len(sound), sound.shape[1], rate)
                yield _averaged(sound) if self._mono else sound, rate


def _joined(sounds: list[Sound]) -> Sound:
    return sounds[0] if len(sounds) == 1 else np.concatenate(sounds)


def _averaged(sound: Sound) -> Sound:
    # `mean` over so short an axis takes about as long as decoding.
    first, *others = sound.T
    mixed: Sound = sum(others, first) / np.float32(sound.shape[1]) if others else first
    return mixed


def _read(part: Part, limit: Limit, orders_channels: bool) -> Iterator[Piece]:
    file = io.BytesIO(part.data)
    piece = _by_libsndfile(part, file, limit, orders_channels)
    # To search all of a FLAC for a second one would add a twentieth to its time.
    unread = max(file.tell() - _FLAC_READ_AHEAD, 1) if piece else 1
    if FLAC_HEAD.match(part.data) and FLAC_HEAD.search(part.data, unread):
        for joined in split(part.data, FLAC_HEAD):
            yield from _read(joined, limit, orders_channels)
    else:
        yield from [piece] if piece else _by_ffmpeg(part.data, limit)


def _by_libsndfile(
    part: Part, source: io.BytesIO, limit: Limit, orders_channels: bool
) -> Piece | None:
    """None if it can't give the whole sound, though the file may be good."""
    soundfile, data = require("soundfile", "audio"), part.data
    try:
        file = soundfile.SoundFile(source)
    except soundfile.LibsndfileError:
        return None
    with file:
        kind, length, channels = file.format, part.length or file.frames, file.channels
        if length == _UNKNOWN_LENGTH:
            return None
        if kind == "NIST" and (stated := _SPHERE_LENGTH.search(data, 0, 1024)):
            check_size(length, int(stated[1]), "samples")
        elif kind not in ("WAV", "FLAC", "MP3", "OGG"):
            for cut in _LOGGED_CUT.finditer(file.extra_info):
                if not cut[1]:
                    raise damaged("its end is missing")
                check_size(int(cut[2]), int(cut[1]))
        # libsndfile ignores the order of channels that Apple's formats state.
        if channels > 2 and kind in ("AIFF", "CAF") and re.search(b"CHAN|chan|alac", data[:4096]):
            return None
        limit(length, channels, file.samplerate)
        try:
            sound = file.read(length, "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            if part.is_whole:
                return None
            raise damaged(error.error_string.removeprefix("Error : ").rstrip(".")) from None
        if len(sound) < length:
            if part.length:
                return None
            if not part.is_whole:
                raise damaged(f"it gives {len(sound):,} of its {length:,} samples")
        if orders_channels and kind == "OGG" and _has_vorbis_order(data, file.subtype, channels):
            sound = sound.take(_VORBIS_ORDER[channels], axis=1)
        return sound, file.samplerate


def _has_vorbis_order(data: bytes, codec: str, channels: int) -> bool:
    """Opus's mapping families other than 1 are for ambisonics and unnamed channels."""
    return channels in _VORBIS_ORDER and (codec != "OPUS" or data[data.find(b"OpusHead") + 18] == 1)


def _by_ffmpeg(data: bytes, limit: Limit) -> Iterator[Piece]:
    ffmpeg.check_whole(data, "sound")
    with ffmpeg.opened(data, "sound", "audio", _DECODER_OPTIONS) as container:
        if not container.streams.audio:
            raise DataError(f"the file begins with {data[:12]!r} and has no sound. Remove it.")
        stream = container.streams.audio[0]
        if (decoder := stream.codec_context) is None:
            raise DataError("the sound has a codec that PyAV can't decode. Convert or remove it.")
        decoder.options, decoder.thread_count = dict(_DECODER_OPTIONS), 1
        packets, decoded = _packets(stream, data, limit), 0
        for packet in packets:
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise damaged(f"the frame at sample {decoded:,} is broken")
                decoded += frame.samples
                yield _samples(frame), frame.sample_rate
        stated = stream.duration if container.format.name in _STATE_LENGTH else None
        if container.format.name == "flac" and decoded and not stated:  # its frames are numbered
            stated = packets[-2].pts + packets[-2].duration - packets[0].pts
        if stated:
            check_size(decoded, round(stated * stream.time_base * decoder.sample_rate), "samples")


def _packets(stream: Any, data: bytes, limit: Limit) -> list[Any]:
    """All of them, so that a sound that is too long is refused before it is decoded."""
    name = stream.container.format.name.partition(",")[0]
    rate, channels = stream.sample_rate, stream.channels
    # Where no size is stated, FFmpeg takes a short last packet for a cut one.
    states_sizes = name in _STATE_SIZES and not (name == "caf" and b"data" + b"\xff" * 8 in data)
    packets, size, duration = [], 0, 0
    samples_a_tick = float(stream.time_base * rate)
    for packet in stream.container.demux(stream):
        packets.append(packet)
        size, duration = size + packet.size, duration + (packet.duration or 0)
        # An index can name the same bytes again and again.
        if (packet.is_corrupt and states_sizes) or size > 2 * len(data):
            raise damaged("a packet is incomplete")
        if rate:
            limit(int(duration * samples_a_tick), channels, rate)
    return packets


def _samples(frame: Any) -> Sound:
    dtype, layout = np.dtype(_DTYPES[frame.format.name.removesuffix("p")]), frame.layout
    length, channels = frame.samples, layout.nb_channels
    if frame.format.is_planar:
        stored = np.stack([np.frombuffer(plane, dtype, length) for plane in frame.planes], 1)
    else:
        stored = np.frombuffer(frame.planes[0], dtype, length * channels).reshape(-1, channels)
    if channels > 2:  # QuickTime and CAF may have any order
        ranks = [_FIRST_CHANNELS.get(channel.name, 4) for channel in layout.channels]
        stored = stored.take(np.argsort(ranks, kind="stable"), axis=1)
    sound: Sound = stored.astype(np.float32)
    if dtype.kind == "u":
        sound -= 128
    if dtype.kind != "f":
        sound /= 2.0 ** (8 * dtype.itemsize - 1)
    return sound
