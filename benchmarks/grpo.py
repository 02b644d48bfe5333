"""A GRPO step against TRL's `GRPOTrainer` without vLLM: the same model, prompts and lengths, taking turns.

python -m benchmarks.grpo

It downloads SmolLM2-135M-Instruct. The reward differs within every group, so samerun has no answer to leave out.
"""

import contextlib
import json
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from benchmarks.shapes import CPU_SHAPES
from benchmarks.turns import Contender, Seat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS, GROUP, NEW_TOKENS, ROUNDS = 32, 8, 48, 3
PROBLEM = (
    "A bakery makes {} loaves on weekdays and {} on each day of the weekend. It sells a loaf for {} dollars, and gives "
    "{} away every day. How much does it earn in a week? Explain each step of your reasoning in detail."
)
REWARD = "def spread(completions, **_):\n    return [float(number % 3) for number in range(len(completions))]\n"
# Its fastest on a CPU. By default it recomputes activations, and takes bf16, which many processors only emulate.
TRL_OPTIONS = {"bf16": False, "gradient_checkpointing": False}


def records() -> list[dict[str, Any]]:
    numbers = random.Random(0)
    problems = (PROBLEM.format(*numbers.sample(range(10, 100), 4)) for _ in range(64))
    return [{"prompt": [{"role": "user", "content": problem}]} for problem in problems]


def ours(seat: Seat, next_turn: Callable[[], None]) -> None:
    from training.engine.between_ranks import from_all_ranks
    from training.engine.hardware import common_hardware
    from training.engine.loop.tensors import build_engine
    from training.store.run.spec import RunSpec
    from training.trainer.start import join_ranks
    from training.trainer.trainer import open_feed

    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.ranks), LOCAL_RANK=str(seat.rank))
    spec = RunSpec.read(seat.settings["run"])
    device = join_ranks(spec, f"file://{seat.folder}/rendezvous")
    engine = build_engine(spec, device, common_hardware(device, seat.ranks), None, seat.folder)
    feed = open_feed(spec, engine, from_all_ranks)
    for step in range(1, spec.trajectory.steps):
        batch = feed.take(step)
        assert batch
        engine.step(step, batch.micro_batches, batch.terms, 1e-6)
        if seat.rank == 0:
            print(f"  samerun: answers of {batch.metrics['answer_tokens']:.1f} tokens", flush=True)
        next_turn()


def trl(seat: Seat, next_turn: Callable[[], None]) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    def spread(completion_ids: list[list[int]], **_: Any) -> list[float]:
        print(f"  TRL: answers of {statistics.fmean(map(len, completion_ids)):.1f} tokens", flush=True)
        return [float(number % 3) for number in range(len(completion_ids))]

    class TakingTurns(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            next_turn()

    sizes: dict[str, Any] = {"per_device_train_batch_size": GROUP, "gradient_accumulation_steps": ANSWERS // GROUP}
    sizes |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS}
    quiet: dict[str, Any] = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    config = GRPOConfig(str(seat.folder), use_cpu=True, **sizes, **quiet, **seat.settings)
    GRPOTrainer(MODEL, spread, config, Dataset.from_list(records()), callbacks=[TakingTurns()]).train()


def prepare(ranks: int) -> Path:
    from training.launch.devices import settle_devices
    from training.plan.actions import PREPARATION
    from training.plan.plan import Planner
    from training.plan.without_snakemake import run_without_snakemake
    from training.settings.experiment import load_experiment

    Path("prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records()))
    Path("rewards.py").write_text(REWARD)
    settings = {
        "model": {"pretrained": MODEL},
        "data": {"sources": {"problems": {"path": "prompts.jsonl", "messages": "prompt"}}},
        "objective": {"name": "grpo", "rewards": [{"function": "rewards.py:spread"}], "max_new_tokens": NEW_TOKENS},
        "train": {"steps": 16, "global_batch_size": ANSWERS},
        "resources": {"device": "cpu", "devices_per_node": ranks},
    }
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    run_without_snakemake(planner := Planner(settle_devices(load_experiment(), "local")), PREPARATION)
    return (planner.folder / "runs" / "main.json").absolute()


def main() -> None:
    cores, shape = len(os.sched_getaffinity(0)), next(iter(CPU_SHAPES.values()))  # the workers here ignore the shape
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(folder := Path(name)):
        ranks = min(cores, 2)
        run = {"run": prepare(ranks)}
        seats = [Seat(shape, folder / "ours", ranks, run, rank, ranks) for rank in range(ranks)]
        contenders = {"samerun": Contender("benchmarks.grpo:ours", *seats)}
        contenders["TRL"] = Contender("benchmarks.grpo:trl", Seat(shape, folder / "trl", ranks, TRL_OPTIONS))
        try:
            rounds = [{label: each.step().seconds for label, each in contenders.items()} for _ in range(1 + ROUNDS)]
        finally:
            for each in contenders.values():
                each.stop()
    for label in contenders:
        seconds = statistics.median(each[label] for each in rounds[1:])
        ratio = statistics.median(each[label] / each["samerun"] for each in rounds[1:])
        print(f"{label}: {seconds:.1f} s a step, {ratio:.2f} times samerun's")


if __name__ == "__main__":
    main()
