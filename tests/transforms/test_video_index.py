"""Frames by timestamp, clips from paths, what they read and keep, and the crop within a clip."""

import io
import math
import os

import av
import numpy as np
import pytest
from example_pipes import check_same_bytes
from remote_stores import note_pauses, serving_folder
from video_files import COUNT, KINDS, all_frames, encoded, file_of, remuxed, steady

import feedline as fl
from feedline import video, vision
from feedline.storage import files
from feedline.video import decoder, index
from feedline.video.file import Stored
from feedline.video.reading import Reading

slow = pytest.mark.slow
INDEXED = "B-frames", "variable rate", "open groups", "fragments", "edit list", "HEVC", "Matroska"
INDEXED += "VP9", "AV1"


@pytest.fixture
def write(tmp_path):
    def written(data, name="a.mp4"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return written


@pytest.fixture
def web(tmp_path):
    with serving_folder(tmp_path) as web:
        yield web


def seconds_in(data):
    with av.open(io.BytesIO(data)) as container:
        times = np.array([frame.time for frame in container.decode(video=0)])
    return times - times[0]


def check_every_frame(path, data, times):
    whole, rng = all_frames(data), np.random.default_rng(0)
    singles = [[n] for n in rng.permutation(len(whole))]
    for numbers in *singles, *rng.integers(len(whole), size=(8, 3)), [25, 2, 25]:
        np.testing.assert_array_equal(video.Frames()((path, times[numbers])), whole[numbers])


@slow
@pytest.mark.parametrize("kind", INDEXED)
def test_frames_are_those_of_the_whole_file_which_is_never_held(kind, write, monkeypatch):
    monkeypatch.setattr(Stored, "whole", None)
    check_every_frame(write(data := file_of(kind)), data, seconds_in(data))


@slow
@pytest.mark.parametrize("codec", ["libvpx-vp9", "libsvtav1"])
def test_the_newer_codecs_are_indexed_in_mp4(codec, write, monkeypatch):
    monkeypatch.setattr(Stored, "whole", None)
    check_every_frame(write(data := encoded("mp4", codec, size=(64, 64))), data, seconds_in(data))


@slow
@pytest.mark.parametrize(
    "kind",
    [
        *(k for k in KINDS if k not in (*INDEXED, "equal times", "VP8, hidden frames")),
        *("AVI", "AVI, open groups", "FLV", "GIF", "PS", "raw H.264"),
    ],
)
def test_frames_of_odd_files_are_those_of_the_whole_file(kind, write):
    data = file_of(kind)
    check_every_frame(write(data), data, np.arange(COUNT) / 25)


@slow
@pytest.mark.parametrize("groups", ["keyint=2", "keyint=5:open-gop=1:bframes=3:b-adapt=0"])
@pytest.mark.parametrize("lost", [(), (b"ctts", b"edts"), (b"ctts", b"edts", b"stss")])
def test_short_groups_with_and_without_their_tables(groups, lost, write):
    data = encoded(options={"x264-params": groups})
    for table in lost:
        data = data.replace(table, b"free")
    check_every_frame(write(data), data, np.arange(COUNT) / 25)


def test_the_containers_colours_are_kept():
    def as_full_range(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2

    whole = all_frames(data := remuxed(file_of(), "matroska", prepare=as_full_range))
    assert not np.array_equal(whole, all_frames(file_of()))
    np.testing.assert_array_equal(video.Clip(COUNT)(data), whole)


def test_fields_are_named_by_input_col(write):
    path, whole = write(file_of()), all_frames(file_of())
    rows = fl.source([{"path": each, "t": [0.41, 0]} for each in (path, [path, path], file_of())])
    for row in rows.map(video.Frames(), input_col=["path", "t"], output_col="frames"):
        assert list(row) == ["path", "t", "frames"]
        np.testing.assert_array_equal(row["frames"], whole[[10, 0]])


@pytest.mark.parametrize(
    ("timestamps", "cause"),
    [
        ([0, 1.6], r"a\.mp4.*no frame within 0.03 s of the timestamp 1.6000.*last at 1.5600"),
        ([-0.1], "no frame within"),
        *[(bad, "timestamps in seconds") for bad in ([], [math.nan], ["1"], [[1]], None)],
    ],
)
def test_a_timestamp_without_a_frame_is_a_named_bad_sample(timestamps, cause, write):
    path = write(file_of())
    with pytest.raises(fl.SampleError, match=rf"map\(Frames\) failed on sample 1.*{cause}"):
        list(fl.source([(path, [0]), (path, timestamps)]).map(video.Frames()))


def test_the_tolerance_can_be_chosen():
    last = video.Frames(tolerance=math.inf)((file_of(), 99))
    np.testing.assert_array_equal(last, all_frames(file_of())[-1:])
    with pytest.raises(fl.DataError, match=r"within 0\.001 s"):
        video.Frames(tolerance=0.001)((file_of(), 0.05))


def test_fps_spaces_frames_in_time():
    data, whole = file_of(), all_frames(file_of())
    np.testing.assert_array_equal(video.Clip(4, random=False, fps=5)(data), whole[12:28:5])
    np.testing.assert_array_equal(video.Clip(4, pad=True, fps=1)(data), whole[[0, 25, 25, 25]])
    with pytest.raises(fl.DataError, match=r"span 1\.56 s, and 4 at 1 a second need 3 s"):
        video.Clip(4, fps=1)(data)
    for options in {"fps": 0}, {"fps": "5"}, {"fps": 5, "stride": 2}:
        with pytest.raises(fl.ArgumentError, match="Clip: fps"):
            video.Clip(4, **options)


def test_a_path_gives_the_clip_of_its_present_bytes(tmp_path):
    clip, path = video.Clip(4, 3, False, True), tmp_path / "a.mp4"
    for number, kind in enumerate(["B-frames", "variable rate", "AVI"]):
        path.write_bytes(file_of(kind))
        os.utime(path, (number, number))
        for found in fl.source([path, str(path)]).map(clip):
            np.testing.assert_array_equal(found, clip(file_of(kind)))


def test_a_cut_file_is_named(write):
    with pytest.raises(fl.DataError, match=r"a\.mp4: the video file is cut short"):
        video.Clip(1)(write(file_of()[:2000]))


@slow
def test_little_of_a_remote_file_is_fetched(web):
    data = steady("mp4", "libx264", {"g": "2", "crf": "5"}, size=(64, 96), count=600)
    url = web.write("a.mp4", data)
    frames = video.Frames()((url, [20, 3]))
    np.testing.assert_array_equal(frames, all_frames(data)[[500, 75]])
    assert sum(web.sent) < len(data) / 10
    web.sent.clear()
    video.Frames()((url, [10, 10.04]))
    assert len(web.sent) == 1


def test_a_failed_read_does_not_lead_to_reading_all(write, monkeypatch):
    video.Clip(1)(path := write(file_of()))

    def fail(_):
        raise fl.errors.UnreachableError("gone")

    monkeypatch.setattr(files, "read_exactly", fail)
    with pytest.raises(fl.errors.UnreachableError, match=r"^gone"):
        video.Clip(1)(path)


@pytest.mark.parametrize("kind", ["B-frames", "Matroska"])
def test_equal_bytes_share_an_index(kind, monkeypatch):
    first = video.Clip(3, random=False)(file_of(kind))
    monkeypatch.setattr(index, "Index", None)
    np.testing.assert_array_equal(video.Clip(3, random=False)(bytearray(file_of(kind))), first)


@slow
def test_what_is_kept_is_bounded(write, monkeypatch):
    index._indexes.clear()
    monkeypatch.setattr(index._indexes, "most_bytes", 20_000)
    descriptors = len(os.listdir("/dev/fd"))
    for number in range(12):
        video.Clip(1)(write(encoded(size=(32, 32 + 2 * number), times=range(3)), f"{number}.mp4"))
    assert 10_000 < index._indexes.nbytes <= 20_000
    assert len(decoder._idle._values) == 8
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_a_decoder_that_met_parameter_sets_is_not_used_again():
    with av.open(io.BytesIO(file_of())) as container:
        setup = decoder.Setup.of(container.streams.video[0].codec_context)
    for unit, is_kept in (b"\x65", True), (b"\x68", False):
        with decoder.borrowed(setup, False) as first:
            codec = first.codec
            first.packet(b"\0\0\0\2\x09\xf0\0\0\0\2" + unit + b"\0", 0)
        with decoder.borrowed(setup, False) as second:
            assert (second.codec is codec) == is_kept


@slow
@pytest.mark.parametrize(
    "crop",
    [
        vision.CenterCrop((9, 21)),
        vision.CenterCrop(40),
        vision.RandomCrop((11, 20)),
        vision.RandomCrop(40, pad_if_needed=True),
        vision.RandomCrop(40),
        vision.RandomCrop(30, padding=3),
        vision.RandomResizedCrop(12),
    ],
    ids=repr,
)
def test_a_crop_within_the_clip_changes_nothing(crop, monkeypatch, capsys):
    turned = remuxed(file_of(), prepare=lambda stream: stream.set_display_rotation(90))
    odd = map(file_of, ["open groups", "no display times", "AVI"])
    values = [file_of(), turned, *odd, encoded(times=range(2)), b"", "missing.mp4"]
    pipe = fl.source([(v, 0) for v in values * 3]).map(video.Clip(3, 5)).map(crop)

    def results(optimizes):
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", optimizes)
        pipe.explain()
        assert ("crop within the clip" in capsys.readouterr().out) == (optimizes == "1")
        with fl.Loader(pipe, workers=0, seed=1, on_error="skip") as loader:
            return [(clip.shape, clip.tobytes()) for clip, _ in loader], repr(loader.errors)

    assert results("1") == results("0")


@slow
def test_any_workers_give_the_same(write):
    path = write(file_of())
    check_same_bytes(
        fl.source([(path, [n / 10, 0]) for n in range(8)]).map(video.Frames()).batch(2)
    )


def test_a_file_replaced_while_it_is_looked_up_is_not_read_by_its_old_index(write, monkeypatch):
    video.Frames()((path := write(file_of()), [0]))
    version, new = files.version, file_of("variable rate")

    def replaced_afterwards(path):
        found = version(path)
        os.utime(write(new), (1, 1))
        return found

    with monkeypatch.context() as patch, pytest.raises(fl.DataError, match="changed while"):
        patch.setattr(files, "version", replaced_afterwards)
        video.Clip(1, random=False)(path)
    np.testing.assert_array_equal(video.Clip(COUNT)(path), all_frames(new))


def test_misplaced_fields_are_not_quoted():
    url = "https://127.0.0.1/a.mp4?signature=" + "secret" * 5
    for sample in url, (url, [0], 3), ([0.0], url), ([0.0], [url]):
        with pytest.raises((fl.ArgumentError, fl.DataError), match="timestamps") as raised:
            video.Frames()(sample)
        assert "secret" not in str(raised.value)


def test_frames_come_from_hugging_faces_struct_only_if_it_has_the_bytes(write):
    def frames_of(struct):
        rows = fl.source([{"video": struct, "t": [0.4]}])
        (row,) = rows.map(video.Frames(), input_col=["video", "t"], output_col="frames")
        return row["frames"]

    found = frames_of({"bytes": file_of(), "path": "other.mp4"})
    np.testing.assert_array_equal(found, all_frames(file_of())[[10]])
    with pytest.raises(fl.SampleError, match="holds only a path"):
        frames_of({"bytes": None, "path": write(file_of())})


@slow
@pytest.mark.parametrize("kind", ["B-frames", "Matroska", "AVI"])
def test_failed_requests_are_tried_again(kind, web, monkeypatch):
    pauses, url = note_pauses(monkeypatch), web.write("a", file_of(kind))
    web.before = lambda method, path: 503 if len(web.requests) % 2 else None
    np.testing.assert_array_equal(video.Frames()((url, [1])), all_frames(file_of(kind))[[25]])
    assert len(pauses) >= 2


@slow
@pytest.mark.parametrize("kind", ["B-frames", "Matroska", "AVI"])
def test_the_disk_cache_serves_a_file_until_it_changes(kind, web, tmp_path):
    url, clip = web.write("a", file_of(kind)), video.Clip(COUNT)
    with fl.Loader(fl.source([url]).map(clip), workers=0, cache_dir=tmp_path / "cache") as loader:
        for _ in range(2):
            np.testing.assert_array_equal(list(loader), [all_frames(file_of(kind))])
        assert sum(web.sent) == len(file_of(kind))
        web.write("a", new := encoded(size=(48, 32)))
        np.testing.assert_array_equal(list(loader), [all_frames(new)])


@slow
def test_a_server_without_ranges_is_named_once_and_without_its_signature(web):
    url, web.has_ranges = web.write("a.mp4", file_of()), False
    with pytest.raises(fl.DataError, match="Download it first") as raised:
        video.Clip(1)(f"{url}?signature=secret")
    assert str(raised.value).count(url) == 1
    assert "secret" not in str(raised.value)


@slow
def test_frames_are_decoded_once_and_a_few_samples_at_a_time(write, monkeypatch):
    pixels, events = Reading.pixels, []
    monkeypatch.setattr(Reading, "pixels", lambda self: events.append("decode") or pixels(self))
    pipe = fl.source([(write(file_of()), [0])] * 40).map(video.Frames())
    list(fl.Loader(pipe.batch(40).collate(), workers=0))
    assert len(events) == 40
    events.clear()
    list(fl.Loader(pipe.map(lambda _: events.append("crop") or 0).batch(40), workers=0))
    assert events.index("crop") <= 16


@pytest.mark.parametrize("is_collated", [False, True])
@pytest.mark.parametrize("stored", [bytes, lambda data: {"bytes": data, "path": None}])
def test_a_window_may_repeat_a_files_content(stored, is_collated):
    data = file_of("B-frames")

    def frames(*contents):
        column = list(map(stored, contents))
        return video.Frames()(fl.batchify.Stack()(column) if is_collated else column, [0.0, 0.0])

    assert np.array_equal(frames(data, data), video.Frames()(data, [0.0, 0.0]))
    with pytest.raises(fl.errors.DataError, match="1 of 2 files differ"):
        frames(data, data + b"x")
