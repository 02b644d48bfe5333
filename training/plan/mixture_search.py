"""Gives weights to the runs of a mixture search: the drawn ones, and those that take the best."""

import math
import statistics
from collections.abc import Collection
from pathlib import Path

from training.data.batches.sizes import sequences_between
from training.errors import UserError, notify
from training.fingerprint import fingerprint
from training.plan.actions import Action
from training.plan.inputs import Inputs
from training.settings.ranking import Ranking
from training.settings.run import Settings
from training.store.files import read_json, write_json
from training.store.ranking import cost
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec

# A drawn weight is a source's size to a power between these two, times e to a normal number of this spread.
POWERS, SPREAD = (0.3, 1.0), 1.2
SMALLEST_SHARE = 0.001
PROPOSAL = "mixture.json"


class MixtureSearch:
    def __init__(self, inputs: Inputs, code: str) -> None:
        self._inputs, self._code = inputs, code
        self.drawn: list[str] = []
        self.entries: set[Path] = set()
        self.open: dict[Path, Settings] = {}
        """The proposals that are still to be made, each with a run that waits for it."""

    def with_weights(self, name: str, settings: Settings, planned: dict[str, RunSpec]) -> Settings | None:
        """None while the search is not over. All drawn runs come before one that takes the best."""
        if (search := settings.data.mixture_search) is None:
            return settings
        if isinstance(search, int):
            self.drawn.append(name)
            weights = draw(search, self._sizes(settings))
        else:
            entry = self._entry(settings, [planned[each] for each in self.drawn])
            if not self._inputs.store.holds(entry):
                self.open[entry] = settings
                return None
            weights = read_json(entry / PROPOSAL)["mixture"]
        data = settings.data.model_copy(update={"mixture": weights, "mixture_search": None})
        return settings.model_copy(update={"data": data})

    def actions(self, runs: list[Path], needs: list[Action]) -> list[Action]:
        """`runs` are the files of the drawn ones."""
        return [
            Action(
                "fit_mixture",
                entry.parent.name,
                f"fit a mixture to {len(runs)} runs",
                {"runs": runs, "tokens": tokens_of(settings), "max_repeats": settings.data.max_repeats, "entry": entry},
                needs,
                entries=[entry],
            )
            for entry, settings in self.open.items()
        ]

    def _sizes(self, settings: Settings) -> dict[str, float]:
        data = settings.data
        if isinstance(data.mixture, dict):
            return {name: data.mixture[name] for name in data.training_sources()}
        files = {name: self._inputs.files(name, data.sources[name]) for name in data.training_sources()}
        return {name: sum(file.size for file in own) or 1 for name, own in files.items()}

    def _entry(self, settings: Settings, drawn: list[RunSpec]) -> Path:
        if not drawn:
            raise UserError("data.mixture: `best` needs a search, as in `sweep: {data.mixture: {sample: 32}}`")
        if any(spec.settings.data.training_sources() != settings.data.training_sources() for spec in drawn):
            raise UserError("data.mixture: `best` needs the training sources of the search")
        if not all(spec.settings.can_be_ranked for spec in drawn):
            raise UserError("data.mixture: `best` needs a search with data.validation or data.holdout")
        if not tokens_of(settings) or settings.halving:
            raise UserError("data.mixture: `best` needs a length in train.steps or train.tokens, and `halving: null`")
        runs = [
            (spec.provenance["fingerprints"]["run"], spec.evaluation_keys, str(spec.claim.ranking)) for spec in drawn
        ]
        key = fingerprint(runs, tokens_of(settings), settings.data.max_repeats)
        self.entries.add(entry := self._inputs.store.entry("checks", key, self._code))
        return entry


def in_planning_order(runs: dict[str, Settings]) -> Collection[str]:
    """Those that take the best mixture come last, with the runs that go on from them."""
    late: dict[str, bool] = {}
    for name, settings in runs.items():
        late[name] = settings.data.mixture_search == "best" or bool(settings.origin and late[settings.origin.run])
    return sorted(runs, key=late.__getitem__)


def draw(number: int, sizes: dict[str, float]) -> dict[str, float]:
    """It depends on nothing else, so a larger search keeps the runs of a smaller one."""

    def uniform(*purpose: str) -> float:
        return (int(fingerprint(number, purpose)[:12], 16) + 0.5) / 16**12

    power, normal = POWERS[0] + uniform() * (POWERS[1] - POWERS[0]), statistics.NormalDist(0, SPREAD)
    weights = {name: size**power * math.exp(normal.inv_cdf(uniform(name))) for name, size in sizes.items()}
    return {name: round(max(weight / sum(weights.values()), SMALLEST_SHARE), 4) for name, weight in weights.items()}


def tokens_of(settings: Settings) -> int | None:
    """None where only the data and the model tell its length."""
    train = settings.train
    in_steps = train.steps and sequences_between(train, 0, train.steps) * settings.data.sequence_length
    return min(filter(None, (in_steps, train.tokens)), default=None)


def store_proposal(runs: list[Path], tokens: int, max_repeats: float, folder: Path) -> None:
    """The `fit_mixture` stage. It is stored, so that a new version of a library changes no run."""
    import numpy as np
    import pandas as pd

    from analysis.mixture.fit import fit_mixture
    from analysis.mixture.proposal import limits_for, propose
    from analysis.table_of_runs import CannotFit

    shares, costs, sizes = [], [], dict[str, int]()
    for run in (Inventory(RunSpec.read(file)) for file in runs):
        last = run.evaluations.get((run.spec.trajectory.steps, "validation"))
        if last and (figure := cost(last.content, run.spec.claim.ranking or Ranking())) is not None:
            sources = [row for row in run.spec.checked()["sources"] if row["role"] == "train"]
            shares.append({row["source"]: row["share"] for row in sources})
            sizes |= {row["source"]: row["tokens"] for row in sources}
            costs.append(figure)
    try:
        fit = fit_mixture(pd.DataFrame(shares), np.array(costs))
        mixture = propose(fit, limits_for(sizes, tokens, max_repeats))
    except CannotFit as reason:
        raise UserError(f"data.mixture: best: {reason}") from None
    correlation = f"rank correlation {fit.rank_correlation:.2f}"
    if not fit.beats_chance:
        raise UserError(
            f"data.mixture: best: the fit is no better than chance ({correlation}). Draw more mixtures, train them "
            "for longer, or write the weights yourself"
        )
    write_json(folder / PROPOSAL, {"mixture": mixture, "rank_correlation": fit.rank_correlation})
    notify(f"the best mixture is {', '.join(f'{name} {share:.3f}' for name, share in mixture.items())} ({correlation})")
