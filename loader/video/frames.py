"""Finding frames by their numbers, as decoding the whole file would count them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from feedline.errors import DataError
from feedline.video.container import DECODER_OPTIONS, bad_file, pyav

# From the number of frames in a file to those that are wanted.
Choice = Callable[[int], range]


class Unpredictable(Exception):
    """The packets' timestamps don't tell which frames the decoder gives."""


class Miscounted(DataError):
    """The file has `count` frames, and another number of packets."""

    def __init__(self, count: int) -> None:
        super().__init__("the video is damaged: frames are missing. Replace or remove it.")
        self.count = count


def from_key_frame(
    stream: Any, packets: list[Any], choose: Choice, open_gop: bool = False
) -> Iterator[Any]:
    """Decodes only what the chosen frames need. Raises `Unpredictable` if it can't be sure.

    H.264's decoder takes the start of an open GOP for damage. With `open_gop` it may go on, and
    every frame from there to the clip's end must come out whole instead.
    """
    codec = stream.codec_context
    if open_gop:
        if codec.name != "h264":
            raise Unpredictable
        codec.options = {"err_detect": "0"}
    if stream.container.format.name == "mpegts":
        # Its clock may jump back, and older codecs have packets that give no frame.
        clock = [packet.dts for packet in packets]
        if codec.name not in ("h264", "hevc") or None in clock or clock != sorted(clock):
            raise Unpredictable
    # VP8 has packets that are only referred to, and an edit list hides those outside it.
    is_vp8 = codec.name == "vp8"
    times = [p.pts for p in packets if not p.is_discard and (not is_vp8 or _vp8_shows(p))]
    if not times or None in times or len(set(times)) < len(times):
        raise Unpredictable
    shown = sorted(times)
    if not packets[0].is_keyframe or packets[0].pts is None or packets[0].pts > shown[0]:
        raise Unpredictable  # it was cut from a longer stream, and its first frames are lost
    wanted = [shown[number] for number in choose(len(shown))]

    # A frame may follow a key frame in the file and yet be shown before it, so times decide.
    start = max(
        number
        for number, packet in enumerate(packets)
        if packet.is_keyframe and packet.pts is not None and packet.pts <= wanted[0]
    )
    # Only H.264's mark for a frame that no other needs holds on all temporal layers.
    skips = codec.name == "h264" and times != shown and not open_gop
    expected = wanted if skips else [t for t in shown if packets[start].pts <= t <= wanted[-1]]
    kept = set(wanted)

    def fed() -> Iterator[Any]:
        for packet in packets[start:]:
            if skips:
                codec.skip_frame = "DEFAULT" if packet.pts in kept else "NONREF"
            yield packet

    def checked() -> Iterator[int]:
        yield from expected
        # If the times are those of decoding, an open GOP shows only in the frame after its first.
        if len(expected) == 1 and times == shown and codec.has_b_frames:
            yield from shown[shown.index(expected[0]) + 1 :][:1]

    frames = _decoded(codec, fed())
    for time in checked():
        try:
            frame = next((f for f in frames if f.pts is None or f.pts >= time), None)
        except (pyav().FFmpegError, DataError):
            # Not every key frame is a clean start. Real damage shows again from the file's start.
            raise Unpredictable from None
        if frame is None or frame.pts != time:
            raise Unpredictable
        if time in kept:
            yield frame


def from_start(
    stream: Any, packets: list[Any], choose: Choice, count: int | None = None
) -> Iterator[Any]:
    """Decodes the whole file, or with the `count` of its frames only up to the last one chosen.

    Without it each packet is taken for a frame, and `Miscounted` says if that chose wrongly.
    """
    codec, wanted, found = stream.codec_context, range(0), 0
    with contextlib.suppress(DataError):  # too few, by a count that is still a guess
        wanted = choose(count or len(packets))
    # These take the start of a cut for damage. Only H.264's also marks the frames that have some.
    if codec.name == "h264" or (codec.name == "hevc" and packets and not packets[0].is_keyframe):
        codec.options = {"err_detect": "0"}
    for frame in _decoded(codec, packets):
        if found in wanted:
            yield frame
        found += 1
        if count and found > wanted[-1]:
            return
    if choose(found) != wanted:
        raise Miscounted(found)


def _decoded(codec: Any, packets: Iterable[Any]) -> Iterator[Any]:
    if not codec.is_open:
        codec.thread_count, codec.options = 1, DECODER_OPTIONS | codec.options
    for packet in chain(packets, [None]):
        for frame in codec.decode(packet):
            if frame.is_corrupt:
                raise bad_file("has a damaged frame")
            yield frame


def _vp8_shows(packet: Any) -> bool:
    return bool(memoryview(packet)[0] & 0x10)
