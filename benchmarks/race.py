"""Times contenders side by side, and prints each beside the best of those that it is to be compared with.

On a CPU they take turns step by step, so that a change in the machine's speed hits all alike. On a GPU, whose memory
they cannot share, they run one after the other, and each result is printed at once.
"""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

import torch

from benchmarks.own_engine import spec_of
from benchmarks.shapes import DEVICE, ON_GPU
from benchmarks.turns import Contender, Seat, now
from training.model.build import build_skeleton
from training.trainer.flops import flops_per_token, listed_peak_flops

WARM_UP_STEPS = 2
PRODUCT_SIZE = 8192 if ON_GPU else 1024
PRODUCT_SECONDS = 0.3


@dataclass(frozen=True)
class Lap:
    tokens_per_second: float
    product_rate: float
    """FLOP/s of matrix products on the contender's cores, just after the step."""
    peak_bytes: int


def race(title: str, contenders: dict[str, Contender], rivals: Collection[str], rounds: int) -> dict[str, list[Lap]]:
    seat = next(iter(contenders.values())).seats[0]
    flops = flops_per_token(build_skeleton(spec_of(Seat(seat.shape, seat.folder, 1)), "fp32"), seat.shape.length)
    print(f"\n{title}: {flops / 1e6:,.0f} MFLOP per token")
    print(
        f"{'':<24}{'tokens/s':>10}{'range':>18}{'peak MiB':>10}{'GFLOP/s of products':>21}{'of those':>10}", flush=True
    )
    laps: dict[str, list[Lap]] = {}
    for heat in [[name] for name in contenders] if ON_GPU else [list(contenders)]:
        for name, own in _run_heat({name: contenders[name] for name in heat}, rounds).items():
            laps[name] = own
            print(_line(name, own, flops), flush=True)
    if finished := [name for name in rivals if name in laps]:
        best = max(finished, key=lambda name: median(lap.tokens_per_second for lap in laps[name]))
        for name in (name for name in laps if name != best):
            pairs = zip(laps[name], laps[best], strict=True)
            speed = median(own.tokens_per_second / theirs.tokens_per_second for own, theirs in pairs)
            memory = laps[name][-1].peak_bytes / laps[best][-1].peak_bytes
            print(f"{name} / {best}: {speed:.2f} times as fast, in {memory:.2f} times the memory", flush=True)
    return laps


def _run_heat(contenders: dict[str, Contender], rounds: int) -> dict[str, list[Lap]]:
    laps: dict[str, list[Lap]] = {name: [] for name in contenders}
    with ExitStack() as running:
        for contender in contenders.values():
            running.callback(contender.stop)
        for turn in range(WARM_UP_STEPS + rounds):
            for name in list(laps):
                seat = contenders[name].seats[0]
                try:
                    step = contenders[name].step()
                except (EOFError, OSError):
                    print(f"{name:<24}failed, as its own output says above", flush=True)
                    del laps[name]
                    continue
                if turn >= WARM_UP_STEPS:
                    laps[name].append(Lap(seat.shape.tokens / step.seconds, _product_rate(seat), step.peak_bytes))
    return laps


def _product_rate(seat: Seat) -> float:
    """Sustained FLOP/s. A step cannot leave out its slow moments, so neither does this."""
    torch.set_num_threads(seat.cores)
    left, right, out = torch.randn(
        3, PRODUCT_SIZE, PRODUCT_SIZE, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else None
    )
    torch.mm(left, right, out=out)
    start, products = now(), 0
    while (seconds := now() - start) < PRODUCT_SECONDS:
        torch.mm(left, right, out=out)
        products += 1
    return products * 2 * PRODUCT_SIZE**3 / seconds


def _line(name: str, laps: list[Lap], flops: int) -> str:
    speeds, rate = [lap.tokens_per_second for lap in laps], median(lap.product_rate for lap in laps)
    spread = f"{min(speeds):,.0f} - {max(speeds):,.0f}"
    line = f"{name:<24}{median(speeds):>10,.0f}{spread:>18}{laps[-1].peak_bytes / 2**20:>10,.0f}{rate / 1e9:>21,.0f}"
    line += f"{median(speeds) * flops / rate:>10.0%}"
    return line + (f"   MFU {median(speeds) * flops / peak:.0%}" if (peak := listed_peak_flops(DEVICE)) else "")
