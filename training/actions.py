"""`python -m training.actions STAGE ARGUMENTS RECEIPT`: what every Snakemake job runs."""

import gc
import json
import os
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path

from pydantic import validate_call

from training.errors import in_plain_words, plain_errors
from training.launch.shell import QUIET_LIBRARIES
from training.plan.stages import STAGES
from training.store.files import write_text


def run_action(stage: str, arguments: Path, receipt: Path) -> None:
    """Calls the stage's function with a frozen action's arguments."""
    validate_call(pkgutil.resolve_name(f"training.{STAGES[stage].function}"))(**json.loads(arguments.read_bytes()))
    write_text(receipt, "")


def main(stage: str, arguments: Path, receipt: Path) -> None:
    os.environ.update({name: value for name, value in QUIET_LIBRARIES.items() if name not in os.environ})
    gc.set_threshold(100_000)  # importing torch and transformers otherwise spends a fifth of its time collecting
    mistake = arguments.with_suffix(".error")
    if mistake.exists():  # a retry is for preemption: a mistake would only be found again
        sys.exit(1)
    with plain_errors():
        try:
            run_action(stage, arguments, receipt)
        except Exception as error:
            # A queued job's output goes to a log, so Snakemake's main process repeats the message from here.
            if message := in_plain_words(error):
                with suppress(OSError):
                    write_text(mistake, message)
            raise
        except KeyboardInterrupt:
            sys.exit(130)
    sys.stdout.flush()
    os._exit(0)  # all is committed, and unloading torch would take another second


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
