"""`python -m training.stages STAGE ARGUMENTS RECEIPT`: what every Snakemake job runs."""

import os
import sys
from pathlib import Path

from training.errors import UserError, plain_errors
from training.stages import run_stage

stage, arguments, receipt = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
with plain_errors():
    try:
        run_stage(stage, arguments, receipt)
    except UserError as error:
        # A queued job's output goes to a log, so Snakemake's main process repeats the message from here.
        arguments.with_suffix(".error").write_text(str(error), encoding="utf-8")
        raise
    except KeyboardInterrupt:
        sys.exit(130)
