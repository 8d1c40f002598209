"""Encoded bytes to samples."""

import io
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import arguments
from feedline.audio import framing
from feedline.errors import ArgumentError, DataError
from feedline.extras import require
from feedline.transforms.base import TensorTransform
from feedline.transforms.encoded import encoded_bytes

Sound = NDArray[np.float32]

# Of all channels together: 1 GiB of float32, or 46 minutes of stereo at 48 kHz.
MOST_SAMPLES = 1 << 28
# Far above any microphone's. The resampler's buffers grow with the ratio of the rates.
HIGHEST_RATE = 10_000_000
_FORMATS = "WAV", "WAVEX", "RF64", "FLAC", "MP3", "OGG"
_UNKNOWN_LENGTH = (1 << 63) - 1


class Decode(TensorTransform):
    """Decodes WAV, FLAC, MP3 or Ogg, by content, to float32 samples with a full scale of 1.

    It resamples to `rate`; with None each file keeps its own. With `mono` the channels are averaged
    to a 1-D array; without it the shape is (samples, channels).
    """

    _bulky = True
    _extensions = "wav flac mp3 ogg oga opus"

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
        sound, rate = self._read(encoded_bytes(data, "a sound"))
        if self._mono:
            sound = _averaged(sound)
        if self._rate not in (None, rate):
            sound = require("soxr", "audio").resample(sound, rate, self._rate)
        if not len(sound):
            raise DataError("the sound is too short to give one sample. Replace or remove it.")
        return sound

    def _read(self, data: bytes) -> tuple[Sound, int]:
        if not data:
            raise DataError("the sound file is empty. Replace or remove it.")
        soundfile, lengths = require("soundfile", "audio"), framing.check(data)
        try:
            file = soundfile.SoundFile(io.BytesIO(data))
        except soundfile.LibsndfileError:
            raise _unknown_format(data) from None
        with file:
            if file.format not in _FORMATS:
                raise _unknown_format(data)
            self._check_size(file.frames, file.channels, file.samplerate)
            try:
                sound = file.read(file.frames, "float32", always_2d=True)
            except soundfile.LibsndfileError as error:
                reason = error.error_string.removeprefix("Error : ").rstrip(".")
                raise framing.damaged(reason) from None
            lengths.check(len(sound), file.frames)
            return sound, file.samplerate

    def _check_size(self, length: int, channels: int, rate: int) -> None:
        if length == _UNKNOWN_LENGTH:
            raise DataError(
                "the sound file doesn't state its length, as happens when it is written to a "
                "pipe. Encode it again, into a file."
            )
        if self._rate and rate > HIGHEST_RATE:
            raise DataError(
                f"the sound has a rate of {rate:,}, and the limit for resampling is "
                f"{HIGHEST_RATE:,}. Decode it with rate=None, or remove it."
            )
        resampled = -(-length * (self._rate or rate) // rate) * (1 if self._mono else channels)
        for count, when in ((length * channels, ""), (resampled, " after resampling")):
            if count > MOST_SAMPLES:
                raise DataError(
                    f"the sound has {count:,} samples in all channels{when}, and the limit is "
                    f"{MOST_SAMPLES:,}. Cut it into shorter files."
                )


def _unknown_format(data: bytes) -> DataError:
    return DataError(
        f"the file begins with {data[:12]!r} and is no whole sound in a known format "
        "(WAV, FLAC, MP3, Ogg). Convert or remove it."
    )


def _averaged(sound: Sound) -> Sound:
    # `mean` over so short an axis takes about as long as decoding.
    first, *others = sound.T
    mixed: Sound = sum(others, first) / np.float32(sound.shape[1]) if others else first
    return mixed
