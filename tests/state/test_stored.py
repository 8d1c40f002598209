"""Users' checkpoints depend on these. Never change the files in `stored/`: add new ones."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline import datasets, vision
from feedline.datasets.blocks import BlockRows

FOLDER = Path(__file__).parents[1] / "stored"
STORED = json.loads((FOLDER / "format-1.json").read_text())
STORED["loaders"] |= json.loads((FOLDER / "format-1-blocks.json").read_text())
SEED = 2024


def drawn(n, rng):
    return [n, int(rng.integers(10**6))]


def drawn_globally(n):
    return [n, random.getrandbits(20), int(np.random.randint(10**6))]


class Chunks(datasets.ChunkReader):
    def chunk_count(self):
        return 6

    def read_chunk(self, index):
        return range(10 * index, 10 * index + 10)


def pipes():
    numbers = fl.source(range(60))
    picture = np.arange(64, dtype=np.uint8).reshape(8, 8, 1).repeat(3, 2)
    return {
        "indexed": numbers.shuffle().random_map(drawn).batch(4).repeat(2).take(12),
        "global draws": numbers.shuffle().map(drawn_globally).batch(4),
        "rollover": numbers.sample(50, range(60)).batch(4, last="rollover"),
        "mixed": fl.mix([numbers.shuffle(), fl.source(range(100, 130))], [2, 1]).batch(4),
        "sharded": numbers.shuffle().sharding_filter().batch(4),
        "streamed": numbers.shuffle()
        .flat_map(lambda n: [n, n + 100])
        .filter(lambda n: n % 5 > 0)
        .shuffle(buffer_size=8)
        .random_map(drawn)
        .batch(6),
        "interleaved": fl.source(range(6))
        .interleave(lambda n: range(20 * n, 20 * n + 15), 3)
        .batch(6),
        "bucketed": fl.source(range(150))
        .shuffle()
        .map(lambda n: [n] * (1 + n % 4))
        .bucket_by_length(len, [3], [3, 2])
        .map(lambda rows: [row[0] for row in rows]),
        "packed": fl.source(range(150))
        .shuffle()
        .map(lambda n: np.full(1 + n % 4, n))
        .pack(3)
        .map(lambda row: row["tokens"].tolist())
        .batch(2),
        "chunks": datasets.ChunkDataset(Chunks(), 4, cross_chunk_shuffle_count=2),
        "blocks": BlockRows(range(6), Chunks().read_chunk).shuffle(16).batch(4),
        "augmented": fl.source([picture] * 60)
        .map(vision.RandomCrop(2))
        .map(vision.RandomHorizontalFlip())
        .map(lambda image: image[0, :, 0].tolist())
        .batch(4),
    }


def loader_of(name):
    return fl.Loader(pipes()[name], workers=0, seed=SEED, rank=1, world_size=2)


def drop_in_loader():
    from feedline.torch import DataLoader

    def collate(numbers):
        return [*numbers, random.getrandbits(20)]

    return DataLoader(range(40), 4, shuffle=True, collate_fn=collate)


@pytest.mark.parametrize("name", pipes())
def test_a_state_of_format_1_is_followed_by_the_same_batches(name):
    loader, stored = loader_of(name), STORED["loaders"][name]
    loader.load_state_dict(stored["state"])
    rest, following = stored["batches"]
    assert list(loader) == rest
    if name in ("bucketed", "packed"):  # their last steps have been corrected
        fresh = loader_of(name)
        fresh.set_epoch(stored["state"]["epoch"] + 1)
        following = list(fresh)
    assert list(loader) == following


def test_a_drop_in_state_of_format_1_is_followed_by_the_same_batches():
    loader = drop_in_loader()
    loader.load_state_dict(STORED["drop-in"]["state"])
    assert list(loader) == STORED["drop-in"]["batches"]


@pytest.mark.parametrize("length", STORED["shuffles"])
def test_a_seed_gives_the_same_order_and_draws(length):
    pipe = fl.source(range(int(length))).shuffle().random_map(drawn).take(12)
    assert list(fl.Loader(pipe, workers=0, seed=SEED)) == STORED["shuffles"][length]
