"""The functions that the rules call, as `plan`."""

import inspect
import shlex
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from call import Call, plain_exit
from targets import RunTarget, run_targets

from training.launch.side_jobs import IDLE_BYTES
from training.launch.slurm.sbatch import RESOURCE_NAMES, flags
from training.plan.actions import ALL

# As an input, it makes Snakemake take the output for a plain file, which not even --forceall deletes.
NO_SUCH_FILE = "results/(not made by this experiment)"
FIGURES = {"plots": "summary.csv", "report": "report.html"}


def _input_function(method: Callable[..., list[str]]) -> Callable[..., Any]:
    """A rule gives the method's other arguments, and Snakemake later gives the wildcards."""
    return lambda self, *given, **named: _for_snakemake(lambda wildcards: method(self, wildcards, *given, **named))


class RuleFunctions:
    def __init__(self, call: Call) -> None:
        self._call = call
        # Rules are made before Snakemake says what its targets are.
        self.typed_run_folders = [word for word, target in run_targets(sys.argv[1:]).items() if not target.file]

    @_input_function
    def goals(self, wildcards: Any) -> list[str]:
        graph, results = self._call.graph, self._call.planner.experiment.results
        others = [action for action in graph.plan.goals if action.stage not in FIGURES]
        return [*(str(results / file) for file in FIGURES.values()), *graph.receipts(others)]

    @_input_function
    def inputs(self, wildcards: Any, stage: str, after: Collection[str] = ()) -> list[str]:
        """The receipts of the jobs that a job waits for. `after` names their stages."""
        action = self._call.action(stage, wildcards.job)
        return self._call.graph.inputs(action, after) if action else [NO_SUCH_FILE]

    @_input_function
    def figure_inputs(self, wildcards: Any, stage: str) -> list[str]:
        graph, experiment = self._call.graph, self._call.planner.experiment
        if wildcards.experiment != experiment.name:
            return [NO_SUCH_FILE]
        self._call.wants_report = True
        return graph.inputs(graph.actions[f"{stage}/{ALL}"], ["publish"], [experiment.results / FIGURES[stage]])

    @_input_function
    def run_inputs(self, wildcards: Any, stage: str) -> list[str]:
        target, experiment = RunTarget(wildcards.experiment, wildcards.run), self._call.planner.experiment
        output = Path(target.folder, wildcards.get("table", "model"))
        if target.experiment != experiment.name and (output.exists() or "/" in target.experiment):
            return [NO_SUCH_FILE]
        target.require_in(experiment)
        graph = self._call.graph
        if not (publication := graph.plan.publication):
            return graph.inputs(graph.add_unknown(stage, target.run), ["evaluate", "export"], [output])
        has_run = publication.has_run(target.run)
        is_stale = not (publication.has_model(target.run) if stage == "publish_model" else has_run)
        action = graph.add(publication.of_run(target.run, stage), is_stale=is_stale)
        action.needs = [] if has_run else [graph.add(publication.of_run(target.run, "publish_run"), is_stale=True)]
        return graph.inputs(action, ["evaluate", "export", "publish_run"], [output])

    @_input_function
    def run_folder(self, wildcards: Any, word: str) -> list[str]:
        [target], graph = run_targets([word]).values(), self._call.graph
        due = graph.plan.goals if self._call.only or not graph.plan.is_final else []
        return [f"{target.folder}/manifest.json", *graph.receipts(due)]

    @property
    def environment(self) -> Callable[[Any], str] | None:
        if self._call.is_dry and not self._call.uses_conda:  # Snakemake would ask for it once for each job
            return None
        return _for_snakemake(lambda wildcards: self._call.environment)

    def cores(self, stage: str) -> Callable[[Any], int] | int:
        if self._call.is_dry:
            return 1
        return _for_snakemake(
            lambda wildcards: self._call.slurm_request(stage, wildcards.job).get("cpus-per-task") or 1
        )

    def slurm_resources(self, stage: str) -> dict[str, Any]:
        """From `resources.jobs` in the settings, or else estimated from the work. `--set-resources` wins."""
        if self._call.is_dry:  # it is on no cluster, and a large sweep would take half as long again
            return {"mem_mb": IDLE_BYTES >> 20}

        def resource(option: str) -> Callable[[Any], Any]:
            def value(wildcards: Any) -> Any:
                asked = self._call.slurm_request(stage, wildcards.job).get(option)
                return self._call.default_resource(RESOURCE_NAMES[option]) if asked is None else asked

            return _for_snakemake(value)

        def others(wildcards: Any) -> str | None:
            request = self._call.slurm_request(stage, wildcards.job)
            words = flags(
                {key: value for key, value in request.items() if key not in (*RESOURCE_NAMES, "nodes", "cpus-per-task")}
            )
            return shlex.join(words) or self._call.default_resource("slurm_extra")

        return {name: resource(option) for option, name in RESOURCE_NAMES.items()} | {"slurm_extra": others}


def _for_snakemake(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    wrapped: Any = plain_exit()(function)
    # Snakemake works it out anew for each job otherwise, which is a sixth of the time that a large sweep takes.
    wrapped.__signature__ = inspect.signature(function)
    return wrapped
