"""`python -m training.launch.replay RUN.json FIRST LAST RANKS`: leaves the outcome beside RUN.json."""

import os
import signal
import sys
from pathlib import Path

from training.errors import plain_errors
from training.launch.processes import start_ranks, wait_for
from training.store.files import write_json
from training.store.run.spec import RunSpec
from training.trainer.rank import import_trainer
from training.trainer.watch import NOTICES


def _replay_as_rank() -> None:
    from training.trainer.verify import replay

    signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)
    with plain_errors():
        difference = replay(spec, first, last)
    if os.environ["RANK"] == "0":
        write_json(run_file.with_name("difference.json"), difference)


if __name__ == "__main__":
    run_file, (first, last, count) = Path(sys.argv[1]), map(int, sys.argv[2:])
    spec = RunSpec.read(run_file)
    if spec.settings.resources.device == "cpu":
        import_trainer(spec)
    wait_for(start_ranks(_replay_as_rank, count, run_file.parent))
    os._exit(0)
