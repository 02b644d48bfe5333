"""Around a job's process: its environment, in which it runs the snapshot of the source, and its last words."""

import os
import shlex
from pathlib import Path

QUIET_LIBRARIES = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}


def import_from(snapshot: Path) -> str:
    """As a line of a script."""
    return f'export PYTHONPATH={shlex.quote(str(snapshot))}"${{PYTHONPATH:+:$PYTHONPATH}}"'


def importing_from(snapshot: Path) -> dict[str, str]:
    """As a process's environment."""
    # Snakemake gives a waiting rule no core, and says so in OMP_NUM_THREADS and its like.
    inherited = {name: value for name, value in os.environ.items() if not (name.endswith("_THREADS") and value == "0")}
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, [str(snapshot), os.getenv("PYTHONPATH")]))}


def last_words(log: Path) -> str:
    """The last line of a log, which after a traceback names the exception."""
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    return text.strip().rpartition("\n")[2].removeprefix("samerun: error: ")
