"""The examples of today's manual and of the latest release's are valid settings, and what is written twice agrees."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.store.migrations.release import LATEST
from training.cli.schema import reference_page
from training.settings.experiment import load_experiment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_in(pages):
    return {
        f"{name}-{number}": example
        for name, text in pages.items()
        for number, example in enumerate(re.findall(r"```yaml\n(.*?)```", text, re.DOTALL), 1)
    }


def released(page):
    command = ["git", "show", f"{LATEST}:{page.relative_to(ROOT)}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


TODAYS = examples_in({page.name: page.read_text() for page in PAGES})
RELEASED = examples_in({f"{LATEST}-{page.name}": released(page) for page in PAGES})
EXAMPLES = TODAYS | {name: example for name, example in RELEASED.items() if example not in TODAYS.values()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_is_valid_on_top_of_the_default_experiment(name, tmp_path):
    (tmp_path / "example.yaml").write_text(EXAMPLES[name])
    assert load_experiment([ROOT / "config.yaml", tmp_path / "example.yaml"]).runs


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference_page() + "\n", "samerun schema --markdown"


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_conda_files_repeat_the_pinned_set(name):
    pins = yaml.safe_load((ROOT / f"envs/{name}.yaml").read_text())["dependencies"][-1]["pip"]
    assert set(pins) <= set((ROOT / "envs/requirements.txt").read_text().splitlines())
