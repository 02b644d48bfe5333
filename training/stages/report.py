"""Writes the report from the published files."""

from pathlib import Path

from analysis.report import write_report
from training.results.files import forget_receipts


def run(results: Path) -> None:
    forget_receipts(results, "report")
    write_report(results)
