"""What the job's notes and the site's settings mean for a long run."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from training.errors import UserError
from training.launch.slurm import training_job
from training.launch.slurm.partitions import nodes_for, notice_of_preemption
from training.settings.resources import Resources
from training.store.files import read_checked_json

# A notice has to cover the step in progress too, and a file system that is busier than now.
MARGIN = 2


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "FAILED", "not tried"]
    detail: str


class Findings:
    def __init__(self, folder: Path, resources: Resources, tried: Resources, checkpoint_bytes: int) -> None:
        """`tried` is the part of `resources` that the job has asked for."""
        self._folder, self._resources, self._checkpoint_bytes = folder, resources, checkpoint_bytes
        self._ranks = [read_checked_json(folder / f"rank-{rank}.json") or {} for rank in range(tried.ranks)]
        self._request = training_job.request(resources, [resources.nodes])
        self._offered = nodes_for(self._request)

    def __iter__(self) -> Iterator[Finding]:
        nodes = ", ".join(sorted({rank["node"] for rank in self._ranks if rank}))
        logs = list(self._folder.glob("*.log"))
        if not logs:
            yield Finding("shared folder", "FAILED", f"the job wrote nothing to {self._folder}; do the nodes see it?")
            return
        if not all(self._ranks):
            last = logs[0].read_text(encoding="utf-8", errors="replace").strip().splitlines()[-3:]
            yield Finding("environment", "FAILED", f"not all ranks started: {' '.join(last)} (from {logs[0]})")
            return
        yield self._of_ranks("environment", "environment", lambda found: (len(set(found)) == 1, "; ".join(set(found))))
        yield Finding("shared folder", "ok", f"written from {nodes}")
        yield self._of_ranks("driver", "driver", lambda found: (True, "; ".join(sorted(set(found)))))
        yield self._of_ranks(
            "collective", "collective", lambda rates: (True, f"{len(rates)} rank(s) sum {min(rates) / 1e9:.2g} GB/s")
        )
        locks = {True: "a lock on the store holds on all ranks", False: "two ranks got the same lock; move `store`"}
        yield self._of_ranks("locks", "locks", lambda found: (all(found), locks[all(found)]))
        signals = {True: "USR2 reaches all ranks", False: "USR2 is lost, so a run cannot save before its time limit"}
        yield self._of_ranks("signal", "signal", lambda found: (all(found), signals[all(found)]))
        yield self._restarting()
        yield self._grace()

    def for_site_file(self) -> dict[str, Any]:
        resources, offered = self._resources, self._offered
        values = resources.model_dump(include={"partition", "cpu_partition", "account", "qos"}, exclude_none=True)
        values |= {"device": resources.device, "devices_per_node": resources.ranks_per_node}
        if offered:
            values = {"partition": offered[0].partition.rstrip("*")} | values
            if offered[0].time_limit not in ("infinite", "n/a"):
                values["time"] = offered[0].time_limit
            if resources.device == "cuda" and (gpus := offered[0].gpus):  # a device's fair share of its node
                values["cpus_per_device"] = max(1, int(offered[0].cpus) // gpus)
                share = resources.ranks_per_node / gpus
                values["memory"] = f"{int(0.9 * share * int(offered[0].memory_mb)) >> 10}G"
        if save := self._save_seconds():
            values["signal_seconds"] = max(resources.signal_seconds, 60 + math.ceil(MARGIN * save))
        return {"resources": values}

    def _of_ranks(self, check: str, key: str, judge: Callable[[list[Any]], tuple[bool, str]]) -> Finding:
        for rank in self._ranks:
            if error := rank["errors"].get(key):
                return Finding(check, "FAILED", f"on {rank['node']}: {error}")
        if not all(key in rank for rank in self._ranks):
            has_cause = key != "signal" and any(rank["errors"] for rank in self._ranks)
            return Finding(check, "not tried" if has_cause else "FAILED", f"see the log in {self._folder}")
        is_fine, detail = judge([rank[key] for rank in self._ranks])
        return Finding(check, "ok" if is_fine else "FAILED", detail)

    def _restarting(self) -> Finding:
        if not (batch := read_checked_json(self._folder / "batch.json")):
            return Finding("requeue", "FAILED", f"the job ended before it could try; see the log in {self._folder}")
        if not batch["requeue_refusal"]:
            return Finding("requeue", "ok", "a job may requeue itself" + ", and submit another" * batch["may_submit"])
        if batch["may_submit"]:
            return Finding("requeue", "ok", "it is refused, but a job may submit its successor")
        consequence = "A run goes on after a time limit only while Snakemake is running"
        return Finding("requeue", "warning", f"{batch['requeue_refusal']}. {consequence}")

    def _save_seconds(self) -> float | None:
        """If the file system is as fast for all nodes as it was for those that were tried."""
        rate = sum(rank.get("writing", 0) for rank in self._ranks)
        return self._checkpoint_bytes / rate if rate else None

    def _grace(self) -> Finding:
        save = self._save_seconds()
        if save is None or not self._offered:
            return Finding("grace time", "not tried", "the time of a save, or the partition, is not known")
        try:
            notice = notice_of_preemption(self._request, self._offered[0].partition.rstrip("*"))
        except UserError as error:
            return Finding("grace time", "not tried", str(error))
        detail = f"a save of {self._checkpoint_bytes / 1e9:.2g} GB takes about {math.ceil(save)} s"
        if MARGIN * save > self._resources.warning_seconds:
            return Finding("grace time", "warning", f"{detail}, too long for resources.signal_seconds")
        if notice is None:
            return Finding("grace time", "ok", f"{detail}, and the partition does not preempt")
        if MARGIN * math.ceil(save) <= notice:
            return Finding("grace time", "ok", f"{detail}, and a preemption leaves {notice} s")
        advice = "Set checkpoint.every_minutes to what you can afford to lose"
        return Finding("grace time", "warning", f"{detail}, but a preemption leaves only {notice} s. {advice}")
