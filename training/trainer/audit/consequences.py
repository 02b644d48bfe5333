"""What follows from a failed audit: the suspect steps are withdrawn, and the node is left out or the run stops."""

import time
from typing import Any

from training.errors import UserError
from training.store.attempts import Attempt
from training.store.bad_nodes import note_bad_node
from training.store.checkpoints import PARTS, Checkpoint, lineage_checkpoints
from training.store.files import read_checked_json, remove, write_checked_json, write_text
from training.store.refs import Ref
from training.store.run.spec import RunSpec
from training.trainer.audit.account import FAILED
from training.trainer.audit.verdict import Verdict

PENDING = "withdrawal.json"  # in the job's folder, so that the next attempt completes what a kill has cut short


class FailedAudit(UserError):
    """Ends the attempt. The job starts again unless its failure has been written."""


def draw_consequences(
    spec: RunSpec, attempt: Attempt, step: int, verdict: Verdict, blamed: list[dict[str, Any]]
) -> str:
    """On one rank, while nothing is being saved. Returns what there is to tell."""
    job, trajectory, back_to = spec.job, spec.trajectory, None
    message = f"an audit at step {step}: {verdict.finding}. "
    if verdict.blames_code:
        message += "Mend the code or choose another kernel, or go on without that promise with `audit: null`"
    else:
        unaudited = job.first_unaudited_step or trajectory.start + 1
        sound = (each.step for each in trajectory.stored() if each.step < unaudited and each.resumable)
        back_to = max(sound, default=trajectory.start)
        write_checked_json(job.folder / PENDING, {"first_step": unaudited})
        message += f"The steps from {unaudited} on are withdrawn, and the run goes on from step {back_to}"
    found = {"step": step, "back_to": back_to, "finding": verdict.finding, "time": round(time.time(), 1)}
    attempt.write_note(FAILED, faults=[found | each for each in blamed or [{"node": None, "rank": None}]])
    if blamed and job.submission.get("launcher") == "slurm":
        for each in blamed:
            note_bad_node(trajectory.lineage, each["node"], f"it computed wrongly at step {step}", is_faulty=True)
    else:
        if not verdict.blames_code:
            devices = "; ".join(each["device"] for each in blamed)
            message += f" when you call again without that device ({devices})" if blamed else " when you call again"
            message += "" if blamed else ". On three nodes or more, an audit can tell who is wrong"
        write_text(job.failure, message)
    complete_withdrawal(spec)
    return message


def complete_withdrawal(spec: RunSpec) -> None:
    """The checkpoints leave the lineage, and with them all that was made from them. Their metrics stay for a look."""
    trajectory, pending = spec.trajectory, spec.job.folder / PENDING
    if not (note := read_checked_json(pending)):
        return
    suspect, lineage = set(trajectory.stored(after=note["first_step"] - 1)), trajectory.lineage
    for each in sorted(lineage_checkpoints(lineage), key=lambda each: each.step):
        if each.link and each.link.parent in suspect:  # another run has gone on from there
            suspect.add(each)
    for file in lineage.glob("refs/*.json"):
        if (ref := Ref.read(file)) and (head := Checkpoint(lineage / ref.head)) in suspect:
            sound = next((each for each in trajectory.chain_of(head).backwards() if each not in suspect), None)
            if sound and sound.lineage == lineage:
                write_checked_json(file, ref.model_copy(update={"head": sound.name}).model_dump())
            else:
                file.unlink()
    withdrawn = spec.job.folder / "withdrawn"
    withdrawn.mkdir(exist_ok=True)
    for each in sorted(suspect, key=lambda each: -each.step):
        for part in () if each.pin.exists() else PARTS:
            remove(each.folder / part)
        remove(each.results)
        remove(withdrawn / each.folder.name)
        each.folder.rename(withdrawn / each.folder.name)
    pending.unlink()
