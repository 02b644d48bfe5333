"""Which lines are printed where the output is no terminal, and which runs get a line where room is short."""

from itertools import pairwise

import pytest
from rich.console import Console

from training.launch.terminal import board as board_module
from training.launch.terminal.board import Board
from training.launch.terminal.live import live_table
from training.launch.terminal.table import at_most


def train(board, run, steps, on_step=lambda: None):
    for step in range(1, steps + 1):
        board.progress(run, steps, {"step": step, "loss": 2.5, "tokens_per_second": 1e4, "eta_seconds": steps - step})
        board.relay(f"samerun: {run}: validation loss at step {step}: 3.2500")
        on_step()


@pytest.mark.parametrize(("runs", "lines_each"), [(1, 9), (6, 3), (100, 3)])
def test_a_short_run_gets_a_few_lines_and_always_its_last(capsys, runs, lines_each):
    board = Board()
    for number in range(runs):
        board.update(f"lr={number}", steps=200)
    train(board, "lr=0", 200)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2 * lines_each
    assert lines[-2:] == [
        "samerun: lr=0: step 200/200  loss 2.5000  10,000 tokens/s",
        "samerun: lr=0: validation loss at step 200: 3.2500",
    ]


def test_an_evaluation_that_ends_late_does_not_pass_for_the_latest(capsys):
    board = Board()
    board.update("main", steps=40)
    for step in (10, 40, 20):
        board.relay(f"samerun: main: validation loss at step {step}: {100 / step}")
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == ["10.0", "2.5"]
    assert board.runs["main"]["validation_loss"] == 2.5


def test_a_long_run_is_never_silent_for_long(capsys, monkeypatch):
    minutes = []
    monkeypatch.setattr(board_module.time, "monotonic", lambda: 60 * len(minutes))
    train(Board(), "main", 800, lambda: minutes.append(1))
    steps = [int(line.split()[3].split("/")[0]) for line in capsys.readouterr().err.splitlines() if "tokens/s" in line]
    assert max(later - earlier for earlier, later in pairwise(steps)) == 5
    assert len(steps) < 800 / 4


def test_warnings_are_shown_once_also_beside_a_live_table(capsys):
    board = Board()
    board.is_live = True
    train(board, "main", 5)
    board.waits("main", "queued", "job 7: it waits for Priority")
    for line in ("samerun: warning: [/few] tokens", "a library's noise", "samerun: warning: [/few] tokens"):
        board.relay(line)
    assert capsys.readouterr().err == "samerun: warning: [/few] tokens\n"
    assert (board.runs["main"]["validation_loss"], board.runs["main"]["state"]) == (3.25, "queued")


def test_running_and_failed_runs_keep_their_line_where_room_is_short():
    states = ["finished", "running", "pending", "finished", "failed"]
    shown, others = at_most(2, [{"state": state} for state in states])
    assert [run["state"] for run in shown] == ["running", "failed"]
    assert others == "and 3 more: 2 finished, 1 pending"


def test_side_jobs_that_wait_for_the_same_reason_get_one_line_or_a_note_under_the_table(capsys):
    board = Board()
    board.jobs = {1: "evaluate a", 2: "evaluate b", 3: "export a"}
    for label in board.jobs.values():
        board.job_waits(label.split()[0], label, "it waits for Priority")
    assert capsys.readouterr().err.splitlines() == [
        f"samerun: {label}: it waits for Priority" for label in ("evaluate a", "export a")
    ]
    board.is_live = True
    for label, why in (("evaluate a", None), ("evaluate b", "it is held"), ("export a", None)):
        board.job_waits(label.split()[0], label, why)
    assert (capsys.readouterr().err, board.jobs_line()) == ("", "now: evaluate a, evaluate b (it is held), export a")


@pytest.mark.parametrize(
    ("width", "figures"), [(120, "7 200 2.5000 3.2500 10,000 0:01:30"), (80, "7 200 2.5000 0:01:30")]
)
def test_a_long_name_does_not_push_the_time_left_off_the_screen(width, figures):
    run = {"run": "lr=0.001,weight_decay=0.1,seed=1234", "state": "running", "step": 7, "steps": 200, "loss": 2.5}
    run |= {"validation_loss": 3.25, "tokens_per_second": 1e4, "eta_seconds": 90}
    row = live_table(Console(width=width, height=24), lambda: [run]).get_renderable().plain.splitlines()[1]
    assert len(row) <= width and row.split()[2:] == figures.split()
