"""Spares the training jobs that tests start without Snakemake their import of torch and transformers."""

import os

from training.launch.shell import QUIET_LIBRARIES
from training.launch.warm import WarmProcess

# Nothing of samerun, since each job imports that from its own snapshot.
LIBRARIES = (
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
)


class SharedWarmProcess:
    """It is started when it is first needed."""

    def __init__(self):
        self._environment, self._process = dict(os.environ), None

    def start(self, *arguments, **keywords):
        if os.getenv("PYTHONPATH") != self._environment.get("PYTHONPATH"):  # it may hold a fault or a stand-in
            return None
        self._process = self._process or WarmProcess(LIBRARIES, QUIET_LIBRARIES | self._environment)
        return self._process.start(*arguments, **keywords)

    def close(self):
        if self._process:
            self._process.close()
