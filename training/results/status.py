"""Where a run stands."""

from typing import Any

from training.launch.jobs import job_state
from training.spec import RunSpec
from training.store.states import METRICS, read_rows


def run_status(spec: RunSpec) -> dict[str, Any]:
    way, job = spec.trajectory, spec.job
    state, message = _state(spec)
    status = {"run": spec.name, "state": state, "step": way.start, "steps": way.steps}
    status |= {"job_id": job.submission.get("job_id"), "loss": None, "eta_seconds": None, "message": message}
    committed = way.final if state == "finished" else way.divergence() or way.resume_state()
    if committed:
        rows = list(read_rows(committed.folder / "metrics.csv"))
        status |= {"step": committed.step, "loss": float(rows[-1][METRICS.index("loss")]) if rows else None}
    if state == "running" and (attempts := job.attempts()) and (progress := attempts[-1].note("progress")):
        status |= {key: progress[key] for key in ("step", "loss", "eta_seconds")}
    return status


def _state(spec: RunSpec) -> tuple[str, str | None]:
    way, job = spec.trajectory, spec.job
    if way.final.has("weights"):
        return "finished", None
    if diverged := way.divergence():
        advice = f"Lower optimizer.lr, or list the batches up to {way.batch(diverged.step)} in data.skip_steps"
        return "diverged", f"The loss or its gradient was not finite at step {diverged.step}. {advice}."
    if spec.divergence():
        return "diverged", "The run that it goes on from diverged."
    if (state := job_state(job)) in ("queued", "running"):
        return state, None
    if job.failure.exists():
        return "failed", job.failure.read_text()
    return ("stopped" if job.submission else "pending"), None
