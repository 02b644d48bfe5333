"""Reading states: as shards into a running engine, or whole into one process."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from training.engine.messages import from_all_ranks
from training.engine.spec import Backends
from training.errors import UserError
from training.spec import RunSpec
from training.store.files import read_json
from training.store.states import PARTS, State

if TYPE_CHECKING:
    from training.engine.engine import Engine


class DamagedState(UserError):
    def __init__(self, state: State, files: list[str]) -> None:
        super().__init__(
            f"the checkpoint of step {state.step} is damaged ({', '.join(files)} in {state.folder}) and was dropped; "
            "training goes back to the one before"
        )


def backends_file(spec: RunSpec) -> Path:
    return spec.trajectory.lineage / "backends.json"


def stored_backends(spec: RunSpec) -> Backends | None:
    stored = read_json(backends_file(spec))
    return stored and Backends.model_validate(stored)


def read_weights(state: State) -> dict[str, Tensor]:
    if damaged := state.damaged_files(("weights",)):
        state.discard(damaged)
        raise DamagedState(state, damaged)
    weights = {
        name: torch.empty(size, dtype=dtype) for name, (size, dtype) in _contents(state.folder / "weights").items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(weights, checkpoint_id=state.folder / "weights", no_dist=True)
    return weights


def damaged_files(state: State) -> list[str]:
    """Collective: each rank checks some of the files."""
    found = from_all_ranks(state.damaged_files(PARTS, slice(dist.get_rank(), None, dist.get_world_size())))
    return sorted({name for names in found for name in names})


def load_state(engine: "Engine", state: State) -> None:
    dcp.load(engine.weights(), checkpoint_id=state.folder / "weights")
    optimizer = state.folder / "optimizer"
    if (optimizer / ".metadata").exists():  # an optimizer may have no state
        engine.load_optimizer_state(_contents(optimizer), lambda tensors: dcp.load(tensors, checkpoint_id=optimizer))


def _contents(folder: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
    entries: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name: (entry.size, entry.properties.dtype) for name, entry in entries.items()}
