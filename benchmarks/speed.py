"""samerun's engine against transformers' Trainer: the same model, batch, precision and cores.

    python -m benchmarks.speed [--rounds N] [--only NAME ...]

Each contender lives in processes of its own. On a CPU they take turns, step by step, so that a change in the machine's
load hits all alike. On a GPU, whose memory they cannot share, they run one after the other. Figures are medians.
"""

import argparse
import importlib.util
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
WARM_UP_STEPS = 2 if ON_GPU else 1


@dataclass(frozen=True)
class Shape:
    architecture: str
    settings: dict[str, Any]
    length: int
    micro_batch: int
    accumulation: int = 1

    @property
    def tokens(self) -> int:
        """Per step and rank."""
        return self.length * self.micro_batch * self.accumulation


def llama(width: int, inner: int, layers: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": width // 64} | more


GPT3 = {"vocab_size": 50304, "n_positions": 2048, "activation_function": "gelu_pytorch_tanh"}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LLAMA_1B = llama(2048, 8192, 16, 128256, num_key_value_heads=8, tie_word_embeddings=True)
CPU_SHAPES = {
    "width-256": Shape("llama", llama(256, 688, 4, 50304), 512, 8),
    "width-768": Shape("llama", llama(768, 2048, 4, 8192), 512, 4),
}
GPU_SHAPES = {
    "gpt3-125m": Shape("gpt2", GPT3 | NO_DROPOUT, 2048, 16, 4),
    "llama-1b": Shape("llama", LLAMA_1B, 4096, 2, 8),
}


@dataclass(frozen=True)
class Seat:
    """One process of a contender."""

    shape: Shape
    mode: str
    folder: Path
    threads: int
    rank: int = 0
    ranks: int = 1


class Turns:
    """A worker's side of the pipe: it times one step whenever the parent asks."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.start = pipe, 0.0

    def wait(self) -> None:
        try:
            self.pipe.recv()
        except EOFError:  # the race is over
            sys.exit()
        self.start = now()

    def report(self, flops_per_token: int = 0) -> None:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.pipe.send((now() - self.start, torch.cuda.max_memory_allocated() if ON_GPU else resident, flops_per_token))


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def run_engine(seat: Seat, pipe: Connection) -> None:
    from training.data.loading.samples import MicroBatch
    from training.engine.backends import resolve_backends
    from training.engine.engine import Engine
    from training.engine.spec import EngineSpec
    from training.store.files import write_json

    shape, turns, tokenizer = seat.shape, Turns(pipe), seat.folder / f"tokenizer-{seat.rank}"
    write_json(tokenizer / "tokenizer.json", {"model": {"vocab": {"</s>": 0}}, "added_tokens": []})
    write_json(tokenizer / "tokenizer_config.json", {"eos_token": "</s>"})
    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, f"file://{seat.folder}/group", rank=seat.rank, world_size=seat.ranks)
    train = {"steps": 1, "determinism": seat.mode, "cpu_threads": seat.threads, "micro_batch_size": shape.micro_batch}
    spec = EngineSpec.model_validate(
        {
            "model": {"architecture": shape.architecture, "settings": shape.settings},
            "train": train | {"global_batch_size": shape.micro_batch * shape.accumulation * seat.ranks},
            "optimizer": {},
            "seed": 0,
            "sequence_length": shape.length,
            "tokenizer": str(tokenizer),
        }
    )
    engine = Engine(spec, resolve_backends(spec, DEVICE, None), DEVICE, resuming=False)
    random = np.random.default_rng(seat.rank)
    for step in range(sys.maxsize):
        turns.wait()
        tokens = random.integers(
            shape.settings["vocab_size"], size=(shape.accumulation, shape.micro_batch, shape.length + 1)
        )
        batches = [MicroBatch(rows[:, :-1], rows[:, 1:], None) for rows in tokens]
        assert engine.step(step, batches, shape.tokens * seat.ranks, 6e-4).finite
        turns.report(engine.flops_per_token)


def run_trainer(seat: Seat, pipe: Connection) -> None:
    import transformers

    shape, turns = seat.shape, Turns(pipe)

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
            turns.wait()

        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            turns.report()

    torch.set_num_threads(seat.threads)
    config = transformers.AutoConfig.for_model(shape.architecture, **shape.settings)
    best = {"torch_compile": True, "optim": "adamw_torch_fused"} if seat.mode == "best" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa" if best else None)
    arguments = transformers.TrainingArguments(
        output_dir=str(seat.folder),
        per_device_train_batch_size=shape.micro_batch,
        gradient_accumulation_steps=shape.accumulation,
        max_steps=1000,
        learning_rate=6e-4,
        weight_decay=0.1,
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **best,
    )
    tokens = torch.randint(config.vocab_size, (64 * shape.micro_batch * shape.accumulation, shape.length))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[TakeTurns()]).train()


class Contender:
    def __init__(self, worker: Callable[[Seat, Connection], None], seats: list[Seat]) -> None:
        self.worker, self.seats = worker, seats
        self.processes: list[Any] = []
        self.pipes: list[Any] = []
        self.rates: list[float] = []
        self.peak_memory = self.flops_per_token = 0

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        for seat in self.seats:
            seat.folder.mkdir(exist_ok=True)
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=self.worker, args=(seat, theirs)))
            self.processes[-1].start()
            theirs.close()

    def step(self) -> float:
        """Tokens per second of all its processes together."""
        for pipe in self.pipes:
            pipe.send(None)
        seconds, memory, flops = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
        self.peak_memory, self.flops_per_token = max(memory), flops[0]
        return sum(seat.shape.tokens / taken for seat, taken in zip(self.seats, seconds, strict=True))

    def stop(self) -> None:
        for pipe in self.pipes:
            pipe.close()
        for process in self.processes:
            process.join(timeout=15)
            process.kill()


def matrix_product_rate() -> float:
    """FLOP/s of large square products: the median of several."""
    size = 8192 if ON_GPU else 2048
    left, right, out = torch.randn(3, size, size, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    seconds = []
    for _ in range(20 if ON_GPU else 5):
        start = now()
        torch.mm(left, right, out=out)
        seconds.append(now() - start)
    return 2 * size**3 / median(seconds)


def race(contenders: list[Contender], rounds: int) -> float:
    """Fills in the contenders' rates, and returns the matrix-product rate measured between their turns."""
    products = []
    for heat in [[contender] for contender in contenders] if ON_GPU else [contenders]:
        try:
            for contender in heat:
                contender.start()
            for contender in heat * WARM_UP_STEPS:
                contender.step()
            for done in range(rounds):
                print(f"round {done + 1} of {rounds}", end="\r", file=sys.stderr, flush=True)
                for contender in heat:
                    contender.rates.append(contender.step())
                products.append(matrix_product_rate())
        finally:
            for contender in heat:
                contender.stop()
    return median(products)


def print_table(title: str, contenders: dict[str, Contender], product_rate: float) -> None:
    from training.engine.flops import peak_flops

    (first_name, first), peak = next(iter(contenders.items())), peak_flops(DEVICE)
    print(f"\n{title}: {first.flops_per_token / 1e6:.0f} MFLOP per token; products {product_rate / 1e9:,.0f} GFLOP/s")
    print(f"{'':<26}{'tokens/s':>10}{'range':>20}{'peak MiB':>10}{'of products':>13}{'MFU':>6}   {first_name} / this")
    for name, contender in contenders.items():
        rate, spread = median(contender.rates), f"{min(contender.rates):,.0f} - {max(contender.rates):,.0f}"
        flops = rate * first.flops_per_token
        ratio = median(ours / theirs for ours, theirs in zip(first.rates, contender.rates, strict=True))
        print(
            f"{name:<26}{rate:>10,.0f}{spread:>20}{contender.peak_memory / 2**20:>10,.0f}"
            f"{flops / product_rate:>13.0%}{f'{flops / peak:.0%}' if peak else '-':>6}   {ratio:.2f}",
            flush=True,
        )


def against_trainer(shape: Shape, folder: Path) -> dict[str, Contender]:
    entries = {"samerun": (run_engine, "repeatable")}
    if ON_GPU:
        entries |= {"samerun, fast": (run_engine, "fast"), "samerun, exact": (run_engine, "exact")}
    if importlib.util.find_spec("accelerate"):
        entries |= {"Trainer, defaults": (run_trainer, "defaults"), "Trainer, best": (run_trainer, "best")}
    else:
        print("Trainer is left out, because it needs the package accelerate.")
    return {
        name: Contender(worker, [Seat(shape, mode, folder / mode, CORES)]) for name, (worker, mode) in entries.items()
    }


def on_two_ranks(shape: Shape, folder: Path) -> dict[str, Contender]:
    seat = Seat(shape, "fast", folder, max(1, CORES // 2))
    seats = {
        f"2 ranks, {mode}": [replace(seat, mode=mode, folder=folder / mode, rank=rank, ranks=2) for rank in range(2)]
        for mode in ("exact", "fast")
    }
    seats["2 independent runs, exact"] = [replace(seat, mode="exact", folder=folder / name) for name in "ab"]
    return {name: Contender(run_engine, team) for name, team in seats.items()}


def main() -> None:
    races = {name: (against_trainer, shape) for name, shape in (GPU_SHAPES if ON_GPU else CPU_SHAPES).items()}
    if not ON_GPU:
        races["two-ranks"] = (on_two_ranks, CPU_SHAPES["width-256"])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="timed steps per contender")
    parser.add_argument("--only", nargs="+", choices=list(races), default=list(races))
    arguments = parser.parse_args()
    if ON_GPU:  # Trainer would spread over all visible GPUs
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    torch.set_num_threads(CORES)
    hardware = f"{torch.cuda.get_device_name()}, bf16-mixed" if ON_GPU else f"{CORES} CPU cores, fp32"
    print(f"{hardware}, torch {torch.__version__}", flush=True)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            line_up, shape = races[name]
            contenders = line_up(shape, Path(folder))
            print_table(name, contenders, race(list(contenders.values()), arguments.rounds))


if __name__ == "__main__":
    main()
