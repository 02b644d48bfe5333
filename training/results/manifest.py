"""A run's manifest: what it is, what it was made from, and on which allocations."""

import time
from collections import defaultdict
from typing import Any

from training.fingerprint import fingerprint
from training.results.shortfalls import remarks, shortfalls
from training.results.status import run_status
from training.store.attempts import Attempt, Job
from training.store.checkpoints import Record
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec, multiples
from training.trainer.audit import account as audits
from training.trainer.pace import slow_nodes
from training.trainer.rollback import account

FORMAT = 1


def build_manifest(run: Inventory) -> dict[str, Any]:
    spec, export, head = run.spec, run.export_summary, run.chain.head
    status, check = run_status(run), spec.checked() or None
    attempts = _attempts(run)
    setups = [setup for attempt in attempts if (setup := attempt.note("setup"))]
    setup, trajectory = setups[-1] if setups else {}, spec.trajectory
    fingerprints = spec.provenance["fingerprints"] | {
        "run": fingerprint(trajectory.lineage.parent.name, trajectory.name(trajectory.steps))
    }
    warnings = [warning for source in (check or {}, *setups) for warning in source.get("warnings", [])]
    for key in ("packages", "hardware", "code"):
        if any(other[key] != setup[key] for other in setups):
            warnings.append(f"The {key} changed while this run trained.")
    allocations = [_allocation(spec, attempt, kept, status["state"]) for attempt, kept in attempts.items()]
    audited = {audit["step"] for allocation in allocations for audit in allocation.get("audits", [])}
    return {
        "format": FORMAT,
        **{key: status[key] for key in ("run", "state", "step", "steps")},
        "message": status["message"] and _without_places(status["message"], spec),
        "config": _config_with_commits(spec),
        "weights_digest": export.get("weights_digest"),
        "exported_step": export.get("step"),
        "fingerprints": fingerprints | ({"code": setup["code"]} if setup else {}),
        "git": setup.get("git", spec.provenance["git"]),
        "determinism": spec.engine.determinism,
        **{key: setup.get(key, {}) for key in ("packages", "hardware", "backends")},
        "parameters": setup.get("parameters"),
        "flops_per_token": (check["model"] if check and setup else setup).get("flops_per_token"),
        "non_embedding_parameters": check and check["model"].get("non_embedding_parameters"),
        "allocations": allocations,
        "audits": {"passed": len(audited), "faults": audits.faults_in(attempts)},
        "slow_nodes": slow_nodes.slow_nodes_in(attempts),
        **account.manifest_entry(trajectory),
        "data": check and {"sources": check["sources"], "disk_bytes": disk_bytes(spec, check)},
        "warnings": [*warnings, *audits.news(attempts), *slow_nodes.news(attempts), *shortfalls(run), *remarks(run)],
        "earlier_evaluations": [
            {"step": step, "split": split, "code": evaluation.earlier_code}
            for (step, split), evaluation in run.evaluations.items()
            if evaluation.earlier_code
        ],
        **({"ranked_by": ranking.model_dump()} if (ranking := spec.claim.ranking) else {}),
        **({"compared_by": spec.compared_by} if spec.compared_by else {}),
        "incomplete_evaluations": run.gaps,
        "stored_as": {
            "checkpoint": head and "/".join(head.folder.parts[-4:]),
            "evaluations": spec.evaluation_keys,
            "export": spec.export_key,
        },
    }


def disk_bytes(spec: RunSpec, check: dict[str, Any]) -> int:
    """Tokens, the checkpoints that stay, one in flight, weights awaiting their evaluation, and the model twice."""
    trajectory, checkpoint, model = spec.trajectory, spec.claim.checkpoint, check["model"]
    whole = checkpoint.keep_last + 1 + len(multiples(checkpoint.keep_every_steps, trajectory.start, trajectory.steps))
    whole += 2 if trajectory.reach else bool(spec.audit_every_steps)  # to go back to
    weights_only = checkpoint.keep_best + 3
    return check["token_bytes"] + whole * model["checkpoint_bytes"] + weights_only * model["weights_bytes"]


def _without_places(message: str, spec: RunSpec) -> str:
    return message.replace(str(spec.store), "STORE").replace(str(spec.results.parents[1]), ".")


def _config_with_commits(spec: RunSpec) -> dict[str, Any]:
    config = spec.settings.as_written()
    for key, commit in spec.provenance["pins"].items():
        if key == "objective.teacher":
            config["objective"]["teacher_revision"] = commit
        elif key.startswith("data.sources."):
            config["data"]["sources"][key.removeprefix("data.sources.")]["revision"] = commit
        elif config[key] and config[key]["pretrained"]:  # else it is the model's own tokenizer
            config[key]["revision"] = commit
    return config


def _attempts(run: Inventory) -> dict[Attempt, list[Record]]:
    """In order of time, the attempts that this run's steps came from or were lost in, with what each committed."""
    kept: dict[Attempt, list[Record]] = defaultdict(list)
    for checkpoint in run.chain.checkpoints:
        if record := checkpoint.record:
            kept[Attempt(checkpoint.resolve(record.attempt))].append(record.model_copy(update={"files": {}}))
    attempts = set(run.spec.job.attempts())
    for job, last in {attempt.folder.parents[1]: attempt for attempt in kept}.items():
        attempts.update(other for other in Job(job).attempts() if other.folder <= last.folder)
    started = {attempt: start["started"] for attempt in attempts if (start := attempt.note("start"))}
    return {attempt: kept[attempt] for attempt in sorted(started, key=lambda attempt: started[attempt])}


def _allocation(spec: RunSpec, attempt: Attempt, kept: list[Record], state: str) -> dict[str, Any]:
    start, progress, ending = (attempt.note(name) for name in ("start", "progress", "ending"))
    begin = attempt.note("setup").get("step", start["step"])
    last_step = max(progress.get("step", begin), *(record.step for record in kept), begin)
    last_seen = max(progress.get("time", 0), *(record.committed for record in kept), start["started"])
    lost = "node failure" if start["token"] and spec.job.submission.get("launcher") == "slurm" else "killed"
    lost = attempt.note("notice").get("reason", lost)
    reason = {"warned": "preempted", "terminated": "interrupted"}.get(
        ending.get("reason", ""), ending.get("reason", lost)
    )
    ended, kept_seconds = ending.get("ended", last_seen), sum(record.seconds for record in kept)
    if attempt.folder.parents[1] != spec.job.folder and kept and kept[-1].step < last_step:
        # Another run's job, which went on along its own way.
        reason, last_step, ended = "finished", kept[-1].step, kept[-1].committed
    elif not ending and state in ("running", "unknown") and not attempt.fenced:
        reason, ended = "running", time.time()
    return {
        "job_id": start["job_id"],
        "ranks": start["ranks"],
        "first_step": begin + 1,
        "last_step": last_step,
        "reason": reason,
        "started": start["started"],
        "seconds": ended - start["started"],
        "kept_seconds": kept_seconds,
    } | ({"audits": passed} if (passed := audits.passed_by(attempt, last_step)) else {})
