"""The actions that write the results folder. Its files have fixed names, so receipts say what they are of."""

from functools import cached_property
from pathlib import Path

from training.fingerprint import fingerprint
from training.plan.actions import ALL, Action
from training.plan.code import Snapshot
from training.plan.graph import Graph, publication_key
from training.results.files import RECEIPTS, contents, holds_model, holds_run, published_alone
from training.store.files import read_checked_json


class Publication:
    def __init__(self, graph: Graph, snapshot: Snapshot, results: Path, swept: list[str]) -> None:
        self._graph, self._snapshot, self._results, self._swept = graph, snapshot, results, swept
        self._code = snapshot.digest_of("training/results/", "training/store/run/")
        self._key = fingerprint(publication_key([run.spec for run in graph.runs.values()], swept), self._code)

    def of_all(self) -> tuple[list[Action], list[Action]]:
        """The plots and the report if they are stale, and those of the last three actions that are not."""
        graph, drawn = self._graph, fingerprint(self._key, self._snapshot.digest_of("analysis/"))
        arguments = {"runs": [graph.spec_file(run.spec) for run in graph.runs.values()], "swept": self._swept}
        publish = Action("publish", ALL, "write the result files", arguments, graph.all_results, contents=self._key)
        written_over = any(entry != self._entry_of(name) for name, entry in published_alone(self._results).items())
        is_current = not (publish.needs or written_over) and self._was_published
        needs = [] if is_current and all(holds_run(run.stored) for run in graph.runs.values()) else [publish]
        plots = Action("plots", ALL, "draw the plots", {"results": self._results}, needs, contents=drawn)
        report = Action("report", ALL, "write the report", {"results": self._results}, needs, contents=drawn)
        outputs = {plots: ["summary.csv", "plots"], report: ["report.html"]}
        stale = [action for action, files in outputs.items() if needs or not self._has_written(action, files)]
        return stale, [action for action in (publish, *outputs) if action not in stale + needs]

    def of_run(self, name: str, stage: str) -> Action:
        """Writes one run's folder, and leaves the others and the report as they are."""
        graph, for_model = self._graph, stage == "publish_model"
        arguments = {"run": graph.spec_file(graph.runs[name].spec), "key": self._key_of(name), "for_model": for_model}
        needs = graph.until_jobs_end(graph.results[name]) if stage == "publish_run" else []
        return Action(stage, name, f"write the {'model' if for_model else 'results'} of {name}", arguments, needs)

    def has_run(self, name: str) -> bool:
        run, alone = self._graph.runs[name].stored, published_alone(self._results)
        is_same = alone[name] == self._entry_of(name) if name in alone else self._was_published
        return not self._graph.results[name] and is_same and holds_run(run)

    def has_model(self, name: str) -> bool:
        run = self._graph.runs[name].stored
        is_due = any(action.stage == "export" for action in self._graph.results[name])
        return not is_due and run.is_exported and holds_model(self._results / "runs" / name / "model", run.export)

    def _has_written(self, action: Action, files: list[str]) -> bool:
        are_there = all((self._results / file).exists() for file in files)
        return are_there and vouches_for(self._results, action.stage, action.contents)

    def _entry_of(self, name: str) -> list[str]:
        """What `published_alone` would hold for a run that was written now. Empty if there is no such run any more."""
        run = self._graph.runs.get(name)
        return [self._key_of(name), contents([run.stored])] if run else []

    def _key_of(self, name: str) -> str:
        return fingerprint(publication_key([self._graph.runs[name].spec], []), self._code)

    @cached_property
    def _was_published(self) -> bool:
        """Whether all runs were last published with these settings, and as the store holds them now."""
        index = read_checked_json(self._results / "experiment.json") or {}
        runs = [run.stored for run in self._graph.runs.values()]
        return vouches_for(self._results, "publish", self._key) and index.get("contents") == contents(runs)


def vouches_for(results: Path, stage: str, shown: str | None) -> bool:
    """Whether the stage has last written its files with these contents."""
    return (read_checked_json(results / RECEIPTS / stage / f"{ALL}.json") or {}).get("contents") == shown
