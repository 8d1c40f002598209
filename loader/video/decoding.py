"""Packets to the chosen frames: from the key frames before them, or from the file's start.

Both ways yield each frame once, in the order of showing, with its places among those chosen.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from feedline.errors import DataError, UnreachableError
from feedline.video.demuxing import DECODER_OPTIONS, bad_file, pyav
from feedline.video.timeline import Choice, Run, Timeline, Times, Unpredictable

Found = Iterator[tuple[Any, list[int]]]
# The packets from a run's start, at least up to its stop.
Packets = Callable[[Run], Iterable[Any]]
# FFmpeg's own guess, for a stream that states no rate.
_USUAL_RATE = 25
# The frames that may follow a key frame in the file and be shown before it.
_MOST_LEADING = 17


class Miscounted(DataError):
    """The file's frames have these `times`, and its packets suggested others."""

    def __init__(self, times: Times) -> None:
        super().__init__("the video is damaged: frames are missing. Replace or remove it.")
        self.times = times


def from_key_frame(
    codec: Any,
    timeline: Timeline,
    packets: Packets,
    choose: Choice,
    open_gop: bool,
    doubts_keys: bool = False,
) -> Found:
    """Decodes only what the chosen frames need. Raises `Unpredictable` if it can't be sure.

    H.264's decoder takes the start of an open GOP for damage. With `open_gop` it may go on, and
    every frame from there to the run's end must come out whole instead. With `doubts_keys` the
    decoder must confirm a key frame, since only the container has marked them.
    """
    if open_gop:
        if codec.name != "h264":
            raise Unpredictable
        codec.options = {"err_detect": "0"}
    places = _places_of(choose(timeline.times))
    # Only H.264's mark for a frame that no other needs holds on all temporal layers.
    skips = codec.name == "h264" and timeline.is_reordered and not open_gop
    for run in timeline.runs(sorted(places)):
        kept = {timeline.tick_of(number): places[number] for number in run.numbers}
        if codec.is_open:
            codec.flush_buffers()
        fed = _only_needed(codec, packets(run), run, kept) if skips else packets(run)
        frames = _decoded(codec, fed)
        if doubts_keys:
            frames = _after_a_key_frame(frames)
        for tick in kept if skips else map(timeline.tick_of, _checked(codec, timeline, run)):
            frame = _frame_at(tick, frames)
            if tick in kept:
                yield frame, kept[tick]


def _places_of(numbers: Sequence[int]) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for place, number in enumerate(numbers):
        places.setdefault(number, []).append(place)
    return places


def _only_needed(codec: Any, packets: Iterable[Any], run: Run, kept: Any) -> Iterator[Any]:
    for packet in islice(packets, run.last + 1 - run.start):
        codec.skip_frame = "DEFAULT" if packet.pts in kept else "NONREF"
        yield packet


def _after_a_key_frame(frames: Iterator[Any]) -> Iterator[Any]:
    for frame in islice(frames, _MOST_LEADING):
        if frame.key_frame:
            yield frame
            yield from frames


def _checked(codec: Any, timeline: Timeline, run: Run) -> Iterator[int]:
    """The numbers of the frames that must come out, if the timestamps are right."""
    first, last = min(timeline.first_from(run.start), run.numbers[0]), run.numbers[-1]
    yield from range(first, last + 1)
    # If the times are those of decoding, an open GOP shows only in the frame after its first.
    has_next = last + 1 < len(timeline.times) and run.last + 1 < run.stop
    if first == last and has_next and not timeline.is_reordered and codec.has_b_frames:
        yield last + 1


def _frame_at(tick: int, frames: Iterator[Any]) -> Any:
    try:
        frame = next((f for f in frames if f.pts is None or f.pts >= tick), None)
    except UnreachableError:
        raise
    except (pyav().FFmpegError, DataError):
        # Not every key frame is a clean start. Real damage shows again from the file's start.
        raise Unpredictable from None
    if frame is None or frame.pts != tick:
        raise Unpredictable
    return frame


def from_start(stream: Any, packets: list[Any], choose: Choice, times: Times | None) -> Found:
    """Decodes the whole file, or with the `times` of its frames only up to the last one chosen.

    Without them each packet is taken for a frame, and `Miscounted` says if that chose wrongly.
    """
    codec, ticks = stream.codec_context, list[int | None]()
    wanted: Sequence[int] = ()
    with contextlib.suppress(DataError):  # by times that are still a guess
        wanted = choose(times or _times_of(stream, [packet.pts for packet in packets]))
    places, last = _places_of(wanted), max(wanted, default=0)
    # These take the start of a cut for damage. Only H.264's also marks the frames that have some.
    if codec.name == "h264" or (codec.name == "hevc" and packets and not packets[0].is_keyframe):
        codec.options = {"err_detect": "0"}
    for number, frame in enumerate(_decoded(codec, packets)):
        if number in places:
            yield frame, places[number]
        if times and number == last:
            return
        ticks.append(frame.pts)
    if choose(found := _times_of(stream, ticks)) != wanted:
        raise Miscounted(found)


def _times_of(stream: Any, ticks: list[Any]) -> Times:
    """By the frame rate, unless each frame has a time of its own."""
    # For AVI, FFmpeg makes up the times of frames that are stored out of order.
    is_made_up = stream.container.format.name == "avi" and stream.codec_context.has_b_frames
    if is_made_up or None in ticks or len(set(ticks)) < len(ticks) or not stream.time_base:
        return Times(range(len(ticks)), 1 / float(stream.guessed_rate or _USUAL_RATE))
    return Times(sorted(ticks), float(stream.time_base))


def _decoded(codec: Any, packets: Iterable[Any]) -> Iterator[Any]:
    if not codec.is_open:
        codec.thread_count, codec.options = 1, DECODER_OPTIONS | codec.options
    for packet in chain(packets, [None]):
        for frame in codec.decode(packet):
            if frame.is_corrupt:
                raise bad_file("has a damaged frame")
            yield frame
