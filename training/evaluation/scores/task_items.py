"""A task's single items: the result of each, and the score on those that training has not seen."""

import json
import math
import statistics
from collections import defaultdict
from numbers import Real
from typing import Any

from training.data.batches.corpus import Corpus
from training.evaluation.scores.overlap import find_leaked
from training.evaluation.scores.tasks import Answers, metric_name, texts_in
from training.fingerprint import fingerprint
from training.store.files import read_checked_json, write_checked_json
from training.store.run.items import as_cell
from training.store.run.spec import RunSpec

Rows = list[dict[str, Any]]
SHOWN_CHARACTERS = 80  # of a question


def task_items(answers: Answers, scores: Rows) -> Rows:
    """Of the metrics that are a mean over the items. Others, such as BLEU, have no value for a single one."""
    found: dict[tuple[str, str], Rows] = defaultdict(list)
    reported = {(row["source"], row["metric"]): row["value"] for row in scores}
    for task, records in answers.items():
        for record in records:
            output = json.dumps(record["filtered_resps"], ensure_ascii=False, default=str)
            text = as_cell(f"{_longest_text(record)[:SHOWN_CHARACTERS]} -> {output}")
            for key in (key for key in record["metrics"] if isinstance(record[key], Real)):
                metric = metric_name(f"{key},{record['filter']}")
                item = {"source": task, "item": _name(record), "metric": metric, "value": float(record[key])}
                found[task, metric].append(item | {"text": text})
    return [
        row
        for key, rows in found.items()
        if math.isclose(statistics.fmean(row["value"] for row in rows), reported.get(key, math.nan), rel_tol=1e-6)
        for row in rows
    ]


def clean_scores(spec: RunSpec, answers: Answers, items: Rows, tokenizer: Any) -> Rows:
    """For each task of which the training data holds some items: their share, and the scores of the others."""
    texts = {f"{task}/{_name(each)}": _longest_text(each) for task, records in answers.items() for each in records}
    leaked, rows = _leaked(spec, texts, tokenizer) if texts else set(), []
    for task, records in answers.items():
        if share := statistics.fmean(f"{task}/{_name(record)}" in leaked for record in records):
            clean = defaultdict(list)
            for item in items:
                if item["source"] == task and f"{task}/{item['item']}" not in leaked:
                    clean[f"clean_{item['metric']}"].append(item["value"])
            figures = {"leaked_share": share} | {metric: statistics.fmean(values) for metric, values in clean.items()}
            rows += [{"source": task, "metric": metric, "value": value} for metric, value in figures.items()]
    return rows


def _name(record: dict[str, Any]) -> str:
    return f"{record['doc_id']}-{record['doc_hash'][:8]}"


def _longest_text(record: dict[str, Any]) -> str:
    return max(texts_in(record["doc"]), key=len, default="")


def _leaked(spec: RunSpec, texts: dict[str, str], tokenizer: Any) -> set[str]:
    """The training data is searched once for all steps and runs of a lineage."""
    note = spec.trajectory.lineage / f"leaked-{fingerprint(texts)}.json"
    if (found := read_checked_json(note)) is None:
        data, names = spec.data, list(texts)
        training = [Corpus(data.sources[name], data.settings.holdout) for name in data.settings.training_sources()]
        # Within other text, the first word may be cut into other tokens.
        ids = [tokenizer.encode(text, add_special_tokens=False)[1:] for text in texts.values()]
        write_checked_json(note, found := {"items": [names[number] for number in find_leaked(ids, training)]})
    return set(found["items"])
