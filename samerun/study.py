"""An experiment as the store holds it now: its tables, and its models and batches by step."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samerun.results import Results
from training.errors import UserError
from training.launch.devices import settle_devices
from training.plan.any_step import checkpoint_at
from training.plan.plan import Planner
from training.results.files import result_tables
from training.results.manifest import FORMAT, build_manifest
from training.settings.experiment import load_experiment, site_defaults
from training.store.files import write_json, write_text
from training.store.run.inventory import Inventory, kept_steps

if TYPE_CHECKING:
    from torch import nn

    from training.data.batches.samples import MicroBatch


def load(
    file: str | os.PathLike[str] = "config.yaml",
    config: Mapping[str, Any] | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    profile: str = "local",
) -> "Study":
    """The experiment that a settings file describes. `config` holds the overrides that Snakemake got by `--config`.

    `folder` is where Snakemake was run. By default it is the nearest one around the file that has a workflow.
    With `profile="slurm"`, a step that is not kept is replayed as a Slurm job.
    """
    path = Path(file).expanduser().absolute()
    if path.is_dir():
        raise UserError(f"{file} is a folder. Name a settings file, or read a results folder with samerun.Results")
    workflows = (parent for parent in path.parents if (parent / "workflow" / "Snakefile").exists())
    home = Path(folder or next(workflows, ".")).expanduser().resolve()
    if not home.is_dir():
        raise UserError(f"there is no folder {folder}")
    if profile not in ("local", "slurm"):
        raise UserError(f"there is no profile {profile}; there are local and slurm")
    with chdir(home):
        experiment = load_experiment([path], config, site_defaults(profile))
        planner = Planner(settle_devices(experiment, profile, strict=False), profile)
        if not (runs := planner.current_runs()):
            raise UserError(f"nothing has run with the settings of {file} yet; start with snakemake")
        return Study(runs, planner, home)


class Study(Results):
    """The tables hold what there was when `load` was called. `run` may be left out where there is only one."""

    def __init__(self, runs: list[Inventory], planner: Planner, home: Path) -> None:
        self._specs, self._planner, self._home = {run.spec.name: run.spec for run in runs}, planner, home
        # Not results/NAME itself, which may be older than the store, or of other settings.
        self._scratch = tempfile.TemporaryDirectory(prefix="samerun-")
        _write_tables(runs, planner.experiment.swept, Path(self._scratch.name))
        super().__init__(self._scratch.name)

    def __repr__(self) -> str:
        return f"<samerun.Study with the runs {', '.join(self._specs)}>"

    def kept_steps(self, run: str | None = None) -> list[int]:
        """The steps that `model` loads without a replay."""
        return kept_steps(self._stored(run))

    def model(
        self,
        run: str | None = None,
        step: int | None = None,
        *,
        ema: bool = False,
        device: str = "cpu",
        precision: str = "fp32",
    ) -> "nn.Module":
        """The model after a step, by default the newest kept, in eval mode. With `ema`, its averaged weights."""
        stored = self._stored(run)
        spec = stored.spec
        if ema and not spec.settings.train.ema:
            raise UserError(f"run {spec.name} has no averaged weights, because train.ema is not set")

        import torch

        from training.evaluation.unsharded.model import load_model
        from training.evaluation.unsharded.weights import StoredWeights
        from training.model.precision import COMPUTE_DTYPE

        if precision not in COMPUTE_DTYPE:
            raise UserError(f"there is no precision {precision}; there are {', '.join(COMPUTE_DTYPE)}")
        with chdir(self._home):
            checkpoint = checkpoint_at(self._planner, stored, step if step is None else int(step), lambda _: False)
            weights = StoredWeights(checkpoint, averaged=ema)
            return load_model(spec.engine, weights, [torch.device(device)], precision)

    def tokenizer(self, run: str | None = None) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._stored(run).spec.engine.tokenizer, local_files_only=True)

    def batch(self, run: str | None = None, step: int | None = None) -> "MicroBatch":
        """The whole batch of a step, by default the first, whether the step has been trained yet or not."""
        from training.engine.loop.feed import Feed

        spec = self._stored(run).spec
        spec.require_tokens()
        with chdir(self._home):
            return Feed(spec).read(spec.step_or_first(step)).micro_batches[0]

    def _stored(self, run: str | None) -> Inventory:
        if run is None and len(self._specs) == 1:
            [run] = self._specs
        if run not in self._specs:
            problem = "name a run" if run is None else f"there is no run {run}"
            raise UserError(f"{problem}; there are {', '.join(self._specs)}")
        return Inventory(self._specs[run])


def _write_tables(runs: list[Inventory], swept: list[str], folder: Path) -> None:
    for run in runs:
        own = folder / "runs" / run.spec.name
        write_json(own / "manifest.json", build_manifest(run))
        for name, text in result_tables(run).items():
            if text:
                write_text(own / name, text)
    index = {"format": FORMAT, "name": runs[0].spec.results.name, "runs": [run.spec.name for run in runs]}
    write_json(folder / "experiment.json", index | {"swept": swept})
