"""The manual's pages and code blocks, and a shell in which a reader types their commands."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.lab import REPOSITORY

PAGES = {page.name: page for page in [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
MARKER = re.compile(r"# needs a (GPU|network)\b")
# The experiments of the templates and the tutorial, with the same steps and a fraction of the work in each.
SHRUNKEN = {
    r"hidden_size: \d+": "hidden_size: 16",
    r"intermediate_size: \d+": "intermediate_size: 32",
    r"num_hidden_layers: \d+": "num_hidden_layers: 1",
    r"sequence_length: \d+": "sequence_length: 16",
    r"global_batch_size: \d+": "global_batch_size: 2",
    r"vocab_size: \d+": "vocab_size: 300",
}


@dataclass
class Block:
    language: str
    text: str

    @property
    def file(self):
        """The name in a first line such as `# longer.yaml`."""
        named = re.match(r"# ([\w./-]+(?:\.\w+|Snakefile))\n", self.text)
        return named and named[1]

    def save(self, folder):
        (folder / self.file).parent.mkdir(parents=True, exist_ok=True)
        (folder / self.file).write_text(self.text)

    def unmarked(self):
        """The text without the lines that need a GPU or a network."""
        before, *_ = re.split(f"^{MARKER.pattern}", self.text, flags=re.MULTILINE)
        return "".join(line for line in before.splitlines(keepends=True) if not MARKER.search(line))

    def commands(self):
        """Those that a test has to run."""
        lines = self.unmarked().replace("\\\n", "").splitlines() if self.language == "sh" else []
        return [line for line in lines if line.strip() and not line.startswith("#")]


def blocks_in(text):
    return [Block(*found) for found in FENCE.findall(text)]


def blocks_of(page):
    return blocks_in(PAGES[page].read_text())


def shrink(file):
    text = file.read_text()
    for large, small in SHRUNKEN.items():
        text = re.sub(large, small, text)
    file.write_text(text)


class Shell:
    """It remembers a `cd`, and all that was printed. `home` also holds the logs."""

    def __init__(self, folder, home, prefix=tuple):
        self.folder, self.home, self.prefix, self.output = folder, home, prefix, ""
        self._started = []

    def start(self, command):
        log = self.home / f"command-{len(self._started)}.log"
        log.with_suffix(".folder").touch()
        programs, home, after = (
            shlex.quote(str(path)) for path in (Path(sys.executable).parent, self.home, log.with_suffix(".folder"))
        )
        script = f"export PATH={programs}:$PATH HOME={home}; set -o pipefail; {{ {command}\n}} && pwd > {after}"
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            words = [*self.prefix(), "bash", "-c", script]
            process = subprocess.Popen(words, cwd=self.folder, start_new_session=True, **streams)
        process.log, process.command = log, command
        self._started.append(process)
        return process

    def finish(self, process):
        status, output = process.wait(timeout=900), process.log.read_text()
        assert status == 0 and "Traceback" not in output, f"{process.command}\n{output}"
        self.folder = Path(process.log.with_suffix(".folder").read_text().rstrip("\n"))
        self.output += output
        return output

    def run(self, command):
        return self.finish(self.start(command))

    def close(self):
        for process in self._started:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, 9)
