"""`samerun bundle`: an archive in which `snakemake --profile local all` makes the same weights, given the data."""

import os
import shutil
import tarfile
import tempfile
from argparse import Namespace
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from training.cli.common import open_planner
from training.cli.init import copy_profiles
from training.errors import UserError, notify
from training.fingerprint import file_digest
from training.plan.code import ASSETS
from training.plan.inputs import Inputs
from training.plan.plan import Planner
from training.results.comparison import EXPECTED, with_picks
from training.settings.merging import LENGTHS
from training.store.files import aside, read_json, write_text

RUN_FILES = ("manifest.json", "metrics.csv", "evaluations.csv", "abandoned.csv")
README = """\
# {name}

Install `envs/requirements.txt`, put the files listed in `data.sha256` in place (`sha256sum -c data.sha256`), and run:

    snakemake --profile local all
    python -m training.cli verify --against .

`{expected}/` holds the original results. Each manifest names the packages and the hardware that they came from.
"""


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    plan = planner.plan()
    if not plan.is_final or any(action.stage == "publish" for action in plan.actions):
        raise UserError("the results are not those of these settings; run snakemake first")
    output = arguments.output or planner.experiment.results / "bundle.tar.gz"
    if output.exists() and not _is_bundle(output):
        raise UserError(f"--output: {output} exists already and is no bundle; nothing was changed")
    with tempfile.TemporaryDirectory() as name:
        _fill(Path(name), planner)
        draft = aside(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(draft, "w:gz") as archive:
            for path in sorted(Path(name).iterdir()):
                archive.add(
                    path, path.name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False)
                )
        draft.replace(output)
    print(output)


def _is_bundle(path: Path) -> bool:
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(path, "r:gz") as archive:
        first = [member.name for member in islice(archive, 2)]  # enough to pass over a user's archive of any size
        return first == ["README.md", "analysis"] and {"data.sha256", EXPECTED} <= set(archive.getnames())
    return False


def _fill(folder: Path, planner: Planner) -> None:
    planner.open_store()
    planner.snapshot.write()
    caches = shutil.ignore_patterns("__pycache__")
    for parent, names in {planner.snapshot.folder: ("training", "analysis"), ASSETS: ("workflow", "envs")}.items():
        for name in names:
            shutil.copytree(parent / name, folder / name, ignore=caches)
    copy_profiles(folder)
    (folder / "profiles/slurm/site.yaml").write_text("resources: {}\n")

    configs: dict[str, dict[str, Any]] = {}
    for run in planner.experiment.runs:
        (folder / EXPECTED / run).mkdir(parents=True)
        for file in filter(Path.exists, (planner.results / "runs" / run / name for name in RUN_FILES)):
            shutil.copyfile(file, folder / EXPECTED / run / file.name)
        config = with_picks(read_json(folder / EXPECTED / run / "manifest.json"))
        resources = {key: config["resources"][key] for key in ("device", "nodes", "devices_per_node")}
        configs[run] = config | {"store": "store", "resources": resources}
    write_text(folder / "config.yaml", yaml.safe_dump(_one_file(configs), sort_keys=False, allow_unicode=True))

    inputs = Inputs(planner.experiment, planner.store)
    task_files = [found for run in planner.experiment.runs.values() if (found := inputs.task_files(run))]
    own_code = [path for found in planner.snapshot.user_files.values() for path in found.content]
    digests = dict(inputs.digests)
    for path in {*own_code, *(file for found in task_files for file in found.files)}:
        if (name := os.path.relpath(path)).startswith(".."):
            notify(f"{path} lies outside the working folder. Hand it over with the data; data.sha256 lists it")
            digests[str(path)] = file_digest(path)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    own = {path for path in digests if Path(path).is_relative_to(Path.cwd())}
    lines = [f"{digest}  {os.path.relpath(path) if path in own else path}\n" for path, digest in digests.items()]
    write_text(folder / "data.sha256", "".join(sorted(lines, key=lambda line: line[66:])))
    write_text(folder / "README.md", README.format(name=planner.experiment.name, expected=EXPECTED))


def _one_file(configs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The first run's settings, and for each run the values that differ from what it would inherit."""
    base, runs = next(iter(configs.values())), {}
    for name, config in configs.items():
        inherited = [base, *([configs[config["from"]["run"]]] if config["from"] else [])]
        overrides: dict[str, Any] = {}
        for key, value in config.items():
            if isinstance(value, dict) and all(isinstance(other[key], dict) for other in inherited) and key != "from":
                changed = [inner for inner in value if any(other[key][inner] != value[inner] for other in inherited)]
                if key == "train" and set(changed) & set(LENGTHS):  # one length alone may replace the inherited ones
                    changed += LENGTHS
                overrides |= {f"{key}.{inner}": value[inner] for inner in changed}
            elif any(other[key] != value for other in inherited):
                overrides[key] = value
        runs[name] = overrides
    return {key: value for key, value in base.items() if key != "from"} | {"runs": runs}
