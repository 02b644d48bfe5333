"""In words: where a run's results are incomplete or have changed, and the way on."""

from collections.abc import Iterable

from training.run.inventory import Inventory
from training.run.spec import RunSpec
from training.run.spikes import abandoned_rows, first_spike
from training.store.attempts import Attempt
from training.store.checkpoints import COLUMNS, Checkpoint
from training.store.trajectory import Trajectory

LISTED = 6


def shortfalls(run: Inventory) -> list[str]:
    """What is lost."""
    found = []
    if tables := [stretch for stretch in run.lost_stretches if any(stretch.table(name) is None for name in COLUMNS)]:
        spans = _listed(f"{stretch.after + 1} to {stretch.checkpoint.step}" for stretch in tables)
        found.append(f"The metrics of steps {spans} are lost. {way_to_restore(run, tables[0].checkpoint)}")
    if records := [stretch.checkpoint for stretch in run.lost_stretches if stretch.checkpoint.link is None]:
        steps = _listed(checkpoint.step for checkpoint in records)
        found.append(f"The records of steps {steps} are lost. {way_to_restore(run, records[0])}")
    if lost := run.lost_evaluations:
        way_on = way_to_restore(run, run.chain.own[lost[0][0]])
        found.append(f"The evaluations of steps {_listed(step for step, _ in lost)} are lost. {way_on}")
    if run.final and run.is_trained and not run.final.has("weights"):
        found.append("The last checkpoint is gone. The model is whole, but a longer run has to train some steps again.")
    return found


def remarks(run: Inventory) -> list[str]:
    """What a reader of the curves should know, although nothing is lost."""
    found, lost = [], set(run.lost_evaluations)
    if unmade := [step for step, split in run.gaps if (step, split) not in lost]:
        found.append(
            f"Steps {_listed(unmade)} have no evaluation with just these settings, and their weights are not kept."
        )
    if earlier := {step: made.earlier_code for (step, _), made in run.evaluations.items() if made.earlier_code}:
        codes = ", ".join(sorted(set(earlier.values())))
        found.append(f"The evaluations of steps {_listed(earlier)} were made by earlier code ({codes}).")
    if failed := {step: partial for (step, _), partial in run.partial_evaluations.items() if "failure" in partial}:
        last = failed[max(failed)]
        found.append(
            f"The {last['lacks']} of steps {_listed(failed)} are missing ({last['failure']}). The losses are stored, "
            "and the weights stay until the same command has made the rest."
        )
    found += _about_rollbacks(run.spec.trajectory) + _about_abandoned_origin(run.spec)
    for way in (run.spec.trajectory, *run.spec.ancestors):
        whose = "this run" if way is run.spec.trajectory else "the run that it goes on from"
        found += [
            f"From step {fork.first_step}, {whose} was trained a second time and rounded differently, as it does on "
            f"other ranks outside `exact`. The first is still in the store, as {fork.head}."
            for fork in way.forks()
        ]
    return found


def _about_rollbacks(way: Trajectory) -> list[str]:
    found = [
        f"Metrics of the steps that rollback {number} abandoned are lost. The run itself does not need them."
        for number, (left, note) in enumerate(way.abandoned(), 1)
        if len(list(abandoned_rows(left, note))) < note.detected_at - note.back_to
    ]
    if way.rollbacks and not way.reach and (step := first_spike(way)):
        found.append(
            f"The loss spiked again at step {step}, when no rollback was left. With a higher rollback.max_times, the "
            "same command goes back to before that."
        )
    return found


def _about_abandoned_origin(spec: RunSpec) -> list[str]:
    """A run does not wait to see whether the step that it starts from is abandoned later, so the user has to know."""
    if not (origin := spec.settings.origin):
        return []
    way = spec.ancestors[0]
    later = way.until(way.steps + way.reach).current().rollbacks[len(way.rollbacks) :]
    if not later or later[0].back_to >= way.steps:
        return []
    return [
        f"It goes on from step {way.steps} of run {origin.run}, which a rollback at step {later[0].detected_at} has "
        f"abandoned, so the spike may have harmed these weights. A from.step of at most {later[0].back_to} or at least "
        f"{later[0].detected_at} avoids that."
    ]


def way_to_restore(run: Inventory, checkpoint: Checkpoint) -> str:
    attempt = Attempt.that_wrote(checkpoint)
    ranks = attempt.note("start").get("ranks") if attempt and not run.spec.engine.exact else None
    return (
        "Once the run has finished, Snakemake trains the steps again if checkpoint.restore_hours allows it. That "
        f"takes the same kind of device{f' and {ranks} rank(s)' if ranks else ''}."
    )


def _listed(items: Iterable[object]) -> str:
    words = list(dict.fromkeys(map(str, items)))
    return ", ".join(words[:LISTED]) + (f" and {len(words) - LISTED} more" if len(words) > LISTED else "")
