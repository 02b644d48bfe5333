"""Lines that the scripts of all jobs share."""

import shlex
from pathlib import Path


def import_from(snapshot: Path) -> str:
    """Puts the frozen source ahead of the installed one."""
    return f'export PYTHONPATH={shlex.quote(str(snapshot))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
