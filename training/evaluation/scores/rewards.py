"""Under grpo a source is measured by the mean reward of the model's likeliest answers to its prompts."""

from collections.abc import Collection
from contextlib import closing
from typing import Any

from training.engine.between_ranks import Gather
from training.engine.grpo.groups import Answering, Group, WithModel, means_of
from training.evaluation.scores.sets import measured_sets
from training.fingerprint import fingerprint
from training.store.ranking import METHOD
from training.store.run.items import as_cell
from training.store.run.spec import RunSpec, Split

SHOWN_CHARACTERS = 200


def evaluate_rewards(
    spec: RunSpec,
    split: Split,
    step: int,
    with_model: WithModel,
    *,
    by_document: bool = False,
    without: Collection[str] = (),
    rank: int = 0,
    ranks: int = 1,
    gather: Gather = lambda mine: [mine],
) -> dict[str, Any] | None:
    """The counterpart of `evaluate_loss`."""
    objective, rows, items = spec.engine.objective, [], {}
    with closing(Answering(spec, rank, ranks)) as answering:
        for prefix, source, chosen in measured_sets(spec, split, without):
            prompts = [chosen.samples[index][0] for index in range(len(chosen))]
            if not (groups := answering.likeliest(with_model, prompts, step, gather)):
                return None
            means = means_of(groups, objective) | {"prompts": len(groups)}
            rows += [{"source": source, "metric": prefix + n, "value": v} for n, v in means.items() if v is not None]
            items[source] = [_item(source, group, *group.rewards(objective)) for group in groups]
    return {"loss": None, "rows": rows} | METHOD | ({"items": items} if by_document and split == "validation" else {})


def _item(source: str, group: Group, reward: float | None) -> dict[str, Any]:
    text = as_cell(group.prompt.text[-SHOWN_CHARACTERS:])
    return {
        "source": source,
        "item": fingerprint(group.prompt.asked),
        "metric": "reward",
        "value": reward,
        "text": text,
    }
