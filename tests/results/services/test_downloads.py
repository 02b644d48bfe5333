"""A model's downloads, through the real client and a stand-in for the Hub that is slow, busy or gone."""

import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from training import hub_patience
from training.errors import UserError
from training.launch.stages import fetch
from training.plan.inputs import MODEL_FILES, TOKENIZER_FILES
from training.store.downloads import COMPLETE, can_be_trusted
from training.store.entries import SEAL, is_whole, seal

COMMIT = "a" * 40
FILES = {name: name.encode() for name in ("config.json", "model.safetensors", "tokenizer.json")}


class DownloadsStandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        path, headers = self.path.partition("?")[0], {"X-Repo-Commit": COMMIT}
        if "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(text), "oid": COMMIT} for name, text in FILES.items()]
            time.sleep(self.server.delays.pop(0) if self.server.delays else 0)
            content = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            content = json.dumps({"id": "lab/model", "sha": COMMIT}).encode()
        else:
            content = FILES[path.rpartition("/")[2]]
            time.sleep(0.05)
        status, more = self.server.refusals.pop(0) if self.server.refusals else (200, {})
        self.send_response(status)
        for name, value in (headers | more | {"ETag": hashlib.sha1(content).hexdigest()}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), DownloadsStandIn) as server:
        server.refusals, server.delays = [], []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        files = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.fixture
def download(tmp_path):
    def download(patterns):
        folder = tmp_path / "downloads" / str(len(patterns))
        fetch.run("model.pretrained", "model", "lab/model", None, patterns, [], tmp_path / "commit.json", folder)
        assert is_whole(folder) and can_be_trusted(folder, patterns)
        return folder

    return download


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name not in (SEAL, COMPLETE))


def test_a_model_and_its_tokenizer_can_be_fetched_at_once(hub, download):
    hub.delays = [0, 0.15]  # the second learns of its files when the first has its config
    with ThreadPoolExecutor() as pool:
        folders = list(pool.map(download, (MODEL_FILES, TOKENIZER_FILES)))
    assert list(map(names, folders)) == [["config.json", "model.safetensors"], ["config.json", "tokenizer.json"]]


def test_one_that_was_sealed_without_a_file_is_fetched_again_and_a_whole_one_needs_no_hub(hub, download):
    model, tokenizer = download(MODEL_FILES), download(TOKENIZER_FILES)
    for file in (model / COMPLETE, tokenizer / COMPLETE, model / "config.json"):
        file.unlink()
    seal(model)
    assert is_whole(model) and not can_be_trusted(model, MODEL_FILES)
    hub.refusals = [(401, {})] * 2
    assert download(TOKENIZER_FILES) == tokenizer
    with pytest.raises(UserError, match="cannot be fetched"):
        download(MODEL_FILES)
    assert "config.json" in names(download(MODEL_FILES))


def test_it_waits_as_long_as_the_hub_asks(hub, download, monkeypatch):
    pauses = []
    monkeypatch.setattr(hub_patience, "time", SimpleNamespace(sleep=pauses.append, time=lambda: 1_000_000_000))
    date = {"Retry-After": "Sun, 09 Sep 2001 01:47:00 GMT"}
    hub.refusals = [(429, {"Retry-After": "7"}), (503, date), (429, {"RateLimit": '"api";r=0;t=55'}), (502, {})]
    download(MODEL_FILES)
    assert pauses == [7, 20, 56, 16]
