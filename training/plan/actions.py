"""The stages, each with a rule of its name in workflow/rules, and an action: one call of a stage's function."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from training.launch.side_jobs import Needs, data_needs, evaluation_needs, export_needs
from training.launch.slurm import side_job
from training.launch.slurm.sbatch import Request
from training.settings.resources import Resources
from training.store.run.spec import RunSpec

ALL = "all"  # the key of the one action that is about all runs


class Stage(NamedTuple):
    function: str
    """Within the package `training`."""
    queued: bool = False
    """Whether it is a job under Slurm. The others copy, draw or need the network, and stay on the submitting host."""


# In the order of the pipeline.
STAGES = {
    "fetch": Stage("launch.stages.fetch:run"),
    "hash": Stage("launch.stages.tokenize:hash_files", queued=True),
    "restore": Stage("results.restore:restore"),
    "train_tokenizer": Stage("data.tokenizing.train:train_tokenizer", queued=True),
    "load_tokenizer": Stage("launch.stages.tokenize:load_tokenizer"),
    "index_evaluated": Stage("launch.stages.curate:index_evaluated", queued=True),
    "survey": Stage("launch.stages.curate:survey", queued=True),
    "deduplicate": Stage("data.curation.duplicates:find_duplicates", queued=True),
    "tokenize": Stage("launch.stages.tokenize:run", queued=True),
    "check_length": Stage("launch.stages.check:run", queued=True),
    "check": Stage("launch.stages.check:run", queued=True),
    "rehearse": Stage("launch.stages.check:rehearse"),
    "train": Stage("launch.waiting:wait_for_step"),
    "evaluate": Stage("launch.stages.evaluate:run", queued=True),
    "halve": Stage("plan.halving.comparisons:announce"),
    "export": Stage("launch.stages.export:run", queued=True),
    "fit_mixture": Stage("plan.mixture_search:store_proposal"),
    "track": Stage("results.services.track:run"),
    "upload": Stage("results.services.upload:run"),
    "publish": Stage("results.files:publish_planned"),
    "publish_run": Stage("results.files:publish_alone"),
    "publish_table": Stage("results.files:publish_alone"),
    "publish_model": Stage("results.files:publish_alone"),
    "plots": Stage("results.figures:draw_plots"),
    "report": Stage("results.figures:write_page"),
}
PREPARATION = tuple(list(STAGES)[: list(STAGES).index("train")])


@dataclass(eq=False)
class Action:
    stage: str
    key: str
    label: str
    arguments: dict[str, Any]
    needs: list["Action"] = field(default_factory=list)
    resources: Resources | None = None
    """For an action that goes to the cluster: the settings of the run that it serves."""
    spec: RunSpec | None = None
    """The run that it serves, where it is planned that far."""
    input_bytes: int = 0
    """How much text it reads."""
    wants_cores: bool = False
    entries: list[Path] = field(default_factory=list)
    """Where in the store its result is going to be. Its receipt names them."""
    contents: str | None = None
    """For files with fixed names: a fingerprint of what they are to show. Its receipt has that too."""

    @property
    def id(self) -> str:
        return f"{self.stage}/{self.key}"

    def slurm_request(self) -> Request:
        assert self.resources
        needs = self._side_job_needs()
        return side_job.request(self.resources, getattr(self.resources.jobs, needs.kind), needs)

    def estimated_limits(self) -> list[str]:
        """Those of its Slurm job's limits that the settings leave to samerun."""
        if self.resources is None:
            return []
        jobs = self.resources.jobs
        given = jobs.evaluate if self.stage == "evaluate" else jobs.export if self.spec else jobs.tokenize
        limits = {"time": given.time, "mem": given.memory}
        return [key for key, value in limits.items() if not (value or key in given.sbatch)]

    def _side_job_needs(self) -> Needs:
        if self.spec is None or not self.arguments:
            return data_needs(self.stage, self.input_bytes, wants_cores=self.wants_cores)
        if self.stage == "evaluate":
            return evaluation_needs(self.spec, len(self.arguments["steps"]))
        return export_needs(self.spec)


class Undecided(Exception):
    """The rest of the plan depends on the results of these actions."""

    def __init__(self, actions: list[Action]) -> None:
        self.actions = actions


def with_needs(goals: list[Action]) -> list[Action]:
    """The goals and all that they need, each action after those that it needs."""
    ordered: dict[Action, None] = {}
    stack = list(reversed(goals))
    while stack:
        missing = [need for need in stack[-1].needs if need not in ordered]
        if missing:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
