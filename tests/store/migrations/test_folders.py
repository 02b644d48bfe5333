"""A folder that a release's `samerun init` has made, with its Snakefile, its profiles, its store and its results."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.store.migrations.release import RELEASES, use_files_of

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("release", RELEASES, indirect=True)]
ARCHIVE = """
rule archive:
    input:
        rules.all.input,
        "results/tiny/runs/main/model",
    output:
        "archive.tar",
    shell:
        "tar -cf {output} {input}"
"""


def test_it_runs_under_todays_code_with_nothing_retrained(release, new_lab):
    lab = new_lab({"train.determinism": "exact"})
    use_files_of(release, lab)
    command = [sys.executable, "-P", "-m", "snakemake", "--profile", "local", "all"]
    subprocess.run(command, cwd=lab.folder, env=os.environ | {"PYTHONPATH": str(release)}, check=True)
    before, page = lab.everything(), (lab.results / "report.html").read_text()
    with (lab.folder / "workflow/Snakefile").open("a") as file:
        file.write(ARCHIVE)
    assert "localrule publish" in lab.snakemake(targets=["archive"])  # Snakemake's own executor and words
    assert lab.everything() == before and lab.attempts() == 1 and (lab.results / "report.html").read_text() != page
    assert (lab.folder / "archive.tar").exists() and "Nothing to be done" in lab.snakemake()

    shutil.rmtree(lab.results)
    lab.set({"train.steps": 15})
    assert "main: step 15/15" in lab.snakemake()
    assert [(each["first_step"], each["last_step"]) for each in lab.manifest()["allocations"]] == [(1, 12), (13, 15)]
