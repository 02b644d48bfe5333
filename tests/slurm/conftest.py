"""A real four-node Slurm cluster for each test."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("cluster.sh")


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def call(self, *words):
        return subprocess.run(words, check=True, capture_output=True, text=True, cwd=self.folder).stdout.strip()

    def preempt(self):
        self.call("sbatch", "-p", "urgent", "-N4", "--exclusive", "--wrap", "sleep 1")

    def configure(self, line):
        with (self.folder / "slurm.conf").open("a") as file:
            file.write(line + "\n")
        self.call("scontrol", "reconfigure")

    def nodes_of(self, job_id):
        return self.call("scontrol", "show", "hostnames", self.call("squeue", "-h", "-j", job_id, "-o", "%N")).split()

    def ranks(self):
        """The process ids of the training tasks on this cluster, with their environments."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            try:
                environment = dict(item.partition("=")[::2] for item in (process / "environ").read_text().split("\0"))
            except (OSError, ValueError):
                continue
            is_ours = environment.get("SLURM_CONF") == str(self.folder / "slurm.conf")
            if is_ours and {"SAMERUN_ATTEMPT", "SLURM_STEP_ID"} <= set(environment):
                found[int(process.name)] = environment
        return found


@pytest.fixture
def cluster(monkeypatch):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "munged", "ip"))):
        reason = "a test cluster needs root and Debian's slurm-wlm, munge and iproute2"
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # short, since it holds sockets
        knobs = {"GRACE": "30", "KILLWAIT": "20", "EXTRA_CONF": "SlurmdTimeout=15"}
        subprocess.run([SCRIPT, "up", name], check=True, env=os.environ | knobs, stdout=subprocess.DEVNULL)
        monkeypatch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        monkeypatch.setenv("PATH", f"{name}/bin", prepend=os.pathsep)
        yield Cluster(Path(name))
        subprocess.run([SCRIPT, "down", name], check=True)
