"""An action as a process of this machine, with a log of its own."""

import os
import signal
import subprocess
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

from training.errors import UserError
from training.launch import local
from training.launch.actions import PLAN_FILE, PLAN_VARIABLE, FrozenAction
from training.launch.shell import QUIET_LIBRARIES, importing_from, last_words
from training.launch.terminal.board import BOARD
from training.launch.warm import ONE_THREAD, Forked, WarmProcess
from training.store.files import read_checked_json

# The stages that share a warm process, and what it imports for them. The others start in a fraction of a second.
MODEL_STAGES = ("load_tokenizer", "check_length", "check", "train", "evaluate", "export")
MODEL_MODULES = (
    "training.trainer.start",
    "training.launch.restarts",
    "training.evaluation.scores.checkpoint",
    "training.launch.stages.evaluate",
    "training.launch.stages.export",
    "transformers.generation.utils",
)
RESULT_STAGES = ("publish", "publish_run", "publish_table", "publish_model", "plots", "report")
RESULT_MODULES = (
    "training.results.figures",
    "analysis.plots",
    "analysis.report",
    "matplotlib.backends.backend_pdf",
    "matplotlib.backends.backend_svg",
)


class LocalActions:
    def __init__(self) -> None:
        self._warm: dict[str, WarmProcess] = {}
        self._interrupted = threading.Event()

    def warm_up(self, stages: Collection[str]) -> None:
        """Begins the imports for those of these stages that have slow ones, while other actions run."""
        if not (plan := read_checked_json(Path(os.getenv(PLAN_VARIABLE, ""), PLAN_FILE))):
            return
        BOARD.has_local_logs = True
        snapshot, on_cpus = Path(plan["code"]), plan["on_cpus"]
        groups: dict[tuple[str, ...], tuple[str, ...]] = {RESULT_STAGES: RESULT_MODULES}
        if on_cpus:
            groups[MODEL_STAGES] = MODEL_MODULES
        for group, modules in groups.items():
            if group[0] not in self._warm and any(stage in stages for stage in group):
                self._warm |= dict.fromkeys(group, WarmProcess(modules, QUIET_LIBRARIES | importing_from(snapshot)))
        local.warm = self._warm.get("train")

    def run(self, action: FrozenAction, log: Path, threads: int, scratch: str | None) -> None:
        """Raises a UserError that names the cause if the action fails."""
        environment = dict.fromkeys(ONE_THREAD, str(threads)) | ({"TMPDIR": scratch} if scratch else {})
        with log.open("w") as output, log.open(encoding="utf-8", errors="replace") as written:
            process: Forked | subprocess.Popen | None = None
            if threads == 1 and (warm := self._warm.get(action.stage)):
                words = ["training.launch.actions", str(action.file)]
                process = warm.start(words, QUIET_LIBRARIES | importing_from(action.code) | environment, output)
            process = process or subprocess.Popen(
                ["bash", action.script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | environment,
            )
            status = self._follow(process, written)
        if status and self._interrupted.is_set():
            raise KeyboardInterrupt
        if status:
            raise UserError(_cause(action, log, status))

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        for warm in set(self._warm.values()):
            warm.close()

    def _follow(self, process: Forked | subprocess.Popen, log: IO[str]) -> int:
        """Passes on what the action has to say to the user, until it ends."""
        status, unfinished_line, is_told = None, "", False
        while status is None:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(0.3)
            *lines, unfinished_line = (unfinished_line + log.read()).split("\n")
            for line in lines:
                BOARD.relay(line)
            if status is None and self._interrupted.is_set() and not is_told:  # it may have started after the Ctrl-C
                is_told = True
                process.send_signal(signal.SIGINT)
        if status in (128 + signal.SIGINT, -signal.SIGINT):
            self._interrupted.wait(1)  # the action can be quicker to notice a Ctrl-C than this process
        return status


def _cause(action: FrozenAction, log: Path, status: int) -> str:
    if action.mistake.exists():
        return action.mistake.read_text(encoding="utf-8")
    if status < 0:
        cause = f"it got {signal.Signals(-status).name}" + ", perhaps for lack of memory" * (-status == signal.SIGKILL)
    else:
        cause = last_words(log) or f"exit status {status}"
    return f"could not {action.label}: {cause}. Log: {log}"
