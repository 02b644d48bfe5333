"""Names the cause of a rank's failure, and what would help. Imports no torch."""

import shutil
import traceback

from training.errors import UserError, is_disk_full
from training.store.backends import read_backends
from training.store.run.spec import RunSpec
from training.trainer.audit.consequences import FailedAudit

HOST_MEMORY_ADVICE = "raise resources.memory, or set train.activation_checkpointing: true"
# NCCL, cuBLAS and cuDNN allocate beside torch, and each has its own words for failing to.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "MemoryError", "STATUS_ALLOC_FAILED", "ALLOCATION_FAILED")
_PEER_GONE = ("Connection reset by peer", "Connection closed by peer", "Broken pipe", "remote process exited")


def diagnose(error: BaseException, spec: RunSpec) -> tuple[str, str]:
    """The reason, as `launch.restarts` knows them, and a message."""
    if isinstance(error, UserError):
        return "failed audit" if isinstance(error, FailedAudit) else "error", str(error)
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    # The compiler and torch.distributed wrap the cause, and NCCL names it on a later line.
    details = "".join(traceback.format_exception(error))
    if is_disk_full(error) or has_no_room(spec):
        return "disk full", no_room(spec)
    if any(sign in details for sign in _OUT_OF_MEMORY):
        return "out of memory", f"{summary}. {_memory_advice(spec)}"
    if any(sign in summary for sign in _PEER_GONE):
        return "lost rank", f"another rank ended without a word. If memory ran out, {HOST_MEMORY_ADVICE}"
    return "crashed", summary


def has_no_room(spec: RunSpec) -> bool:
    return shutil.disk_usage(spec.trajectory.lineage).free < 1 << 20


def no_room(spec: RunSpec) -> str:
    return f"there is no room in {spec.store}; free some, for instance with `samerun gc --delete`"


def _memory_advice(spec: RunSpec) -> str:
    """Only what these settings have not done yet."""
    train, resources = spec.settings.train, spec.settings.resources
    free = {
        "train.activation_checkpointing: true": train.activation_checkpointing is not True,
        "train.sharding: full": train.sharding != "full",
        "more devices (resources.nodes)": resources.ranks < train.global_batch_size,
        "more resources.memory": resources.device == "cpu",
    }
    costly = {"a shorter data.sequence_length": True}
    (costly if spec.engine.exact else free)["a smaller train.micro_batch_size"] = train.micro_batch_size != 1
    costly["train.sum_group: 1"] = spec.engine.exact and spec.engine.train.sum_group != 1
    if train.activation_checkpointing == "selective" and _is_compiled(spec):
        costly["train.activation_checkpointing: true"] = free.pop("train.activation_checkpointing: true")
    kinds = {"The run goes on from its checkpoint with": free, "It gets other bits, and starts again, with": costly}
    listed = {words: [remedy for remedy, helps in remedies.items() if helps] for words, remedies in kinds.items()}
    advice = [f"{words}: {'; '.join(remedies)}" for words, remedies in listed.items() if remedies]
    return ". ".join([*advice, "`samerun plan` shows what fits"])


def _is_compiled(spec: RunSpec) -> bool:
    return (read_backends(spec.trajectory.lineage, spec.settings.resources.device) or {}).get("compile", True)
