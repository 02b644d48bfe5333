"""Spares the training jobs that tests start without Snakemake their import of torch and transformers."""

import os
from pathlib import Path

from training.launch.shell import QUIET_LIBRARIES
from training.launch.warm import WarmProcess


class SharedWarmProcess:
    """It is started when it is first needed."""

    def __init__(self):
        self._environment, self._process = dict(os.environ), None

    def start(self, *arguments, **keywords):
        if os.getenv("PYTHONPATH") != self._environment.get("PYTHONPATH"):  # it may hold a fault or a stand-in
            return None
        if not self._process:
            environment = QUIET_LIBRARIES | self._environment | {"PYTHONPATH": str(Path(__file__).parents[2])}
            self._process = WarmProcess(["tests.support.slow_imports"], environment)
        return self._process.start(*arguments, **keywords)

    def close(self):
        if self._process:
            self._process.close()
