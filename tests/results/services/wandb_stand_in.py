"""A stand-in for the W&B server: as much as the real client needs to create, resume and fill one run."""

import json

from tests.results.services.loopback import LoopbackService

KEY = "5ec2e7" + "0" * 34


def confined_to(url: str) -> dict[str, str]:
    """Leaves the client no address but this one: neither for its error reports nor for a cloud's metadata."""
    return {"WANDB_BASE_URL": url, "WANDB_ERROR_REPORTING": "false", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": url}


class WandbStandIn(LoopbackService):
    def __init__(self):
        self.run_ids: set[str] = set()
        self.history: list[dict] = []
        self.system_metrics: list[dict] = []
        self.states: list[str] = []
        """Each state that the run has been in."""
        self.requests: list[tuple[str, bytes]] = []
        self.accepts_history = True
        self.deleted: set[str] = set()

    @property
    def environment(self) -> dict[str, str]:
        return confined_to(self.url) | {"WANDB_API_KEY": KEY}

    def answer(self, method, path, headers, body):
        self.requests.append((path, body))
        if path == "/graphql":
            request = json.loads(body)
            if "upsertBucket" in request["query"] and (name := request["variables"].get("name")) in self.deleted:
                return 409, {
                    "errors": [{"message": f"run {name} was previously created and deleted; try a new run id"}]
                }
            return 200, {"data": self._query(request["query"], request.get("variables") or {})}
        if not path.endswith("/file_stream"):
            return (200 if path == "/upload" else 404), {}
        update = json.loads(body)
        files = update.get("files", {})
        self.system_metrics += map(json.loads, files.get("wandb-events.jsonl", {}).get("content", []))
        if update.get("preempting"):
            self._enter("preempted")
        if update.get("complete") and self.states[-1] != "preempted":
            self._enter({0: "finished", 255: "killed"}.get(update.get("exitcode", 0), "failed"))
        if chunk := files.get("wandb-history.jsonl"):
            if not self.accepts_history:
                return 400, {}
            # Lines are written at an offset: a client that did not resume overwrites the run.
            rows = [json.loads(line) for line in chunk["content"]]
            self.history[chunk["offset"] : chunk["offset"] + len(rows)] = rows
        return 200, {"exitcode": None, "limits": {}}

    def delete_runs(self):
        self.deleted |= self.run_ids
        self.run_ids, self.history = set(), []

    def _enter(self, state):
        self.states += [state] * (self.states[-1:] != [state])

    def _query(self, query, variables):
        project = {"id": "1", "name": "samerun", "entity": {"id": "1", "name": "lab"}}
        if "upsertBucket" in query:
            self.run_ids |= {variables.get("name")} - {None}
            bucket = {
                "id": "1",
                "name": variables.get("name"),
                "project": project,
                "historyLineCount": len(self.history),
            }
            return {"upsertBucket": {"bucket": bucket, "inserted": False}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query:
            self._enter("running")
            return {"model": project | {"bucket": self._resume_status(variables["name"])}}
        if "historyKeys" in query or "run(name" in query:
            last = {"lastStep": self.history[-1]["_step"]} if self.history else {}
            return {"project": {"run": {"id": "1", "name": variables["name"], "state": "running", "historyKeys": last}}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}}}
        return {}

    def _resume_status(self, run_id):
        if run_id not in self.run_ids:
            return None
        return {
            "id": "1",
            "name": run_id,
            "historyLineCount": len(self.history),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": "{}",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }
