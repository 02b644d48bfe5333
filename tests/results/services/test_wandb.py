"""W&B's real client: offline, read back from its own files, and online against a stand-in on loopback."""

import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import made_up_runs
from tests.results.services.loopback import closed_port_url
from tests.results.services.wandb_stand_in import KEY, WandbStandIn
from tests.store import test_rollbacks
from training.results.services import track
from training.settings.services import Wandb
from training.store.checkpoints import METRICS, format_table
from training.store.files import write_text
from training.trainer.tracking.following import followed
from training.trainer.tracking.outbox import Outbox, WandbLog
from training.trainer.tracking.rows import Onlooker

pytest.importorskip("wandb")
poisoned = test_rollbacks.poisoned

# Kills a job and its delivery once the client has started to write its files.
KILLED_JOB = """
import os, signal, sys, threading, time
from pathlib import Path
from tests.results.services.test_wandb import evaluations, open_log, send, steps
folder = Path(sys.argv[1])
threading.Thread(target=send, args=(open_log(folder, "offline"), steps(3000), evaluations(0, 5))).start()
while not list(folder.glob("draft/**/*.wandb")):
    time.sleep(0.005)
os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with WandbStandIn() as server:
        private = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path / "client"))
        for name, value in (server.environment | private).items():
            monkeypatch.setenv(name, value)
        yield server


def open_log(folder, mode):
    settings = Wandb(mode=mode, name="study/{run}", tags=["small"])
    return WandbLog(settings, run_id="r1", run_name="main", config={"seed": 7}, folder=folder)


def send(log, *rows):
    log.outbox.put(*rows)
    return log.deliver()


def steps(last):
    return [{"step": step, "loss": 1 / step, "mfu": None} for step in range(1, last + 1)]


def evaluations(*at, source="web"):
    return [
        {"step": step, "split": "validation", "source": source, "metric": "loss", "value": step + 0.5} for step in at
    ]


def records(path):
    """A `.wandb` file is a LevelDB log of protocol buffers, in blocks of 32 KiB, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pieces = path.read_bytes(), 7, b""
    while position < len(content):
        if (left := -position % 32768) < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def series(history, key):
    return [(row["step"], row[key]) for row in history if key in row]


@pytest.mark.slow
def test_offline_files_hold_each_row_once_after_two_restarts(tmp_path, server):
    first = open_log(tmp_path, "offline")
    assert send(first, steps(10), evaluations(0))
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_JOB, tmp_path],
        cwd=Path(__file__).parents[3],
        start_new_session=True,
        timeout=120,
    )
    assert killed.returncode == -signal.SIGKILL
    assert Outbox(tmp_path).pending(), "the kill came too late to test anything"
    last = open_log(tmp_path, "offline")
    assert last.outbox.ledger()["step"] == 3000
    assert send(last, steps(3005), evaluations(0, 5, 10) + evaluations(5, source="late"))

    parts = sorted(tmp_path.glob("wandb/offline-run-*"))
    found = [record for part in parts for record in records(part / "run-r1.wandb")]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    assert {(r.run.run_id, r.run.display_name, *r.run.tags) for r in found if r.HasField("run")} == {
        ("r1", "study/main", "small")
    }
    assert any(r.metric.glob_name == "*" and r.metric.step_metric == "step" for r in found)
    assert not server.run_ids
    assert open_log(tmp_path, "online").mode == "offline"

    subprocess.run([sys.executable, "-m", "wandb", "sync", *parts], check=True, cwd=tmp_path, timeout=120)
    assert server.run_ids == {"r1"}
    assert open_log(tmp_path, "online").mode == "online"
    for rows in (history, server.history):
        assert series(rows, "train/loss") == [(step, 1 / step) for step in range(1, 3006)]
        assert series(rows, "validation/web/loss") == [(0, 0.5), (5, 5.5), (10, 10.5)]
        assert series(rows, "validation/late/loss") == [(5, 5.5)]


def test_rows_wait_while_wandb_is_down_and_arrive_once(tmp_path, server, monkeypatch, capfd):
    with monkeypatch.context() as outage:
        outage.setenv("WANDB_BASE_URL", closed_port_url())
        log = open_log(tmp_path, "online")
        assert not send(log, steps(3), evaluations(0))
    warning = capfd.readouterr().err
    assert "sent later" in warning
    assert KEY not in warning

    log = open_log(tmp_path, "online")
    log.outbox.put(steps(5), [])
    batches = {batch: batch.read_bytes() for batch in Outbox(tmp_path).pending()}
    assert log.deliver()
    for batch, content in batches.items():  # As after a kill between the upload and its confirmation.
        batch.write_bytes(content)
    assert send(log, steps(6), evaluations(0, 2))

    assert series(server.history, "train/loss") == [(step, 1 / step) for step in range(1, 7)]
    assert series(server.history, "validation/web/loss") == [(0, 0.5), (2, 2.5)]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.slow
def test_rows_that_the_server_rejects_are_kept(tmp_path, server):
    server.accepts_history = False
    log = open_log(tmp_path, "online")
    assert not send(log, steps(3), [])
    server.accepts_history = True
    assert log.deliver()
    assert [row["step"] for row in server.history] == [1, 2, 3]


def with_client(tmp_path, monkeypatch, source):
    (tmp_path / "wandb.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_a_missing_client_only_warns(tmp_path, monkeypatch, capfd):
    with_client(tmp_path, monkeypatch, "raise ImportError")
    assert not send(open_log(tmp_path / "log", "offline"), steps(3), [])
    assert "pip install wandb" in capfd.readouterr().err


@pytest.fixture
def tracked(poisoned):
    """The file and the spec of a finished run that W&B has not been sent. Training is a stand-in."""
    lab = poisoned((), {"rollback": None, "tracking.wandb": {"mode": "offline"}})
    [spec] = lab.run(()).specs
    list(made_up_runs.train(spec.claim, 1, 20, None))
    write_text(file := spec.store / "run.json", spec.model_dump_json(by_alias=True))
    return file, spec


@pytest.mark.slow
def test_a_hanging_client_does_not_hold_up_the_trainer(tracked, tmp_path, monkeypatch, capfd):
    with_client(tmp_path, monkeypatch, "import time; time.sleep(600)")
    attempt = tracked[1].job.begin_attempt("1", 1, 0)
    with followed(tracked[1], attempt):
        attempt.write_note("setup", step=0)
        attempt.write_note("ending", reason="warned")
    assert "W&B has not taken the last rows yet" in capfd.readouterr().err


def test_an_unwritable_folder_only_warns(tracked, capfd):
    file, spec = tracked
    write_text(spec.results / "wandb", "")
    track.run(file, "sent")
    assert "the run goes on" in capfd.readouterr().err
    assert not spec.trajectory.head().result("sent").exists()


def test_batches_of_an_unfinished_sync_are_made_again(tmp_path):
    outbox = Outbox(tmp_path)
    outbox.put(steps(2), [])
    ledger = (outbox.folder / "ledger.json").read_bytes()
    outbox.put(steps(10_005), [])
    (outbox.folder / "ledger.json").write_bytes(ledger)
    assert len(outbox.pending()) == 1
    outbox.put(steps(4), [])
    outbox.put(steps(10_010), [])
    assert [row["step"] for batch in outbox.pending() for row in json.loads(batch.read_text())] == [*range(1, 10_011)]


def test_disabled_writes_nothing(tracked, monkeypatch):
    file, spec = tracked
    monkeypatch.setenv("WANDB_MODE", "disabled")
    track.run(file, "sent")
    assert not (spec.results / "wandb").exists() and not spec.trajectory.head().result("sent").exists()


@pytest.mark.parametrize(
    ("setting", "variable", "mode"),
    [
        ("online", "offline", "offline"),
        ("online", "dryrun", "offline"),
        ("offline", "disabled", "disabled"),
        ("offline", "online", "offline"),
        ("online", "", "online"),
    ],
)
def test_the_environment_only_holds_back(tmp_path, monkeypatch, setting, variable, mode):
    monkeypatch.setenv("WANDB_MODE", variable)
    assert open_log(tmp_path, setting).arguments["mode"] == mode


def rows_in(outbox):
    return list(outbox.take().values())


@pytest.mark.parametrize("every", [1, 7])
def test_steps_that_a_rollback_abandons_are_only_shown_live(poisoned, tmp_path, every):
    """The loss is 9 in steps 20 to 22, and the run goes back to step 17. Training is a stand-in."""
    lab, outbox = poisoned(range(20, 23), {"rollback.max_times": 1}), Outbox(tmp_path)
    onlooker = Onlooker(lab.spec(), outbox, live_after=0)
    for until in (22, None):
        [spec] = lab.run(()).specs
        spec.trajectory.note_rollbacks()
        for _ in made_up_runs.train(spec.claim, 1, every, until):
            onlooker.look()
        if until:
            assert [step for step, _ in series(rows_in(outbox), "train/loss")] == list(range(1, 18))
    healthy = [(step, 3) for step in range(1, 41)]
    assert series(rows_in(outbox), "train/loss") == healthy
    assert series(rows_in(outbox), "live/loss") == [*healthy[:19], (20, 9), (21, 9), (22, 9), *healthy[17:]]


def test_without_exact_a_step_is_settled_by_the_checkpoint_that_a_restart_would_take(poisoned, tmp_path):
    lab, outbox = poisoned((), {"rollback": None, "train.determinism": "repeatable"}), Outbox(tmp_path)
    [spec] = lab.run(()).specs
    list(made_up_runs.train(spec.claim, 1, 5, 10))
    for last, loss in ((13, 2.5), (12, 2.25)):  # two attempts that are killed before their first checkpoint
        attempt = spec.job.begin_attempt("1", 1, 10)
        rows = [{"step": step, "loss": loss} for step in range(11, last + 1)]
        write_text(attempt.staging / "1" / METRICS, format_table(METRICS, rows))
        Onlooker(spec, outbox, live_after=10).look()
    assert series(rows_in(outbox), "train/loss") == [(step, 3) for step in range(1, 11)]
    assert series(rows_in(outbox), "live/loss") == [(11, 2.5), (12, 2.5), (13, 2.5), (11, 2.25), (12, 2.25)]


@pytest.mark.slow
def test_a_run_that_was_deleted_is_logged_whole_under_a_new_id(server, finished_lab):
    finished_lab.set({"tracking.wandb": {}})
    finished_lab.run(("track",))
    [first] = server.run_ids
    server.delete_runs()
    finished_lab.set({"data.test": ["held"]})
    finished_lab.run(("check", "evaluate", "track"))
    assert first not in server.run_ids and len(server.run_ids) == 1
    assert [row["step"] for row in server.history if "train/loss" in row] == list(range(1, 13))
