"""Ranks as processes of this machine."""

import multiprocessing
import os
import signal
import socket
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from training.trainer.rank import RENDEZVOUS_VARIABLE
from training.trainer.watch import NOTICES


def start_ranks(work: Callable[[], None], count: int, folder: Path) -> list[BaseProcess]:
    """The ranks meet through a file in `folder` and talk over loopback, so no port is open to the network."""
    shared = {RENDEZVOUS_VARIABLE: f"file://{folder / 'rendezvous'}", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}

    def be_rank(number: int) -> None:
        os.environ.update(shared, WORLD_SIZE=str(count), RANK=str(number), LOCAL_RANK=str(number))
        work()

    context = multiprocessing.get_context("fork")
    ranks: list[BaseProcess] = [context.Process(target=be_rank, args=(number,)) for number in range(count)]
    # Ranks inherit the mask and lift it when their handlers are in place, so that no early signal is lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    for rank in ranks:
        rank.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return ranks


def wait_for(ranks: list[BaseProcess]) -> list[int | None]:
    """The first rank to fail takes the others with it. Returns the exit codes at that moment."""
    while not any(codes := [rank.exitcode for rank in ranks]) and None in codes:
        wait([rank.sentinel for rank, code in zip(ranks, codes, strict=True) if code is None], timeout=1)
    for rank in ranks:
        rank.kill()
        rank.join()
    return codes
