"""A stand-in for the Hugging Face Hub: as much of its HTTP interface as an upload by the real client needs.

with HubStandIn() as hub:
    subprocess.run(command, env=os.environ | hub.environment)
    assert "model.safetensors" in hub.repos["lab/model"]["main"]
"""

import base64
import json
import re
from urllib.parse import unquote

from tests.results.services.loopback import LoopbackService

TOKEN = "hf_stand_in_token"
FIRST_COMMIT, LATER_COMMIT = "0" * 40, "1" * 40
FIRST_FILES = {".gitattributes": b"*.safetensors filter=lfs\n"}


class HubStandIn(LoopbackService):
    def __init__(self):
        self.repos: dict[str, dict[str, dict[str, bytes]]] = {}
        """Files, by repository and branch."""
        self.private: dict[str, bool] = {}
        self.commit_failures: list[int] = []
        """Statuses with which the next commits are answered."""
        self.commit_attempts: list[str] = []
        """The branch of each commit that was asked for."""
        self._large_files: dict[str, bytes] = {}

    @property
    def environment(self) -> dict[str, str]:
        # Weights travel by Git LFS: the stand-in does not speak Xet.
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}

    def answer(self, method, path, headers, body):
        if path.startswith("/large/"):
            self._large_files[path.removeprefix("/large/")] = body
            return 200, {}
        if headers.get("Authorization") != f"Bearer {TOKEN}":
            # Quotes the credentials, as a careless proxy might.
            return 401, {"error": f"Invalid credentials: {headers.get('Authorization')}"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            wanted = json.loads(body)["objects"]
            return 200, {
                "objects": [o | {"actions": {"upload": {"href": f"{self.url}/large/{o['oid']}"}}} for o in wanted]
            }
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(branch|commits|commit|preupload|tree)/([^/]+)/?", path)
        if not match or match[1] not in self.repos:
            return 404, {"error": f"Not found: {path}"}
        repo, action, branch = match[1], match[2], unquote(match[3])
        if action != "branch" and branch not in self.repos[repo]:
            return 404, {"error": f"No revision {branch}"}
        return getattr(self, f"_{action}")(repo, branch, body)

    def _create(self, request):
        repo = f"{request['organization']}/{request['name']}"
        status = 409 if repo in self.repos else 200
        self.repos.setdefault(repo, {"main": dict(FIRST_FILES)})
        self.private.setdefault(repo, request.get("visibility") == "private" or request.get("private", False))
        return status, {"url": f"{self.url}/{repo}"}

    def _branch(self, repo, branch, body):
        if branch in self.repos[repo]:
            return 409, {"error": "Reference already exists"}
        from_first = json.loads(body).get("startingPoint") == FIRST_COMMIT
        self.repos[repo][branch] = dict(FIRST_FILES if from_first else self.repos[repo]["main"])
        return 200, {}

    def _commits(self, repo, branch, body):
        common = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        return 200, [common | {"id": commit} for commit in (LATER_COMMIT, FIRST_COMMIT)]

    def _tree(self, repo, branch, body):
        files = self.repos[repo][branch].items()
        return 200, [
            {"type": "file", "path": name, "size": len(content), "oid": LATER_COMMIT} for name, content in files
        ]

    def _preupload(self, repo, branch, body):
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        return 200, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]}

    def _commit(self, repo, branch, body):
        self.commit_attempts.append(branch)
        if self.commit_failures:
            return self.commit_failures.pop(0), {"error": "The commit failed"}
        files = self.repos[repo][branch]
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{LATER_COMMIT}", "commitOid": LATER_COMMIT}
