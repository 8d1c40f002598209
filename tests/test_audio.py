"""`feedline.audio`."""

import io
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from example_pipes import check_same_bytes, names_in, output_of

import feedline as fl
from feedline import audio, decoding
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


def tone(length=24_000, rate=24_000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(length) / rate)


def noise(length=24_000):
    return np.random.default_rng(0).uniform(-0.3, 0.3, length)


def encoded(sound, kind="flac", rate=24_000, **options):
    soundfile.write(file := io.BytesIO(), sound, rate, **KINDS[kind] | options)
    return file.getvalue()


def by_ffmpeg(sound, rate, **options):
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", "mp3", options=options) as container:
        stream = container.add_stream("libmp3lame", rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound[None].astype("f4"), "fltp", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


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
        refuses(data[:length], "(cut short|no whole sound|too short).* remove it")


@pytest.mark.parametrize("kind", ["flac", "ogg", "opus"])
def test_a_changed_byte_is_found_where_there_are_checksums(kind):
    data = encoded(noise(48_000), kind)
    for at in [*range(200, len(data), len(data) // 9), len(data) - 1]:
        refuses(replaced(data, at, bytes([data[at] ^ 16])), "damaged")


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
@pytest.mark.parametrize("states_length", ["0", "1"])
def test_an_mp3_with_tags_is_whole_and_one_with_a_hole_is_not(rate, states_length):
    data = by_ffmpeg(noise(), rate, write_xing=states_length)
    assert data.startswith(b"ID3")
    length = len(audio.Decode(None)(data + b"TAG" + bytes(125)))
    assert length == 24_000 if states_length == "1" else 24_000 < length < 27_000
    refuses(replaced(data, len(data) // 2, bytes(600)), "damaged")
    refuses(data[:-5], "cut short")


def test_files_of_which_libsndfile_would_give_only_the_start_are_refused():
    refuses(encoded(tone(), "ogg") * 2, "several streams")
    refuses(encoded(tone(), "mp3") * 2, "joins several files")
    # The length is guessed from the first frame, which is one of the largest.
    varying = encoded(np.concatenate([noise(6000), np.zeros(48_000)]), "mp3")
    refuses(varying[varying.index(b"\xff\xf3", 200) :], "variable bit rate")


@pytest.mark.parametrize("size", [0xFFFF_FFFF, 0x7FFF_F000, 0x8000_0000])
def test_a_wav_from_a_pipe_is_read_to_its_end(size):
    data = encoded(tone(), "wav")
    piped = replaced(data, data.index(b"data") + 4, size.to_bytes(4, "little"))
    assert np.array_equal(audio.Decode(None)(piped), audio.Decode(None)(data))


def test_what_holds_no_sound_is_refused():
    refuses(b"", "is empty")
    refuses(b"<html>Not found", "begins with b'<html>")
    refuses(encoded(tone(), format="AIFF"), "known format")
    refuses(encoded(tone(0), "wav"), "too short")
    refuses(encoded(tone(1), "wav"), "too short", audio.Decode(1000))
    with pytest.raises(TypeError, match="bytes, not a str"):
        audio.Decode(None)("a.wav")


def test_a_header_past_a_limit_is_refused_before_decoding():
    flac, wav = encoded(tone()), encoded(tone(), "wav")
    refuses(replaced(flac, 22, b"\x7f\0\0\0"), "2,130,706,432 samples .* limit is 268,435,456")
    refuses(replaced(flac, 22, bytes(4)), "doesn't state its length")
    for rate, message in ((1, "384,000,000 .* after resampling"), (1 << 30, "rate of 1,073")):
        refuses(replaced(wav, 24, rate.to_bytes(4, "little")), message, audio.Decode(16_000))


def test_the_limit_counts_all_channels(monkeypatch):
    monkeypatch.setattr(decode, "MOST_SAMPLES", 200)
    data = encoded(np.zeros((100, 2)))
    assert audio.Decode(48_000)(data).shape == (200,)
    refuses(data, "400 samples .* after resampling", audio.Decode(48_000, mono=False))
    refuses(encoded(np.zeros((101, 2))), "202 samples", audio.Decode(8000))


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
    samples = fl.source([{**files, "txt": b"hello"}])
    assert list(samples.decode()) == [{**files, "txt": "hello"}]
    (sample,) = samples.decode(audio.Decode(16_000), decoding.basichandlers)
    assert sample.pop("txt") == "hello"
    assert [sound.shape for sound in sample.values()] == [(16_000,)] * 5
    with pytest.raises(fl.SampleError, match=r"a\.flac can't be decoded.* is empty"):
        list(fl.source([{"__key__": "a", "flac": b""}]).decode(audio.Decode(None)))


@pytest.mark.slow
def test_decoding_starts_no_thread():
    script = """
import os, sys
from feedline import audio
decode, before = audio.Decode(16_000), os.listdir("/proc/self/task")
decode(sys.stdin.buffer.read())
assert os.listdir("/proc/self/task") == before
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
