"""What the partition of a run offers, and whether a request can ever be met there."""

import os
import re
from functools import cache
from typing import NamedTuple

from training.errors import UserError, notify
from training.launch.slurm.commands import complaint, insist, on_cluster, rows, site
from training.launch.slurm.sbatch import Request, dry_run, target_cluster
from training.settings.resources import minutes_of


class Nodes(NamedTuple):
    """Nodes of one partition that are alike."""

    partition: str
    number: str
    state: str
    time_limit: str
    cpus: str
    memory_mb: str
    gres: str
    features: str

    @property
    def gpus_by_kind(self) -> list[tuple[str, int]]:
        return gpus_by_kind(self.gres)

    @property
    def gpus(self) -> int:
        return sum(count for _, count in self.gpus_by_kind)


def gpus_by_kind(gres: str) -> list[tuple[str, int]]:
    return [(kind, int(count)) for kind, count in re.findall(r"gpu(?::([^:,(]+))?:(\d+)", gres)]


def nodes_for(request: Request) -> list[Nodes]:
    """Empty also if sinfo does not tell."""
    partition = request.get("partition") or os.environ.get("SBATCH_PARTITION")
    listed = _all_nodes(target_cluster(request))
    if isinstance(listed, str):
        return []
    if partition is None:
        return [nodes for nodes in listed if nodes.partition.endswith("*")]
    return [nodes for nodes in listed if nodes.partition.rstrip("*") in partition.split(",")]


def sinfo_failure(request: Request) -> str | None:
    listed = _all_nodes(target_cluster(request))
    return listed if isinstance(listed, str) else None


def time_limit(request: Request) -> int | None:
    """In minutes; None if there is none, or sinfo does not tell."""
    limits = [nodes.time_limit for nodes in nodes_for(request)]
    return None if {"infinite", "n/a"} & set(limits) else max(map(minutes_of, limits), default=None)


def require_possible(request: Request, setting: str) -> None:
    """Refuses what can never start. Nodes that are down come back, so they are only a reason to wait."""
    refusal = dry_run(request)
    offered = nodes_for(request)
    if isinstance(refusal, str):
        wanted = int(str(request["nodes"]).partition("-")[0])
        working = [nodes for nodes in offered if not nodes.state.startswith(("down", "drain", "fail", "maint"))]
        lacks_working_nodes = _count(working) < wanted <= _count(offered)
        if not (lacks_working_nodes and "node" in refusal.lower()):
            raise UserError(f"{setting}: Slurm could never start this job: {refusal}")
        notify(f"warning: {setting}: only {_count(working)} nodes of the partition are up, so the job will wait")
    # A dry run does not look at the time, since a QOS may lift the partition's limit.
    limit = time_limit(request)
    has_own_way = request.get("qos") or request.get("time-min") or "SBATCH_QOS" in os.environ
    if limit and minutes_of(str(request["time"])) > limit and not has_own_way:
        raise UserError(
            f"{setting}.time: the partition allows {limit} minutes, so the job would wait for ever. "
            "Lower it, or name the `qos` that allows more"
        )


def notice_of_preemption(request: Request, partition: str) -> int | None:
    """Seconds from the first signal to KILL; None if jobs there are not ended for others. A QOS may give more."""
    answer = insist("scontrol", *on_cluster(target_cluster(request)), "--oneliner", "show", "partition", partition)
    if answer.returncode:
        raise UserError(complaint(answer))
    fields = dict(re.findall(r"(\w+)=(\S+)", answer.stdout))
    if not re.search("REQUEUE|CANCEL", fields.get("PreemptMode", "")):
        return None
    return int(fields.get("GraceTime", 0)) + int(site().get("KillWait", "0").split()[0])


def _count(nodes: list[Nodes]) -> int:
    return sum(int(each.number) for each in nodes)


@cache
def _all_nodes(cluster: str | None) -> list[Nodes] | str:
    """Or why sinfo does not tell."""
    columns = "--format=%P|%D|%T|%l|%c|%m|%G|%f"
    answer = insist("sinfo", *on_cluster(cluster), "--all", "--noheader", "--exact", columns)
    return complaint(answer) if answer.returncode else [Nodes(*row) for row in rows(answer, 8)]
