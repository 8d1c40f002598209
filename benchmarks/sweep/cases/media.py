"""Decoding files, tokenizing text, and the operations on data frames."""

import io
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.sweep.case import Input, Work, case
from benchmarks.sweep.cases.transforms import on_data, pictures, rng
from benchmarks.sweep.samples import BATCH_SIZE, WIDE_FIELDS, batches, lists_of
from feedline import audio, text, video, vision
from feedline.vision.images import opencv

_RATE = 16_000
_CLIP_FRAMES, _VIDEO_FRAMES, _FPS = 8, 50, 25
_FRAME_ROWS = 128
_WORDS = [
    f"{first}{vowel}{last}" for first in "bdfgklmnprst" for vowel in "aeiou" for last in "nrt"
]


def _image_files(given: Input, extension: str) -> list[bytes]:
    return [opencv().imencode(extension, image)[1].tobytes() for image in pictures(given)]


def _pixels(file: bytes) -> Any:
    return opencv().imdecode(np.frombuffer(file, np.uint8), opencv().IMREAD_COLOR_RGB)


@case("vision.Decode of JPEG", small=128)
def decode_jpeg(given: Input) -> Work:
    return on_data(_image_files(given, ".jpg"), vision.Decode(), _pixels)


@case("vision.Decode of PNG", small=64, large=8)
def decode_png(given: Input) -> Work:
    return on_data(_image_files(given, ".png"), vision.Decode(), _pixels)


@case("vision.Decode and CenterCrop", small=128, large=16)
def decode_and_crop(given: Input) -> Work:
    steps = fl.transforms.Compose(vision.Decode(), vision.CenterCrop(24))
    start = 116 if given.shape == "large" else 4
    middle = slice(start, start + 24)
    return on_data(_image_files(given, ".jpg"), steps, lambda file: _pixels(file)[middle, middle])


@case("vision.Encode", small=128)
def encode(given: Input) -> Work:
    cv2 = opencv()
    options = [cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_OPTIMIZE, 1]

    def plain(image: Any) -> Any:
        return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)[1].tobytes()

    return on_data(pictures(given), vision.Encode(), plain, same_values=False)


def _decoded(data: list[dict[str, Any]], plain: Callable[[Any], Any]) -> Work:
    return Work(
        lambda: fl.source(data).decode().batch(BATCH_SIZE).collate(),
        lambda: batches(map(plain, data)),
    )


@case("decode() of an image and a class", small=64)
def decode_images(given: Input) -> Work:
    def plain(sample: dict[str, Any]) -> dict[str, Any]:
        planes = np.ascontiguousarray(_pixels(sample["jpg"]).transpose(2, 0, 1), np.float32)
        return sample | {"jpg": planes / 255, "cls": int(sample["cls"])}

    files = _image_files(given, ".jpg")
    return _decoded([{"__key__": "a", "jpg": file, "cls": b"7"} for file in files], plain)


@case("decode() of text and JSON", small=400, wide=16)
def decode_text(given: Input) -> Work:
    names = [f"{n}.txt" for n in range(WIDE_FIELDS if given.shape == "wide" else 1)]
    sample = {"json": b'{"width": 3}', **dict.fromkeys(names, b"a caption")}
    handlers: dict[str, Any] = {"json": json.loads, "txt": bytes.decode}

    def plain(sample: dict[str, bytes]) -> dict[str, Any]:
        return {name: handlers[name.rpartition(".")[2]](data) for name, data in sample.items()}

    return _decoded([dict(sample) for _ in range(given.count)], plain)


@case("audio.Decode", small=64, large=4)
def decode_sound(given: Input) -> Work:
    """A tenth of a second as WAV, or three seconds as FLAC at another rate."""
    import soundfile
    import soxr

    seconds, rate, kind = (3, 22_050, "FLAC") if given.shape == "large" else (0.1, _RATE, "WAV")
    soundfile.write(
        file := io.BytesIO(), rng.normal(0, 0.1, int(seconds * rate)), rate, format=kind
    )

    def plain(data: bytes) -> Any:
        sound, rate = soundfile.read(io.BytesIO(data), dtype="float32")
        return sound if rate == _RATE else soxr.resample(sound, rate, _RATE)

    return on_data([file.getvalue()] * given.count, audio.Decode(_RATE), plain)


@case("audio.RandomCrop", small=500)
def crop_sound(given: Input) -> Work:
    def plain(sound: Any) -> Any:
        start = rng.integers(len(sound) - 800 + 1)
        return sound[start : start + 800]

    sounds = list(rng.random((given.count, 1600), np.float32))
    return on_data(sounds, audio.RandomCrop(800), plain, same_values=False)


def _video_file(given: Input) -> str:
    import av

    path = str(given.folder / "video.mp4")
    with av.open(path, "w") as output:
        stream: Any = output.add_stream("h264", _FPS, {"g": "10", "preset": "veryfast"})
        images = pictures(given._replace(count=_VIDEO_FRAMES))
        stream.height, stream.width = images[0].shape[:2]
        for image in images:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        output.mux(stream.encode())
    return path


def _frames_from(path: str, first: int, count: int) -> Any:
    import av

    with av.open(path) as container:
        stream: Any = container.streams.video[0]
        stream.thread_count, start = 1, int(first / _FPS / stream.time_base)
        container.seek(start, stream=stream)
        wanted = (frame for frame in container.decode(stream) if frame.pts >= start)
        return np.stack([next(wanted).to_ndarray(format="rgb24", threads=1) for _ in range(count)])


@case("video.Clip", small=8, large=2)
def clip(given: Input) -> Work:
    def plain(path: str) -> Any:
        return _frames_from(path, int(rng.integers(_VIDEO_FRAMES - _CLIP_FRAMES)), _CLIP_FRAMES)

    paths = [_video_file(given)] * given.count
    return on_data(paths, video.Clip(_CLIP_FRAMES), plain, same_values=False)


@case("video.Frames", small=8)
def frames_by_time(given: Input) -> Work:
    path, firsts = _video_file(given), rng.integers(_VIDEO_FRAMES - 2, size=given.count).tolist()
    data = [(path, [first / _FPS, (first + 1) / _FPS]) for first in firsts]
    return Work(
        lambda: fl.source(data).map(video.Frames()).batch(BATCH_SIZE).collate(),
        lambda: batches(_frames_from(path, first, 2) for first in firsts),
    )


def _texts(count: int, words: int) -> list[str]:
    return [" ".join(row) for row in rng.choice(_WORDS, (count, words)).tolist()]


def _tokenizer() -> Any:
    """A byte-level BPE with a token for each of the words."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    space = "\u0120"
    merges = list(dict.fromkeys((space + w[:n], w[n]) for n in range(3) for w in _WORDS))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


@case("text.Tokenize", small=500, large=16)
def tokenize(given: Input) -> Work:
    tokenizer, words = _tokenizer(), 500 if given.shape == "large" else 8
    data = [{"text": each} for each in _texts(given.count, words)]
    function = text.Tokenize(tokenizer)
    return Work(
        lambda: fl.source(data).map(function).batch(BATCH_SIZE).collate(),
        lambda: batches(np.array(tokenizer.encode(row["text"]).ids, np.int32) for row in data),
    )


@case("text.Chat", small=16)
def chat(given: Input) -> Work:
    from transformers import PreTrainedTokenizerFast

    tokenizer: Any = PreTrainedTokenizerFast(tokenizer_object=_tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    turns = ["user", "assistant"]
    data = [[{"role": r, "content": each} for r in turns] for each in _texts(given.count, 20)]
    function = text.Chat(tokenizer)

    def plain(messages: list[Any]) -> dict[str, Any]:
        whole = tokenizer.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=True
        )
        ids = np.array(whole["input_ids"], np.int32)
        return {"input_ids": ids, "labels": np.where(whole["assistant_masks"], ids, -100)}

    return Work(
        lambda: fl.source(data).map(function).batch(BATCH_SIZE).collate(),
        lambda: batches(map(plain, data)),
    )


def _data_frames(given: Input) -> list[Any]:
    """An element of these cases is a row."""
    import pandas as pd

    names = [f"c{n}" for n in range(WIDE_FIELDS if given.shape == "wide" else 4)]
    values = rng.random((given.count // _FRAME_ROWS, _FRAME_ROWS, len(names)))
    return [pd.DataFrame(each, columns=names) for each in values]


def _joined(frames: Iterable[Any]) -> Any:
    import pandas as pd

    return pd.concat(frames)


def _cut(frame: Any, rows: int = _FRAME_ROWS) -> Iterable[Any]:
    return (frame.iloc[start : start + rows] for start in range(0, len(frame), rows))


@case("a traced column and dataframes_concat", small=1024)
def traced(given: Input) -> Work:
    import pandas as pd

    data = [{"a": number, "b": number / 2} for number in range(given.count)]

    def pipe() -> Any:
        table = fl.source(data).to_dataframes_pipe(_FRAME_ROWS)
        table["c"] = 2 * table.a + table.b
        return table.dataframes_concat(2).as_datapipe()

    def plain(rows: list[Any]) -> Any:
        frame = pd.DataFrame(rows)
        frame["c"] = 2 * frame.a + frame.b
        return frame

    return Work(pipe, lambda: map(_joined, lists_of(map(plain, lists_of(data, _FRAME_ROWS)), 2)))


@case("dataframes_as_tuples", small=1024)
def as_tuples(given: Input) -> Work:
    frames = _data_frames(given)
    return Work(
        lambda: fl.source(frames).dataframes_as_tuples().batch(BATCH_SIZE).collate(),
        lambda: batches(row for frame in frames for row in frame.itertuples(index=False)),
    )


@case("dataframes_per_row", small=128)
def per_row(given: Input) -> Work:
    frames = _data_frames(given)
    return Work(
        lambda: fl.source(frames).dataframes_per_row().as_datapipe().map(np.asarray).batch(64),
        lambda: lists_of(np.asarray(row) for frame in frames for row in _cut(frame, 1)),
    )


@case("dataframes_filter", small=512)
def filter_rows(given: Input) -> Work:
    frames = _data_frames(given)

    def pipe() -> Any:
        table = fl.source(frames).trace_as_dataframe()
        return table.dataframes_filter(table.c0 > 0.25).as_datapipe()

    return Work(pipe, lambda: _cut(_joined(frame[frame.c0 > 0.25] for frame in frames)))


@case("dataframes_shuffle", small=512)
def shuffle_rows(given: Input) -> Work:
    frames = _data_frames(given)
    return Work(
        lambda: fl.source(frames).dataframes_shuffle().as_datapipe(),
        lambda: _cut(_joined(frames).sample(frac=1)),
        same_values=False,
    )


@case("batch and collate of a traced pipe", small=512, wide=128)
def batch_rows(given: Input) -> Work:
    frames = _data_frames(given)

    def plain(frame: Any) -> list[Any]:
        return [column.to_numpy() for _, column in frame.items()]

    return Work(
        lambda: fl.source(frames).trace_as_dataframe().batch(BATCH_SIZE).collate({}),
        lambda: map(plain, _cut(_joined(frames), BATCH_SIZE)),
    )
