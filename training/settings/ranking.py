"""What `evaluation.rank_by` means."""

import re
from collections.abc import Collection

from pydantic import BaseModel

from training.settings.objective import Objective
from training.settings.rewards import reward_columns

PLAIN_METRICS = ("loss", "perplexity", "bits_per_byte")
_LOWER_IS_BETTER = re.compile(r"loss|perplexity|bits_per_byte|cross_entropy|^kl$|^[tw]er\b|brier")
_HIGHER_IS_BETTER = re.compile(r"acc|exact_match|^em\b|f1|bleu|rouge|chrf|mcc|pass|chosen_reward|^reward")


class Ranking(BaseModel, frozen=True):
    source: str | None = None
    """A source or a task. None for the mean over the validation sources."""
    metric: str = "loss"
    is_task: bool = False
    higher_is_better: bool = False

    def __str__(self) -> str:
        return f"{self.source}/{self.metric}" if self.source else f"validation {self.metric}"

    def across_tokenizers(self) -> "Ranking":
        """A tokenizer with shorter tokens has the lower loss per token, however well the text is predicted."""
        is_per_token = self.metric in PLAIN_METRICS and not self.is_task
        return self.model_copy(update={"metric": "bits_per_byte"}) if is_per_token else self


def parse_ranking(
    text: str, higher_is_better: bool | None, sources: Collection[str], tasks: Collection[str], objective: Objective
) -> Ranking:
    """A group of tasks has more names than the settings show, and another objective more metrics."""
    known = ("reward", *reward_columns(objective.rewards)) if objective.samples else PLAIN_METRICS
    name, _, metric = text.partition("/")
    source: str | None = name
    is_task = name not in sources and (name in tasks or bool(metric and tasks))
    if name in sources or is_task:
        metric = metric or ("acc" if is_task else known[0])
    else:
        source, metric = None, text
    is_unknown = metric not in known and (objective.is_plain or objective.samples)
    if not is_task and (not sources or "/" in metric or is_unknown):
        raise ValueError(
            f"evaluation.rank_by: {text} is not measured. Give SOURCE/METRIC or TASK/METRIC. The sources and tasks "
            f"are: {', '.join([*sources, *tasks]) or 'none'}. A source has {', '.join(known)}"
        )
    if higher_is_better is None:
        if not (_LOWER_IS_BETTER.search(metric) or _HIGHER_IS_BETTER.search(metric)):
            raise ValueError(f"evaluation.higher_is_better: say whether that is so for {metric}")
        higher_is_better = not _LOWER_IS_BETTER.search(metric)
    return Ranking(source=source, metric=metric, is_task=is_task, higher_is_better=higher_is_better)
