"""The demo's classifier, in NumPy so that the demo needs no training framework."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]

HIDDEN_UNITS = 128
MOMENTUM = 0.9


class Classifier:
    """One hidden layer of rectifiers, trained on cross-entropy by SGD with momentum."""

    def __init__(self, pixels: int, classes: int) -> None:
        rng = np.random.default_rng(0)
        self._parameters: list[Floats] = [
            rng.standard_normal((pixels, HIDDEN_UNITS), np.float32) / math.sqrt(pixels),
            np.zeros(HIDDEN_UNITS, np.float32),
            rng.standard_normal((HIDDEN_UNITS, classes), np.float32) / math.sqrt(HIDDEN_UNITS),
            np.zeros(classes, np.float32),
        ]
        self._velocities = [np.zeros_like(parameter) for parameter in self._parameters]

    def predict(self, images: Floats) -> Labels:
        _, scores = self._forward(images.reshape(len(images), -1))
        return np.asarray(scores.argmax(axis=1))

    def learn(self, images: Floats, labels: Labels, learning_rate: float) -> float:
        """Take one step on a batch, and return its loss before the step."""
        loss, gradients = self._loss_and_gradients(images.reshape(len(images), -1), labels)
        for parameter, velocity, gradient in zip(
            self._parameters, self._velocities, gradients, strict=True
        ):
            velocity *= MOMENTUM
            velocity += gradient
            parameter -= learning_rate * velocity
        return loss

    def _forward(self, inputs: Floats) -> tuple[Floats, Floats]:
        hidden_weights, hidden_bias, output_weights, output_bias = self._parameters
        hidden = np.maximum(inputs @ hidden_weights + hidden_bias, 0)
        return hidden, hidden @ output_weights + output_bias

    def _loss_and_gradients(self, inputs: Floats, labels: Labels) -> tuple[float, list[Floats]]:
        hidden, scores = self._forward(inputs)
        scores -= scores.max(axis=1, keepdims=True)  # so that exp can't overflow
        log_probabilities = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
        correct = (np.arange(len(labels)), labels)

        score_error = np.exp(log_probabilities)
        score_error[correct] -= 1
        score_error /= len(labels)
        _, _, output_weights, _ = self._parameters
        hidden_error = (score_error @ output_weights.T) * (hidden > 0)
        return -float(log_probabilities[correct].mean()), [
            inputs.T @ hidden_error,
            hidden_error.sum(axis=0),
            hidden.T @ score_error,
            score_error.sum(axis=0),
        ]
