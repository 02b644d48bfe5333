"""Jobs that are forked from a warm process behave like processes of their own."""

import fcntl
import os
import signal
import subprocess
import sys

import pytest

from tests.support.lab import is_running, wait_until
from training.errors import UserError
from training.launch.actions import FrozenAction
from training.launch.local_actions import LocalActions
from training.launch.warm import WarmProcess

SLOW = "import os; IMPORTED_BY = os.getpid(); USES = []"
JOB = """
import os, sys, time
import slow
slow.USES.append(1)
print(slow.IMPORTED_BY != os.getpid(), len(slow.USES), os.environ.get("WORD"), os.getcwd(), flush=True)
exec(sys.argv[1])
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(SLOW)
    (tmp_path / "job.py").write_text(JOB)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    warm = WarmProcess(["no_such_module", "slow", "huggingface_hub.constants"], environment | {"WORD": "warm"})
    monkeypatch.chdir(tmp_path)

    def start(code, lock=None, **variables):
        with (tmp_path / "log").open("w") as log:
            return warm.start(["job", code], environment | variables, log, lock=lock)

    start.warm, start.output = warm, (tmp_path / "log").read_text
    yield start
    warm.close()


def test_a_job_shares_the_imports_and_nothing_else(start, tmp_path):
    for variables in ({"WORD": "first"}, {}):
        assert start("pass", **variables).wait(60) == 0
        assert start.output() == f"True 1 {variables.get('WORD')} {tmp_path}\n"
    for offline, status in (("1", 1), ("0", 0)):
        code = "from huggingface_hub import constants; sys.exit(int(constants.is_offline_mode()))"
        assert start(code, HF_HUB_OFFLINE=offline).wait(60) == status
        assert "Traceback" not in start.output()


def test_the_way_that_a_job_ends_is_known(start):
    assert start("sys.exit(3)").wait(60) == 3
    assert start("1 / 0").wait(60) == 1 and "ZeroDivisionError" in start.output()
    for number in (signal.SIGKILL, signal.SIGINT):
        job = start("time.sleep(600)")
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.01)
        wait_until(start.output, "the job to start", pause=0.01)
        job.send_signal(number)
        assert job.wait(60) == -number


def test_a_detached_job_alone_holds_its_lock_and_outlives_the_warm_process(start, tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        job = start("time.sleep(600)", lock)
    try:
        start.warm.close()
        assert start("pass") is None
        assert os.getsid(job.pid) == job.pid
        with (tmp_path / "lock").open() as lock:
            with pytest.raises(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            job.send_signal(signal.SIGTERM)
            assert job.wait(60) == -signal.SIGTERM
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        job.send_signal(signal.SIGKILL)


def test_the_warm_process_ends_when_its_owner_is_killed():
    owner = """
import os
from training.launch.warm import WarmProcess
warm = WarmProcess([], dict(os.environ))
print(warm._process.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    pid = int(subprocess.run([sys.executable, "-c", owner], capture_output=True).stdout)
    wait_until(lambda: not is_running(pid), "the warm process to end", seconds=60)


@pytest.mark.parametrize(
    ("script", "cause"),
    [("echo noise; echo 'KeyError: 7' >&2; exit 1", "KeyError: 7"), ("kill -9 $$", "it got SIGKILL, perhaps for lack")],
)
def test_a_failed_action_is_named_with_its_cause_and_its_log(tmp_path, capsys, script, cause):
    (tmp_path / "action.sh").write_text(f"echo 'samerun: warning: before {cause}'; {script}")
    action = FrozenAction.model_construct(file=tmp_path / "action.json", stage="export", label="export wide")
    with pytest.raises(UserError, match=f"could not export wide: {cause}.*Log: {tmp_path}/action.log"):
        LocalActions().run(action, tmp_path / "action.log", 1, None)
    assert capsys.readouterr().err == f"samerun: warning: before {cause}\n"
