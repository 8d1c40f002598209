"""The optimizer's rules apply where they should, and change nothing but speed."""

import io
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image
from support import through_json

import feedline as fl
from feedline import audio, datasets, vision
from feedline.transforms import Normalize
from feedline.vision import (
    CenterCrop,
    Decode,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    ToTensor,
)

# Large enough for a cache to lend them.
PIXELS = list(np.random.default_rng(0).integers(256, size=(6, 160, 150, 3), dtype=np.uint8))
CROP, FLIP = RandomResizedCrop(16), RandomHorizontalFlip()
TO_FLOATS = ToTensor(), Normalize([0.4, 0.5, 0.6], 0.3)
DECODES, LENDS, WRITES = "decode within the crop", "read the cache in place", "write into the batch"
CROPS = "crop from the cache"


def encoded(pixels, format="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


FILES = [*map(encoded, PIXELS[:4]), encoded(PIXELS[4], "PNG"), encoded(PIXELS[5][..., 0])]
# Its header seems whole, but its quantization tables are gone.
DAMAGED = FILES[0].replace(b"\xff\xdb", b"\xff\xe5")


def through(pipe, *transforms, **columns):
    for transform in transforms:
        pipe = pipe.map(transform, **columns)
    return pipe


def each(make=lambda data, n: (data, n), values=FILES):
    return fl.source([make(data, n) for n, data in enumerate(values)])


def streamed(pipe):
    return pipe.filter(lambda _: True)


def cached():
    return each(values=PIXELS).cache().shuffle()


def named():
    return each(lambda data, n: {"jpg": data, "label": n})


def twice(pipe):
    return pipe.zip(pipe.map(CROP)).map(lambda pair: (pair[0][0], pair[1][0]))


PIPES = {
    "indexed": (lambda: through(each().map(Decode()).shuffle(), CROP, FLIP), {DECODES, WRITES}),
    "streamed": (lambda: through(streamed(each()), Decode(), CROP, *TO_FLOATS), {DECODES, WRITES}),
    "before a filter": (lambda: streamed(through(streamed(each()), Decode(), CROP)), {DECODES}),
    "across a buffer": (lambda: streamed(each().map(Decode())).shuffle(3).map(CROP), set()),
    "inner batches": (
        lambda: through(streamed(each(values=PIXELS)), FLIP, *TO_FLOATS).batch(3).collate(),
        set(),
    ),
    "fields": (
        lambda: through(named(), Decode(), CROP, FLIP, *TO_FLOATS, input_col="jpg"),
        {DECODES, WRITES},
    ),
    "a new field": (
        lambda: named().map(Decode(), "jpg", "image").map(CROP, "image"),
        {DECODES},
    ),
    "a field that stays": (lambda: named().map(Decode(), "jpg").map(CROP, "jpg", "small"), set()),
    "lists": (
        lambda: through(each(lambda data, n: [n, data]), Decode(), CROP, ToTensor(), input_col=1),
        {DECODES, WRITES},
    ),
    "a list in a field": (
        lambda: through(each(lambda x, _: {"x": [x]}, PIXELS), *TO_FLOATS, input_col="x"),
        {WRITES},
    ),
    "views": (lambda: through(each(lambda x, n: (x, x, n), PIXELS), *TO_FLOATS), {WRITES}),
    "clips": (lambda: through(each(values=[np.stack(PIXELS)] * 3), FLIP, *TO_FLOATS), {WRITES}),
    "two readers": (lambda: twice(each().map(Decode())), set()),
    "cached": (lambda: through(cached(), CROP, FLIP, *TO_FLOATS), {LENDS, CROPS, WRITES}),
    "cached window": (lambda: through(cached(), RandomCrop(9), FLIP), {LENDS, CROPS, WRITES}),
    "cached and seen": (lambda: through(cached(), RandomCrop(9), tuple), {LENDS, CROPS}),
    "cached, resized and seen": (lambda: through(cached(), CROP, tuple), {LENDS, CROPS}),
    "cached middle": (lambda: cached().map(CenterCrop(9)), {LENDS}),
    "cached sound": (
        lambda: fl.source([np.arange(50_000.0)] * 3).cache().map(audio.RandomCrop(9)),
        {LENDS},
    ),
}


def canonical(value):
    if isinstance(value, dict | tuple | list):
        fields = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), [(key, canonical(field)) for key, field in fields]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes(), value.flags.writeable
    return pickle.dumps(value)


def two_epochs(pipe, **options):
    with fl.Loader(pipe, **{"workers": 0} if "address" not in options else {}, **options) as loader:
        return [
            (canonical(batch), loader.info.origins, through_json(loader), repr(loader.errors))
            for _ in range(2)
            for batch in loader
        ]


def rules_of(pipe, capsys):
    pipe.explain()
    lines = capsys.readouterr().out.partition("Optimizations:\n")[2].splitlines()
    return {line.partition(":")[0].strip() for line in lines}


@pytest.mark.parametrize("name", PIPES)
def test_a_pipe_gives_the_same_without_the_optimizer(name, monkeypatch, capsys):
    make, rules = PIPES[name]
    pipe = make().batch(4).collate()
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "1")
    assert rules_of(pipe, capsys) & {DECODES, LENDS, CROPS, WRITES} == rules
    optimized = two_epochs(pipe)
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "0")
    assert rules_of(pipe, capsys) == set()
    assert two_epochs(pipe) == optimized


@pytest.fixture
def tars(tmp_path):
    with tarfile.open(tmp_path / "photos.tar.gz", "w:gz") as archive:
        for number, data in enumerate(FILES[:4] * 2):
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return datasets.TarShards(tmp_path / "photos.tar.gz")


def test_streamed_jpegs_are_decoded_only_as_far_as_their_crops_reach(tars, monkeypatch):
    cv2, heights = vision.images.opencv(), []
    decode = cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *a: heights.append(len(x := decode(*a))) or x)
    pipe = through(tars.shuffle(), Decode(), CROP, input_col="jpg").batch(4).collate()
    for switch, is_cut in ("1", True), ("0", False):
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", switch)
        heights.clear()
        assert len(list(pipe)) == 2 and (min(heights) < 160) == is_cut


@pytest.mark.slow
def test_a_service_follows_the_trainers_switch(tars, service, monkeypatch):
    pipe = through(tars.shuffle(), Decode(), CROP, FLIP, input_col="jpg").batch(4).collate()
    small = streamed(fl.source(range(50))).batch(4).collate()
    expected = two_epochs(pipe), two_epochs(small)
    for switch in "01":
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", switch)
        assert (two_epochs(pipe, address=service), two_epochs(small, address=service)) == expected


@pytest.mark.parametrize(
    ("data", "transforms", "stage"),
    [
        (DAMAGED, [Decode(), CROP], "map(Decode)"),
        ((FILES[0], PIXELS[0][:9]), [Decode(), CROP], "map(RandomResizedCrop)"),
        (PIXELS[0], [FLIP, ToTensor(), Normalize([0, 0], 1)], "map(Normalize)"),
    ],
    ids=["no quantization tables", "a second view", "other channels"],
)
def test_an_error_is_the_same_without_the_optimizer(data, transforms, stage, monkeypatch):
    messages = []
    for switch in "01":
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", switch)
        with pytest.raises(fl.FeedlineError) as raised:
            list(through(streamed(fl.source([data])), *transforms).batch(1).collate())
        messages.append(str(raised.value).splitlines()[0])
    assert messages[0] == messages[1] and stage in messages[0]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("shards", [None, 2])
def test_a_rank_of_a_stream_handles_bad_images_alike(on_error, shards, monkeypatch):
    pipe = streamed(each(values=[*FILES, DAMAGED, b"no image", *FILES]))
    pipe = pipe.sharding_filter(shards=shards) if shards else pipe
    pipe = through(pipe, Decode(), CROP, FLIP, *TO_FLOATS).batch(3).take(9).collate()
    epochs, rank = [], {"rank": 0, "world_size": 2, "equal_steps": False}
    for switch in "01":
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", switch)
        epochs.append(two_epochs(pipe, on_error=on_error, max_errors=9, **rank))
    assert epochs[0] == epochs[1] and "map(Decode)" in epochs[0][-1][-1]


def test_an_unclear_switch_is_refused(monkeypatch):
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "off")
    with pytest.raises(fl.ArgumentError, match="FEEDLINE_OPTIMIZE must be 0 or 1"):
        list(fl.source([1]))


def test_a_source_of_blocks_is_shown_as_the_user_wrote_it(tars):
    stream = "a stream of unknown length"
    assert repr(tars.groupby(len)) == f"<Pipe source(TarShards) > groupby(len): {stream}>"
    pipe = tars.shuffle().map(len).batch(2)
    assert repr(pipe) == f"<Pipe source(TarShards) > shuffle > map(len) > batch(2): {stream}>"
    with fl.Loader(pipe, workers=0) as loader:
        list(loader)
    assert list(loader.stats().operations) == [
        "source(TarShards)",
        "map(len)",
        "batch in the trainer",
    ]


@pytest.mark.slow
def test_a_pipe_without_images_imports_nothing_for_them():
    program = """
import sys, numpy, feedline as fl
from feedline.transforms import Normalize
list(fl.source(numpy.ones((4, 2))).cache().map(Normalize(0, 1)).batch(2).collate())
print([name for name in ("cv2", "feedline.plan.image_rules") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
