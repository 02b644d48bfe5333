"""A real four-node Slurm cluster for each test. The test is its administrator, and samerun's user is not root."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.lab import REPOSITORY, Lab, wait_until

SCRIPT = Path(__file__).with_name("cluster.sh")
USER = pwd.getpwnam("nobody")


class Cluster:
    def __init__(self, folder, home):
        self.folder, self.home = folder, home
        self.wrappers = home / "wrappers"
        self.wrappers.mkdir()
        self.variables = {}
        """What the user's shell exports."""

    def call(self, *words):
        return subprocess.run(words, check=True, capture_output=True, text=True, cwd=self.folder).stdout.strip()

    def as_user(self, user=USER):
        """The words before a command that a user runs on the login node, with Slurm's real commands."""
        subprocess.run(["chown", "-hR", f"{USER.pw_uid}:{USER.pw_gid}", self.home], capture_output=True)
        path = os.pathsep.join([str(self.wrappers), *os.environ["PATH"].split(os.pathsep)[1:]])
        variables = {"PATH": path, "HOME": self.home, "USER": user.pw_name, "LOGNAME": user.pw_name} | self.variables
        become = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
        return [
            str(self.folder / "bin/inside"),
            *become,
            "env",
            *(f"{key}={value}" for key, value in variables.items()),
        ]

    def snakemake(self, lab, *words):
        return lab.start_snakemake(*words, profile="slurm", prefix=self.as_user())

    def samerun(self, lab, *words, succeeds=True):
        command = [*self.as_user(), sys.executable, "-m", "training.cli", *words]
        done = subprocess.run(command, cwd=lab.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert (done.returncode == 0) == succeeds and "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def wrap(self, command, lines=None):
        """Shell lines that run in place of the user's command. They may end with `exit`, or fall through to it."""
        file = self.wrappers / command
        if lines is None:
            file.unlink()
            return
        draft = file.with_suffix(".draft")
        real = f"real={shutil.which(command, path='/usr/bin')}; wrappers={self.wrappers}"
        once = 'once() { mkdir "$wrappers/$1.done" 2>/dev/null; }'
        draft.write_text(f'#!/bin/bash\n{real}\n{once}\n{lines}\nexec "$real" "$@"\n')
        draft.chmod(0o755)
        draft.rename(file)

    def jobs(self, fields="%i", states="all"):
        """The user's, oldest first."""
        return self.call("squeue", "-ah", "-t", states, "-u", USER.pw_name, "-S", "i", "-o", fields).splitlines()

    def occupy(self, nodes):
        """Takes nodes from whoever has them, until the returned job is cancelled."""
        job_id = self.call("sbatch", "--parsable", "-p", "urgent", f"-N{nodes}", "--exclusive", "--wrap", "sleep 3000")
        wait_until(
            lambda: self.call("squeue", "-h", "-j", job_id, "-o", "%T") == "RUNNING", "the urgent job", pause=0.5
        )
        return job_id

    def preempt(self):
        self.call("sbatch", "-p", "urgent", "-N4", "--exclusive", "--wrap", "sleep 1")

    def set_partition(self, *settings):
        self.call("scontrol", "update", "PartitionName=gpu", *settings)

    def configure(self, line):
        with (self.folder / "slurm.conf").open("a") as file:
            file.write(line + "\n")
        self.call("scontrol", "reconfigure")

    def nodes_of(self, job_id):
        nodes = self.call("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%N")
        return self.call("scontrol", "show", "hostnames", nodes).split()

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
def site():
    """Further knobs of cluster.sh, which a test can give as a parameter."""
    return {}


@pytest.fixture
def cluster(monkeypatch, tmp_path, site):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "munged", "ip"))):
        reason = "a test cluster needs root and Debian's slurm-wlm, munge and iproute2"
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # short, since it holds sockets
        knobs = {"GRACE": "30", "KILLWAIT": "20", "EXTRA_CONF": "SlurmdTimeout=15"} | site
        apptainer = [Path(found).resolve().parents[1]] if (found := shutil.which("apptainer")) else []
        knobs["REVEAL"] = "\n".join(map(str, [sys.base_prefix, REPOSITORY, sys.prefix, tmp_path, *apptainer]))
        Path(name).chmod(0o755)
        subprocess.run([SCRIPT, "up", name], check=True, env=os.environ | knobs, stdout=subprocess.DEVNULL)
        for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):  # torch sets them to folders of root's
            monkeypatch.delenv(cache, raising=False)
        monkeypatch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        monkeypatch.setenv("PATH", f"{name}/bin", prepend=os.pathsep)
        yield Cluster(Path(name), tmp_path)
        subprocess.run([SCRIPT, "down", name], check=True)


@pytest.fixture
def undisturbed(copied_lab):
    """The outcome of so many steps in one process that nothing interrupts."""
    return lambda steps: copied_lab(f"undisturbed {steps}", {"train.steps": steps}, Lab.run_to_results).outcome()
