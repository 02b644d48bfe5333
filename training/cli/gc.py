"""`samerun gc`: frees what no experiment, live job or pin in the store can reach."""

from argparse import Namespace
from pathlib import Path

from filelock import FileLock

from training.cli.common import open_planner
from training.errors import UserError
from training.launch.jobs import live_jobs, running_spec
from training.plan.plan import Planner
from training.store.experiments import Registration
from training.store.files import remove
from training.store.garbage import find_garbage
from training.store.own import registrations
from training.store.retention import read_claims


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    store = planner.store
    if not store.root.exists():
        print("There is no store yet.")
        return
    planner.open_store()
    with FileLock(store.lock):  # no plan is frozen and no job submitted meanwhile
        garbage = {path: _size(path) for path in _garbage(planner, forget_missing=arguments.forget_missing)}
        for path, size in garbage.items():
            print(f"{size / 1e6:12,.1f} MB  {store.name_of(path)}", flush=True)
        for path in garbage if arguments.delete else ():
            remove(path) if path.is_dir() else path.unlink(missing_ok=True)
    total = f"{sum(garbage.values()) / 1e6:,.1f} MB"
    print(f"Freed {total}." if arguments.delete else f"{total} can be freed with `samerun gc --delete`.")


def _garbage(planner: Planner, *, forget_missing: bool) -> list[Path]:
    store, plan = planner.store, planner.plan()
    used, claims, forgotten = set(plan.entries), [spec.claim for spec in plan.specs], []
    undecided = not plan.decided
    for file in registrations(store.root):
        experiment = Registration.read(file)
        if experiment.is_gone and file not in planner.member.files:
            if forget_missing:
                forgotten.append(file)
                continue
            print(f"{experiment.results} is gone or not mounted; its runs stay unless you add --forget-missing")
        used.update(store.root / name for name in experiment.uses)
        undecided |= not experiment.decided
    for job in live_jobs(store):
        if (spec := running_spec(job, store)) is None:
            raise UserError(f"it is not known what the live job in {job.folder} needs; stop it, or wait for its end")
        plan_folder = (store.root / job.submission["run_file"]).parents[1]
        models = (spec.engine.tokenizer, spec.engine.pretrained, spec.engine.teacher)
        inputs = [spec.check, *spec.data.entries(), spec.references, *models]
        used.update((store.root / "code" / spec.code.name, plan_folder))
        # The job's folder may reach the store by another path than this one does.
        used.update(store.root.joinpath(*Path(entry).parts[-3:]) for entry in inputs if entry)
        for trajectory in (spec.trajectory, *spec.ancestors):
            used.update(read_claims(store.root.joinpath(*trajectory.lineage.parts[-3:])))
        here = spec.trajectory.model_copy(update={"lineage": job.folder.parents[1]})
        claims.append(spec.claim.on(here))
    return [*forgotten, *find_garbage(store, used, claims, spare_inputs=undecided)]


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
