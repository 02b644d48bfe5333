"""Each run sets aside the validation documents that it has trained on, so its own loss may be of easier ones."""

from training.settings.ranking import Ranking
from training.store.files import read_checked_json
from training.store.run.inventory import Inventory
from training.store.run.items import ITEM_COLUMNS, SEEN, item_rows


def losses_on_common_documents(runs: list[Inventory], step: int, ranking: Ranking) -> dict[str, float]:
    """By run. Empty if all were measured on the same documents, or if single documents have no such figure."""
    if not runs or ranking.is_task or ranking.higher_is_better:
        return {}
    is_plain_loss = ranking.metric == "loss" and runs[0].spec.engine.objective.is_plain
    if not (is_plain_loss or ranking.metric in ("cross_entropy", "bits_per_byte")):
        return {}
    if len(checks := {run.spec.check for run in runs}) == 1:
        return {}
    seen = [read_checked_json(check / SEEN) for check in checks]
    if seen[0] and all(each == seen[0] for each in seen):  # a lost check tells nothing
        return {}
    import pandas as pd  # late: other plans do without it

    from analysis.paired import on_common_documents

    tables = [pd.DataFrame(item_rows(run, step), columns=ITEM_COLUMNS) for run in runs]
    tables = [table.astype(dict.fromkeys(("value", "tokens", "bytes"), float)) for table in tables]
    losses = on_common_documents(tables, ranking.source, by_bytes=ranking.metric == "bits_per_byte")
    return {run.spec.name: loss for run, loss in zip(runs, losses or [], strict=False)}
