"""The plots and the report, from the result files. Each job imports only the library that it draws with."""

from pathlib import Path

from training.errors import UserError
from training.results.files import forget_receipts


def draw_plots(results: Path) -> None:
    from analysis.plots import write_plots

    forget_receipts(results, "plots")
    write_plots(results)


def write_page(results: Path) -> None:
    from analysis.report import write_report

    forget_receipts(results, "report")
    write_report(results)


def write_comparison(folders: dict[str, Path], output: Path) -> None:
    from analysis.plots import write_plots_of
    from analysis.report import write_report_of
    from analysis.results import Unreadable, read_together

    try:
        experiment = read_together(folders)
    except Unreadable as error:
        raise UserError(f"{error}. `samerun report --configfile F` writes an experiment's results again") from None
    output.mkdir(parents=True, exist_ok=True)
    write_plots_of(experiment, output)
    write_report_of(experiment, output)
