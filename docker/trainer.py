"""Fits a line to generated points, with the workers of the service at FEEDLINE_ADDRESS."""

import numpy as np

import feedline as fl


def point(index: int, rng: np.random.Generator) -> tuple[float, float]:
    x = index / 5000 - 1
    return x, 3 * x + rng.normal(0, 0.1)


slope = 0.0
with fl.Loader(fl.source(range(10_000)).shuffle().random_map(point).batch(100).collate()) as loader:
    for epoch in range(3):
        for x, y in loader:
            slope += 0.05 * np.mean((y - slope * x) * x)
        print(f"Epoch {epoch}: slope {slope:.2f}")
