"""Draws the figures and the summary table from the published files."""

from pathlib import Path

from analysis.plots import write_plots
from training.results.files import forget_receipts


def run(results: Path) -> None:
    forget_receipts(results, "plots")
    write_plots(results)
