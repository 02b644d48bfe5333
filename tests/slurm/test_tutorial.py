"""The tutorial, as a user of a real cluster types it: from a text file to a preempted run with the same bits."""

import contextlib
import json
import re

import pytest

from tests.support.lab import sentences, wait_until
from tests.support.manual import Block, Shell, blocks_of, shrink
from training.store.attempts import Attempt

pytestmark = pytest.mark.slurm

STEPS, JOB_ID = "3000", "4711"  # as the page has them
FEWER_STEPS = "60"


def stepping_attempts(folder):
    return {path for path in folder.glob("store/runs/*/*/jobs/*/attempts/*") if Attempt(path).note("progress")}


def start_training(shell, command):
    earlier, call = stepping_attempts(shell.folder), shell.start(command)
    wait_until(lambda: stepping_attempts(shell.folder) - earlier or call.poll() is not None, "a step on the cluster")
    assert call.poll() is None, call.log.read_text()
    return call


def test_the_tutorial(cluster, faults, tmp_path):
    blocks = [Block(each.language, each.text.replace(STEPS, FEWER_STEPS)) for each in blocks_of("tutorial.md")]
    with contextlib.closing(Shell(tmp_path, tmp_path, cluster.as_user)) as shell:
        for block in blocks:
            if block.file:
                block.save(shell.folder)
                shrink(shell.folder / block.file)
                (shell.folder / "input.txt").write_text("\n\n".join(sentences(400, seed=1)))
            for command in block.commands():
                if command.startswith("snakemake --profile slurm"):
                    faults.brake()
                    first_terminal = start_training(shell, command)
                elif JOB_ID in command:
                    [job_id] = re.findall(r"^main +running +\d+ +\d+ +(\d+)", shell.output, re.MULTILINE)
                    shell.run(command.replace(JOB_ID, job_id))
                    faults.release()
                    shell.finish(first_terminal)
                else:
                    shell.run(command)

    before, after = json.loads((shell.folder / "results/longer/runs/main/manifest.json").read_text())["allocations"]
    assert (before["reason"], after["reason"]) == ("interrupted", "finished")
    assert (str(before["job_id"]), str(after["job_id"]), before["ranks"]) == (job_id, job_id, 2)
    assert 0 < before["last_step"] == after["first_step"] - 1 < int(FEWER_STEPS)
    assert [block.text for block in blocks if block.language == "text"][-1] in shell.output  # the same bits
    assert all((shell.folder / f"results/{name}/report.html").exists() for name in ("plays", "longer"))
    assert re.search(r"1 x H100 .* yes", shell.output)
