"""Encoded bytes to samples."""

from collections.abc import Iterator
from itertools import groupby
from types import EllipsisType
from typing import Any

import numpy as np

from feedline import arguments
from feedline.audio import framing, libraries
from feedline.audio.libraries import Sound
from feedline.errors import ArgumentError, DataError
from feedline.extras import require
from feedline.transforms.base import TensorTransform
from feedline.transforms.encoded import encoded_bytes

# Of all channels together: 1 GiB of float32, or 46 minutes of stereo at 48 kHz.
MOST_SAMPLES = 1 << 28
# Far above any microphone's. The resampler's buffers grow with the ratio of the rates.
HIGHEST_RATE = 10_000_000


class Decode(TensorTransform):
    """Decodes what soundfile or PyAV reads, by content, to float32 with a full scale of 1.

    It resamples to `rate`; with None each file keeps its own. With `mono` the channels are averaged
    to a 1-D array; without it the shape is (samples, channels), in WAV's order.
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

    def _pieces(self, data: bytes) -> Iterator[libraries.Piece]:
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

        for part in framing.parts(data):
            for sound, rate in libraries.read(part, limit, orders_channels=not self._mono):
                decoded, resampled = limit(len(sound), sound.shape[1], rate)
                yield _averaged(sound) if self._mono else sound, rate


def _joined(sounds: list[Sound]) -> Sound:
    return sounds[0] if len(sounds) == 1 else np.concatenate(sounds)


def _averaged(sound: Sound) -> Sound:
    # `mean` over so short an axis takes about as long as decoding.
    first, *others = sound.T
    mixed: Sound = sum(others, first) / np.float32(sound.shape[1]) if others else first
    return mixed
