"""`samerun init`: a folder in which the snakemake commands work."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

from training.cli.schema import editor_schema
from training.errors import UserError
from training.plan.code import ASSETS

PROFILES = ("local", "slurm")
TEMPLATES = Path(__file__).parent / "templates"
SCHEMA_FILE = "samerun.schema.json"
SNAKEFILE = """\
# samerun's workflow, from the installed package. Rules of your own can follow it.
import os

if workflow.is_main_process:
    from training.plan.code import ASSETS

    os.environ.update(SAMERUN_WORKFLOW=str(ASSETS / "workflow" / "Snakefile"))


include: os.getenv("SAMERUN_WORKFLOW")


# What `snakemake` makes when no target is named.
rule default:
    default_target: True
    input:
        rules.all.input,
"""


def main(arguments: Namespace) -> None:
    folder: Path = arguments.folder
    if taken := [name for name in ("workflow", "profiles", *PROFILES) if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} exists already; nothing was changed")
    try:
        (folder / "workflow").mkdir(parents=True)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}") from None
    (folder / "workflow" / "Snakefile").write_text(SNAKEFILE)
    copy_profiles(folder)
    (folder / SCHEMA_FILE).write_text(json.dumps(editor_schema(), indent=1) + "\n")
    # The experiments extend the default settings, so they would make no sense beside another template's.
    if arguments.template == "pretrain" and not (folder / "experiments").exists():
        shutil.copytree(ASSETS / "experiments", folder / "experiments", ignore=shutil.ignore_patterns("__pycache__"))
    for file in (TEMPLATES / arguments.template).iterdir():
        if (folder / file.name).exists():
            print(f"Kept your {folder / file.name}.")
        else:
            shutil.copyfile(file, folder / file.name)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("/store/\n/results/\n/.snakemake/\n")
    print(f"Made {folder}. In it, edit config.yaml and run: snakemake --profile local all")


def copy_profiles(folder: Path) -> None:
    shutil.copytree(ASSETS / "profiles", folder / "profiles", copy_function=shutil.copyfile)
    for profile in PROFILES:  # Snakemake does not look inside profiles/
        (folder / profile).symlink_to(Path("profiles", profile))
