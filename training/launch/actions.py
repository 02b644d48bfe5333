"""`python -m training.launch.actions FILE`: what every job runs. The planner has frozen it into that file."""

import gc
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, validate_call

from training.errors import in_plain_words, plain_errors
from training.launch.shell import QUIET_LIBRARIES
from training.store.files import write_json, write_text
from training.store.hashes import write_once

PLAN_VARIABLE = "SAMERUN_PLAN"  # the folder of the frozen plan
PLAN_FILE = "plan.json"  # in there: the snapshot of the code, and whether all runs are on CPUs


class FrozenAction(BaseModel):
    file: Path
    stage: str
    label: str
    run: str | None
    function: str | None
    """None if there is only the receipt to write."""
    arguments: dict[str, Any]
    receipt: Path
    """The rule's output, which gets the `record` once the store holds the result."""
    record: dict[str, Any]
    code: Path
    estimated: list[str] = []
    """Of Slurm's `time` and `mem`, those that the user has not set."""
    most_minutes: int | None = None

    @classmethod
    def read(cls, file: Path) -> "FrozenAction":
        return cls.model_validate_json(file.read_bytes())

    @property
    def script(self) -> Path:
        """Runs it in the user's environment or container."""
        return self.file.with_suffix(".sh")

    @property
    def mistake(self) -> Path:
        """Gets the message of an error that is the user's to mend, since a queued job's output only goes to a log."""
        return self.file.with_suffix(".error")

    def carry_out(self) -> None:
        if self.function:
            function, arguments = validate_call(pkgutil.resolve_name(self.function)), dict(self.arguments)
            if entry := arguments.pop("entry", None):  # then the function only has to fill a folder
                write_once(Path(entry), arguments.pop("stamps", {}), lambda draft: function(**arguments, folder=draft))
            else:
                function(**arguments)
        self.write_receipt()

    def write_receipt(self) -> None:
        write_json(self.receipt, self.record)


def action_of_log(logs: Sequence[str]) -> str:
    """A job's log says which action it runs, also where a module has renamed its rule. Empty for a user's own."""
    found = re.match(r"results/[^/]+/logs/(\w+/[^/]+)(/.+)?\.log$", logs[0]) if logs else None
    return found[1] if found else ""


def main(action: FrozenAction) -> None:
    os.environ.update({name: value for name, value in QUIET_LIBRARIES.items() if name not in os.environ})
    gc.set_threshold(100_000)  # importing torch and transformers otherwise spends a fifth of its time collecting
    if action.mistake.exists():  # a retry is for preemption: a mistake would only be found again
        sys.exit(f"samerun: error: {action.mistake.read_text(encoding='utf-8')}")
    with plain_errors():
        try:
            action.carry_out()
        except Exception as error:
            if message := in_plain_words(error):
                with suppress(OSError):
                    write_text(action.mistake, message)
            raise
        except KeyboardInterrupt:
            sys.exit(130)
    sys.stdout.flush()
    os._exit(0)  # all is committed, and unloading torch would take another second


if __name__ == "__main__":
    main(FrozenAction.read(Path(sys.argv[1])))
