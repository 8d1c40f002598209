"""Clips from video files, and the transforms that take them."""

import io
import socket
import tarfile
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
from example_pipes import check_same_bytes, names_in, output_of
from video_files import COUNT, KINDS, OTHER_KINDS, all_frames, encoded, file_of, remuxed, steady

import feedline as fl
from feedline import datasets, transforms, video, vision
from feedline.video import decoding, demuxing, index
from feedline.video.decoding import from_key_frame

QUICK = "B-frames", "variable rate", "count too high", "VP9"
UNPREDICTABLE = "no display times", "no first key frame", "equal times", "intra refresh"


def results(transform, value, count, seed=0):
    with fl.Loader(fl.source([value] * count).map(transform), workers=0, seed=seed) as loader:
        return list(loader)


def start_of(clip, whole, stride):
    span = (len(clip) - 1) * stride + 1
    starts = range(len(whole) - span + 1)
    (start,) = (s for s in starts if np.array_equal(whole[s : s + span : stride], clip))
    return start


@pytest.mark.parametrize(
    "kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
)
def test_clips_are_those_of_decoding_the_whole_file(kind):
    data = file_of(kind)
    whole = all_frames(data)
    np.testing.assert_array_equal(video.Clip(len(whole))(data), whole)
    with pytest.raises(fl.DataError, match=f"has {len(whole)} frames"):
        video.Clip(len(whole) + 1)(data)
    for length, stride in (1, 1), (4, 3):
        # The same draws on a file that is counted rightly give the same numbers.
        plain = encoded(options={"g": "1"}, times=range(0, 40 * len(whole), 40))
        clip, count = video.Clip(length, stride), 12 if kind in QUICK else 50
        counted = all_frames(plain)
        starts = [start_of(c, counted, stride) for c in results(clip, plain, count)]
        for start, found in zip(starts, results(clip, data, count), strict=True):
            np.testing.assert_array_equal(found, whole[start::stride][:length])


@pytest.mark.parametrize(
    "kind", [k if k == "AVI" else pytest.param(k, marks=pytest.mark.slow) for k in OTHER_KINDS]
)
def test_every_position_in_other_files_is_that_of_decoding_them_whole(kind):
    data, whole = file_of(kind), all_frames(file_of(kind))
    np.testing.assert_array_equal(video.Clip(len(whole))(data), whole)
    with pytest.raises(fl.DataError, match=f"has {len(whole)} frames"):
        video.Clip(len(whole) + 1)(data)
    for number in range(len(whole)):
        rng = SimpleNamespace(random=lambda number=number: (number + 0.5) / len(whole))
        np.testing.assert_array_equal(video.Clip(1)._draw(data, rng)[0], whole[number])


@pytest.mark.parametrize("name", ["matroska", "avi"])
def test_a_cover_before_the_video_is_passed_over(name):
    file, parts = io.BytesIO(), (steady("avi", "mjpeg", None, "yuvj420p", count=1), file_of("grey"))
    sources = [av.open(io.BytesIO(part)) for part in parts]
    with sources[0], sources[1], av.open(file, "w", name) as output:
        streams = [output.add_stream_from_template(each.streams.video[0]) for each in sources]
        for source, stream in zip(sources, streams, strict=True):
            for packet in [packet for packet in source.demux() if packet.size]:
                packet.stream = stream
                output.mux(packet)
    np.testing.assert_array_equal(video.Clip(COUNT)(file.getvalue()), all_frames(parts[1]))


@pytest.mark.parametrize("kind", ["B-frames", "AVI"])
def test_a_short_file_is_padded_with_the_last_frame_taken(kind):
    data, whole = file_of(kind), all_frames(file_of(kind))
    np.testing.assert_array_equal(video.Clip(5, 15, pad=True)(data), whole[[0, 15, 30, 30, 30]])
    np.testing.assert_array_equal(video.Clip(2, random=False, pad=True)(data), whole[19:21])


@pytest.mark.parametrize("kind", ["count too high", "count too low"])
def test_the_header_of_a_miscounted_file_is_wrong(kind):
    with av.open(io.BytesIO(file_of(kind))) as opened:
        assert opened.streams.video[0].frames != len(all_frames(file_of(kind)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in UNPREDICTABLE])
def test_decoding_begins_at_the_key_frame_before_the_clip(kind, monkeypatch):
    decoded, counts = decoding._decoded, []

    def counting(codec, packets):
        counts.append(0)
        for frame in decoded(codec, packets):
            counts[-1] += 1
            yield frame

    monkeypatch.setattr(decoding, "_decoded", counting)
    results(video.Clip(2), file_of(kind), 30)
    assert 2 <= max(counts) <= 18


def test_every_start_is_drawn_and_the_seed_decides():
    whole, clip = all_frames(file_of()), video.Clip(13, stride=3)

    def starts(seed):
        return [start_of(found, whole, 3) for found in results(clip, file_of(), 20, seed)]

    assert set(starts(0)) == {0, 1, 2, 3}
    assert starts(0) == starts(0) != starts(1)


def test_without_draws_the_clip_is_the_middle():
    for clip in results(video.Clip(4, stride=3, random=False), file_of(), 2):
        assert (clip.dtype, clip.shape) == (np.uint8, (4, 32, 48, 3))
        assert start_of(clip, all_frames(file_of()), 3) == 15


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_upright(turns, mirrors):
    data = remuxed(file_of(), prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrors))
    upright = np.rot90(all_frames(file_of()), turns, (1, 2))[:, :, :: -1 if mirrors else 1]
    np.testing.assert_array_equal(video.Clip(COUNT)(data), upright)


def test_frames_of_another_size_are_scaled_to_the_first():
    def then_larger(packets):
        later = encoded("webm", "libvpx", times=range(2000, 2200, 40), size=(64, 96))
        with av.open(io.BytesIO(later)) as source:
            yield from packets
            yield from (packet for packet in source.demux() if packet.size)

    clip = video.Clip(COUNT + 5)(remuxed(file_of("VP8, live"), "webm", then_larger))
    assert clip.shape == (COUNT + 5, 32, 48, 3)


def test_no_thread_is_started(monkeypatch):
    data, process, counts = encoded(size=(256, 256), times=range(4)), psutil.Process(), []

    def watching(*arguments, **options):
        for frame in from_key_frame(*arguments, **options):
            counts.append(process.num_threads())
            yield frame

    monkeypatch.setattr(decoding, "from_key_frame", watching)
    before = process.num_threads()
    video.Clip(4)(data)
    assert len(counts) == 4
    assert max(counts) <= before


def scrambled(data):
    start = data.index(b"mdat") + 1200
    return data[:start] + bytes(range(200)) + data[start + 200 :]


def with_a_gap(data):
    """A transport stream without a packet that continues a frame, from its second half."""
    places = range(len(data) // 376 * 188, len(data), 188)
    place = next(place for place in places if data.startswith(b"G\1\0", place))
    return data[:place] + data[place + 188 :]


def only_sound():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"<html>Not found</html>", "<html>.*FFmpeg can't read it"),
        (lambda: file_of()[:32], "FFmpeg can't read it"),
        (lambda: file_of()[:2000], "cut short"),
        (lambda: file_of("fragments")[:-400], "cut short"),
        (lambda: file_of("VP9")[:-400], "cut short"),
        *[(lambda k=k: file_of(k)[:-400], "cut short") for k in ("AVI", "FLV", "WMV", "Ogg")],
        (lambda: file_of("AVI")[:7000] + bytes(range(200)) + file_of("AVI")[7200:], "decoded|dama"),
        (lambda: with_a_gap(file_of("TS")), "damaged"),
        (lambda: scrambled(file_of()), "can't be decoded|damaged"),
        (lambda: encoded(times=range(3)), "has 3 frames, and 20 at a stride of 2 need 39"),
        (only_sound, "no video stream"),
        (lambda: (1.5, 0), "needs a video file's bytes, not a float"),
        (lambda: ("missing.mp4", 0), "missing.mp4"),
    ],
)
def test_a_bad_file_is_a_named_bad_sample(make, cause):
    pipe = fl.source([file_of(), make(), file_of()]).map(video.Clip(20, stride=2))
    with pytest.raises(fl.SampleError, match=rf"map\(Clip\) failed on sample 1.*({cause})"):
        list(pipe)
    with fl.Loader(pipe, workers=0, on_error="skip") as loader:
        assert (len(list(loader)), len(loader.errors)) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["B-frames", "fragments", "VP9", "VP8, live"])
def test_any_damage_gives_a_clip_or_a_data_error(kind):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        data = np.frombuffer(file_of(kind), np.uint8).copy()
        data[rng.integers(len(data), size=4)] = rng.integers(256, size=4)
        try:
            assert len(video.Clip(8, stride=4, random=False)(data)) == 8
        except fl.DataError:
            refused += 1
    assert refused


def test_limits_are_checked_before_decoding(monkeypatch):
    monkeypatch.setattr(decoding, "_decoded", None)
    with pytest.raises(fl.DataError, match=r"300000 frames of 48 x 32 pixels .* limit is 1 GiB"):
        video.Clip(300_000)(file_of())
    huge = bytearray(file_of("VP8, live"))
    place = huge.index(b"\x9d\x01\x2a") + 3  # the first key frame's width and height
    huge[place : place + 4] = (16000).to_bytes(2, "little") * 2

    def enlarge(stream):
        stream.width = stream.height = 16000

    with pytest.raises(fl.DataError, match="over the limit of 67,108,864 pixels"):
        video.Clip(1)(remuxed(bytes(huge), "webm", prepare=enlarge))
    index._indexes.clear()
    monkeypatch.setattr(demuxing, "MOST_FRAMES", COUNT - 1)
    with pytest.raises(fl.DataError, match="over 39 frames, the limit"):
        video.Clip(1)(file_of())


def test_a_wrong_size_in_the_header_changes_nothing():
    data = bytearray(file_of())
    place = data.rindex(b"avc1") + 28
    assert data[place : place + 4] == bytes([0, 48, 0, 32])
    data[place : place + 4] = bytes([0, 16, 0, 16])
    np.testing.assert_array_equal(video.Clip(COUNT)(data), all_frames(file_of()))


def test_playlists_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(file_of())
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.mp4"
        for text in (
            "ffconcat version 1.0\nfile other.mp4\n",
            f"v=0\nc=IN IP4 127.0.0.1\nm=video {server.getsockname()[1]} RTP/AVP 32\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}\n#EXT-X-ENDLIST\n",
        ):
            for disguise in b"", b"\0\0\0\x08free", b"\x1a\x45\xdf\xa3":
                with pytest.raises(fl.DataError):
                    video.Clip(1)(disguise + text.encode())
        with pytest.raises(BlockingIOError):
            server.accept()


def referring_to(data, path):
    """A QuickTime file without frames of its own, whose index names those of the file at `path`."""
    name = str(path).encode()
    name += bytes(len(name) % 2)
    alias = b"alis" + bytes(154) + b"\0\2" + len(name).to_bytes(2) + name + b"\xff\xff\0\0"
    alias = (len(alias) + 4).to_bytes(4) + alias
    start = data.rindex(b"moov") - 4
    index = bytearray(data[start : start + int.from_bytes(data[start : start + 4])])
    for box in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref":
        at = index.index(box) - 4
        index[at : at + 4] = (int.from_bytes(index[at : at + 4]) + len(alias) - 12).to_bytes(4)
    at = index.index(b"url ") - 4
    return data[: int.from_bytes(data[:4])] + index[:at] + alias + index[at + 12 :]


def test_a_data_reference_is_not_followed(tmp_path):
    (tmp_path / "other.mp4").write_bytes(file_of())
    (tmp_path / "a.mov").write_bytes(data := referring_to(file_of(), tmp_path / "other.mp4"))
    with av.open(tmp_path / "a.mov", options={"enable_drefs": "1", "use_absolute_path": "1"}) as f:
        assert len(list(f.decode())) == COUNT
    with pytest.raises(fl.DataError):
        video.Clip(1)(data)


def test_a_sequence_of_images_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        (tmp_path / f"{number}.pgm").write_bytes(picture := b"P5\n2 2\n255\nabcd")
    with av.open("%d.pgm") as sequence:
        assert len(list(sequence.decode())) == 3
    for data in picture, b"%d.pgm", b"ffconcat version 1.0\nfile %d.pgm\n":
        for file in ("%d.pgm", data), {"bytes": data, "path": "%d.pgm"}:
            with pytest.raises(fl.SampleError, match=r"has 1 frame|one whole file"):
                list(fl.source([file]).decode({"pgm": video.Clip(2)}))


@pytest.mark.parametrize("arguments", [(0,), (1.5,), (4, 0), (4, 1, "no")])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(fl.ArgumentError, match="Clip: "):
        video.Clip(*arguments)


@pytest.fixture
def shard(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for number in range(8):
            name, data = [("mp4", file_of()), ("webm", file_of("VP9"))][number % 2]
            member = tarfile.TarInfo(f"{number}.{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return datasets.TarShards(str(tmp_path / "0.tar"))


def test_decode_gives_clips_only_with_the_handler(shard):
    assert next(iter(shard.decode()))["mp4"] == file_of()
    samples = list(shard.decode(video.Clip(4, stride=2)))
    for name, kind, part in ("mp4", "B-frames", samples[::2]), ("webm", "VP9", samples[1::2]):
        assert len({start_of(sample[name], all_frames(file_of(kind)), 2) for sample in part}) > 1
    with pytest.raises(fl.SampleError, match=r"a\.mp4.*is empty"):
        list(fl.source([("a.mp4", b"")]).decode(video.Clip(4)))


def test_decode_offers_what_ffmpeg_knows_by_its_content():
    still = steady("gif", "gif", pixels="rgb8", count=1)
    sample = {"AVI": file_of("AVI"), "vob": file_of("PS"), "gif": file_of("GIF")}
    rest = {"still.gif": still, "m4a": only_sound(), "srt": b"1", "bin": file_of("AVI")}
    (found,) = fl.source([sample | rest]).decode(video.Clip(COUNT))
    for name, data in sample.items():
        np.testing.assert_array_equal(found.pop(name), all_frames(data))
    assert found == rest


@pytest.mark.slow
def test_decode_draws_the_same_on_any_workers(shard):
    first, second = check_same_bytes(shard.decode(video.Clip(4)).batch(2))
    assert first != second


def noise(dtype=np.uint8, channels=3):
    return np.random.default_rng(0).integers(0, 256, (5, 20, 30, channels)).astype(dtype)


@pytest.mark.parametrize("clip", [noise(), noise(np.float32, 1)], ids=["RGB", "grey floats"])
@pytest.mark.parametrize(
    "transform",
    [
        vision.Resize(7),
        vision.Resize((25, 9), "bicubic"),
        vision.CenterCrop((24, 11)),
        vision.RandomCrop(12, padding=3, padding_mode="reflect"),
        vision.RandomCrop(26, pad_if_needed=True, fill=9),
        vision.RandomResizedCrop(8),
        vision.RandomHorizontalFlip(),
        vision.ToTensor(),
    ],
    ids=repr,
)
def test_each_frame_changes_as_an_image_does_under_the_same_draw(transform, clip):
    by_frame = np.stack([results(transform, frame, 6) for frame in clip], axis=1)
    np.testing.assert_array_equal(results(transform, clip, 6), by_frame, strict=True)


def test_collated_clips_are_normalized_by_channel():
    mean, stddev = np.array([0.1, 0.5, 0.9]), np.array([0.2, 0.3, 0.4])
    clips = [noise(), noise()[::-1]]
    pipe = fl.source(clips).map(vision.ToTensor()).map(transforms.Normalize(mean, stddev))
    (batch,) = pipe.batch(2).collate()
    np.testing.assert_array_equal(batch, np.stack(list(pipe)), strict=True)
    expected = ((np.stack(clips) / 255 - mean) / stddev).transpose(0, 1, 4, 2, 3)
    np.testing.assert_allclose(batch, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 3, 20, 30), (0, 20, 30, 3), (2, 5, 20, 30, 3)])
def test_what_is_no_clip_is_refused(shape):
    with pytest.raises(TypeError, match="apply this earlier"):
        vision.Resize(8)(np.zeros(shape, np.uint8))


@pytest.mark.slow
def test_the_example(tmp_path):
    assert "Epoch 1: 12 clips, 1 skipped" in output_of("video.py")
    example = names_in("video.py")
    pipe = example["training_pipe"](example["write_videos"](tmp_path))
    first, second = check_same_bytes(pipe, on_error="skip")
    assert first != second
