"""`samerun inspect`: a step's batch as text, or the batch that made a run roll back."""

import json
import math
from argparse import Namespace
from collections import Counter, defaultdict
from itertools import takewhile
from pathlib import Path

from training.cli.common import chosen_specs, open_planner, print_table
from training.data.batch_text import PAIR, render_batch, render_rows
from training.data.batches.sizes import batch_size_at
from training.data.curation.selection import EXAMPLES_PER_REASON, accounts
from training.engine.loop.feed import Feed
from training.engine.loop.schedule import batch_number
from training.errors import UserError
from training.plan.actions import Undecided
from training.plan.document_places import DocumentPlaces
from training.plan.inputs import Inputs
from training.plan.plan import Planner
from training.store.checkpoints import ANSWERS
from training.store.files import read_checked_json
from training.store.run.inventory import Inventory
from training.store.run.items import on_one_line
from training.store.run.spec import RunSpec
from training.store.run.tables import step_rows
from training.trainer.rollback import account


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    for spec in chosen_specs(planner, arguments.runs):
        spec.require_tokens()
        if arguments.removed:
            _show_removed(spec)
        elif arguments.rollback is not None:
            _show_rollback(planner, spec, arguments.rollback, arguments.step)
        elif spec.trajectory.rollbacks and arguments.step is None:
            for number in range(1, len(spec.trajectory.rollbacks) + 1):
                _show_rollback(planner, spec, number, None)
        else:
            _show_step(planner, spec, arguments.step, with_documents=arguments.documents)


def _show_removed(spec: RunSpec) -> None:
    counts, examples = Counter[tuple[str, str, str]](), defaultdict[tuple[str, str, str], list[dict[str, str]]](list)
    for name, source in spec.data.sources.items():
        for row in (row for found in accounts(source.entries) for row in found["reasons"]):
            counts[why := (name, row["step"], row["reason"])] += row["documents"]
            examples[why] += row["examples"]
    print(f"Run {spec.name}: {counts.total():,} documents were removed")
    for why, count in counts.most_common():
        print("\n--- {1}, {2}: {count:,} of {0} ---".format(*why, count=count))
        for example in examples[why][:EXAMPLES_PER_REASON]:
            print(f"{example['place'].removeprefix(f'{Path.cwd()}/')}: {example['text']}")


def _show_step(planner: Planner, spec: RunSpec, step: int | None, *, with_documents: bool) -> None:
    step = spec.step_or_first(step)
    if spec.engine.sample.is_sampled and not with_documents and _show_answers(spec, step):
        return
    batch = Feed(spec).read(step)
    number, unit = batch_number(spec.trajectory, step), spec.engine.sample.unit_in_words
    print(f"Run {spec.name}, step {step} (batch {number}): {batch.terms:,} {unit}\n")
    if with_documents:
        _show_rows(planner, spec, step, None)
    else:
        print(render_batch(batch.micro_batches[0], Path(spec.data.tokenizer)))


def _show_answers(spec: RunSpec, step: int) -> bool:
    """Whether the step has been trained, and so has any."""
    rows = [*takewhile(lambda row: int(row["step"]) == step, step_rows(Inventory(spec), ANSWERS, step - 1))]
    print(f"Run {spec.name}, step {step}: {f'{len(rows)} answers' if rows else 'not trained yet, so only its prompts'}")
    for row in rows:
        if row["prompt"]:
            print(f"\n=== prompt {row['group']} ===\n{_printable(json.loads(row['prompt']))}")
        figures = {"reward": float(row["reward"]) if row["reward"] else None} | json.loads(row["rewards"])
        facts = [f"{name} {'none' if value is None else f'{value:.4g}'}" for name, value in figures.items()]
        facts += [f"advantage {float(row['advantage']):+.3g}", f"{row['tokens']} tokens"]
        facts += ["cut off"] * int(row["cut_off"])
        print(f"--- {', '.join(facts)} ---\n{_printable(json.loads(row['answer']))}")
    return bool(rows)


def _printable(text: str) -> str:
    """A model may write control characters, which a terminal would obey."""
    return "\n".join(map(on_one_line, text.split("\n")))


def _show_rollback(planner: Planner, spec: RunSpec, number: int, step: int | None) -> None:
    left, note = account.numbered_rollback(spec.trajectory, number)
    step = account.suspect_step(left, note) if step is None else step
    if not note.back_to < step <= note.detected_at:
        raise UserError(f"--step: rollback {number} abandoned steps {note.back_to + 1} to {note.detected_at}")
    print(f"Run {spec.name}, rollback {number}: {account.described(note)}. It abandoned these steps:\n")
    table = [["step", "batch", "loss", "grad_norm", ""]]
    for row in account.abandoned_rows(left, note):
        numbers = (f"{float(row[name]):.4g}" for name in ("loss", "grad_norm"))
        table.append([row["step"], row["batch"], *numbers, "<- shown below" if int(row["step"]) == step else ""])
    print_table(table)
    losses = (read_checked_json(account.row_losses_file(left, note)) or {}).get(str(step))
    order = (
        f"the highest loss first. Their losses are measured with the weights of step {note.back_to}"
        if losses
        else f"without their losses, which the run's job measures if it trains on from step {note.back_to}"
    )
    print(f"\nThe rows of step {step}, {order}.\n")
    _show_rows(planner, spec.on(left), step, losses)


def _show_rows(planner: Planner, spec: RunSpec, step: int, losses: list[float] | None) -> None:
    """Each row is printed as soon as its documents are found, which takes a while in a large corpus."""
    try:
        inputs = Inputs(planner.experiment, planner.store)
    except Undecided:
        raise UserError("an input file is new or was touched; run `samerun prepare` first") from None
    numbers = range(batch_size_at(spec.settings.train, step))
    feed = Feed(spec, lambda _: [(row, 1) for row in numbers])
    rows, batches = feed.rows(step), feed.read(step).micro_batches
    places = DocumentPlaces(spec, inputs, rows)
    for row in sorted(numbers, key=lambda row: _worst_first(losses[row])) if losses else numbers:
        counts, texts = zip(*render_rows(batches[row], Path(spec.data.tokenizer)), strict=True)
        loss = f"loss {losses[row]:.4f}, " if losses else ""
        heading = f"--- row {row + 1}: {loss}{sum(counts)} supervised tokens ---"
        if batches[row].is_paired:
            texts = tuple(f"{which}: {text}" for which, text in zip(PAIR, texts, strict=True))
        print(heading, *places.of(rows[row]), *texts, "", sep="\n", flush=True)


def _worst_first(loss: float) -> float:
    return -math.inf if math.isnan(loss) else -loss
