"""A process that has done the slow imports once, and forks for each job that would otherwise repeat them.

Importing torch and transformers takes several seconds, which is more than most jobs of a small experiment need.
The warm process only imports and forks, so every job still begins as a process in which nothing has been computed.
It runs this file by its path, and so this file imports nothing of samerun.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

ONE_THREAD = {
    f"{library}_THREADS": "1"
    for library in ("OMP_NUM", "GOTO_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM", "NUMEXPR_NUM")
}


class Forked:
    """A job that the warm process has started. It is waited for like a `subprocess.Popen`."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.pid: int = channel.recv()

    def wait(self, timeout: float) -> int:
        if not self._channel.poll(timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        with self._channel, contextlib.suppress(EOFError):
            return self._channel.recv()
        return -signal.SIGKILL

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


class WarmProcess:
    """It ends with the process that made it. Its jobs see no GPU, since CUDA does not survive a fork."""

    def __init__(self, modules: Sequence[str], environment: dict[str, str]) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, *modules],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment | ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""},
            )

    def start(self, words: list[str], environment: dict[str, str], log: IO, *, lock: IO | None = None) -> Forked | None:
        """Like `python -m WORDS`. With a `lock`, the job holds it, and is detached from the terminal.

        Returns None if the warm process is gone, for instance because memory ran out.
        """
        ours, theirs = multiprocessing.Pipe()
        try:
            with theirs:
                socket.send_fds(self._requests, [b"+"], [file.fileno() for file in (theirs, log, lock) if file])
            ours.send((words, environment | {"CUDA_VISIBLE_DEVICES": ""}, os.getcwd()))  # noqa: PTH109
            return Forked(ours)
        except (OSError, EOFError):
            return None

    def close(self) -> None:
        """Jobs that have started go on."""
        self._process.kill()
        self._process.wait()
        self._requests.close()


def _import_once(modules: list[str]) -> None:
    gc.disable()  # imports make objects that live for good, so looking for garbage among them only costs time
    for module in modules:
        with contextlib.suppress(Exception):  # the job that needs it meets the same error, and has a log for it
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _fork_on_request() -> list[int]:
    """Returns in each new process, with the files that came with its request."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, _reap)
    while files := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return files
        for file in files:
            os.close(file)
    os._exit(0)


def _reap(*_: object) -> None:
    """Ignoring the signal would do as well, but then `time` would not count what the jobs have used."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run_job(channel_file: int, log: int, lock: int | None = None) -> None:
    channel = Connection(channel_file)
    words, environment, folder = channel.recv()
    if job := os.fork():  # this process stays behind to tell how the job has ended
        if lock is not None:
            os.close(lock)
        status = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
        with contextlib.suppress(OSError):
            channel.send(status)
        os._exit(0)
    if lock is not None:
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with channel, contextlib.suppress(OSError):
        channel.send(os.getpid())
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
    os.chdir(folder)
    _enter(environment)
    sys.argv = words
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def _enter(environment: dict[str, str]) -> None:
    """Python and some libraries read their variables only at the start, and have to be told."""
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    imported: dict[str, Any] = sys.modules
    if hub := imported.get("huggingface_hub.constants"):
        offline = environment.get("HF_HUB_OFFLINE") or environment.get("TRANSFORMERS_OFFLINE", "")
        hub.HF_HUB_OFFLINE = offline.upper() in hub.ENV_VARS_TRUE_VALUES
    if logging := imported.get("transformers.utils.logging"):
        logging.set_verbosity(logging.log_levels.get(environment.get("TRANSFORMERS_VERBOSITY"), logging.WARNING))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the jobs
    _import_once(sys.argv[1:])
    _run_job(*_fork_on_request())
