"""A law fitted to a table of runs, with how far it can be trusted."""

from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from analysis.scaling.law import LARGEST_EXPONENT, Law, search_law
from analysis.scaling.points import COLUMNS, SAME, CannotFit, check_points

RESAMPLES = 200
_SEED = 0
_BOUNDS = {"E": (0.0,), "alpha": (0.0, LARGEST_EXPONENT), "beta": (0.0, LARGEST_EXPONENT)}
_BUDGET_FACTORS = (1, 10, 100)
_HELD_OUT_SHARE = 0.1
_LEAST_EFFECT = 1e-3  # a term that moves the loss by a smaller share over the whole table has not been measured

Interval = tuple[float, float]


@dataclass(frozen=True)
class Fit:
    law: Law
    points: pd.DataFrame
    """The rows that were used, with `flops` and the law's `predicted` loss."""
    held_out: pd.DataFrame
    """The largest models' rows, as `predicted` by a law of the others, and the relative `error`. It may be empty."""
    cost: tuple[float, float]
    """A token costs `cost[0] * parameters ** cost[1]` FLOPs: (6, 1), unless the table has its own `flops`."""

    @cached_property
    def resampled(self) -> list[Law]:
        """The bootstrap: the laws of tables whose rows are drawn from this one's, with repeats."""
        sizes, tokens, losses = self.points[COLUMNS].to_numpy().T
        draws = np.random.default_rng(_SEED).integers(len(losses), size=(RESAMPLES, len(losses)))
        return [search_law(sizes[rows], tokens[rows], losses[rows], near=self.law) for rows in draws]

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """The range of each constant in 95% of the resampled tables."""
        return _intervals([asdict(law) for law in self.resampled])

    @property
    def budgets(self) -> dict[int, float]:
        """The FLOPs that are asked about unless the user names others, by their multiple of the costliest run's."""
        return {factor: factor * float(self.points.flops.max()) for factor in _BUDGET_FACTORS}

    def at_bound(self, name: str) -> str:
        """A word on a constant that the search has pushed against its limit, so that the runs do not determine it."""
        for bound in _BOUNDS.get(name, ()):
            if np.isclose(getattr(self.law, name), bound, atol=1e-6):
                return f"at its bound of {bound:g}"
            if np.isclose(self.intervals[name], bound, atol=1e-6).any():
                return f"its interval reaches the bound of {bound:g}"
        return ""

    def tokens_for(self, flops: float, parameters: np.ndarray | float) -> np.ndarray | float:
        return flops / (self.cost[0] * parameters ** self.cost[1])

    def best_for(self, flops: float, law: Law | None = None) -> dict[str, float]:
        """The `parameters` and `tokens` that make the most of a budget, and their `loss`."""
        law, (factor, power) = law or self.law, self.cost
        # Where the law's derivative along the budget is zero.
        balance = np.log(law.alpha * law.A / (power * law.beta * law.B)) + law.beta * np.log(flops / factor)
        parameters = float(np.exp(balance / (law.alpha + power * law.beta)))
        tokens = float(self.tokens_for(flops, parameters))
        return {"parameters": parameters, "tokens": tokens, "loss": float(law.loss(parameters, tokens))}

    def intervals_for(self, flops: float) -> dict[str, Interval]:
        return _intervals([self.best_for(flops, law) for law in self.resampled if law.alpha and law.beta])


def fit_law(table: pd.DataFrame) -> Fit:
    """Raises `CannotFit` with the reason. Rows without a positive, finite size, length and loss are left out."""
    numbers = table[COLUMNS].astype(float)
    points = table.assign(**numbers)[(np.isfinite(numbers) & (numbers > 0)).all(axis=1)]
    points = points.sort_values(COLUMNS).reset_index(drop=True)  # so that the order of the rows does not matter
    check_points(points)
    law = _search(points)
    _check_law(law, points)
    cost = _cost(points)
    if cost == (6, 1):
        points["flops"] = 6 * points.parameters * points.tokens
    points["predicted"] = law.loss(points.parameters, points.tokens)
    return Fit(law, points, _held_out(points), cost)


def _search(points: pd.DataFrame) -> Law:
    return search_law(*points[COLUMNS].to_numpy().T)


def _check_law(law: Law, points: pd.DataFrame) -> None:
    terms = {"size": (law.A, law.alpha, points.parameters), "tokens": (law.B, law.beta, points.tokens)}
    for what, (factor, exponent, values) in terms.items():
        if np.ptp(factor * values.to_numpy() ** -exponent) < _LEAST_EFFECT * points.loss.median():
            raise CannotFit(
                f"the loss does not fall with the {what} in these runs. Check that the learning rate suits each size, "
                "and that the runs are long enough for a larger model to gain"
            )
        if exponent >= LARGEST_EXPONENT:
            raise CannotFit(
                f"the loss falls with the {what} in one jump, not as a power. Leave out the smallest or shortest runs"
            )


def _cost(points: pd.DataFrame) -> tuple[float, float]:
    if "flops" not in points or not (points.flops.astype(float) > 0).all():
        return 6, 1
    power, log_factor = np.polyfit(np.log(points.parameters), np.log(points.flops.astype(float) / points.tokens), 1)
    return float(np.exp(log_factor)), float(power)


def _held_out(points: pd.DataFrame) -> pd.DataFrame:
    """A tenth of the runs, and all that are as large as one of them: the law must predict sizes it has not seen."""
    border = points.parameters.nlargest(max(1, round(_HELD_OUT_SHARE * len(points)))).min()
    largest = points.parameters > (1 - SAME) * border
    try:
        check_points(points[~largest])
    except CannotFit:
        return points.iloc[:0].assign(error=np.nan)
    predicted = _search(points[~largest]).loss(points.parameters, points.tokens)
    return points.assign(predicted=predicted, error=predicted / points.loss - 1)[largest]


def _intervals(samples: list[dict[str, float]]) -> dict[str, Interval]:
    table = pd.DataFrame(samples)
    return {name: (float(table[name].quantile(0.025)), float(table[name].quantile(0.975))) for name in table}
