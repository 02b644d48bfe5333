import shutil

import pandas as pd
import pytest

from analysis.report import write_report
from tests.analysis.browsing import DESKTOP, SEEDS, go_to, watched_page
from tests.analysis.made_up_results import write_experiment, write_run


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def spare_page(browser):
    """A new page would cost the browser seconds for each test."""
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def open_report(spare_page, tmp_path):
    def open_report():
        write_report(tmp_path)
        spare_page.goto((tmp_path / "report.html").as_uri())
        return spare_page

    yield open_report
    spare_page.goto("about:blank")
    spare_page.set_viewport_size(DESKTOP)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """Two seeds of one rate, the second half as fast, and one of another. Few charts, so that it draws quickly."""
    results = tmp_path_factory.mktemp("seeds")
    for name, (lr, seed, seconds) in SEEDS.items():
        folder = write_run(results, name, lr=lr, seed=seed, step_seconds=seconds, steps=100)
        pd.read_csv(folder / "evaluations.csv").query("source == 'web'").to_csv(folder / "evaluations.csv", index=False)
        columns = ["step", "loss", "tokens_seen", "step_seconds"]
        pd.read_csv(folder / "metrics.csv")[columns].to_csv(folder / "metrics.csv", index=False)
    write_experiment(results, list(SEEDS), ("optimizer.lr",))
    write_report(results)
    return results


@pytest.fixture(scope="module")
def shared_page(browser, seeds):
    with watched_page(browser) as page:
        page.goto((seeds / "report.html").as_uri())
        yield page


@pytest.fixture
def page(shared_page):
    """The report of `seeds`, as when it is first opened. Loading it anew would take seconds."""
    go_to(shared_page, "")
    shared_page.evaluate("() => { document.activeElement.blur(); scrollTo(0, 0) }")
    return shared_page
