"""`python -m benchmarks.halving`: the halving example straight through, killed on the way, and its winner alone."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from training import cli
from training.store.attempts import Attempt
from training.store.files import read_json

KILLS_AT_ATTEMPTS = (5, 11)  # one before each halving
ONE_AT_A_TIME = "resources={max_parallel_runs: 1}"


def start(folder: Path, *overrides: str) -> subprocess.Popen:
    if not folder.exists():
        cli.main(["init", str(folder)])
    command = [sys.executable, "-m", "snakemake", "--profile", "local", "all"]
    command += ["--configfile", "experiments/halving.yaml", "--config", ONE_AT_A_TIME, *overrides]
    with (folder / "log").open("a") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True)


def finish(folder: Path, *overrides: str) -> dict[str, dict]:
    """Returns each run's manifest."""
    if start(folder, *overrides).wait():
        sys.exit((folder / "log").read_text())
    return {file.parent.name: read_json(file) for file in sorted(folder.glob("results/*/runs/*/manifest.json"))}


def attempts(folder: Path) -> list[Attempt]:
    return sorted(map(Attempt, folder.glob("store/runs/*/*/jobs/*/attempts/*")), key=_started)


def _started(attempt: Attempt) -> float:
    return attempt.note("start").get("started", time.time())


def kill_while_training(folder: Path, count: int) -> None:
    """Snakemake and the training job get SIGKILL, once that many attempts have begun and the last has made a step."""
    call = start(folder)
    while len(begun := attempts(folder)) < count or not begun[-1].note("progress"):
        if call.poll() is not None:
            sys.exit((folder / "log").read_text())
        time.sleep(0.5)
    for group in (call.pid, int(begun[-1].note("start")["job_id"])):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    call.wait()
    print(f"killed at step {begun[-1].note('progress')['step']} of attempt {len(begun)}", flush=True)


def outcome(manifests: dict[str, dict]) -> dict[str, list]:
    return {
        name: [run[key] for key in ("state", "step", "message", "weights_digest")] for name, run in manifests.items()
    }


def main(root: Path) -> None:
    runs = finish(root / "straight")
    for name, run in runs.items():
        print(f"{name}: {run['message'] or run['state']}")
    trained = sum(each.note("progress")["step"] - each.note("setup")["step"] for each in attempts(root / "straight"))
    whole = sum(run["steps"] for run in runs.values())
    print(f"steps trained: {trained} of {whole} ({trained / whole:.0%})", flush=True)

    def last_loss(name: str) -> float:
        table = (root / "straight/results/halving/runs" / name / "evaluations.csv").read_text().splitlines()
        return float([line for line in table if ",loss," in line][-1].rpartition(",")[2])

    winner = min((name for name, run in runs.items() if run["state"] == "finished"), key=last_loss)
    rate = runs[winner]["config"]["optimizer"]["lr"]
    [alone] = finish(root / "alone", "halving=null", "sweep=null", f"optimizer={{lr: {rate}}}").values()
    same_bits = alone["weights_digest"] == runs[winner]["weights_digest"]
    print(f"the winner, {winner}, has the bits of the same run alone: {same_bits}", flush=True)

    for count in KILLS_AT_ATTEMPTS:
        kill_while_training(root / "killed", count)
    same_decisions = outcome(finish(root / "killed")) == outcome(runs)
    print(f"the killed study has the same decisions and weights: {same_decisions}")
    sys.exit(0 if same_bits and same_decisions and trained < whole / 2 else 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
