"""Workers stack their parts where only the default collate follows, and no batch shows it."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from marks import one_quick
from support import epoch_of, frozen

import feedline as fl
from feedline import batchify, datasets
from feedline.batchify.stack import stacked_if_alike

COUNT = 3000


def changing(n):
    """Long stretches of one form, so that some parts are stacked, and batches straddle them."""
    stretch = n // 300
    if n == 1234:
        raise ValueError("bad")
    image = np.full((2, 3), n % 100, [np.uint8, ">i4", np.float32][stretch % 3])
    label = [n, n, n / 2, n % 2 == 0, np.int8(n % 9), 2**63 + n, 2**60 + n][stretch % 7]
    sample = {"image": np.asfortranarray(image), "target": (label, np.arange(n, n + 2))}
    return dict(reversed(sample.items())) if stretch == 4 else sample


def is_kept(sample):
    return bool(sample["target"][1][0] % 3)


@pytest.mark.parametrize("options", one_quick([{}, {"rank": 1, "world_size": 2}]))
def test_batches_and_resumes_are_those_without_workers(options):
    pipe = fl.source(range(COUNT)).map(changing).filter(is_kept).batch(37, last="pad").collate()
    open_loader = partial(fl.Loader, pipe, on_error="skip", **options)
    expected = epoch_of(open_loader(workers=0))
    with open_loader(workers=2) as loader:
        state = loader.state_dict()
        for step, _ in enumerate(loader, 1):
            state = loader.state_dict() if step == 20 else state
        loader.set_epoch(0)
        assert epoch_of(loader) == expected
        loader.load_state_dict(state)
        assert epoch_of(loader) == expected[20:]


@pytest.mark.slow
def test_kept_labels_do_not_keep_their_part():
    samples = fl.source(range(30_000)).map(lambda n: (np.full(64, n), n))
    with fl.Loader(samples.filter(lambda _: True).batch(100).collate(), workers=1) as loader:
        labels = [label for _, label in loader]
    assert np.array_equal(np.concatenate(labels), np.arange(30_000))
    # Batches that are made together may share one array, but that holds only their labels.
    owners = {id(each): each for each in (x if x.base is None else x.base for x in labels)}.values()
    assert all(owner.flags.owndata for owner in owners)
    assert sum(owner.nbytes for owner in owners) == sum(label.nbytes for label in labels)


def up_to_error(loader):
    steps = []
    try:
        for batch in loader:
            steps.append((frozen(batch), frozen(loader.info)))
    except fl.errors.SampleError as error:
        steps.append((error.stage, error.index))
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_many_batches_made_at_once_are_those_made_one_by_one(workers, tmp_path):
    numbers, path = range(1000), tmp_path / "rows.arrow"
    columns = {"number": numbers, "pair": [[n, n] for n in numbers], "text": map(str, numbers)}
    columns["uneven"] = [[n] * (2 + (n == 900)) for n in numbers]
    table = pa.table({name: list(column) for name, column in columns.items()})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    padded = batchify.Group({"number": batchify.Stack(), "uneven": batchify.Pad()})
    for field, collate, count in [
        ("pair", batchify.Stack(), 143),
        ("text", batchify.Stack(), 143),
        ("uneven", batchify.Stack(), 129),
        ("uneven", padded, 143),
    ]:
        rows = datasets.Arrow(path, ["number", field])
        # The user's function keeps every batch apart.
        expected = up_to_error(fl.Loader(rows.map(dict).batch(7).collate(collate), workers=0))
        with fl.Loader(rows.batch(7).collate(collate), workers=workers) as loader:
            assert up_to_error(loader) == expected
        assert len(expected) == count


def test_alike_samples_are_taken_apart():
    a, b = np.zeros(2), np.ones(2)
    columns = stacked_if_alike([{"x": a, "y": (1, 0.5)}, {"x": b, "y": (2, 1.5)}])
    assert [column.tolist() for column in columns["y"]] == [[1, 2], [0.5, 1.5]]
    assert columns["x"].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    "pair",
    [
        (1, 1.0),
        (1, 2**63),
        ("a", "b"),
        ([1], [2]),
        ((), ()),
        ((1,), (1, 2)),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (np.zeros(2), np.zeros(3)),
        (np.zeros(2), np.zeros(2, np.float32)),
        (np.array(["a"]), np.array(["b"])),
    ],
)
def test_other_samples_are_left_alone(pair):
    assert stacked_if_alike([(0, field) for field in pair]) is None


def document(n):
    return np.arange(n, n + n % 900, dtype=np.uint16 if n // 500 % 2 else np.int32)


@pytest.mark.parametrize("workers", one_quick([0, 2]))
def test_packed_steps_that_are_stacked_together_are_those_made_one_by_one(workers):
    batches = fl.source(range(1500)).map(document).pack(700, eos=1).batch(4, last="pad")

    def steps(pipe):
        with fl.Loader(pipe, workers=workers, with_info=True, rank=1, world_size=2) as loader:
            return [(frozen(batch), info.origins, info.padding) for batch, info in loader]

    assert steps(batches.collate()) == steps(batches.collate(lambda rows: batchify.Stack()(rows)))
