"""The small regressions that coaches fit. Each depends on its rows alone."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
RIDGE = 0.02
NEWTON_STEPS = 10


def least_squares(features: Array) -> Array:
    """The matrix that turns targets into the coefficients of a ridge regression."""
    return np.linalg.solve(features.T @ features + RIDGE * np.eye(features.shape[1]), features.T).astype(float)


def logistic(features: Array, happened: NDArray[np.bool_]) -> Array:
    coefficients, ridge = np.zeros(features.shape[1]), RIDGE * np.eye(features.shape[1])
    for _ in range(NEWTON_STEPS):
        chance = sigmoid(features @ coefficients)
        curvature = (features.T * chance * (1 - chance)) @ features + ridge
        coefficients -= np.linalg.solve(curvature, features.T @ (chance - happened) + ridge @ coefficients)
    return coefficients


def sigmoid(logits: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(logits / 2)
