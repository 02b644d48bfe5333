"""A Hub data set, through the real client and a stand-in for the Hub's downloads on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.slow

FIRST, SECOND = "a" * 40, "b" * 40
FILES = {"data/train.jsonl": b'{"text": "one"}\n', "data/test.jsonl": b'{"text": "two"}\n'}
FETCH = """
from training.errors import plain_errors
from training.launch.devices import settle_devices
from training.plan.without_snakemake import Planner, run_without_snakemake
from training.settings.experiment import load_experiment
with plain_errors():
    [spec] = run_without_snakemake(Planner(settle_devices(load_experiment(), "local")), ("fetch",)).specs
print(spec.provenance["pins"]["data.sources.text"])
"""


class DownloadsStandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        commit = FIRST if FIRST in path else self.server.newest
        if path.startswith("/api/datasets/lab/gated"):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", "Access is restricted. Ask for it on the data set's page.")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        page = None
        if path.startswith("/api/datasets/lab/news/tree/"):  # a file a page, where the Hub has a thousand
            page = int(self.path.partition("page=")[2] or 0)
            content = json.dumps([{"type": "file", "path": list(FILES)[page], "size": 16, "oid": commit}]).encode()
        elif path.startswith("/api/datasets/lab/news"):
            siblings = [{"rfilename": name} for name in list(FILES)[:1]]  # cut short
            content = json.dumps({"id": "lab/news", "sha": commit, "siblings": siblings}).encode()
        else:
            content = FILES.get(path.removeprefix(f"/datasets/lab/news/resolve/{commit}/"), b"")
        self.send_response(200 if content else 404)
        if page is not None and page + 1 < len(FILES):
            self.send_header("Link", f'<http://127.0.0.1:{self.server.server_port}{path}?page={page + 1}>; rel="next"')
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET


def test_a_data_set_is_pinned_once_and_only_its_chosen_files_are_fetched(new_lab):
    lab = new_lab()
    with ThreadingHTTPServer(("127.0.0.1", 0), DownloadsStandIn) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(lab.folder / "hf")}

        def fetch(dataset, path):
            lab.set({"data.sources.text": {"dataset": dataset, "path": path}})
            options = {"cwd": lab.folder, "env": os.environ | environment, "capture_output": True, "text": True}
            return subprocess.run([sys.executable, "-c", FETCH], **options)

        hub.newest = FIRST
        assert fetch("lab/news", "data/train*").stdout.strip() == FIRST
        assert [file.name for file in lab.store.glob("downloads/*/*/data/*")] == ["train.jsonl"]
        hub.newest = SECOND
        assert fetch("lab/news", "data/test.jsonl").stdout.strip() == FIRST
        assert "samerun: error: data.sources.text.dataset: lab/absent" in fetch("lab/absent", "data").stderr
        assert [file.name for file in lab.store.glob("downloads/*/*/data/test*")] == ["test.jsonl"]
        assert "Ask for it on the data set's page." in fetch("lab/gated", "data").stderr
        hub.shutdown()
