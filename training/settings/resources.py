"""Settings that say where a run trains. None of them is fingerprinted."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from training.devices.catalog import GPU_NAMES, Gpu, find_gpu
from training.settings.base import Count, Natural, Positive, Section

# A line break would end an #SBATCH line and start a command.
Line = Annotated[str, Field(pattern=r"^[^\r\n]*$")]
Option = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]*$")]
Memory = Annotated[str, Field(pattern=r"^\d+[KMGTkmgt]?[Bb]?$")]
SbatchOptions = dict[Option, Literal[True] | Line]

_DURATION = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


def minutes_of(duration: str) -> int:
    if not (match := _DURATION.fullmatch(duration)):
        raise ValueError("must be minutes, HH:MM:SS or D-HH:MM:SS")
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] is None and match[4] is None:
        return first + math.ceil(second / 60)
    return (days * 24 + first) * 60 + second + math.ceil(third / 60)


def _megabytes(memory: str | None) -> int | None:
    if memory is None:
        return None
    text = memory.upper().removesuffix("B")
    return math.ceil(int(text.rstrip("KMGT")) * {"K": 1 / 1024, "G": 1024, "T": 1024**2}.get(text[-1], 1))


def _is_duration(duration: str) -> str:
    minutes_of(duration)
    return duration


Duration = Annotated[str, AfterValidator(_is_duration)]


class SideJob(Section):
    """What one kind of job beside training asks for."""

    partition: Line | None = None
    """Default: `partition` for evaluations, otherwise `cpu_partition`."""
    time: Duration | None = None
    """Default: from the work, and doubled after a time-out, up to `resources.time`."""
    memory: Memory | None = None
    """Default: from the work, and doubled if it runs out."""
    cpus: Count | None = None
    """Default: `cpus_per_device`."""
    account: Line | None = None
    """Default: the training job's."""
    qos: Line | None = None
    """Default: the training job's."""
    constraint: Line | None = None
    """Default: the training job's for an evaluation in its partition, otherwise none."""
    sbatch: SbatchOptions = Field(default={})
    """Further sbatch options."""

    @property
    def memory_mb(self) -> int | None:
        return _megabytes(self.memory)


class SideJobs(Section):
    """The Slurm jobs beside training."""

    tokenize: SideJob = SideJob()
    """Hashing a large corpus, training a tokenizer, tokenizing, and the check."""
    evaluate: SideJob = SideJob()
    """The same keys, for evaluations."""
    export: SideJob = SideJob()
    """The same keys, for the export."""


class Container(Section):
    """The image that Slurm jobs run in."""

    image: Annotated[Line, Field(min_length=1)]
    """A file, a sandbox folder, or what else the runtime takes."""
    runtime: Literal["apptainer", "pyxis"] = "apptainer"
    """`pyxis` is the plugin of srun for Enroot."""
    mounts: list[Line] = Field(default=[])
    """Further folders, as `FOLDER` or `FOLDER:INSIDE`. The working folder, the store and the inputs need no entry."""
    options: list[Line] = Field(default=[])
    """Further words for `apptainer exec`, or with Pyxis for srun."""
    python: Line = "python3"
    """The Python inside."""


class Resources(Section):
    """The allocation. `profiles/slurm/site.yaml` holds a site's defaults for these."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto`: GPUs if there are any and torch is a CUDA build, otherwise the CPU."""
    gpu: str | None = "auto"
    """Such as `H100` or `24G`, to check before queueing that the run fits. `auto` asks the site; `null` skips it."""
    nodes: Count = 1
    """Nodes of the training job. The local profile starts the same number of ranks on this machine."""
    min_nodes: Count | None = None
    """Makes the run elastic under Slurm: it trains on what is free, from this many nodes to `nodes`. Needs `exact`."""
    regrow_minutes: Positive = 30
    """How often an elastic run looks whether more nodes are free."""
    devices_per_node: Count | Literal["auto"] | None = None
    """Ranks per node. Default: one, but on this machine's CPU as many as fill its cores. `auto`: also all GPUs."""
    partition: Line | None = None
    """Slurm partition of training and evaluation."""
    cpu_partition: Line | None = None
    """Slurm partition of the jobs that need no GPU, such as tokenization. Default: `partition`."""
    time: Duration = "4:00:00"
    """Time limit of one allocation, as sbatch writes it. A longer run saves and requeues itself."""
    account: Line | None = None
    """Slurm account."""
    qos: Line | None = None
    """Slurm quality of service."""
    constraint: Line | None = None
    """Slurm node features."""
    memory: Memory | None = None
    """Memory per node, such as `64G`; a bare number is megabytes. Default: the site's."""
    cpus_per_device: Count | None = None
    """CPU cores per rank. Default: the site's."""
    setup: list[str] = Field(default=[])
    """Shell lines that run before each Slurm job, such as `module load cuda`."""
    sbatch: SbatchOptions = Field(default={})
    """Further sbatch options of the training job, such as `{exclusive: true, mail-type: FAIL}`."""
    jobs: SideJobs = SideJobs()
    """What the jobs beside training ask for."""
    container: Container | None = None
    """Runs the Slurm jobs in an image."""
    signal_seconds: Count = 120
    """How long before the time limit the job is told to save: more than a step and a save take."""
    hang_minutes: Positive = 30
    """A job that makes no progress for this long is restarted. Start-up is allowed at least 10 minutes."""
    max_restarts: Natural = 3
    """How many restarts in a row may pass without a new checkpoint. With progress there is no limit."""
    max_parallel_runs: Count | None = None
    """How many runs train at once. Default: all under Slurm; locally as many as the devices hold."""

    @model_validator(mode="after")
    def _range_is_in_order(self) -> Self:
        if (self.min_nodes or 0) > self.nodes:
            raise ValueError(f"min_nodes: {self.min_nodes} is above resources.nodes ({self.nodes})")
        return self

    @field_validator("gpu")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name not in (None, "auto") and not find_gpu(name):
            raise ValueError(f"must be {GPU_NAMES}")
        return name

    @property
    def known_gpu(self) -> Gpu | None:
        return find_gpu(self.gpu) if self.gpu and self.device == "cuda" else None

    def is_like(self, hardware: dict[str, str]) -> bool:
        """Whether an attempt that recorded this hardware ran on the kind of device that is asked for."""
        same_gpu = self.known_gpu is None or find_gpu(hardware.get("name", "")) == self.known_gpu
        return hardware.get("device") == self.device and same_gpu

    @property
    def warning_seconds(self) -> int:
        """Slurm sends a signal that is due before the job's start at once, so a short limit gets a shorter notice."""
        return self.signal_seconds if self.signal_seconds < self.minutes * 45 or not self.minutes else self.minutes * 15

    @property
    def minutes(self) -> int:
        return minutes_of(self.time)

    @property
    def memory_mb(self) -> int | None:
        return _megabytes(self.memory)

    @property
    def ranks_per_node(self) -> int:
        assert self.devices_per_node != "auto", "settled before a job is planned"
        return self.devices_per_node or 1

    @property
    def fills_cores(self) -> bool:
        """Whether the number of ranks is left to the launcher, once the devices are settled."""
        return self.devices_per_node is None

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node
