"""Faults for real trainer processes, put in from outside through PYTHONPATH and Python's audit events.

In the folder that TEST_FAULTS names, a file `brake` slows training to about a step a second. A file `trap.json`, as
[event, pattern, signal], makes the first rank whose audit event matches send itself that signal, once.
"""

import json
import os
import re
import sys
import time
from pathlib import Path


def _on_event(event, arguments):
    if event not in ("open", "os.rename") or "RANK" not in os.environ:
        return
    subject = " -> ".join(map(str, arguments[: 2 if event == "os.rename" else 1]))
    if subject.startswith(str(FOLDER)):
        return
    if event == "open" and subject.endswith("metrics.csv") and "staging" in subject and (FOLDER / "brake").exists():
        time.sleep(1)
    try:
        wanted, pattern, number = json.loads((FOLDER / "trap.json").read_text())
        if event == wanted and re.search(pattern, subject):
            (FOLDER / "trap.json").unlink()
            os.kill(os.getpid(), number)
    except (FileNotFoundError, ValueError):
        pass


if "TEST_FAULTS" in os.environ and "training.results.services.wandb_live" not in sys.orig_argv:  # it inherits RANK
    FOLDER = Path(os.environ["TEST_FAULTS"])
    sys.addaudithook(_on_event)
