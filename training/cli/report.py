"""`samerun report`."""

from argparse import Namespace
from pathlib import Path

from training.cli.common import chosen_specs, open_planner
from training.errors import UserError
from training.plan.without_snakemake import report_so_far
from training.settings.experiment import RESULTS, load_experiment
from training.store.files import names_in


def main(arguments: Namespace) -> None:
    if arguments.experiments:
        folder = _compare(arguments)
    elif arguments.output:
        raise UserError("--output is for a comparison, such as `samerun report A B --output DIR`")
    else:
        planner = open_planner(arguments)
        folder = report_so_far(planner, chosen_specs(planner, []))
    print(f"Report: {folder / 'report.html'}")


def _compare(arguments: Namespace) -> Path:
    """Reads nothing but result files, so it also works on folders that were copied from a cluster."""
    if arguments.configfile or arguments.config:
        raise UserError("a comparison takes no --configfile or --config: name each experiment, its file or its folder")
    if len(arguments.experiments) < 2:
        raise UserError("a comparison needs two experiments or more. For one, use `samerun report --configfile F`")
    folders = [_results_folder(word) for word in arguments.experiments]
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UserError(f"{' and '.join(arguments.experiments)} name the same experiment twice")
    names = [folder.resolve().name for folder in folders]
    output = arguments.output or RESULTS / "-vs-".join(names)[:200]
    if output.is_file() or not (names_in(output) == [] or _holds_only_a_comparison(output)):
        raise UserError(f"{output} is taken by an experiment or by other files; choose another folder with --output")
    labels = names if len(set(names)) == len(names) else map(str, folders)

    # Late: a mistake should not wait for pandas.
    from analysis.plots import write_plots
    from analysis.report import write_report
    from analysis.results import Unreadable, read_together

    try:
        experiment = read_together(dict(zip(labels, folders, strict=True)))
    except Unreadable as error:
        raise UserError(f"{error}. `samerun report --configfile F` writes an experiment's results again") from None
    output.mkdir(parents=True, exist_ok=True)
    write_plots(output, experiment)
    write_report(output, experiment)
    return output


def _holds_only_a_comparison(folder: Path) -> bool:
    has_no_more = set(names_in(folder)) <= {"report.html", "summary.csv", "plots"}
    return has_no_more and (folder / "report.html").is_file() and b"samerun" in (folder / "report.html").read_bytes()


def _results_folder(word: str) -> Path:
    """Of an experiment that is given by its settings file, its results folder or its name."""
    places = [load_experiment([Path(word)]).results] if Path(word).is_file() else [Path(word), RESULTS / word]
    for place in places:
        if (place / "experiment.json").exists():
            return place
    known = sorted(index.parent.name for index in RESULTS.glob("*/experiment.json"))
    raise UserError(
        f"{word}: there are no results in {' or '.join(map(str, places))}. If it is still training, "
        "`samerun report --configfile F` writes them"
        + (f". Experiments with results: {', '.join(known)}" if known else "")
    )
