"""The actions from training to the report. Whatever the store already holds gets no action."""

import math
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from training.devices.local import usable_cores
from training.fingerprint import fingerprint
from training.plan.actions import Action, with_needs
from training.plan.identity import upload_key
from training.plan.replays.needed import Replays
from training.plan.runs import PlannedRun
from training.plan.trunks import Leg, Legs, lacks_origin
from training.store.run.spec import RunSpec
from training.store.trajectory import Trajectory

# Snakemake slows down beyond a few hundred jobs in a chain or a few thousand in all, so steps are handled in groups.
MAX_WAITS_PER_RUN = 200
MAX_WAITS = 1000


class Graph:
    """`folder` is where the frozen plan goes: actions name their run by its file there."""

    def __init__(self, runs: dict[str, PlannedRun], folder: Path, launcher: str) -> None:
        self.runs, self.folder, self.launcher = runs, folder, launcher
        self.legs = Legs(runs)
        self._waits_per_run = min(MAX_WAITS // len(runs), MAX_WAITS_PER_RUN)
        active = [run for run in runs.values() if not run.is_held]
        self._replays = Replays(active)
        self._replayed = {run.spec.name: self._replays.with_weights(run.spec.name) for run in active}
        self._all_legs = [*self.legs.all, *self._replays.legs]
        self._waits: dict[Leg, dict[int, Action]] = defaultdict(dict)
        self._actions: dict[tuple[str, str], Action] = {}
        self.results: dict[str, list[Action]] = {name: [] for name in runs}
        """By run, what its result files wait for."""
        self.services: list[Action] = []
        for run in active:
            self._add_run(run)
        for leg in self._all_legs:
            for step in (*leg.branches, leg.spec.goal):
                self._wait(leg, step)
        for waits in self._waits.values():
            chain = [waits[step] for step in sorted(waits)]
            for earlier, later in pairwise(chain):
                later.needs.append(earlier)
        # Every run's checks, so that a mistake anywhere in the file shows before anything is queued.
        checks = [check for run in active for check in _checked(run)]
        checks = list(dict.fromkeys(checks + [action for leg in self.legs.all for action in self._rehearsal(leg)]))
        for leg in self._all_legs:
            self._waits[leg][min(self._waits[leg])].needs += self._prerequisites(leg, checks)

    def spec_file(self, spec: RunSpec) -> Path:
        return self.folder / "runs" / f"{spec.name}.json"

    @property
    def all_results(self) -> list[Action]:
        return list(dict.fromkeys(action for actions in self.results.values() for action in actions))

    def until_jobs_end(self, goals: list[Action]) -> list[Action]:
        """The goals, and the end of each training job that they start, so that none outlives the call."""
        begun = set(with_needs(goals))
        ends = [waits[max(waits)] for waits in self._waits.values() if not begun.isdisjoint(waits.values())]
        return list(dict.fromkeys(goals + ends))

    def specs(self) -> list[RunSpec]:
        """Each run, told which checkpoints its neighbours need from it."""
        specs = {run.spec.name: run.spec for run in self.runs.values()}
        at_once = sum(not (leg.trunk or leg.spec.settings.origin) for leg in self._all_legs)
        for leg in self._all_legs:
            changes = {"weights_at": sorted(leg.weights_at), "cores": _share_of_cores(leg.spec, at_once)}
            specs[leg.spec.name] = leg.spec.with_branches(leg.branches).model_copy(update=changes)
        for run in self.runs.values():  # these stay kept when the child has long finished
            if origin := run.spec.settings.origin:
                specs[origin.run] = specs[origin.run].with_branches({run.spec.ancestors[0].steps})
        return list(specs.values())

    def _action(
        self, stage: str, key: str, label: str, spec: RunSpec, needs: list[Action], /, **arguments: object
    ) -> Action:
        """Runs that share a step share its actions, which are named after the first."""
        if (stage, key) not in self._actions:
            arguments = {"run": self.spec_file(spec), **arguments}
            action = Action(stage, f"{spec.name:.100}-{key}", label, arguments, needs, spec.settings.resources, spec)
            action.entries = [spec.trajectory.ref_file]
            self._actions[stage, key] = action
        return self._actions[stage, key]

    def _wait(self, leg: Leg, step: int) -> Action:
        if step not in self._waits[leg]:
            trajectory, label = leg.spec.trajectory, f"train {leg.spec.name} to step {step}"
            key = _step_key(trajectory, step, trajectory.key if trajectory.retrace else False)
            self._waits[leg][step] = self._action("train", key, label, leg.spec, [], step=step, launcher=self.launcher)
        return self._waits[leg][step]

    def _reached(self, trajectory: Trajectory, step: int) -> list[Action]:
        leg = self.legs.owner(trajectory, step)
        return [self._wait(leg, step)] if leg else []

    def _add_run(self, run: PlannedRun) -> None:
        spec, trajectory, stored = run.spec, run.spec.trajectory, run.stored
        checked = _checked(run)
        trained = self._reached(trajectory, spec.goal) if run.lacks_steps else []
        trained += [self._wait(replay, replay.spec.goal) for replay in self._replays.of_run(spec.name)]
        evaluated = self._evaluations(run, checked)
        exported = []
        if spec.pause_at is None and not (stored.is_exported or stored.diverged):
            needs = trained + checked + (evaluated if spec.settings.export.which == "best" else [])
            key = _step_key(trajectory, trajectory.steps, spec.export_key)
            exported = [self._action("export", key, f"export {spec.name}", spec, needs)]
        self.results[spec.name] = checked + trained + evaluated + exported
        self._add_services(run, trained + evaluated, exported)

    def _trainer_of(self, run: PlannedRun, step: int) -> Leg | None:
        """The leg that is going to give this run the weights of a step."""
        if run.spec.halved or step > run.spec.goal:
            return None
        replay = self._replayed[run.spec.name].get(step)
        return replay if replay or run.stored.is_trained else self.legs.owner(run.spec.trajectory, step)

    def _evaluations(self, run: PlannedRun, checked: list[Action]) -> list[Action]:
        spec, steps, due = run.spec, set(), set(run.stored.due_evaluations)
        for step, split in run.stored.points:
            leg, key = self._trainer_of(run, step), spec.evaluation_keys[split]
            # Runs that share only step 0 each begin from scratch, and one that did not commit it would lack its loss.
            first = self.legs.from_scratch(spec.trajectory.until(spec.goal)) if step == 0 and run.lacks_steps else None
            if first and not _evaluates_inline(first, step, key):
                first.weights_at.add(step)
            # Outside `exact`, a step that is trained again may come out with other bits, and need its own evaluation.
            if (step, split) not in due and (spec.engine.exact or not leg or run.stored.is_trained):
                continue
            if leg and _evaluates_inline(leg, step, key):
                if spec.claim.checkpoint.keep_best:
                    leg.weights_at.add(step)
            else:
                steps.add(step)
        actions = []
        for group, needs in self._in_groups(run, sorted(steps)):
            key = _step_key(spec.trajectory, group[-1], spec.evaluation_keys, group)
            label, arguments = f"evaluate {spec.name} at step {group[-1]}", {"steps": group, "launcher": self.launcher}
            actions.append(self._action("evaluate", key, label, spec, needs + checked, **arguments))
        return actions

    def _in_groups(self, run: PlannedRun, steps: list[int]) -> list[tuple[list[int], list[Action]]]:
        """Of these steps, those that are kept or to come, in groups with what each group waits for."""
        kept, coming = [], defaultdict(list)
        for step in steps:
            if leg := self._trainer_of(run, step):
                leg.weights_at.add(step)
                coming[leg].append(step)
            elif run.stored.kept(step):
                kept.append(step)
        groups: list[tuple[list[int], list[Action]]] = [(kept, [])] if kept else []
        size = math.ceil(len(steps) / self._waits_per_run)
        for leg, its_steps in coming.items():
            retrace = leg.spec.trajectory.retrace
            for first in range(0, len(its_steps), size):
                group = its_steps[first : first + size]
                # A replay's step counts once it has been compared with the record or, outside `exact`, at its end.
                step = (max(group[-1], 1) if retrace.follows else leg.spec.goal) if retrace else group[-1]
                groups.append((group, [self._wait(leg, step)]))
        return groups

    def _add_services(self, run: PlannedRun, measured: list[Action], exported: list[Action]) -> None:
        spec, stored, trajectory, settings = run.spec, run.stored, run.spec.trajectory, run.spec.settings
        if settings.tracking.wandb and settings.tracking.wandb.mode != "disabled":
            key = "wandb-" + fingerprint(settings.tracking.wandb.identity(), spec.evaluation_keys)
            if measured or not (stored.chain.head and stored.chain.head.result(key).exists()):
                name, label = _step_key(trajectory, trajectory.steps, key), f"log {spec.name} to W&B"
                self.services.append(self._action("track", name, label, spec, measured, key=key))
        if not settings.upload:
            return
        key = upload_key(spec, final=False)
        missing = [step for step in spec.claim.awaited.get(key, []) if not stored.result(step, key)]
        for group, needs in self._in_groups(run, missing):
            name, label = _step_key(trajectory, group[-1], key), f"upload step {group[-1]} of {spec.name}"
            self.services.append(self._action("upload", name, label, spec, needs, steps=group, key=key))
        key = upload_key(spec, final=True)
        if spec.pause_at is None and not (stored.result(trajectory.steps, key) or stored.diverged):
            name, label = _step_key(trajectory, trajectory.steps, key), f"upload {spec.name}"
            self.services.append(self._action("upload", name, label, spec, measured + exported, steps=None, key=key))

    def _rehearsal(self, leg: Leg) -> list[Action]:
        """Whether the run fits its GPUs, unless that has been found already."""
        spec, entry = leg.spec, leg.run.rehearsal
        if entry is None or leg.run.store.holds(entry) or spec.trajectory.resume_step() > spec.trajectory.start:
            return []
        label = f"check that {spec.name} fits its GPUs"
        return [self._action("rehearse", entry.parent.name, label, spec, _checked(leg.run), entry=entry)]

    def _prerequisites(self, leg: Leg, checks: list[Action]) -> list[Action]:
        spec, needs = leg.spec, list(checks)
        if leg.trunk:
            needs.append(self._wait(leg.trunk, leg.begin))
        if (origin := spec.settings.origin) and lacks_origin(leg):
            trajectory, parent = spec.ancestors[0], self.runs[origin.run].spec
            reached = self._reached(trajectory, trajectory.steps)
            if origin.load == "weights":
                step, into = trajectory.steps, spec.origin_model
                key, label = _step_key(trajectory, step, into.name), f"export step {step} of {parent.name}"
                reached = [self._action("export", key, label, parent, reached + needs, step=step, into=into)]
            needs = needs + reached
        return list(dict.fromkeys(needs))


def _share_of_cores(spec: RunSpec, runs_at_once: int) -> int:
    resources = spec.settings.resources
    if not (resources.fills_cores and spec.engine.exact):  # elsewhere, the number of ranks would decide the bits
        return 1
    return max(1, usable_cores() // max(1, min(runs_at_once, resources.max_parallel_runs or runs_at_once)))


def _checked(run: PlannedRun) -> list[Action]:
    """The check, unless it has passed on tokens that are all still there."""
    return [run.check] if run.check.needs or not run.store.holds(run.spec.check) else []


def _evaluates_inline(leg: Leg, step: int, key: str) -> bool:
    return leg.spec.settings.evaluation.inline and step in leg.spec.claim.awaited.get(key, ())


def _step_key(trajectory: Trajectory, step: int, *detail: object) -> str:
    return f"{step}-{fingerprint(trajectory.lineage.parts[-2:], trajectory.name(step) + trajectory.notes_key, detail)}"


def publication_key(specs: list[RunSpec], swept: list[str]) -> str:
    runs = [
        [
            spec.name,
            spec.job.folder.parts[-4:],
            spec.evaluation_keys,
            spec.export_key,
            spec.check.parts[-2:],
            spec.halved,
            *spec.compared_by.values(),
        ]
        for spec in specs
    ]
    return fingerprint(runs, [spec.evaluation_steps("validation") for spec in specs], swept)
