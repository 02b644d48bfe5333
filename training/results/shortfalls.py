"""In words: where a run's results are incomplete or have changed, and the way on."""

from training.errors import listed
from training.store.checkpoints import COLUMNS
from training.store.run.inventory import Inventory
from training.trainer.rollback import account


def shortfalls(run: Inventory) -> list[str]:
    """What is lost."""
    found = []
    if tables := [stretch for stretch in run.lost_stretches if any(stretch.table(name) is None for name in COLUMNS)]:
        spans = listed(f"{stretch.after + 1} to {stretch.checkpoint.step}" for stretch in tables)
        found.append(f"The metrics of steps {spans} are lost. {run.how_to_restore(tables[0].checkpoint)}")
    if records := [stretch.checkpoint for stretch in run.lost_stretches if stretch.checkpoint.link is None]:
        steps = listed(checkpoint.step for checkpoint in records)
        found.append(f"The records of steps {steps} are lost. {run.how_to_restore(records[0])}")
    if lost := run.lost_evaluations:
        way_on = run.how_to_restore(run.chain.own[lost[0][0]])
        found.append(f"The evaluations of steps {listed(step for step, _ in lost)} are lost. {way_on}")
    if run.final and run.is_trained and not run.final.has("weights"):
        found.append("The last checkpoint is gone. The model is whole, but a longer run has to train some steps again.")
    return found


def remarks(run: Inventory) -> list[str]:
    """What a reader of the curves should know, although nothing is lost."""
    found, lost = [], set(run.lost_evaluations)
    if unmade := [step for step, split in run.gaps if (step, split) not in lost]:
        found.append(
            f"Steps {listed(unmade)} have no evaluation with just these settings, and their weights are not kept."
        )
    if earlier := {step: made.earlier_code for (step, _), made in run.evaluations.items() if made.earlier_code}:
        codes = ", ".join(sorted(set(earlier.values())))
        found.append(f"The evaluations of steps {listed(earlier)} were made by earlier code ({codes}).")
    if failed := {step: partial for (step, _), partial in run.partial_evaluations.items() if "failure" in partial}:
        last = failed[max(failed)]
        found.append(
            f"The {last['lacks']} of steps {listed(failed)} are missing ({last['failure']}). The losses are stored, "
            "and the weights stay until the same command has made the rest."
        )
    found += account.remarks_on(run.spec)
    for trajectory in (run.spec.trajectory, *run.spec.ancestors):
        whose = "this run" if trajectory is run.spec.trajectory else "the run that it goes on from"
        found += [
            f"From step {fork.first_step}, {whose} was trained a second time and rounded differently, as it does on "
            f"other ranks outside `exact`. The first is still in the store, as {fork.head}."
            for fork in trajectory.forks()
        ]
    return found
