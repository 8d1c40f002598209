"""`feedline.audio`."""

import io
import socket
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from example_pipes import check_same_bytes, names_in, output_of

import feedline as fl
from feedline import audio, datasets, decoding
from feedline.audio import decode

KINDS = {
    "wav": {"format": "WAV"},
    "rifx": {"format": "WAV", "endian": "BIG"},
    "wavex": {"format": "WAVEX", "subtype": "PCM_24"},
    "rf64": {"format": "RF64"},
    "flac": {"format": "FLAC"},
    "mp3": {"format": "MP3"},
    "ogg": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
}
ID3V1 = b"TAG" + bytes(125)
ID3V2 = b"ID3\4\0\0\0\0\0\x20" + bytes(32)
APE = b"\0\x08\0\0\2\0\0\0Cover\0" + np.random.default_rng(0).bytes(2048) + b"APETAGEX" + bytes(24)


def tone(length=24_000, rate=24_000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(length) / rate)


def noise(length=24_000):
    return np.random.default_rng(0).uniform(-0.3, 0.3, length)


def encoded(sound, kind="flac", rate=24_000, **options):
    soundfile.write(file := io.BytesIO(), sound, rate, **KINDS[kind] | options)
    return file.getvalue()


class Pipe:
    """A file that can't seek, so that a writer can't go back to fill in sizes."""

    def __init__(self, file):
        self.write = file.write


def by_ffmpeg(sound, container, codec, rate=24_000, layout=None, piped=False, **options):
    file, layout = io.BytesIO(), layout or ("mono", "stereo")[sound.ndim - 1]
    with av.open(Pipe(file) if piped else file, "w", container, options=options) as output:
        stream = output.add_stream(codec, rate, {"strict": "-2"} | options, layout=layout)
        if codec == "wmav2":
            stream.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(sound.astype("f4").reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def mp3(sound, rate=24_000, xing=True, id3=False):
    options = {"write_xing": str(int(xing)), "id3v2_version": "4" if id3 else "0"}
    return by_ffmpeg(sound, "mp3", "libmp3lame", rate, **options)


def read_by_pyav(data):
    with av.open(io.BytesIO(data)) as file:
        convert = av.AudioResampler("flt", threads=1).resample
        frames = [each for frame in file.decode(audio=0) for each in convert(frame)]
        return np.concatenate([frame.to_ndarray().reshape(frame.samples, -1) for frame in frames])


def channels_of(data):
    return audio.Decode(None, mono=False)(data)


def assert_same(sound, expected):
    assert sound.dtype == np.float32
    assert np.array_equal(sound, expected)


def stereo(length=12_000):
    return np.stack([noise(length), tone(length)], 1)


def replaced(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def refuses(data, message, transform=None):
    with pytest.raises(fl.DataError, match=message):
        (transform or audio.Decode(None))(data)


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_its_sound_at_any_rate(kind):
    data, tolerance = encoded(tone(), kind), 0.02 if kind in ("mp3", "ogg", "opus") else 1e-4
    for rate in (None, 16_000, 44_100):
        sound, expected = audio.Decode(rate)(data), tone(rate or 24_000, rate or 24_000)
        assert (sound.dtype, sound.shape) == (np.float32, expected.shape)
        assert np.abs(sound - expected)[1000:-1000].mean() < tolerance


def test_resampling_removes_what_the_new_rate_cannot_hold():
    assert np.abs(audio.Decode(8000)(encoded(tone(hertz=5000)))[200:-200]).max() < 1e-3


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("rate", [None, 8000])
def test_channels_are_averaged_or_come_last(channels, rate):
    def tones(length):
        return np.stack([tone(length, length, 100 * (n + 1)) for n in range(channels)], 1)

    data, expected = encoded(tones(24_000)), tones(rate or 24_000)
    for mono, wanted in ((False, expected), (True, expected.mean(1))):
        sound = audio.Decode(rate, mono)(data)
        assert (sound.dtype, sound.shape) == (np.float32, wanted.shape)
        assert np.abs(sound - wanted)[200:-200].max() < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_anywhere_is_refused(kind):
    data = encoded(noise(), kind)
    pages = [at for at in range(1, len(data)) if data.startswith((b"OggS", b"\xff\xf3"), at)]
    for length in [*range(1, 64), *range(64, len(data), 1999), *pages[:12], len(data) - 1]:
        refuses(data[:length], "(cut short|one whole file|too short|no sound).* [Rr]emove it")


@pytest.mark.parametrize("kind", ["flac", "ogg", "opus"])
def test_a_changed_byte_is_found_where_there_are_checksums(kind):
    data = encoded(noise(48_000), kind)
    for at in [*range(200, len(data), len(data) // 9), len(data) - 1]:
        refuses(replaced(data, at, bytes([data[at] ^ 16])), "damaged")


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
@pytest.mark.parametrize("states_length", ["0", "1"])
def test_an_mp3_with_tags_is_whole_and_one_with_a_hole_is_not(rate, states_length):
    data = mp3(noise(), rate, xing=states_length == "1", id3=True)
    assert data.startswith(b"ID3")
    length = len(audio.Decode(None)(data + b"TAG" + bytes(125)))
    assert length == 24_000 if states_length == "1" else 24_000 < length < 27_000
    refuses(replaced(data, len(data) // 2, bytes(600)), "damaged")
    refuses(data[:-5], "cut short")


@pytest.mark.parametrize("kind", sorted(set(soundfile.available_formats()) - {"RAW", "SD2", "MP3"}))
def test_what_soundfile_reads_has_its_values(kind):
    data = encoded(noise(2000), rate=8000, format=kind)
    assert_same(audio.Decode(None)(data), soundfile.read(io.BytesIO(data), dtype="float32")[0])


@pytest.mark.parametrize("kind", ["AIFF", "AU", "CAF", "MAT4", "NIST", "SVX", "VOC", "W64", "WVE"])
def test_a_cut_file_that_soundfile_would_read_in_part_is_refused(kind):
    data = encoded(noise(8000), rate=8000, format=kind)
    for length in len(data) // 2, len(data) - 16:
        refuses(data[:length], "cut short")


@pytest.mark.parametrize(
    "kind",
    [
        *["ipod aac", "ipod alac", "mov pcm_u8", "webm libopus", "webm vorbis", "matroska flac"],
        *["adts aac", "asf wmav2", "ac3 ac3", "eac3 eac3", "wv wavpack", "tta tta", "ogg flac"],
        *["avi libmp3lame", "caf alac", "wav pcm_s64le", "wav adpcm_yamaha"],
    ],
)
def test_what_only_pyav_reads_has_its_values_and_is_refused_when_cut(kind):
    data = by_ffmpeg(stereo(), *kind.split(), 48_000)
    for file in data, ID3V2 + data:
        assert_same(channels_of(file), read_by_pyav(data))
    assert_same(audio.Decode(None)(data), read_by_pyav(data).mean(1))
    refuses(data[: len(data) * 2 // 3 + 1], "Replace or remove it")


@pytest.mark.parametrize(
    "kind", ["flac flac", "caf pcm_s16le", "webm libopus", "mpegts aac", "adx adpcm_adx"]
)
def test_a_file_from_a_pipe_has_pyavs_values(kind):
    data = by_ffmpeg(stereo(), *kind.split(), 48_000, piped=True)
    assert_same(channels_of(data), read_by_pyav(data))


def test_amr_has_pyavs_values():
    data = b"#!AMR\n" + (b"\x3c" + np.random.default_rng(0).bytes(31)) * 20
    assert_same(channels_of(data), read_by_pyav(data))


@pytest.mark.parametrize(
    ("container", "codec", "is_cover"),
    [
        ("mp4", "aac", False),
        ("ogg", "flac", None),
        ("mp4", "aac", True),
        ("flac", "flac", True),
        ("mp3", "libmp3lame", True),
    ],
)
def test_sound_is_found_beside_pictures_and_other_tracks(container, codec, is_cover):
    with av.open(file := io.BytesIO(), "w", container) as output:
        if is_cover is None:
            streams = [output.add_stream(codec, 24_000, layout="mono") for _ in range(2)]
        else:
            pictures = output.add_stream("mjpeg", 25, width=16, height=16, pix_fmt="yuvj420p")
            if is_cover:
                pictures.disposition = av.stream.Disposition.attached_pic
            streams = [output.add_stream(codec, 24_000, layout="mono")]
            output.mux(pictures.encode(av.VideoFrame(16, 16, "yuvj420p")))
        for stream, sound in zip(streams, [tone(), noise()], strict=False):
            frame = av.AudioFrame.from_ndarray(sound[None].astype("f4"), "flt", "mono")
            frame.sample_rate, frame.pts = 24_000, 0
            output.mux([*stream.encode(frame), *stream.encode(None)])
    assert np.abs(audio.Decode(None)(file.getvalue())[:24_000] - tone()).mean() < 0.03


def test_damage_that_ffmpeg_would_pass_over_is_refused():
    flac = by_ffmpeg(noise(), "flac", "flac", piped=True)
    refuses(replaced(flac, len(flac) // 2, b"ab"), "damaged|can't be decoded")
    webm = by_ffmpeg(noise(), "webm", "libopus", piped=True)
    refuses(replaced(webm, len(webm) // 2, bytes(900)), "damaged")
    refuses(webm[:-20], "cut short")
    for data in (
        by_ffmpeg(noise(), "mp4", "aac", movflags="frag_keyframe+empty_moov"),
        by_ffmpeg(noise(48_000), "asf", "wmav2"),
    ):
        with av.open(io.BytesIO(data)) as file:
            last = max(packet.pos for packet in file.demux() if packet.size)
        refuses(data[:last], "cut short")
    wavpack = by_ffmpeg(noise(96_000), "wv", "wavpack")
    refuses(wavpack[: wavpack.rindex(b"wvpk")], "of its 96,000 samples")


@pytest.mark.parametrize("tag", [b"", ID3V1, ID3V2, ID3V2 + bytes(99), APE + ID3V1], ids=len)
@pytest.mark.parametrize("xing", [(True, True), (True, False), (False, True), (False, False)])
def test_joined_mp3s_are_whole(tag, xing):
    files = mp3(tone(6000), xing=xing[0]), mp3(tone(12_000, hertz=900), xing=xing[1])
    sound = audio.Decode(None)(files[0] + tag + files[1] + tag)
    first, second = map(audio.Decode(None), files)
    # With nothing to mark the end of the first, its padding stays.
    padding = len(sound) - len(first) - len(second)
    assert 0 < padding < 2000 if (tag, xing) == (b"", (True, False)) else padding == 0
    assert np.abs(sound[-len(second) :] - second).max() < 0.02
    assert padding or np.array_equal(sound[: len(first)], first)


def test_an_mp3_whose_length_libsndfile_guesses_wrongly_is_whole():
    # It guesses from the first frame, which is one of the largest here.
    data = encoded(np.concatenate([noise(6000), np.zeros(48_000)]), "mp3")
    bare = data[data.index(b"\xff\xf3", 100) :]
    for file in bare, replaced(data, data.index(b"Xing") + 8, bytes(4)):
        np.testing.assert_allclose(channels_of(file), read_by_pyav(bare), atol=1e-5)
    for container, codec in ("wav", "libmp3lame"), ("mp2", "mp2"):
        file = by_ffmpeg(tone(), container, codec, 44_100)
        np.testing.assert_allclose(channels_of(file), read_by_pyav(file), atol=1e-3)


@pytest.mark.parametrize(
    "kind",
    [
        *["ogg libopus", "ogg flac", "mp3 libmp3lame", "wav pcm_u8", "flac flac", "ipod aac"],
        *["matroska flac", "aiff pcm_s16be", "au pcm_s16be", "caf pcm_s16le", "asf wmav2"],
    ],
)
def test_joined_files_are_whole_and_a_change_is_evened_out_or_refused(kind):
    first, other_rate, other_channels = (
        by_ffmpeg(sound, *kind.split(), rate)
        for sound, rate in [(noise(9001), 24_000), (tone(8000), 16_000), (stereo(8000), 24_000)]
    )
    for decoder, second in (
        (channels_of, first),
        (audio.Decode(8000), other_rate),
        (audio.Decode(None), other_channels),
    ):
        assert_same(decoder(first + second), np.concatenate([decoder(first), decoder(second)]))
    refuses(first + other_rate, "rate from 24,000 to 16,000.* Give audio.Decode a rate")
    refuses(first + other_channels, "from 1 to 2 channels.* mono=True", channels_of)
    refuses(first + other_channels[: len(other_channels) * 2 // 3], "Replace or remove it")


@pytest.mark.parametrize(
    "kind",
    [
        *["SVX", "MAT4", "MAT5", "SDS", "NIST", "W64", "VOC", "PAF", "PVF", "IRCAM", "AVR", "WVE"],
        *["XI", "tta tta", "sox pcm_s32le", "nut pcm_s16le"],
    ],
)
def test_joined_files_of_rarer_formats_are_whole(kind):
    files = [
        by_ffmpeg(sound, *kind.split()) if " " in kind else encoded(sound, format=kind, rate=8000)
        for sound in (noise(4000), tone(6001))
    ]
    read = read_by_pyav if " " in kind else lambda file: soundfile.read(io.BytesIO(file))[0]
    expected = np.concatenate([read(file).ravel() for file in files])
    np.testing.assert_allclose(audio.Decode(None)(b"".join(files)), expected, atol=1e-6)


def test_a_change_of_rate_within_a_stream_is_evened_out_or_refused():
    data = b"".join(by_ffmpeg(tone(10_240), "adts", "aac", rate) for rate in (16_000, 32_000))
    assert len(audio.Decode(16_000)(data)) == 11_264 * 3 // 2
    refuses(data, "rate from 16,000 to 32,000")


def test_a_chain_may_mix_vorbis_and_opus_and_have_tags():
    files = encoded(tone(), "ogg"), encoded(noise(), "opus")
    expected = np.concatenate([channels_of(file) for file in files])
    assert_same(channels_of(ID3V2 + ID3V1.join(files) + ID3V1), expected)


def speakers(channels):
    """A pitch for each channel. All are low, since the subwoofer's may hold no others."""
    return np.stack([tone(12_000, 48_000, 20 + 12 * n) for n in range(channels)], 1)


def order_in(sound):
    return ((np.abs(np.fft.rfft(sound[:12_000], axis=0)).argmax(0) - 4) // 3).tolist()


@pytest.mark.parametrize("layout", ["3.0", "quad", "5.0", "5.1", "6.1", "7.1"])
def test_surround_channels_have_wavs_order(layout):
    channels = av.AudioLayout(layout).nb_channels
    sound, order = speakers(channels), list(range(channels))
    for kind in "wav pcm_s16le", "flac flac", "aiff pcm_s16be", "caf pcm_s16le", "ipod aac":
        assert order_in(channels_of(by_ffmpeg(sound, *kind.split(), 48_000, layout))) == order
    for container, family in ("ogg", "1"), ("ogg", "255"), ("webm", "1"):
        data = by_ffmpeg(sound, container, "libopus", 48_000, layout, mapping_family=family)
        assert order_in(channels_of(data)) == order
    vorbis = encoded(sound, "ogg", 48_000)
    np.testing.assert_allclose(channels_of(vorbis)[:9000], read_by_pyav(vorbis)[:9000], atol=1e-5)


def test_a_stated_order_of_channels_is_followed():
    data = by_ffmpeg(speakers(6), "caf", "pcm_s16le", 48_000, "5.1")
    film_order = (123 << 16 | 6).to_bytes(4)  # L C R Ls Rs LFE
    data = replaced(data, data.index(b"chan") + 12, film_order)
    assert order_in(channels_of(data)) == [0, 2, 1, 5, 3, 4]


@pytest.mark.parametrize("size", [0, 0xFFFF_FFFF, 0xFFFF_FFDB, 0x7FFF_F000, 0x8000_0000])
@pytest.mark.parametrize("riff_size", [0, 36, 0xFFFF_FFFF])
def test_a_wav_from_a_pipe_is_read_to_its_end(size, riff_size):
    data = encoded(tone(), "wav")
    piped = replaced(data, data.index(b"data") + 4, size.to_bytes(4, "little"))
    assert_same(channels_of(replaced(piped, 4, riff_size.to_bytes(4, "little"))), channels_of(data))


def test_rf64_and_aiff_from_a_pipe_are_read_to_their_ends():
    expected = channels_of(by_ffmpeg(tone(), "wav", "pcm_s16le"))
    for kind in "wav pcm_s16le", "aiff pcm_s16be", "au pcm_s16be":
        data = by_ffmpeg(tone(), *kind.split(), piped=True, rf64="always")
        assert_same(channels_of(data), expected)


def test_a_playlist_opens_no_file_or_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.aac").write_bytes(by_ffmpeg(tone(), "adts", "aac"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.aac"
        for name in "a.aac", tmp_path / "a.aac", f"file://{tmp_path}/a.aac", url:
            for text in (
                f"ffconcat version 1.0\nfile '{name}'\n",
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n",
            ):
                refuses(text.encode(), "one whole file")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.slow
def test_hugging_faces_audio_column_is_decoded(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    files = encoded(tone()), by_ffmpeg(tone(), "ipod", "alac")
    column = [{"bytes": files[0], "path": "a.flac"}, {"bytes": files[1], "path": None}]
    parquet.write_table(pa.table({"audio": column}), tmp_path / "a.parquet")
    rows = datasets.Parquet(tmp_path / "a.parquet").map(audio.Decode(8000), input_col="audio")
    for row, struct, file in zip(rows, column, files, strict=True):
        assert_same(row["audio"], audio.Decode(8000)(file))
        assert_same(row["audio"], audio.Decode(8000)(struct))


def test_what_holds_no_sound_is_refused():
    refuses(b"", "is empty")
    refuses(b"<html>Not found", "begins with b'<html>")
    refuses(b"1\n00:00:01,000 --> 00:00:02,000\nA subtitle\n", "has no sound")
    refuses(encoded(tone(0), "wav") + b"LIST\4\0\0\0INFO", "too short")
    refuses(encoded(tone(0), "wav"), "too short")
    refuses(encoded(tone(1), "wav"), "too short", audio.Decode(1000))
    with pytest.raises(TypeError, match=r"bytes, not a str.*input_col=1"):
        audio.Decode(None)("a.wav")


def test_a_header_past_a_limit_is_refused_before_decoding():
    flac, wav = encoded(tone()), encoded(tone(), "wav")
    refuses(replaced(flac, 22, b"\x7f\0\0\0"), "2,130,706,432 samples .* limit is 268,435,456")
    for rate, message in ((1, "384,000,000 .* after resampling"), (1 << 30, "rate of 1,073")):
        refuses(replaced(wav, 24, rate.to_bytes(4, "little")), message, audio.Decode(16_000))


def test_the_limit_counts_all_channels(monkeypatch):
    monkeypatch.setattr(decode, "MOST_SAMPLES", 200)
    data = encoded(np.zeros((100, 2)))
    assert audio.Decode(48_000)(data).shape == (200,)
    refuses(data, "400 samples .* after resampling", audio.Decode(48_000, mono=False))
    refuses(encoded(np.zeros((101, 2))), "202 samples", audio.Decode(8000))
    refuses(data * 2, "400 samples", audio.Decode(8000))


def test_a_long_sound_is_refused_before_ffmpeg_decodes_it(monkeypatch):
    monkeypatch.setattr(decode, "MOST_SAMPLES", 20_000)
    data = by_ffmpeg(noise(), "ipod", "aac")
    # Decoding would fail at the first packet.
    refuses(replaced(data, data.index(b"mdat") + 4, b"\x55" * 99), "limit is 20,000")


@pytest.mark.parametrize(
    "make",
    [lambda: audio.Decode(0), lambda: audio.Decode(None, mono=2), lambda: audio.RandomCrop(0.5)],
)
def test_arguments_are_checked(make):
    with pytest.raises(fl.ArgumentError):
        make()


def test_a_crop_starts_anywhere_and_follows_the_seed():
    sound = np.arange(12, dtype="f4").reshape(6, 2)
    pipe = fl.source([(sound, 7)] * 40).map(audio.RandomCrop(4))

    def starts(seed):
        crops = [crop for crop, _ in fl.Loader(pipe, workers=0, seed=seed)]
        found = [int(crop[0, 0]) // 2 for crop in crops]
        assert np.array_equal(crops, [sound[start : start + 4] for start in found])
        return found

    assert starts(0) == starts(0) != starts(1)
    assert set(starts(0)) == {0, 1, 2}
    assert not np.shares_memory(audio.RandomCrop(6)(sound), sound)
    refuses(sound.T, r"too short for a crop of 4 .* shape \(2, 6\)", audio.RandomCrop(4))
    with pytest.raises(TypeError, match=r"Put audio\.Decode"):
        audio.RandomCrop(4)(b"RIFF")


def test_map_each_names_the_bad_samples_and_keeps_the_rest():
    good = encoded(tone())
    files = [good, b"", good[:-9], encoded(tone(50)), good]
    lists = fl.source(files).batch_by_size(lambda data: 1, 5)
    pipe = lists.map_each(audio.Decode(8000)).map_each(audio.RandomCrop(100)).collate()
    with fl.Loader(pipe, workers=0, on_error="skip") as loader:
        assert [batch.shape for batch in loader] == [(2, 100)]
        errors = sorted(loader.errors, key=lambda error: error.index)
    assert [error.index for error in errors] == [1, 2, 3]
    for error, reason in zip(errors, ["empty", "cut short", "too short"], strict=True):
        assert reason in str(error)


def test_decode_takes_sound_only_with_the_handler():
    files = {kind: encoded(tone(), kind) for kind in ("wav", "flac", "mp3", "ogg", "opus")}
    files |= {"m4a": by_ffmpeg(tone(), "ipod", "alac"), "sph": encoded(tone(), format="NIST")}
    samples = fl.source([{**files, "txt": b"hello"}])
    assert list(samples.decode()) == [{**files, "txt": "hello"}]
    (sample,) = samples.decode(audio.Decode(16_000), decoding.basichandlers)
    assert sample.pop("txt") == "hello"
    assert [sound.shape for sound in sample.values()] == [(16_000,)] * 7
    with pytest.raises(fl.SampleError, match=r"a\.flac can't be decoded.* is empty"):
        list(fl.source([{"__key__": "a", "flac": b""}]).decode(audio.Decode(None)))


@pytest.mark.slow
def test_decoding_starts_no_thread_and_imports_pyav_only_if_needed():
    script = """
import os, sys
from feedline import audio
decode, before = audio.Decode(16_000), os.listdir("/proc/self/task")
decode(sys.stdin.buffer.read())
assert os.listdir("/proc/self/task") == before
assert "av" not in sys.modules
"""
    data = encoded(np.zeros((480_000, 2)))
    subprocess.run([sys.executable, "-c", script], input=data, check=True)


@pytest.mark.slow
def test_the_speech_example(tmp_path):
    assert "Epoch 1: 48 utterances" in output_of("speech.py")
    example = names_in("speech.py")
    pipe = example["training_pipe"](example["write_corpus"](tmp_path))
    first, second = check_same_bytes(pipe)
    assert first != second
    for (sounds, lengths), texts in fl.Loader(pipe, workers=0):
        assert sounds.size <= example["SECONDS_A_BATCH"] * example["RATE"] + len(sounds)
        for sound, length, text in zip(sounds, lengths, texts, strict=True):
            pitch = np.abs(np.fft.rfft(sound[:length])).argmax() * example["RATE"] / length
            assert abs(pitch - int(text.split()[0])) < 2
            assert not sound[length:].any()


def test_decode_needs_to_be_told_the_rate():
    with pytest.raises(fl.ArgumentError, match=r"needs a rate.*rate=None"):
        audio.Decode()
    files = fl.source([encoded(np.zeros(rate), "wav", rate) for rate in (8000, 48_000)])
    assert list(files.map(audio.Decode(None)).map(len)) == [8000, 48_000]


def test_paired_sounds_are_cropped_at_one_place_or_refused():
    sound, crop = np.arange(100.0), audio.RandomCrop(10)
    pairs, named = fl.source([(sound, -sound)] * 5), fl.source([{"noisy": sound, "clean": sound}])
    for pipe in pairs.map(crop), named.map(crop, input_col="noisy"):
        with pytest.raises(fl.SampleError, match=r"as long as the sound.*input_col=\["):
            list(pipe)
    crops = list(pairs.map(crop, input_col=[0, 1]))
    assert all(len(noisy) == 10 and (noisy == -clean).all() for noisy, clean in crops)
    assert len({noisy[0] for noisy, _ in crops}) > 1
    assert list(map(len, pairs.map(crop, input_col=0)[0])) == [10, 100]
    assert list(map(len, fl.source([(sound, sound[:7])]).map(crop)[0])) == [10, 7]
    with pytest.raises(fl.SampleError, match="one length"):
        list(fl.source([(sound, sound[:99])]).map(crop, input_col=[0, 1]))
