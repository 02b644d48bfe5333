"""The plots and the report, from the result files. Each job imports only the library that it draws with."""

from pathlib import Path

from training.results.files import forget_receipts


def draw_plots(results: Path) -> None:
    from analysis.plots import write_plots

    forget_receipts(results, "plots")
    write_plots(results)


def write_page(results: Path) -> None:
    from analysis.report import write_report

    forget_receipts(results, "report")
    write_report(results)
