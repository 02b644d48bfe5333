"""`samerun check`: finds what the store has lost, puts back what it can, and exits with 1 if it found more."""

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from training.cli.common import read_experiment
from training.errors import listed
from training.results.restore import restore
from training.results.shortfalls import shortfalls
from training.store.damage import find_damage
from training.store.experiments import Registration
from training.store.files import DamagedFile
from training.store.own import registrations
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec
from training.store.store import Store


def main(arguments: Namespace) -> None:
    if arguments.mup:
        from training.cli import check_mup  # late: it needs torch

        return check_mup.main(arguments)
    store = Store(read_experiment(arguments).store)
    if not store.root.exists():
        print("There is no store yet.")
        return
    store.open_for_writing()
    damage = list(find_damage(store, deep=arguments.deep))
    specs, lines = _registered_runs(store)
    for spec in specs:
        with suppress(PermissionError):  # a colleague's results folder
            restore([spec])
        lines += [f"run {spec.name} of {spec.results}: {text}" for text in _lacks(Inventory(spec))]
    left = {found.place for found in find_damage(store, deep=False)} if damage else set()
    for place, files, way_on in damage:
        is_healed = place not in left and not any(file.startswith(("weights/", "optimizer/")) for file in files)
        if not is_healed:
            lines.append(f"{store.name_of(place)}: {listed(files, 3)} missing or damaged. {way_on}")
    if lines:
        print(*lines, sep="\n")
        print("Snakemake repairs what an experiment needs. `samerun gc` removes what none does.")
        sys.exit(1)
    print("The store is whole." if arguments.deep else "No file is missing. `--deep` also reads each one.")


def _registered_runs(store: Store) -> tuple[list[RunSpec], list[str]]:
    """Every experiment's runs as last planned, and a line for each experiment whose plan is lost."""
    specs, lines = [], []
    for file in registrations(store.root):
        with suppress(DamagedFile):  # named with the other damage
            experiment = Registration.read(file)
            found = [RunSpec.read_if_sound(store.root / name) for name in experiment.runs]
            specs += [spec for spec in found if spec and _is_in(spec.store, store)]
            if None in found:
                lines.append(f"{experiment.results}: its plan is lost. Snakemake writes it again.")
    return specs, lines


def _is_in(root: Path, store: Store) -> bool:
    """A plan holds whole paths, which a move of the store or another user's link to it can make unusable here."""
    with suppress(OSError):
        return root.samefile(store.root)
    return False


def _lacks(run: Inventory) -> list[str]:
    is_emptied = run.final and run.final.link and not run.is_trained and run.spec.trajectory.ref_file.exists()
    emptied = ["Its last checkpoint and its model are gone. Snakemake trains it again."] if is_emptied else []
    return shortfalls(run) + emptied
