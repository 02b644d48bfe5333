"""Trains the sweep template, and saves the top of its report as docs/report.png. `make picture` calls it."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright


def photograph(report: Path, picture: Path) -> None:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(report.as_uri())
        bottom = page.eval_on_selector(".grid.loss", "charts => charts.getBoundingClientRect().bottom")
        page.screenshot(path=picture, full_page=True, clip={"x": 0, "y": 0, "width": 1280, "height": bottom + 8})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["samerun", "init", folder, "--template", "sweep"], check=True)
        subprocess.run(["snakemake", "--profile", "local", "all"], cwd=folder, check=True)
        photograph(Path(folder, "results/sweep/report.html"), Path(__file__).with_name("report.png"))
