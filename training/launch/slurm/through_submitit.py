"""Submits and requeues with submitit.

Its executor calls sbatch without a time limit and in the caller's environment, so `main` gets a process of its own.
This file imports nothing else of samerun, which keeps that process quick.
"""

import hashlib
import json
import os
import pkgutil
import re
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

NO_SLURM = 127
# A run of weeks meets hundreds of time limits. `restarts.py` limits those without progress.
TIME_LIMITS = 10**9


class Script(NamedTuple):
    lines: list[str]
    python: str = "python"
    call: tuple[str | None, ...] = ()
    """`module:function` and its arguments, to be called after the lines. Such a job can requeue itself."""


class Work:
    """What submitit pickles, and calls in the job."""

    def __call__(self, function: str, *arguments: str | None) -> None:
        sys.exit(pkgutil.resolve_name(function)(*arguments))

    def checkpoint(self, *call: str | None) -> Any:
        """The run's state is in the store, so the same call goes on with it."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *call)


def take_over_requeue() -> Callable[[], bool]:
    """submitit would requeue as soon as the signal comes. With this function, it does so after the save."""
    handler: Any = signal.signal(signal.SIGUSR2, lambda *_: None)

    def requeue() -> bool:
        os.environ.pop("SLURM_CLUSTERS", None)  # its scontrol is to ask this job's own cluster
        try:
            handler(signal.SIGUSR2, None)
        except SystemExit:
            return True
        except Exception as refusal:
            print(f"submitit could not requeue this job: {refusal}", file=sys.stderr)
        return False

    return requeue


def main() -> None:
    """Ends with sbatch's complaint if there is one."""
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    order = json.loads(Path(sys.argv[1]).read_bytes())
    script, options, folder = Script(*order["script"]), order["options"], _plain_folder(Path(sys.argv[1]).parent)
    try:
        executor = submitit.SlurmExecutor(
            folder, max_num_timeout=TIME_LIMITS, python=f"{shlex.quote(script.python)} -P"
        )
    except RuntimeError:
        sys.exit(NO_SLURM)
    after = _with_spare_pickle(folder, options["job-name"], script) if script.call else ["exit"]
    own = {"job_name": options.pop("job-name"), "time": options.pop("time", None)}
    executor.update_parameters(
        **own,
        additional_parameters={"signal": "CONT@0"} | options,  # only a job that asks for a warning gets one
        setup=[*(f"#SBATCH {words}" for words in order["more_options"]), *script.lines, *after],
        use_srun=False,
        stderr_to_stdout=True,
        wckey=None,
    )
    try:
        executor.submit(Work(), *script.call)
    except FailedSubmissionError:
        pass  # sbatch has said something else than its usual line
    except FailedJobError:
        sys.exit(1)
    except FileNotFoundError:
        sys.exit(NO_SLURM)


def _with_spare_pickle(folder: Path, name: str, script: Script) -> list[str]:
    """submitit names the pickle after the id that sbatch prints. A job whose id got lost takes this one."""
    import submitit

    folder.mkdir(parents=True, exist_ok=True)
    spare = Work().checkpoint(*script.call)
    spare.set_timeout(0, TIME_LIMITS)
    spare.dump(folder / f"{name}.pkl")
    expected = submitit.SlurmJob(folder, "ID").paths.submitted_pickle.name.replace("ID", "${SLURM_JOB_ID}")
    return [f'cp -n {shlex.quote(str(folder / f"{name}.pkl"))} {shlex.quote(str(folder))}/"{expected}" 2>/dev/null']


def _plain_folder(folder: Path) -> Path:
    """submitit would put the job's id in the place of `%j`, and knows no escape."""
    if not re.search("%[jtaA]", str(folder)):
        return folder
    return Path.home() / ".cache" / "samerun" / hashlib.sha256(bytes(folder)).hexdigest()[:20]
