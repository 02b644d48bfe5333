"""Where a run stands."""

from typing import Any

from training.engine.loop.schedule import batch_number
from training.launch.jobs import standing
from training.store.checkpoints import METRICS, parse_rows
from training.store.ranking import overall
from training.store.run.inventory import Inventory


def run_status(run: Inventory) -> dict[str, Any]:
    spec, head = run.spec, run.chain.head
    trajectory, job = spec.trajectory, spec.job
    state, message = _state(run)
    status = {"run": spec.name, "state": state, "step": trajectory.start, "steps": trajectory.steps}
    status |= {"job_id": job.submission.get("job_id"), "loss": None, "eta_seconds": None, "message": message}
    losses = {} if state == "diverged" else run.validation_losses  # a loss from before then is not its result
    status |= {"validation_loss": losses[max(losses)] if losses else None, "tokens_per_second": None}
    if spec.engine.sample.is_sampled and (steps := [step for step, split in run.evaluations if split == "validation"]):
        status["validation_reward"] = overall(run.evaluations[max(steps), "validation"].content, "reward")
    if committed := head and (head if state == "finished" or head.diverged else trajectory.resume_checkpoint()):
        rows = parse_rows(METRICS, committed.table(METRICS, committed.parent_step) or b"")
        status |= {"step": committed.step, "loss": float(rows[-1]["loss"]) if rows else None}
        status |= {"reward": float(rows[-1]["reward"])} if rows and rows[-1].get("reward") else {}
    if state == "running" and (attempts := job.attempts()) and (progress := attempts[-1].note("progress")):
        status |= {key: progress[key] for key in ("step", "loss", "eta_seconds", "tokens_per_second")}
        status |= {"reward": progress["reward"]} if "reward" in progress else {}
    return status


def _state(run: Inventory) -> tuple[str, str | None]:
    job, head = run.spec.job, run.chain.head
    if run.is_trained:
        return "finished", None
    if head and head.diverged:
        batch = batch_number(run.spec.trajectory, head.step)
        advice = f"Lower optimizer.lr, set `rollback`, or list the batches up to {batch} in data.skip_steps"
        return "diverged", f"The loss or its gradient was not finite at step {head.step}. {advice}."
    if run.diverged:
        return "diverged", "The run that it goes on from diverged."
    if (found := standing(job)).is_alive:
        return found.state, found.detail and f"job {job.submission.get('job_id', 'submitted')}: {found.detail}"
    if run.spec.halved:
        return "halved", run.spec.halved
    if (pause := run.spec.pause_at) and run.spec.trajectory.resume_step() >= pause > run.spec.trajectory.start:
        return "pending", f"It waits at step {pause} for a halving."
    if job.failure.exists():
        return "failed", job.failure.read_text()
    return ("pending" if found.state == "none" else "stopped"), None
