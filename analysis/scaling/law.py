"""The law L = E + A / N^alpha + B / D^beta, and the search for its five constants."""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# Errors of the log loss beyond this count linearly, so a few bad runs hardly move the law (Hoffmann et al., 2022).
HUBER_DELTA = 1e-3
LARGEST_EXPONENT = 3.0
_STARTING_EXPONENTS = (0.05, 0.1, 0.2, 0.35, 0.6, 1.0, 1.6)
_STARTS = 16
_BOUNDS = [(-30, 30)] * 3 + [(0, LARGEST_EXPONENT)] * 2


@dataclass(frozen=True)
class Law:
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        """Of numbers or arrays."""
        return self.E + self.A * np.power(parameters, -self.alpha) + self.B * np.power(tokens, -self.beta)


def search_law(parameters: np.ndarray, tokens: np.ndarray, loss: np.ndarray, near: Law | None = None) -> Law:
    """The law with the least Huber error, from many starts. With `near`, from that law alone."""
    from scipy.optimize import minimize  # slow to import, and most reports fit nothing

    # Sizes and tokens count from their geometric means. Otherwise A and alpha form a valley too narrow to follow.
    middle_size, middle_tokens = np.log(parameters).mean(), np.log(tokens).mean()
    points = (np.log(parameters) - middle_size, np.log(tokens) - middle_tokens, np.log(loss))
    if near:
        logs = np.log([near.E, near.A, near.B]) - [0, near.alpha * middle_size, near.beta * middle_tokens]
        starts = [np.array([*logs, near.alpha, near.beta])]
    else:
        starts = _starts(*points)[:_STARTS]
    options = {"ftol": 1e-12, "gtol": 1e-8, "maxiter": 500}
    # With five unknowns, more threads only wait for each other, which is many times slower on a busy login node.
    with _thread_pools().limit(limits=1):
        results = [
            minimize(_huber_error, start, points, "L-BFGS-B", jac=True, bounds=_BOUNDS, options=options)
            for start in starts
        ]
    e, a, b, alpha, beta = min(results, key=lambda result: result.fun).x
    constants = np.exp([e, a + alpha * middle_size, b + beta * middle_tokens])
    return Law(*map(float, (*constants, alpha, beta)))


@cache
def _thread_pools() -> ThreadpoolController:
    """Finds the libraries that are loaded, so SciPy must have been imported."""
    return ThreadpoolController()


def _starts(size: np.ndarray, tokens: np.ndarray, loss: np.ndarray) -> list[np.ndarray]:
    """Best first. Given the exponents the law is linear in E, A and B, so least squares completes each pair."""
    from scipy.optimize import nnls

    starts = []
    for alpha, beta in itertools.product(_STARTING_EXPONENTS, repeat=2):
        shares = np.exp([-loss, -alpha * size - loss, -beta * tokens - loss]).T
        constants, error = nnls(shares, np.ones(len(loss)))
        starts.append((error, np.array([*np.log(constants + 1e-4 * np.exp(loss.min())), alpha, beta])))
    return [start for _, start in sorted(starts, key=lambda pair: pair[0])]


def _huber_error(x: np.ndarray, size: np.ndarray, tokens: np.ndarray, loss: np.ndarray) -> tuple[float, np.ndarray]:
    """With its gradient, for x = (log E, log A, log B, alpha, beta). All three arrays hold logarithms."""
    floor, of_size, of_tokens = np.exp(x[0]), np.exp(x[1] - x[3] * size), np.exp(x[2] - x[4] * tokens)
    total = floor + of_size + of_tokens
    error = (np.log(total) - loss) / HUBER_DELTA
    slope = error.clip(-1, 1)
    pull = slope / total
    by_size, by_tokens = pull * of_size, pull * of_tokens
    gradient = [floor * pull.sum(), by_size.sum(), by_tokens.sum(), -by_size @ size, -by_tokens @ tokens]
    return HUBER_DELTA * slope @ (error - slope / 2), np.array(gradient)
