"""What one call knows of its runs and jobs. A live display reads it; without one, it prints a line now and then."""

import re
import threading
import time
from pathlib import Path
from typing import Any

from training.errors import notify
from training.launch.terminal.table import Status, cell

PREFIX = "samerun: "
VALIDATION = re.compile(r"(?P<run>.+): validation (?P<metric>loss|reward) at step (?P<step>\d+): (?P<value>\S+)")
# A run gets a line when it enters the next of its parts, and one that takes long also gets a line every five minutes.
PARTS_OF_ALL_RUNS, FEWEST_PARTS, LONGEST_SILENCE_SECONDS = 8, 2, 300


class Board:
    def __init__(self) -> None:
        self.runs: dict[str, Status] = {}
        self.labels: dict[str, str] = {}
        """Of all actions, by their id."""
        self.jobs: dict[int, str] = {}
        """The labels of the jobs beside training that run now."""
        self.is_live = self.is_verbose = False
        self.is_fed = False
        """Whether this process follows the jobs, and explains their failures. A stock executor leaves that to them."""
        self.has_local_logs = False
        """Whether that holds for those on this machine too."""
        self._job_waits: dict[str, str | None] = {}
        self._said: set[str] = set()
        self._last_lines: dict[tuple[str, str], tuple[int, float]] = {}
        self._lock = threading.Lock()

    def update(self, run: str, /, **values: Any) -> Status:
        self.runs[run] = status = self.runs.get(run, {"run": run, "state": "pending"}) | values
        return status

    def say(self, message: str, *, gist: str | None = None) -> None:
        """Once, although several jobs may have found the same. Messages with the same `gist` count as the same."""
        with self._lock:
            if (gist or message) not in self._said:
                self._said.add(gist or message)
                notify(message)

    def waits(self, run: str, state: str, why: str) -> None:
        self.update(run, state=state, message=why)
        if not self.is_live:
            self.say(f"{run}: {why}")

    def job_waits(self, stage: str, label: str, why: str | None) -> None:
        """For a job beside training. A run can have hundreds of evaluations, which all wait for the same reason."""
        self._job_waits[label] = why
        if why and not self.is_live:
            self.say(f"{label}: {why}", gist=f"{stage}: {why}")

    def jobs_line(self) -> str:
        labels = list(self.jobs.values())
        described = (f"{label} ({why})" if (why := self._job_waits.get(label)) else label for label in labels)
        return f"now: {', '.join(described)}" if labels else ""

    def progress(self, run: str, steps: int, progress: dict[str, Any]) -> None:
        """`progress` is an attempt's note of that name."""
        figures = {key: progress[key] for key in ("step", "loss", "tokens_per_second", "eta_seconds")}
        status = self.update(run, steps=steps, reward=progress.get("reward"), **figures)
        if self._is_due(run, "training", status["step"]):
            left = f"  {cell(status, 'eta_seconds')} left" if status["eta_seconds"] else ""
            speed = f"{cell(status, 'tokens_per_second')} tokens/s"
            figure = "loss" if status["reward"] is None else "reward"
            self.say(f"{run}: step {status['step']}/{steps}  {figure} {cell(status, figure)}  {speed}{left}")

    def relay(self, line: str) -> None:
        """Takes a line of a job's log. Its error is left to whoever sees the job fail."""
        message = line.removeprefix(PREFIX)
        if (found := VALIDATION.fullmatch(message)) and found["run"] in self.runs:
            run, step = found["run"], int(found["step"])
            is_latest = step >= self.runs[run].get("validation_step", 0)  # evaluations end in any order
            if is_latest:
                self.update(run, validation_step=step, **{f"validation_{found['metric']}": float(found["value"])})
            if self.is_verbose or (is_latest and self._is_due(run, "validation", step)):
                self.say(message)
        elif line.startswith(PREFIX):
            if not message.startswith("error: "):
                self.say(message)
        elif self.is_verbose:
            notify(line)

    def relay_log(self, log: Path) -> None:
        for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else ():
            self.relay(line)

    def _is_due(self, run: str, topic: str, step: int) -> bool:
        if self.is_live or self.is_verbose:
            return self.is_verbose
        parts = max(FEWEST_PARTS, PARTS_OF_ALL_RUNS // len(self.runs))
        part, now = step * parts // max(1, self.runs[run].get("steps") or step), time.monotonic()
        last_part, last_time = self._last_lines.get((run, topic), (None, now))
        if part == last_part and now - last_time < LONGEST_SILENCE_SECONDS:
            return False
        self._last_lines[run, topic] = part, now
        return True


BOARD = Board()
