"""This machine's processor and GPUs, and which of them are free."""

import os
import platform
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

_held: list[FileLock] = []  # until the process ends


@dataclass(frozen=True)
class LocalGpu:
    uuid: str
    name: str
    memory: int
    free: int


def local_gpus() -> list[LocalGpu]:
    """Those that CUDA_VISIBLE_DEVICES allows. `nvidia-smi` is asked, so that CUDA is not initialised here."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid,name,memory.total,memory.free", "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines()]
    gpus = [LocalGpu(row[0], row[1], _bytes(row[2]), _bytes(row[3])) for row in rows if row[0].startswith("GPU-")]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    words = [word for word in visible.split(",") if word]
    listed = [gpu for word in words for n, gpu in enumerate(gpus) if word == str(n) or gpu.uuid.startswith(word)]
    # Slices of a GPU are not in the list, and are known by their name alone.
    return listed + [LocalGpu(word, word, 0, 0) for word in words if word.startswith("MIG-")]


def take_gpus(count: int, *, or_share_with: int | None = None, give_up: Callable[[], bool] = bool) -> bool:
    """Waits for `count` free GPUs, and lets this process and its children see only those.

    With `or_share_with`, a GPU on which a run trains will do as well if that many bytes are free on it.
    """
    # The same for all of a user's experiments on this machine.
    folder = Path(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"samerun-gpus-{os.getuid()}")
    folder.mkdir(parents=True, exist_ok=True)
    while not give_up():
        with FileLock(folder / "dealing.lock"):  # else two could each get half of what they need
            gpus = local_gpus()
            taken = _lock(gpus, count, folder, "taken")
            if or_share_with is not None:
                roomy = [gpu for gpu in gpus if gpu not in taken and gpu.free >= or_share_with]
                taken |= _lock(roomy, count - len(taken), folder, "shared")
            if len(taken) == count:
                _held.extend(taken.values())
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in taken)
                return True
            for lock in taken.values():
                lock.release()
        time.sleep(1)
    return False


def _lock(gpus: list[LocalGpu], count: int, folder: Path, purpose: str) -> dict[LocalGpu, FileLock]:
    locks: dict[LocalGpu, FileLock] = {}
    for gpu in gpus:
        if len(locks) == count:
            break
        lock = FileLock(folder / f"{gpu.uuid}.{purpose}", blocking=False, thread_local=False)
        with suppress(Timeout):
            lock.acquire()
            locks[gpu] = lock
    return locks


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) << 20 if mebibytes.isdigit() else 0


def node_name() -> str:
    """As the scheduler knows this machine, which need not be by its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
