"""What a queued rule asks Slurm for, in the words of Snakemake's Slurm plugin."""

from typing import Any

from training.plan.tasks import Task

DEFAULT_MEMORY_MB = 6000


def slurm_request(task: Task) -> dict[str, Any]:
    resources = task.resources
    assert resources
    on_device = task.stage == "evaluate"
    return {
        "slurm_partition": resources.partition if on_device else resources.cpu_partition or resources.partition,
        "slurm_account": resources.account,
        "qos": resources.qos,
        "constraint": resources.constraint if on_device else None,
        "runtime": resources.minutes,
        "mem_mb": (task.stage in ("evaluate", "export") and resources.memory_mb) or DEFAULT_MEMORY_MB,
        "gres": "gpu:1" if on_device and resources.device == "cuda" else None,
        "cpus_per_task": resources.cpus_per_device,
    }
