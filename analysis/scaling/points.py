"""Which runs make the points of a law, and whether they can determine one."""

import numpy as np
import pandas as pd

from analysis.results import Run
from analysis.study import alike_but_for, what_spoils_comparing
from analysis.table_of_runs import CannotFit

COLUMNS = ["parameters", "tokens", "loss"]
FEWEST_POINTS = 6  # one more than the law has constants
FEWEST_LEVELS = 3  # a floor, a factor and an exponent take three sizes, and likewise three lengths
SAME = 0.02  # values within 2% of each other tell no more than one of them
_LEAST_SPREAD = 0.05  # of the log tokens around what the sizes predict


def points_of(runs: list[Run]) -> pd.DataFrame:
    """For each size and length: the final validation loss of the best setting, as the mean over its seeds."""
    by_name = {(run.experiment, run.manifest["run"]): run for run in runs}
    finished = [run for run in runs if run.fate == "finished" and _is_from_scratch(run, by_name)]
    if not finished:
        raise CannotFit("no run that trains a model from scratch has finished")
    losses = {run.name: run.validation.get(run.manifest["steps"], np.nan) for run in finished}
    if not (evaluated := [run for run in finished if np.isfinite(losses[run.name])]):
        raise CannotFit("no run has a final validation loss. Set data.holdout or data.validation")
    if spoiler := what_spoils_comparing(evaluated):
        raise CannotFit(f"the runs differ in the {spoiler}, so their losses cannot be compared")
    rows = []
    for seeds in alike_but_for(evaluated):
        manifest, names = seeds[0].manifest, [run.name for run in seeds]
        tokens = np.mean([run.clock.tokens.iloc[-1] for run in seeds])
        flops = tokens * (manifest["flops_per_token"] or np.nan)
        rows.append((manifest["parameters"], tokens, np.mean([losses[name] for name in names]), flops, names))
    table = pd.DataFrame(rows, columns=[*COLUMNS, "flops", "runs"])
    return table.sort_values(COLUMNS).drop_duplicates(["parameters", "tokens"]).reset_index(drop=True)


def _is_from_scratch(run: Run, runs: dict[tuple[str, str], Run]) -> bool:
    """Otherwise the model has seen more tokens than the run counts."""
    if origin := run.setting("from"):
        parent = runs.get((run.experiment, origin["run"]))
        return origin["load"] == "all" and parent is not None and _is_from_scratch(parent, runs)
    return not run.setting("model.pretrained")


def check_points(points: pd.DataFrame) -> None:
    size, tokens = np.log(points.parameters.to_numpy()), np.log(points.tokens.to_numpy())
    if (count := len(points.drop_duplicates(["parameters", "tokens"]))) < FEWEST_POINTS:
        raise CannotFit(
            f"the law has five constants, so it needs at least {FEWEST_POINTS} runs that differ in size or tokens, "
            f"not {count}. Train three sizes or more, each for three lengths"
        )
    for what, logs in {"model sizes": size, "numbers of tokens": tokens}.items():
        if (levels := _levels(logs)) < FEWEST_LEVELS:
            raise CannotFit(f"the law needs at least {FEWEST_LEVELS} clearly different {what}, not {levels}")
    if np.std(tokens - np.polyval(np.polyfit(size, tokens, 1), size)) < _LEAST_SPREAD:
        raise CannotFit(
            "the tokens follow from the size, as with one tokens_per_parameter or one budget of FLOPs, so the effects "
            "of the two cannot be told apart. Train each size for several lengths"
        )


def _levels(logs: np.ndarray) -> int:
    levels, last = 0, -np.inf
    for value in np.unique(logs):
        if value > last + SAME:
            levels, last = levels + 1, value
    return levels
