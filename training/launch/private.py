"""Keeps the settings in which people put access tokens out of the store, which a whole group may read.

They are written into the working folder, for their owner alone, and jobs are told where.
"""

import json
import os
import shlex
from pathlib import Path

from training.fingerprint import fingerprint
from training.settings.resources import Resources
from training.store.files import aside

FOLDER = Path(".samerun")
IN_FILE = "@"


def keep_private(text: str) -> Path:
    file = FOLDER.absolute() / fingerprint(text, os.getuid())
    if not file.exists():
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / ".gitignore").write_text("*\n")
        (draft := aside(file)).touch(0o600)
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
    return file


def without_secrets(resources: Resources) -> Resources:
    if resources.setup:
        file = keep_private("\n".join(resources.setup) + "\n")
        resources = resources.model_copy(update={"setup": [f". {shlex.quote(str(file))}"]})
    if (container := resources.container) and container.options:
        options = [IN_FILE, str(keep_private(json.dumps(container.options)))]
        resources = resources.model_copy(update={"container": container.model_copy(update={"options": options})})
    return resources


def revealed(options: list[str]) -> list[str]:
    return json.loads(Path(options[1]).read_bytes()) if options[:1] == [IN_FILE] else options
