"""`python -m training.stages STAGE ARGUMENTS RECEIPT`: what every Snakemake job runs."""

import gc
import os
import sys
from pathlib import Path

from training.errors import UserError, plain_errors
from training.stages import run_stage

stage, arguments, receipt = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
gc.set_threshold(100_000)  # importing torch and transformers otherwise spends a fifth of its time collecting
mistake = arguments.with_suffix(".error")
if mistake.exists():  # a retry is for preemption: a mistake would only be found again
    sys.exit(1)
with plain_errors():
    try:
        run_stage(stage, arguments, receipt)
    except UserError as error:
        # A queued job's output goes to a log, so Snakemake's main process repeats the message from here.
        mistake.write_text(str(error), encoding="utf-8")
        raise
    except KeyboardInterrupt:
        sys.exit(130)
sys.stdout.flush()
os._exit(0)  # all is committed, and unloading torch would take another second
