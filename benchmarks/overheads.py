"""What samerun costs beside the steps, each as a ratio to something measured in the same run.

python -m benchmarks.overheads [planning] [start] [saving] [checking] [memory]
"""

import contextlib
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.variations import planner_for
from training import cli
from training.launch import jobs
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake
from training.store.checkpoints import METRICS
from training.store.run.spec import RunSpec

ROUNDS = 3
QUIET = {"evaluation": {"every_steps": None, "at_start": False}, "schedule": {"name": "constant"}}
ONE_RANK = {"resources.devices_per_node": 1}
IMPORTS = "import os, torch; from transformers import LlamaForCausalLM; os._exit(0)"


def timed(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def prepared(overrides: dict[str, Any]) -> tuple[RunSpec, Path]:
    planner = planner_for(QUIET | overrides)
    return run_without_snakemake(planner, PREPARATION).specs[0], planner.folder / "runs" / "main.json"


def train(spec: RunSpec, run_file: Path) -> Iterator[int]:
    """Trains as the local profile does, and yields rank 0's process id every now and then while it lives."""
    jobs.submit(spec, run_file, "local", again=False)
    while jobs.is_alive(spec.job):
        for attempt in spec.job.attempts()[-1:]:
            yield from attempt.note("processes").get("pids", [])[:1]
        time.sleep(0.2)


def alone(spec: RunSpec) -> Any:
    """Makes this process the only rank, and returns its device."""
    import torch

    from training.trainer.start import join_ranks

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
    return join_ranks(spec, f"file://{spec.job.folder / 'rendezvous'}")


def planning() -> None:
    cli.main(["init", "."])

    def dry_run(*words: str) -> float:
        command = ["snakemake", "--profile", "local", "all", "-n", *words]
        return statistics.median(
            timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(ROUNDS)
        )

    run_without_snakemake(planner_for({"train.steps": 2}))
    Path("Empty").write_text("rule all:\n    input: []\n")
    bare = dry_run("--snakefile", "Empty")
    idle = dry_run("--config", "train={steps: 2}")
    Path("corpus").mkdir()
    for number in range(10_000):
        Path("corpus", f"{number}.txt").write_text(f"Document {number}.")
    run_without_snakemake(planner_for({"data.sources.docs": {"path": "corpus"}}), ())
    many = dry_run("--config", "data={sources: {docs: {format: auto, path: corpus}}}")
    print(f"snakemake -n: an empty Snakefile {bare:.1f} s; nothing to do {idle:.1f} s ({idle / bare:.2f}x)")
    print(f"              10,000 input files {many:.1f} s ({many / bare:.2f}x)")


def start() -> None:
    """The default experiment's two ranks, against one process that only imports."""
    resumed, imported = [], []
    for steps in range(1, ROUNDS + 2):
        spec, run_file = prepared({"train.steps": steps})
        started = time.time()
        list(train(spec, run_file))
        chain = spec.trajectory.chain()
        [row], record = chain.rows(METRICS, after=steps - 1), chain.own[steps].record
        assert record
        resumed.append(record.committed - float(row["step_seconds"]) - started)
        imported.append(timed(lambda: subprocess.run([sys.executable, "-c", IMPORTS], check=True)))
    ours, floor = statistics.median(resumed[1:]), statistics.median(imported)
    print(f"until the first resumed step begins: {ours:.1f} s; imports alone {floor:.1f} s ({ours / floor:.2f}x)")


def saving() -> None:
    """On the speed benchmark's second shape for the save, and on the default experiment's short steps for logging."""
    from training.trainer.start import start_trainer
    from training.trainer.watch import Flag, Watch

    wide = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 12}
    small, _ = prepared(ONE_RANK | {"seed": 2})
    large, _ = prepared(ONE_RANK | {"model.settings": wide, "train.global_batch_size": 4})
    for spec, steps in ((small, 40), (large, 6)):
        trainer = start_trainer(spec, spec.job.begin_attempt("benchmark", 1, 0), alone(spec), Watch())
        stepping, around, held, whole = 0.0, 0.0, [], []
        for step in range(1, steps + 1):
            began = time.perf_counter()
            batch, flag = trainer.feed.take(step), trainer.flag()
            assert batch
            entered = time.perf_counter()
            result = trainer.engine.step(step, batch.micro_batches, batch.terms, 1e-3, flag.__int__)
            left = time.perf_counter()
            asked = dataclasses.replace(result, flag=Flag.SAVE if spec is large else Flag.NONE)
            trainer.after_step(step, 1e-3, batch, asked)
            stepping += left - entered
            around += time.perf_counter() - left + entered - began
            if spec is large:
                held.append(time.perf_counter() - left)
                whole.append(held[-1] + timed(trainer.saver.wait))
        if spec is small:
            print(f"batches, logging and the stop flag: {around / stepping:.2%} of a step")
    pause, total = statistics.median(held), statistics.median(whole)
    print(f"a save holds training up for {pause:.2f} s of the {total:.2f} s that it takes ({pause / total:.2f}x)")


def checking() -> None:
    """On both shapes of the speed benchmark. Every other step is audited, and so the two kinds take turns."""
    from benchmarks.shapes import CPU_SHAPES
    from training.settings.audit import USUAL_STEPS
    from training.trainer.digest import WeightsDigest
    from training.trainer.start import start_trainer
    from training.trainer.watch import Watch

    for name, shape in CPU_SHAPES.items():
        sizes = {"model.settings": shape.settings, "data.sequence_length": shape.length}
        spec, _ = prepared(ONE_RANK | sizes | {"train.global_batch_size": shape.rows, "audit.every_steps": 2})
        trainer = start_trainer(spec, spec.job.begin_attempt("benchmark", 1, 0), alone(spec), Watch())
        engine, steps, digests = trainer.engine, [], []
        digest = WeightsDigest(engine.module, engine.device)
        for step in range(1, 2 * ROUNDS + 2):
            batch, began = trainer.feed.read(step), time.perf_counter()
            with trainer.watching(step, batch) as before_update:
                engine.step(step, batch.micro_batches, batch.terms, 1e-3, before_update=before_update)
            steps.append(time.perf_counter() - began)
            digests.append(timed(digest.take))
        audited, plain = statistics.median(steps[1::2]), statistics.median(steps[2::2])
        print(f"{name}: the digest takes {statistics.median(digests) / plain:.2%} of a step, and an audit", end=" ")
        print(f"{audited / plain - 1:.2f} steps: {(audited / plain - 1) / USUAL_STEPS:.2%} at the default interval")


def memory() -> None:
    peaks = []
    for seed, steps in enumerate((20, 200)):
        peak = 0
        for rank in train(*prepared({"train.steps": steps, "seed": seed, "checkpoint.every_steps": 5})):
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{rank}/status").read_text().splitlines()
                peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
        peaks.append(peak / 1024)
    print(f"peak memory: {peaks[0]:.0f} MB over 20 steps, {peaks[1]:.0f} MB over 200 ({peaks[1] / peaks[0]:.2f}x)")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (planning, start, saving, checking, memory)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            parts[name]()
