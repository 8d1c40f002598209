"""Small video files of each kind, and the frames that decoding all of one gives."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

COUNT = 40
_TICK = Fraction(1, 1000)
_B_FRAMES = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"


def _pictures(count, size):
    """A moving texture."""
    coarse = np.random.default_rng(0).integers(0, 256, (size[0] // 4 + 1, 64, 3), np.uint8)
    texture = coarse.repeat(4, 0).repeat(4, 1)
    for number in range(count):
        pixels = np.roll(texture, number, 1)[: size[0], : size[1]]
        yield av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))


def encoded(container="mp4", codec="libx264", options=None, *, times=None, size=(32, 48), **more):
    """`times` are in milliseconds, and `more` are the container's options."""
    times, file = range(0, 40 * COUNT, 40) if times is None else times, io.BytesIO()
    if options is None:
        options = {"x264-params": _B_FRAMES} if codec == "libx264" else {"g": "12"}
    with av.open(file, "w", container, container_options=more) as output:
        stream = output.add_stream(codec, 25, options | {"threads": "1"})
        stream.height, stream.width = size
        stream.time_base = stream.codec_context.time_base = _TICK
        for frame, time in zip(_pictures(len(times), size), times, strict=True):
            frame.pts, frame.time_base = time, _TICK
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def remuxed(data, container="mp4", change=lambda packets: packets, prepare=lambda stream: None):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        prepare(stream)
        for packet in change([p for p in source.demux(video=0) if p.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def steady(container, codec, options=None, pixels="yuv420p", size=(32, 48), count=COUNT, **more):
    """At 25 frames a second, which the older formats and codecs need."""
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=more) as output:
        stream = output.add_stream(codec, 25, (options or {"g": "12"}) | {"threads": "1"})
        (stream.height, stream.width), stream.pix_fmt = size, pixels
        for frame in _pictures(count, size):
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_count = 1
        converter = av.video.reformatter.VideoReformatter()
        frames = (converter.reformat(f, format="rgb24") for f in container.decode(video=0))
        return np.stack([frame.to_ndarray() for frame in frames])


def _uneven():
    return np.cumsum(np.random.default_rng(1).choice([5, 40, 300], COUNT)).tolist()


def _with_count(count):
    """The table of durations, from which FFmpeg takes the number of frames, gives another."""
    data = bytearray(encoded(options={"g": "12", "bf": "0"}))
    place = data.rindex(b"stts") + 12
    data[place : place + 4] = count.to_bytes(4)
    return bytes(data)


def _with_edit_list(packets):
    for packet in packets:
        shift = round(Fraction(1, 5) / packet.time_base)
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
    return packets


def _in_pairs(packets):
    for packet, earlier in zip(packets[1::2], packets[::2], strict=True):
        packet.pts = packet.dts = earlier.pts
    return packets


def _with_hidden_frames(packets):
    for packet in packets[5::12]:
        packet.update(bytes([bytes(packet)[0] & ~0x10]) + bytes(packet)[1:])
    return packets


_X265 = {"x265-params": "keyint=12:bframes=3:b-adapt=0:log-level=none:pools=none"}
KINDS = {
    "B-frames": encoded,
    "variable rate": lambda: encoded(times=_uneven()),
    "count too high": lambda: _with_count(500),
    "count too low": lambda: _with_count(7),
    "open groups": lambda: encoded(options={"x264-params": f"{_B_FRAMES}:open-gop=1"}),
    "intra refresh": lambda: encoded(options={"x264-params": "keyint=8:intra-refresh=1"}),
    "fragments": lambda: encoded(movflags="frag_keyframe+empty_moov"),
    "edit list": lambda: remuxed(encoded(), change=_with_edit_list),
    "no display times": lambda: encoded().replace(b"ctts", b"free").replace(b"edts", b"free"),
    "no key frame table": lambda: encoded().replace(b"stss", b"free"),
    "no first key frame": lambda: remuxed(encoded(), "matroska", lambda packets: packets[3:]),
    # x265 overruns its memory on smaller frames.
    "HEVC": lambda: encoded("mp4", "libx265", _X265, size=(128, 128)),
    "MPEG-4": lambda: encoded("mp4", "mpeg4", {"g": "12", "bf": "2"}),
    "Matroska": lambda: encoded("matroska"),
    "VP9": lambda: encoded("webm", "libvpx-vp9", times=_uneven()),
    "VP8, live": lambda: encoded("webm", "libvpx", live="1"),
    "VP8, hidden frames": lambda: remuxed(file_of("VP8, live"), "webm", _with_hidden_frames),
    "equal times": lambda: remuxed(file_of("VP8, live"), "webm", _in_pairs),
    "TS": lambda: steady("mpegts", "libx264", _OPEN, output_ts_offset="95442"),  # its clock wraps
    "AV1": lambda: encoded("webm", "libsvtav1", size=(64, 64)),
}


def _from_second_key_frame(packets):
    start = [number for number, packet in enumerate(packets) if packet.is_keyframe][1]
    shift = packets[start].pts
    for packet in packets[start:]:
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
    return packets[start:]


def _packed(packets):
    """As DivX does, store each B-frame with the frame before it, and a stand-in in its place."""
    start, parts = b"\0\0\1\xb6", list(map(bytes, packets))
    for number, part in enumerate(parts):
        if part.startswith(start) and part[4] >> 6 == 2:
            parts[number - 1 : number + 1] = parts[number - 1] + part, start + b"\x50\x4f"
    parts[0] = parts[0].replace(start, b"\0\0\1\xb2DivX503b1393p" + start, 1)
    for old, part in zip(packets, parts, strict=True):
        new = av.Packet(part)
        new.pts = new.dts = old.dts
        new.time_base, new.is_keyframe = old.time_base, old.is_keyframe
        yield new


_OPEN = {"x264-params": f"{_B_FRAMES}:open-gop=1"}
_TWO_B = {"g": "12", "bf": "2"}
# Those whose clips may need more than the frames since a key frame.
OTHER_KINDS = {
    "AVI": lambda: steady("avi", "mpeg4", _TWO_B),
    "AVI, open groups": lambda: steady("avi", "libx264", _OPEN),
    "AVI, packed": lambda: remuxed(steady("avi", "mpeg4", {"g": "9", "bf": "1"}), "avi", _packed),
    "Matroska, packed": lambda: remuxed(
        steady("avi", "mpeg4", {"g": "9", "bf": "1"}), "matroska", _packed
    ),
    "Matroska, cut": lambda: remuxed(file_of("open groups"), "matroska", _from_second_key_frame),
    "HEVC, cut": lambda: remuxed(file_of("HEVC"), "matroska", lambda packets: packets[3:]),
    "TS, cut": lambda: file_of("TS")[188 * 8 :],
    "TS, joined": lambda: steady("mpegts", "libx264", count=14) * 2,
    "TS, MPEG-2": lambda: steady("mpegts", "mpeg2video", _TWO_B),
    "PS": lambda: steady("mpeg", "mpeg2video", _TWO_B),
    "FLV": lambda: steady("flv", "flv"),
    "WMV": lambda: steady("asf", "wmv2"),
    "Ogg": lambda: steady("ogg", "libvpx"),
    "GIF": lambda: steady("gif", "gif", pixels="rgb8"),
    "raw H.264": lambda: steady("h264", "libx264", _OPEN),
    "raw HEVC": lambda: steady("hevc", "libx265", _X265, size=(128, 128), count=16),
    "MJPEG": lambda: steady("mjpeg", "mjpeg", pixels="yuvj420p", size=(33, 47)),
    "grey": lambda: steady("avi", "ffv1", pixels="gray", size=(33, 47)),
    "alpha": lambda: steady("mov", "qtrle", pixels="argb"),
}


# Encoders needn't give the same bytes twice. `cache` would tell the default from the same argument.
def file_of(kind="B-frames"):
    return _encoded_once(kind)


@functools.cache
def _encoded_once(kind):
    return (KINDS | OTHER_KINDS)[kind]()
