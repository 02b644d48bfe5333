"""Keeps a run's jobs off the nodes that have computed wrongly or slowly."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from training.errors import UserError
from training.launch.slurm.sbatch import Request, dry_run
from training.store.bad_nodes import bad_nodes


def excluding(request: Request, nodes: Collection[str], environment: Mapping[str, str] = os.environ) -> Request:
    own = request.get("exclude") or environment.get("SBATCH_EXCLUDE")
    return request | {"exclude": ",".join(filter(None, [own, *nodes]))} if nodes else request


def nodes_to_avoid(lineage: Path, request: Request, environment: Mapping[str, str] = os.environ) -> list[str]:
    """The faulty ones, and the slow ones if the job can do without. Raises a UserError if it needs a faulty one."""
    known = bad_nodes(lineage)
    faulty = [name for name, node in known.items() if node.is_faulty]
    for nodes in (list(known), faulty):
        if not (nodes and isinstance(refusal := dry_run(excluding(request, nodes, environment), environment), str)):
            return nodes
    raise UserError(
        f"node {faulty[0]} is left out, since {known[faulty[0]].why}, and no other node can be had ({refusal}). "
        f"Ask for fewer nodes or another partition or, once it is mended, delete {known[faulty[0]].file}"
    )


def without_bad_nodes(lineage: Path, request: Request, environment: Mapping[str, str] = os.environ) -> Request:
    return excluding(request, nodes_to_avoid(lineage, request, environment), environment)
