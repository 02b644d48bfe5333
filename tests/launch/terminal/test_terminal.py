"""Real Snakemake on a real pseudo-terminal, and the commands that look at its runs."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios

import pytest

ERASE_LINE = "\x1b[2K"
FAULTY = "import torch\nclass Bad(torch.optim.SGD):\n def step(self): 1 / 0\n"
OWN_RULE = """
rule greet:
    output: "greeting"
    shell: "echo hello from a rule; touch {output}"
"""


class Terminal:
    def __init__(self, lab, *words):
        self._screen, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (30, 120))
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command, environment = [sys.executable, "-m", *words], environment | {"TERM": "xterm"}
        self.process = subprocess.Popen(command, cwd=lab.folder, env=environment, start_new_session=True, **streams)
        lab.calls.append(self.process)
        os.close(theirs)
        self._written = b""

    @property
    def ever_shown(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self._written.decode(errors="replace")).replace("\r", "")

    def read(self, until=None):
        with contextlib.suppress(OSError):  # which is how a terminal says that all its writers are gone
            while not (until and re.search(until, self.ever_shown)):
                self._written += os.read(self._screen, 1 << 16)
        assert until is None or re.search(until, self.ever_shown), self.ever_shown

    def left_on_screen(self):
        self.read()
        os.close(self._screen)
        lines = [""]
        for code, text in re.findall(r"(\x1b\[[0-9;?]*[a-zA-Z]|\r|\n)|([^\x1b\r\n]+)", self._written.decode()):
            if code == "\n":
                lines.append("")
            elif code == "\x1b[1A":
                lines.pop()
            else:
                lines[-1] = "" if code == ERASE_LINE else lines[-1] + text
        return "\n".join(lines)


@pytest.mark.slow
def test_the_live_table_and_what_stays_of_it(finished_lab, faults, capfd):
    lab = finished_lab
    runs = {"good": {}, "bad": {"optimizer.name": "opt.py:Bad", "resources.max_restarts": 0}}
    lab.set({"runs": runs, "train.steps": 40, "evaluation.every_steps": 40, "resources.max_parallel_runs": 1})
    (lab.folder / "opt.py").write_text(FAULTY)
    with (lab.folder / "workflow/Snakefile").open("a") as file:
        file.write(OWN_RULE)
    faults.brake()
    call = Terminal(lab, "snakemake", "--profile", "local", "all", "greeting")
    training = r"good +running +\d+ +40 +\d\.\d{4} +\S+ +[\d,]+ +\d:\d\d:\d\d"
    call.read(until=training)
    watch = Terminal(lab, "training.cli", "status", "--watch")
    watch.read(until=training)
    command = [sys.executable, "-m", "training.cli", "logs", "good", "-f"]
    with subprocess.Popen(command, cwd=lab.folder, stdout=subprocess.PIPE, text=True) as following:
        assert following.stdout.readline().endswith("rank-0.log <==\n")
        assert following.poll() is None
        faults.release()
        screen = call.left_on_screen()
        assert following.stdout.read() == lab.spec("good").job.attempts()[-1].log().read_text()

    assert call.process.wait() == 1
    assert re.search(r"waiting .*\n  waiting for its turn", call.ever_shown)
    assert not re.search("running|waiting|tokens/s|Job|jobid|Error in rule", screen), screen
    assert "rule greet: greeting" in screen and "hello from a rule" in screen
    [error] = [line for line in screen.splitlines() if "ZeroDivisionError" in line]
    assert "run bad" in error and error.endswith(str(lab.spec("bad").job.attempts()[-1].log()))
    loss, validation = float(lab.table("metrics.csv", "good")[-1]["loss"]), lab.stored("good").validation_losses[40]
    assert re.search(rf"good +finished +40 +40 +{loss:.4f} +{validation:.4f}\nbad +failed", screen), screen
    assert screen.endswith(f"Report: {lab.results / 'report.html'}\n")
    assert re.search(r"good +finished.*\nbad +failed", watch.left_on_screen()) and watch.process.wait() == 0

    capfd.readouterr()
    assert lab.samerun("logs", "bad") == 0 and "def step(self): 1 / 0" in capfd.readouterr().out
    assert "good  bad" in lab.samerun("logs")
    assert "0 to 0" in lab.samerun("logs", "good", "--rank", "1")


@pytest.mark.slow
def test_verbose_brings_snakemakes_output_back(finished_lab):
    assert "Building DAG" in finished_lab.snakemake("-n", "--verbose")


def test_a_closed_pipe_ends_a_command_quietly(finished_lab):
    for words, unbuffered in ((["status"], ""), (["logs"], "1"), (["--help"], "")):
        reading, writing = os.pipe()
        os.close(reading)
        command, environment = [sys.executable, "-m", "training.cli", *words], {"PYTHONUNBUFFERED": unbuffered}
        call = subprocess.run(
            command, cwd=finished_lab.folder, env=os.environ | environment, stdout=writing, stderr=subprocess.PIPE
        )
        os.close(writing)
        assert (call.returncode, call.stderr) == (141, b"")
