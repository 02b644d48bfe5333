"""What the jobs beside training need, going by their work. Imports no torch."""

import math
from typing import NamedTuple

from training.store.run.spec import RunSpec

IDLE_BYTES = 3 << 30  # Python with torch, transformers and a GPU's libraries
COPIES_OF_A_TENSOR = 4  # read, converted, merged and written
SHARE_FOR_WEIGHTS = 0.7  # of a GPU; the rest is for the activations
ASSUMED_GPU_BYTES = 39 << 30
DATA_JOB_BYTES = 6000 << 20
DATA_JOB_CORES = 4  # for a large file that cannot be cut into pieces
START_UP_MINUTES = 20
TASK_MINUTES = 120  # of lm-eval, or of generating text
# Per second, and on the slow side: a job that runs out of time has to queue again.
BYTES_READ = {"hash": 50e6, "tokenize": 0.5e6, "train_tokenizer": 0.5e6, "export": 50e6}
BYTES_READ |= {"index_evaluated": 0.5e6, "survey": 0.05e6, "deduplicate": 0.5e6}
FLOPS = {"cuda": 2e13, "cpu": 2e10}


class Needs(NamedTuple):
    kind: str
    """Its key in `resources.jobs`."""
    minutes: int
    memory_bytes: int
    gpus: int = 0
    cores: int | None = None


def data_needs(stage: str, input_bytes: int, *, wants_cores: bool) -> Needs:
    minutes = _minutes(input_bytes / BYTES_READ.get(stage, math.inf))
    return Needs("tokenize", minutes, DATA_JOB_BYTES, cores=DATA_JOB_CORES if wants_cores else None)


def export_needs(spec: RunSpec) -> Needs:
    seconds = COPIES_OF_A_TENSOR * 4 * _model(spec).get("parameters", 0) / BYTES_READ["export"]
    return Needs("export", _minutes(seconds), host_bytes("export", spec))


def evaluation_needs(spec: RunSpec, steps: int) -> Needs:
    settings, parameters = spec.settings, _model(spec).get("parameters", 0)
    held_out = sum(source["tokens"] for source in spec.checked().get("sources", []) if source["role"] != "train")
    most = (settings.evaluation.samples or math.inf) * settings.data.sequence_length
    seconds = 2 * parameters * min(held_out, most) / FLOPS[settings.resources.device]
    seconds += 4 * parameters / BYTES_READ["export"]
    seconds += 60 * TASK_MINUTES * bool(settings.evaluation.tasks or settings.evaluation.generation)
    return Needs("evaluate", _minutes(steps * seconds), host_bytes("evaluate", spec), evaluation_gpus(spec))


def evaluated_bytes(spec: RunSpec) -> int:
    """The model as an evaluation holds it."""
    precision, on_gpu = spec.settings.train.precision, spec.settings.resources.device == "cuda"
    parameters = _model(spec).get("parameters", 0) + _model(spec).get("teacher_parameters", 0)
    return parameters * (4 if precision == "fp32" or (precision == "auto" and not on_gpu) else 2)


def gpus_to_hold_model(spec: RunSpec) -> int:
    """bitsandbytes keeps a quantized model on one."""
    gpu = spec.settings.resources.known_gpu
    room = SHARE_FOR_WEIGHTS * (gpu.memory if gpu else ASSUMED_GPU_BYTES)
    return 1 if spec.settings.model.quantization else max(1, math.ceil(evaluated_bytes(spec) / room))


def evaluation_gpus(spec: RunSpec) -> int:
    """At most what a node of the training job has, which is all that is known to exist."""
    return (
        min(gpus_to_hold_model(spec), spec.engine.devices_per_node) if spec.settings.resources.device == "cuda" else 0
    )


def host_bytes(stage: str, spec: RunSpec) -> int:
    model, settings = _model(spec), spec.settings
    largest = model.get("largest_tensor", model.get("parameters", 0) // 4)  # a check in format 1 lacks it
    needed = IDLE_BYTES + COPIES_OF_A_TENSOR * 4 * largest
    if stage == "evaluate" and not evaluation_gpus(spec):
        logits = settings.evaluation.micro_batch_size * settings.data.sequence_length * model.get("embedding_rows", 0)
        needed += evaluated_bytes(spec) + COPIES_OF_A_TENSOR * 4 * logits
    return needed


def _minutes(seconds: float) -> int:
    return START_UP_MINUTES + math.ceil(seconds / 60)


def _model(spec: RunSpec) -> dict[str, int]:
    return spec.checked().get("model", {})
