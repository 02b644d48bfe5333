"""`torchrun --nproc-per-node N -m training.trainer RUN.json`, with the file that `samerun prepare` prints."""

import sys
from pathlib import Path

from training.trainer.rank import run_rank
from training.trainer.watch import Watch

run_rank(Path(sys.argv[1]), Watch())
