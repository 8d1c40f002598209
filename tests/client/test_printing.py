"""What pipes and loaders print, and what tqdm makes of a loader."""

import io
from functools import partial

import pytest

import feedline as fl

NUMBERS = fl.source(range(40))


class Unread(fl.Dataset):
    def __init__(self, length=5):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        pytest.fail("it was read")


@pytest.mark.parametrize(
    ("pipe", "text"),
    [
        (
            NUMBERS.shuffle(seed=3).map(abs).batch(16, drop_last=True).collate(),
            "source > shuffle(seed=3) > map(abs) > batch(16, last='drop') > collate(Stack): "
            "2 elements",
        ),
        (NUMBERS.repeat(), "source > repeat: endless"),
        (NUMBERS.filter(bool).repeat(), "source > filter(bool) > repeat: an endless stream"),
        (
            fl.source(partial(pytest.fail, "it was opened")).repeat().take(1),
            "source(partial) > repeat > take(1): a stream of 1 element",
        ),
        (
            NUMBERS.groupby(abs, group_size=3).pack(8),
            "source > groupby(abs, group_size=3) > pack(8): a stream of unknown length",
        ),
        (Unread().zip(NUMBERS.take(5)), "zip(source(Unread), source > take(5)): 5 elements"),
        (
            fl.mix({"web": NUMBERS, "code": NUMBERS}, {"web": 3, "code": 1}, "never", abs),
            "mix(code 25%: source, web 75%: source, stop='never'): an endless stream",
        ),
    ],
)
def test_a_pipe_prints_its_operations_and_its_length(pipe, text):
    assert repr(pipe) == f"<Pipe {text}>"


def test_a_long_or_wide_pipe_prints_briefly():
    long = wide = NUMBERS
    for _ in range(30):
        long = long.map(abs)
    for _ in range(13):
        wide = wide.concat(wide)
    assert "> (16 more) >" in repr(long)
    assert ", 46 more)" in repr(fl.mix([NUMBERS] * 50, [1] * 50))
    assert len(repr(wide)) < 200


def test_names_are_text_and_hold_no_secret():
    names = ["\x1b[2J", "https://me:hunter22@example.com/a?sig=abcdef"]
    text = repr(fl.mix(dict.fromkeys(names, NUMBERS), dict.fromkeys(names, 1)))
    assert r"\x1b[2J" in text
    assert "example.com" in text
    assert not any(part in text for part in ("\x1b", "hunter22", "abcdef"))


def test_what_is_half_built_prints_without_an_error():
    assert repr(Unread()) == "<Unread: 5 elements>"
    for cls in (Unread, fl.Pipe, fl.Loader):
        assert " object at 0x" in repr(cls.__new__(cls))


def test_a_loader_prints_where_it_stands():
    with fl.Loader(NUMBERS.batch(2), workers=0, rank=1, world_size=2, seed=7) as loader:
        loader.set_epoch(3)
        next(iter(loader))
        assert repr(loader) == "<Loader epoch 3, step 1, 0 workers, rank 1 of 2, seed 7>"
    assert repr(loader).endswith("seed 7, closed>")


def test_printing_a_loader_settles_no_ranks(monkeypatch):
    loader = fl.Loader(NUMBERS)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert repr(loader) == "<Loader epoch 0, step 0, workers as needed, seed 0>"
    monkeypatch.setenv("RANK", "2")
    assert "rank 2 of 4" in repr(loader)
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert len(loader) == 5


def total_and_steps(loader):
    bar = pytest.importorskip("tqdm").tqdm(loader, file=io.StringIO())
    return bar.total, sum(1 for _ in bar)


@pytest.mark.parametrize(("world_size", "steps"), [(1, 10), (3, 4)])
@pytest.mark.parametrize("kind", ["random access", "take", "Parquet"])
def test_tqdm_has_a_total_wherever_there_is_a_length(tmp_path, kind, world_size, steps):
    pipe = NUMBERS.filter(bool).repeat().take(40) if kind == "take" else NUMBERS
    if kind == "Parquet":
        table = pytest.importorskip("pyarrow").table({"n": range(40)})
        pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "n.parquet", 10)
        pipe = fl.datasets.Parquet(tmp_path / "n.parquet").shuffle()
    loader = fl.Loader(pipe.batch(4), workers=0, rank=0, world_size=world_size)
    start = loader.state_dict()
    assert total_and_steps(loader) == (steps, steps)
    loader.load_state_dict(start)
    loader.skip(3)
    assert loader.state_dict()["steps"] == 3
    assert total_and_steps(loader) == (steps, steps - 3)


def test_tqdm_works_without_a_length():
    assert total_and_steps(fl.Loader(NUMBERS.filter(bool), workers=0)) == (None, 39)


@pytest.mark.slow
def test_tqdm_and_the_drop_in():
    torch = pytest.importorskip("torch")
    from feedline.torch import DataLoader

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(40))

    assert total_and_steps(DataLoader(range(40), 4)) == (10, 10)
    assert total_and_steps(DataLoader(Stream(), 4)) == (None, 10)
