"""The 21 DataPipe operations against torch's own, and the table and file ones in workers."""

import io
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import epoch_of, frozen
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.utils import decoder as torch_decoder

import feedline as fl
from feedline import decoding

pytestmark = pytest.mark.filterwarnings("ignore:::torch")

NUMBERS = list(range(11))
ROWS = [(i, i % 3) for i in NUMBERS]
FRAMES = [pd.DataFrame(ROWS, columns=["i", "j"])[start : start + 4] for start in (0, 4, 8)]


def png():
    file = io.BytesIO()
    Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 9).save(file, "png")
    return file.getvalue()


FILES = [("a.txt", b"x"), ("b.cls", b"4"), ("c.json", b'{"a": 1}'), ("d.bin", b"?"), ("e.bin", b"")]
SOURCES = {"indexed": fl.source, "iterable": lambda data: fl.source(lambda: iter(data))}


def plain(value):
    """A form in which the two libraries' containers and arrays compare equal."""
    if isinstance(value, pd.DataFrame):
        return value.to_dict("split"), list(map(str, value.dtypes))
    if hasattr(value, "tolist"):
        return value.tolist(), str(value.dtype).removeprefix("torch.")
    if isinstance(value, dict):
        return {key: plain(field) for key, field in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_fields", None), list(map(plain, value))
    return value


def with_column(pipe):
    pipe["k"] = pipe["i"] * 2 + pipe.j - pipe.i.abs()
    return pipe


def table(source):
    return source(ROWS)._to_dataframes_pipe(4, columns=["i", "j"])


def zipped(branches):
    return branches[0].zip(*branches[1:])


def decoded(pipe):
    return pipe.decode() if isinstance(pipe, fl.Pipe) else pipe.routed_decode()


# Each is given the function that makes a source, in one library or the other.
CASES = [
    ("batch", lambda s: s(NUMBERS).batch(4)),
    ("batch", lambda s: s(NUMBERS).batch(4, drop_last=True)),
    ("batch", lambda s: table(s).batch(3)),
    ("collate", lambda s: s([{"a": i, "b": (i / 2, "x")} for i in NUMBERS]).batch(4).collate()),
    ("collate", lambda s: s(NUMBERS).batch(4).collate(conversion=sum)),
    ("collate", lambda s: s(NUMBERS).batch(4).collate(sum, collate_fn=max)),
    ("collate", lambda s: table(s).batch(3).collate({"i": list, "j": sum})),
    ("concat", lambda s: s(NUMBERS).concat(s([]), s(ROWS))),
    ("decode", lambda s: decoded(s([*FILES, ("f.png", png())]))),
    ("demux", lambda s: zipped(s(NUMBERS).demux(2, lambda n: [0, 1, None][n % 3], True))),
    ("filter", lambda s: s(ROWS).filter(lambda j: j != 1, input_col=1)),
    ("filter", lambda s: table(s).filter(lambda row: row.i > 2)),
    ("fork", lambda s: zipped(s(NUMBERS).fork(3))),
    ("groupby", lambda s: s(NUMBERS).groupby(lambda n: n % 3, buffer_size=5)),
    ("groupby", lambda s: s(NUMBERS).groupby(lambda n: n % 3, group_size=3, keep_key=True)),
    ("groupby", lambda s: table(s).groupby(lambda frame: frame.j.iloc[0])),
    ("map", lambda s: s(ROWS).map(lambda i, j: i - j, input_col=[1, 0])),
    ("map", lambda s: s(ROWS).map(str, input_col=0, output_col=-1)),
    ("map", lambda s: table(s).map(lambda frame: frame.head(2))),
    ("mux", lambda s: s(NUMBERS).mux(s(ROWS[:4]))),
    ("sharding_filter", lambda s: s(NUMBERS).sharding_filter()),
    ("shuffle", lambda s: sorted(s(NUMBERS).batch(2).shuffle(buffer_size=4, unbatch_level=1))),
    ("unbatch", lambda s: s([[[1], [2, 3]], [[(4, 5)]]]).unbatch(-1)),
    ("zip", lambda s: s(NUMBERS[:4]).zip(s(ROWS[:4]))),
    ("trace_as_dataframe", lambda s: with_column(s(FRAMES).trace_as_dataframe())),
    ("_to_dataframes_pipe", lambda s: table(s).raw_iterator()),
    ("_to_dataframes_pipe", lambda s: s(NUMBERS)._to_dataframes_pipe()),
    ("_dataframes_as_tuples", lambda s: s(FRAMES)._dataframes_as_tuples()),
    ("_dataframes_concat", lambda s: table(s)._dataframes_concat(2).raw_iterator()),
    ("_dataframes_filter", lambda s: s(FRAMES)._dataframes_filter(lambda r: r.j).raw_iterator()),
    ("_dataframes_per_row", lambda s: table(s)._dataframes_per_row().raw_iterator()),
    ("_dataframes_shuffle", lambda s: sorted(table(s)._dataframes_shuffle())),
    ("_dataframes_shuffle", lambda s: map(len, table(s)._dataframes_shuffle().raw_iterator())),
]


def test_all_21_operations_exist():
    names = Counter(name for name, _ in CASES)
    assert len(names) == 21
    assert {*names, *(name.lstrip("_") for name in names)} <= set(fl.Pipe.functions)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("name", "build"), CASES, ids=[name for name, _ in CASES])
def test_agrees_with_torch(name, build, source):
    expected = [plain(element) for element in build(IterableWrapper)]
    assert expected
    assert [plain(element) for element in build(SOURCES[source])] == expected


@pytest.mark.parametrize("rank", range(3))
def test_shards_agree_with_torch(rank):
    theirs = IterableWrapper(range(12)).sharding_filter()
    theirs.apply_sharding(3, rank)
    ours = fl.source(range(12)).sharding_filter()
    with fl.Loader(ours, workers=0, rank=rank, world_size=3) as loader:
        assert list(loader) == list(theirs)


# torch fails on grey tensors.
@pytest.mark.parametrize("spec", sorted(set(torch_decoder.imagespecs) - {"torchl", "torchl8"}))
def test_image_specs_agree_with_torch(spec):
    ours, theirs = (lib.imagehandler(spec)("png", png()) for lib in (decoding, torch_decoder))
    assert frozen(ours) == frozen(theirs)


SAMPLES = [{"__key__": str(i), "png": png(), "cls": b"%d" % i} for i in NUMBERS]
PIPES = {
    "decode": lambda s: s(SAMPLES).shuffle().decode().batch(3).collate(),
    "traced": lambda s: with_column(table(s)),
    "frames": lambda s: table(s).dataframes_per_row().dataframes_concat().as_datapipe(),
    "filter": lambda s: table(s).filter(lambda row: row.j).batch(2),
    "shuffle": lambda s: with_column(table(s).shuffle()).batch(3).collate({"k": sum}),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", PIPES)
@pytest.mark.slow
def test_workers_and_resume_give_the_same_stream(name, source, service):
    pipe = PIPES[name](SOURCES[source])
    with fl.Loader(pipe, workers=0) as loader:
        expected = epoch_of(loader)
    assert [value for value, _ in expected] == list(map(frozen, pipe))
    with fl.Loader(pipe, address=service) as loader:
        steps = [(frozen(x), frozen(loader.info), json.dumps(loader.state_dict())) for x in loader]
        assert [step[:2] for step in steps] == expected
        for done, (*_, state) in enumerate(steps, 1):
            loader.load_state_dict(json.loads(state))
            assert epoch_of(loader) == expected[done:]
