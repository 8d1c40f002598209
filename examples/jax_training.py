"""Logistic regression in JAX: `python examples/jax_training.py`."""

import jax
import jax.numpy as jnp
import numpy as np

import feedline as fl


@jax.jit
def step(weights: jax.Array, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    def loss(weights: jax.Array) -> jax.Array:
        logits = inputs @ weights
        return jnp.mean(jax.nn.softplus(logits) - labels * logits)

    return weights - 0.5 * jax.grad(loss)(weights)


if __name__ == "__main__":
    points = np.random.default_rng(0).standard_normal((2000, 8), np.float32)
    targets = points.sum(axis=1) > 0
    train, held_out = fl.source((points, targets)).random_split([0.8, 0.2])
    # Every batch has one shape, so `step` is compiled once.
    pipe = train.shuffle().batch(64, last="drop").collate()
    weights = jnp.zeros(8)
    with fl.Loader(pipe, workers=2, seed=0, output="jax") as loader:
        for _ in range(3):
            for inputs, labels in loader:
                weights = step(weights, inputs, labels)
    ((inputs, labels),) = held_out.batch(len(held_out)).collate()
    print(f"Accuracy: {np.mean((inputs @ weights > 0) == labels):.1%} on the held-out part")
