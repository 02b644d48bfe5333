"""The `samerun` command: what there is to do beside `snakemake`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from training.errors import plain_errors


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="samerun", description="Train with `snakemake --profile local|slurm all`.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, *, runs: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "--configfile", type=Path, action="append", default=[], metavar="F", help="default: config.yaml"
        )
        overrides = "the overrides given to snakemake"
        command.add_argument("--config", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=overrides)
        if runs:
            command.add_argument("runs", nargs="*", metavar="RUN", help="default: all")
        return command

    init = commands.add_parser("init", help="make a folder for experiments")
    init.add_argument("folder", type=Path)
    init.add_argument(
        "--template", choices=("pretrain", "fine-tune", "sweep"), default="pretrain", help="default: pretrain"
    )
    plan = add("plan", "show what each run needs and costs, whether it fits, and what is stale")
    plan.add_argument("--gpu", help="such as H100 or 24G; default: as in `resources`")
    plan.add_argument("--mfu", type=float, default=0.4, help="for the hours of a run that has not started; default 0.4")
    plan.add_argument("--profile", choices=("local", "slurm"), default="local", help="slurm: with the site's defaults")
    plan.add_argument("--step", type=int, help="show instead what it takes to get this step's weights")
    plan.add_argument("--json", action="store_true")
    add("doctor", "try out the cluster with one short job", runs=False).add_argument(
        "run", nargs="?", metavar="RUN", help="whose resources to ask for; default: the first"
    )
    form = add("status", "show where each run stands").add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument("--watch", action="store_true", help="keep it up to date until all runs have ended")
    logs = add("logs", "show the log of a run's latest attempt", runs=False)
    logs.add_argument("run", nargs="?", metavar="RUN", help="needed if there are several")
    logs.add_argument("-f", "--follow", action="store_true", help="go on, through restarts, until the job has ended")
    logs.add_argument("--rank", type=int, metavar="N", help="default: rank 0, and the rank that failed first")
    add("stop", "save and stop training").add_argument(
        "--outdated", action="store_true", help="only jobs whose settings or code have since changed"
    )
    pin = add("pin", "keep a step for good")
    pin.add_argument("--step", type=int, help="default: the newest that is kept")
    pin.add_argument("--remove", action="store_true", help="take the pin away")
    export = add("export", "write any step as a model", runs=False)
    export.add_argument("run", nargs="?", metavar="RUN", help="needed if there are several")
    export.add_argument("--step", type=int, help="default: the newest that is kept")
    export.add_argument("--profile", choices=("local", "slurm"), default="local", help="where a replay runs")
    export.add_argument("--yes", action="store_true", help="replay above checkpoint.restore_hours without asking")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    for flag, meaning in {"--ema": "the average that train.ema keeps", "--merge-adapter": "a whole model"}.items():
        export.add_argument(flag, action=argparse.BooleanOptionalAction, help=f"{meaning}; default: as in `export`")
    gc = add("gc", "list what no experiment in the store needs", runs=False)
    gc.add_argument("--delete", action="store_true", help="delete it")
    gc.add_argument("--forget-missing", action="store_true", help="ignore experiments whose results folder is gone")
    check = add("check", "find and repair what the store has lost", runs=False).add_mutually_exclusive_group()
    check.add_argument("--deep", action="store_true", help="read every file and compare it with its checksum")
    check.add_argument("--mup", action="store_true", help="plot instead the size of the activations against the width")
    verify = add("verify", "replay steps from a checkpoint and compare the bits")
    verify.add_argument("--from", dest="first", type=int, metavar="STEP", help="default: the last kept step but one")
    verify.add_argument("--to", dest="last", type=int, metavar="STEP", help="default: the next saved step")
    verify.add_argument("--ranks", type=int, help="processes on this machine; default: as in `resources`")
    verify.add_argument("--rollback", type=int, metavar="N", help="replay the steps that this rollback abandoned")
    verify.add_argument("--against", type=Path, metavar="BUNDLE", help="compare the results with a bundle's instead")
    add("bundle", "pack what reproduces the results", runs=False).add_argument("-o", "--output", type=Path)
    inspect = add("inspect", "show a step's batch as text, or the batch that made a run roll back")
    inspect.add_argument("--step", type=int, help="default: the one that began each spike, or else the first")
    inspect.add_argument("--rollback", type=int, metavar="N", help="look at the steps that this rollback abandoned")
    inspect.add_argument("--documents", action="store_true", help="name the file and line of each document")
    inspect.add_argument("--removed", action="store_true", help="show instead what curation has removed, and why")
    fit = add("fit", "fit a scaling law or a mixture to the runs, or to a table", runs=False)
    fit.add_argument("table", type=Path, nargs="?", metavar="CSV", help="with the columns parameters, tokens and loss")
    fit.add_argument("--flops", type=float, action="append", default=[], help="a budget to find the best size for")
    fit.add_argument("--mixture", action="store_true", help="propose a mixture instead; columns: share.NAME and loss")
    fit.add_argument("--predict", type=Path, metavar="CSV", help="with --mixture: also predict these mixtures' losses")
    fit.add_argument(
        "--tokens", type=float, help="with --mixture: the length to propose for; default: the longest run's"
    )
    fit.add_argument("--json", action="store_true")
    diff = add("diff", "show what differs between two runs, and at which step they part", runs=False)
    for letter in "ab":
        diff.add_argument(letter, metavar=letter.upper(), help="RUN, EXPERIMENT/RUN, or a run's folder of results")
    diff.add_argument("--json", action="store_true")
    report = add("report", "write the results and the report so far, or compare experiments", runs=False)
    report.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help="a name, settings file or results folder")
    report.add_argument("-o", "--output", type=Path, metavar="DIR", help="of a comparison; default: results/A-vs-B")
    add("prepare", "tokenize and check without Snakemake, and print each run's file for torchrun")
    commands.add_parser("schema", help="print the settings' JSON schema").add_argument(
        "--markdown", action="store_true", help="print the reference page instead"
    )
    return parser


def main(words: Sequence[str] | None = None) -> None:
    try:
        try:
            arguments = _parser().parse_args(words)
            with plain_errors():
                importlib.import_module(f"training.cli.{arguments.command}").main(arguments)
        finally:
            print(end="", flush=True)  # at Python's exit, it would be too late to catch a closed pipe
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except BrokenPipeError:  # whoever reads the output, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE) from None
