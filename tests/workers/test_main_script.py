"""What a training script defines reaches workers that never run the script."""

import sys
import threading

import pytest
from marks import one_quick
from scripts import run_script

import feedline as fl

# Each defines `work(n)`.
DEFINITIONS = {
    "lru_cache": """
@functools.lru_cache(maxsize=1)
def tokenizer():
    return {"offset": 7}
def work(n):
    return n + tokenizer()["offset"], tokenizer() is tokenizer(), tokenizer.cache_info().maxsize
""",
    "recursive cache": """
@functools.cache
def work(n):
    return n if n < 2 else work(n - 1) + work(n - 2)
""",
    "cached methods": """
class Reader:
    @functools.cached_property
    def table(self):
        return [5, 6, 7]
    @functools.lru_cache
    def row(self, n):
        return self.table[n]
    @staticmethod
    @functools.cache
    def scale():
        return 2
    @classmethod
    @functools.cache
    def name(cls):
        return cls.__name__
reader = Reader()
def work(n):
    return reader.row(n) * reader.scale(), reader.name(), reader.table is reader.table
""",
    "singledispatch": """
@functools.singledispatch
def work(value):
    return "other"
@work.register
def _(value: int):
    return Shower().show(value), Shower().show(str(value)), work(None)
class Shower:
    @functools.singledispatchmethod
    def show(self, value):
        return "other"
    @show.register
    def _(self, value: int):
        return value + 1
""",
    "other decorators": """
@contextlib.contextmanager
def opened(n):
    yield n + 1
class Base(abc.ABC):
    @abc.abstractmethod
    def times(self, n): ...
@functools.total_ordering
@typing.final
class Number(Base):
    def __init__(self, n):
        super().__init__()
        self.n = n
    def __lt__(self, other):
        return self.n < other.n
    def times(self, n):
        return self.n * n
    twice = functools.partialmethod(times, 2)
    @property
    def next(self):
        return self.n + 1
@opened(0)
def work(n):
    with opened(n) as m:
        return Number(m).twice(), Number(m).next, Number(n) > Number(1)
""",
    "dataclasses": """
@dataclasses.dataclass(frozen=True, slots=True)
class Size:
    side: int = 3
@dataclasses.dataclass
class Config:
    version: typing.ClassVar[int] = 1
    size: Size = Size()
    _: dataclasses.KW_ONLY
    names: list[str] = dataclasses.field(default_factory=list)
    path: pathlib.Path | None = None
config = Config(names=["a"])
def work(n):
    required = [f.default is dataclasses.MISSING for f in dataclasses.fields(config)]
    return dataclasses.replace(config, size=Size(n)), dataclasses.asdict(config), required, Config()
""",
    "enums": """
class Split(enum.Enum):
    TRAIN = "train", 0.9
    TEST = "test", 0.1
    def __init__(self, folder, share):
        self.folder, self.share = folder, share
class Mode(enum.StrEnum):
    FAST = enum.auto()
class Step(enum.IntFlag):
    CROP = 1
    FLIP = 2
    ALL = 3
class Level(enum.Enum):
    LOW = 1
    LEAST = 1
def work(n):
    return Split.TEST, Split.TRAIN.share, Mode("fast"), Step["ALL"] & n, Level["LEAST"]
""",
    "typing": """
T, P = typing.TypeVar("T"), typing.ParamSpec("P")
Id = typing.NewType("Id", int)
class Pair(typing.NamedTuple):
    left: Id
    right: str = "r"
class Row(typing.TypedDict):
    id: Id
class Box(typing.Generic[T]):
    def call(self, function: typing.Callable[P, T]) -> T:
        return function()
@typing.runtime_checkable
class Calls(typing.Protocol):
    def call(self, function): ...
def work(n):
    return Pair(Id(n)), Row(id=n), Box[int]().call(int), isinstance(Box(), Calls)
""",
    "namespaces": """
parser = argparse.ArgumentParser()
parser.add_argument("--scale", type=int, default=3)
arguments = parser.parse_args([])
options = types.SimpleNamespace(header=struct.Struct("<I"), word=re.compile("a+"))
ini = configparser.ConfigParser()
ini.read_string("[data]\\nside = 4")
log = logging.getLogger(__name__)
def work(n):
    log.debug("reading")
    return arguments, options.header.pack(n), options.word.pattern, ini.getint("data", "side")
""",
    "pydantic": """
import pydantic
class Size(pydantic.BaseModel):
    side: int = pydantic.Field(3, ge=0)
class Config(pydantic.BaseModel):
    size: Size = Size()
    name: str = "a"
    @pydantic.field_validator("name")
    @classmethod
    def upper(cls, name):
        return name.upper()
@pydantic.dataclasses.dataclass
class Crop:
    side: int
config = Config(name="b")
def work(n):
    return config.model_dump(), Config(size={"side": str(n)}, name="c"), Crop(str(n))
""",
    "attrs": """
import attrs
@attrs.define
class Config:
    side: int = attrs.field(converter=int)
    names: list = attrs.Factory(list)
config = Config("3")
def work(n):
    return attrs.evolve(config, side=str(n)), attrs.asdict(config), Config(n)
""",
    "type parameters": """
type Rows[T] = list[T]
class Box[T]:
    def first(self, rows: Rows[T]) -> T:
        return rows[0]
def work[T](n: T) -> T:
    return Box[int]().first([n])
""",
}
IMPORTS = """
import abc, argparse, configparser, contextlib, dataclasses, enum, functools, logging, pathlib
import re, struct, types, typing
import feedline as fl
"""
COMPARISON = """
with fl.Loader(fl.source(range(3)).map(work), workers=1) as loader:
    given, expected = list(loader), [work(n) for n in range(3)]
print(given == expected or (given, expected))
"""


@pytest.mark.parametrize("name", one_quick(list(DEFINITIONS)))
def test_ordinary_definitions_reach_the_workers(name, tmp_path):
    if name in ("pydantic", "attrs"):
        pytest.importorskip(name)
    if name == "type parameters" and sys.version_info < (3, 12):
        pytest.skip("the syntax is Python 3.12's")
    assert run_script(tmp_path, IMPORTS + DEFINITIONS[name] + COMPARISON) == ["True"]


def test_a_workers_traceback_shows_the_scripts_lines():
    with pytest.raises(fl.SampleError, match=r'test_main_script\.py", line .*\n.*1 / n'):
        list(fl.Loader(fl.source([0]).map(lambda n: 1 / n), workers=1))


def test_what_cannot_be_sent_is_named_with_the_remedy():
    class Tokenizer:
        def __init__(self):
            self.guard = threading.Lock()

    tokenizer = Tokenizer()

    def encode(n):
        with tokenizer.guard:
            return n

    pipe = fl.source(range(3)).map(encode)
    with pytest.raises(
        fl.ArgumentError, match=r'tokenizer\.guard in .*encode.*start_method="fork"'
    ):
        list(fl.Loader(pipe, workers=1))
    with fl.Loader(pipe, workers=1, start_method="fork") as loader:
        assert list(loader) == [0, 1, 2]


def test_an_object_that_is_pickled_by_name_is_refused_in_the_trainer(tmp_path):
    script = """
        import feedline as fl

        class Registry:
            def __reduce__(self):
                return "REGISTRY"

        REGISTRY = Registry()
        try:
            list(fl.Loader(fl.source([0]).map(lambda n: bool(REGISTRY)), workers=1))
        except fl.ArgumentError as error:
            print(error)
    """
    (message,) = run_script(tmp_path, script)
    assert "REGISTRY" in message and 'start_method="fork"' in message


@pytest.mark.parametrize("entry", ["lib", "", "."])
@pytest.mark.slow
def test_a_relative_import_path_survives_chdir(entry, tmp_path):
    (folder := tmp_path / "project" / entry).mkdir(parents=True)
    (folder / "reading.py").write_text("def read(n):\n    import sizes\n    return n + sizes.SIDE")
    (folder / "sizes.py").write_text("SIDE = 4")
    script = """
        import os, sys
        import feedline as fl

        os.chdir(sys.argv[1])
        sys.path.insert(0, sys.argv[2])
        import reading, sizes
        os.chdir("/")
        print(list(fl.Loader(fl.source([1]).map(reading.read), workers=1)))
    """
    assert run_script(tmp_path, script, tmp_path / "project", entry) == ["[5]"]


RANK = """
import dataclasses, functools
import feedline as fl

@dataclasses.dataclass
class Box:
    content: int

@functools.cache
def offset():
    return 10

class Boxes:
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return Box(index + offset())

def unpack(boxes):
    return [box.content for box in boxes]

def train(rank):
    boxes = [Box(10), Box(11), Box(12)]
    for start_method in (None, "fork"):
        with fl.Loader(fl.source(Boxes()), workers=1, start_method=start_method) as loader:
            print(list(loader) == boxes)
    # The filter makes the samples travel to the workers again.
    pipe = fl.source(Boxes()).filter(lambda box: box.content > 10).batch(2).map(unpack)
    print(list(fl.Loader(pipe, workers=1)))
"""


def test_a_spawned_rank_can_use_the_scripts_definitions(tmp_path):
    start = """
if __name__ == "__main__":
    import multiprocessing
    multiprocessing.get_context("spawn").Process(target=train, args=[0]).start()
"""
    assert run_script(tmp_path, RANK + start) == ["True", "True", "[[11, 12]]"]


@pytest.mark.slow
def test_a_rank_from_torchs_spawn_can_use_the_drop_in(tmp_path):
    start = """
def train_both(rank):
    from feedline.torch import DataLoader
    train(rank)
    print(list(DataLoader(Boxes(), 3, num_workers=1, collate_fn=unpack)))
    print(list(DataLoader(Boxes(), None, num_workers=1)) == [Box(10), Box(11), Box(12)])

if __name__ == "__main__":
    import torch.multiprocessing
    torch.multiprocessing.spawn(train_both)
"""
    expected = ["True", "True", "[[11, 12]]", "[[10, 11, 12]]", "True"]
    assert run_script(tmp_path, RANK + start) == expected


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_a_source_over_the_file_size_limit_loads(start_method, tmp_path):
    script = """
        import resource, sys, warnings
        import numpy as np
        import feedline as fl

        warnings.filterwarnings("ignore", "Shared memory")  # which the limit rules out
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        rows = np.arange(1 << 20).reshape(4, -1)
        with fl.Loader(fl.source(rows), workers=1, start_method=sys.argv[1]) as loader:
            print(np.array_equal(list(loader), rows))
    """
    assert run_script(tmp_path, script, start_method) == ["True"]
