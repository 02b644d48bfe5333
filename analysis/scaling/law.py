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
_BOUNDS = [(0, None)] + [(1e-12, None)] * 2 + [(0, LARGEST_EXPONENT)] * 2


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
    """The law with the least Huber error, from many starts. With `near`, from that law and one other."""
    from scipy.optimize import minimize  # slow to import, and most reports fit nothing

    # All three count from their geometric means. Otherwise A and alpha form a valley too narrow to follow.
    logs = np.log([parameters, tokens, loss])
    middles = logs.mean(axis=1)
    points = tuple(logs - middles[:, None])

    def units(alpha: float, beta: float) -> np.ndarray:
        """Of E, A and B, in the search."""
        return np.exp(middles[2] + np.array([0, alpha * middles[0], beta * middles[1]]))

    starts = _starts(*points)[: 1 if near else _STARTS]
    if near:
        starts.append(np.array([*[near.E, near.A, near.B] / units(near.alpha, near.beta), near.alpha, near.beta]))
    options = {"ftol": 1e-12, "gtol": 1e-8, "maxiter": 500}
    # With five unknowns, more threads only wait for each other, which is many times slower on a busy login node.
    with _thread_pools().limit(limits=1):
        results = [
            minimize(_huber_error, start, points, "L-BFGS-B", jac=True, bounds=_BOUNDS, options=options)
            for start in starts
        ]
    *constants, alpha, beta = min(results, key=lambda result: result.fun).x
    return Law(*map(float, (*constants * units(alpha, beta), alpha, beta)))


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
        starts.append((error, np.array([*(constants + 1e-4), alpha, beta])))
    return [start for _, start in sorted(starts, key=lambda pair: pair[0])]


def _huber_error(x: np.ndarray, size: np.ndarray, tokens: np.ndarray, loss: np.ndarray) -> tuple[float, np.ndarray]:
    """With its gradient, for x = (E, A, B, alpha, beta). All three arrays hold logarithms.

    The search is over E and not its logarithm, from which it could never come back once E was near 0.
    """
    floor, size_factor, tokens_factor, alpha, beta = x
    of_size, of_tokens = np.exp(-alpha * size), np.exp(-beta * tokens)
    total = floor + size_factor * of_size + tokens_factor * of_tokens
    error = (np.log(total) - loss) / HUBER_DELTA
    slope = error.clip(-1, 1)
    pull = slope / total
    by_size, by_tokens = pull * of_size, pull * of_tokens
    by_exponents = [-size_factor * (by_size @ size), -tokens_factor * (by_tokens @ tokens)]
    gradient = [pull.sum(), by_size.sum(), by_tokens.sum(), *by_exponents]
    return HUBER_DELTA * slope @ (error - slope / 2), np.array(gradient)
