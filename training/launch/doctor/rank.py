"""`python -m training.launch.doctor.rank FOLDER`: what each rank tries. It notes each finding at once."""

import fcntl
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from training.launch.slurm.rank import export_place
from training.store.files import read_json, write_json
from training.trainer.watch import Flag, Watch

SAMPLE_BYTES = 32 << 20
ROUNDS = 3
SIGNAL_SECONDS = 60


class Examination:
    def __init__(self, folder: Path) -> None:
        self._watch, self._folder = Watch(), folder
        self._on_gpu = read_json(folder / "resources.json")["device"] == "cuda"
        export_place(str(folder))
        self._rank = int(os.environ["RANK"])
        self._found: dict[str, Any] = {"node": socket.gethostname(), "errors": {}}

    def run(self) -> None:
        checks: list[Callable[[], Any]] = [self.environment, self.driver, self.collective, self.locks, self.writing]
        for check in checks:
            if not self._try(check):
                break  # each needs those before it
        (self._folder / f"listening-{self._rank}").touch()
        self._try(self.signal)

    def _try(self, check: Callable[[], Any]) -> bool:
        try:
            self._found[check.__name__] = check()
        except Exception as error:
            self._found["errors"][check.__name__] = str(error).strip().partition("\n")[0] or type(error).__name__
        write_json(self._folder / f"rank-{self._rank}.json", self._found)
        return check.__name__ in self._found

    def environment(self) -> str:
        import torch
        import transformers

        import training.trainer.start  # noqa: F401

        return f"Python {sys.version.split()[0]}, torch {torch.__version__}, transformers {transformers.__version__}"

    def driver(self) -> str:
        import torch

        from training.devices.driver import require_gpu
        from training.engine.hardware import own_hardware

        if not self._on_gpu:
            return "none is needed on the CPU"
        require_gpu()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        hardware = own_hardware(torch.device("cuda"), 1)
        return f"{hardware.name}, with {', '.join(sorted(hardware.libraries)) or 'neither apex nor flash-attn'}"

    def collective(self) -> float:
        """Bytes summed per second."""
        import torch
        import torch.distributed as dist

        dist.init_process_group("cpu:gloo,cuda:nccl" if self._on_gpu else "gloo", timeout=timedelta(minutes=3))
        values = torch.ones(SAMPLE_BYTES // 4, device="cuda" if self._on_gpu else "cpu")
        dist.all_reduce(values)  # the first one also connects
        if not values.eq(dist.get_world_size()).all():
            raise ArithmeticError("a sum over the ranks came out wrong")
        started = time.perf_counter()
        for _ in range(ROUNDS):
            dist.all_reduce(values)
        values[0].item()  # waits for a GPU
        return ROUNDS * SAMPLE_BYTES / (time.perf_counter() - started)

    def locks(self) -> bool:
        """Whether this rank respects the lock that the first one holds."""
        import torch.distributed as dist

        respects = True
        with (self._folder / "lock").open("a") as file:
            if self._rank == 0:
                fcntl.flock(file, fcntl.LOCK_EX)
            dist.barrier()
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                respects = self._rank == 0
            dist.barrier()
        return respects

    def writing(self) -> float:
        """Bytes per second, while all ranks write."""
        sample, path = os.urandom(SAMPLE_BYTES), self._folder / f"sample-{self._rank}"
        started = time.perf_counter()
        with path.open("wb") as file:
            file.write(sample)
            os.fsync(file.fileno())
        rate = SAMPLE_BYTES / (time.perf_counter() - started)
        path.unlink()
        return rate

    def signal(self) -> bool:
        deadline = time.monotonic() + SIGNAL_SECONDS
        while not self._watch.flag and time.monotonic() < deadline:
            time.sleep(0.1)
        return self._watch.flag == Flag.WARNED


if __name__ == "__main__":
    Examination(Path(sys.argv[1])).run()
    os._exit(0)
