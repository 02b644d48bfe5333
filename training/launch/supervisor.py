"""What Slurm and its batch script do on a cluster: start the ranks, and start them again when they end early."""

import os
import signal
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path

from training.devices.local import take_gpus
from training.launch.processes import start_ranks, wait_for
from training.launch.restarts import conclude
from training.store.backends import read_backends
from training.store.run.spec import RunSpec
from training.trainer.diagnosis import HOST_MEMORY_ADVICE
from training.trainer.rank import ATTEMPT_VARIABLE, import_trainer, run_rank
from training.trainer.watch import Watch


def supervise(run_file: Path) -> None:
    spec = RunSpec.read(run_file)
    ranks: list[BaseProcess] = []

    def pass_on(number: int, _: object) -> None:
        for rank in ranks:
            if rank.pid and rank.exitcode is None:
                os.kill(rank.pid, number)

    signal.signal(signal.SIGTERM, lambda *_: spec.job.stop_request.touch())
    signal.signal(signal.SIGUSR2, pass_on)
    count = _ranks_to_fill_cores(spec) if spec.cores > 1 else spec.settings.resources.ranks
    restart = spec.settings.resources.device == "cpu" or take_gpus(count, give_up=spec.job.stop_request.exists)
    while restart:
        attempt = spec.job.begin_attempt(str(os.getpid()), count, spec.trajectory.current().resume_step())
        os.environ[ATTEMPT_VARIABLE] = str(attempt.folder)
        if spec.settings.resources.device == "cpu":  # once for all ranks and restarts; CUDA would not survive the fork
            import_trainer(spec)
        ranks[:] = start_ranks(lambda: run_rank(run_file, Watch()), count, attempt.staging)
        attempt.write_note("processes", pids=[rank.pid for rank in ranks])
        for number, code in enumerate(wait_for(ranks)):
            if code and code < 0:
                hint = f". If memory ran out, {HOST_MEMORY_ADVICE}" if -code == signal.SIGKILL else ""
                attempt.report_fault(number, "killed", f"rank {number} got {signal.Signals(-code).name}{hint}")
        restart = conclude(spec, attempt)


def _ranks_to_fill_cores(spec: RunSpec) -> int:
    import_trainer(spec)
    import torch

    from training.engine.micro_batch import ranks_for_cores

    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    try:
        return ranks_for_cores(spec.engine, spec.cores, read_backends(spec.trajectory.lineage, "cpu") or {})
    except Exception:  # the user's model may raise anything. A rank meets the same, and can report it
        return 1


if __name__ == "__main__":
    supervise(Path(sys.argv[1]))
    os._exit(0)  # unloading torch takes seconds, during which the job would still count as alive
