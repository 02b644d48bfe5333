"""A run that meets garbage in its data, with a real trainer. `tests/store/test_rollbacks.py` has the rarer ways."""

import json
import random
import re
import signal

import pytest

from training.engine.loop.feed import Feed

SETTINGS = {
    "data.batching": "padding",  # a document is a row, and all are cut to one length, so the garbage moves none
    "train.steps": 24,
    "optimizer.lr": 0.03,
    "checkpoint": {"every_steps": 2, "keep_last": 1},
    "evaluation": {"every_steps": 6, "samples": 4},
}
POISONED = (13, 14, 15)
OWN_MODEL = """
import weakref

import torch

ALIVE = weakref.WeakSet()


class Net(torch.nn.Module):
    def __init__(self, vocab_size, poisons=()):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(vocab_size, 8), torch.nn.Linear(8, vocab_size)
        self.poisons = poisons

    def forward(self, input_ids, position_ids=None):
        ALIVE.add(self)
        print(f"{len(ALIVE)} in memory", flush=True)
        factors = torch.tensor([torch.nan if row in self.poisons else 1 for row in input_ids.tolist()])
        return self.head(self.embedding(input_ids)) * factors[:, None, None]
"""


def poison(lab):
    """Returns the lines that hold garbage, by the step that gets them."""
    lab.run(("train_tokenizer", "tokenize"))
    feed, file, pick = Feed(lab.spec()), lab.folder / "train.jsonl", random.Random(0)
    lines, places = file.read_text().splitlines(), {}
    for step in POISONED:
        spans = [span for [span] in feed.rows(step)]
        places[step] = {len(shard.file.starts_between(0, start)) + 1 for shard, start, _ in spans}
        for line in places[step]:
            lines[line - 1] = json.dumps({"text": "".join(pick.choices("0123456789#%&/=?", k=60))})
    file.write_text("\n".join(lines) + "\n")
    return places


@pytest.mark.slow
def test_a_poisoned_run_recovers_with_the_bits_of_skips_written_by_hand(new_lab, faults, monkeypatch, capsys):
    lab = new_lab(SETTINGS | {"rollback": {"patience_steps": 3, "margin_steps": 1, "window_steps": 5}})
    places = poison(lab)
    lab.set({"resources.devices_per_node": 2})
    faults.set_trap("os.rename", r"-> .*/steps-\w+/0+12-", signal.SIGUSR2)  # a preemption, in the middle of the spike
    lab.run_to_results()
    monkeypatch.undo()  # jobs without faults start faster

    manifest = lab.manifest()
    assert manifest["rollbacks"] == [{"detected_at": 15, "back_to": 11, "skip_steps": [[12, 16]]}]
    assert [each["reason"] for each in manifest["allocations"]] == ["preempted", "finished"]  # none for going back
    assert all("are cut" in warning for warning in manifest["warnings"])
    assert "from step 10 on" in lab.spec().job.attempts()[1].log().read_text()  # kept in spite of `keep_last`
    abandoned = lab.table("abandoned.csv")
    assert [(row["step"], row["rollback"]) for row in abandoned] == [(str(step), "1") for step in range(12, 16)]
    assert {action.stage for action in lab.stale()} == {"plots", "report"}
    assert lab.samerun("gc", "--delete") == 0
    assert not any(each.occupies("weights") for each in lab.spec().claim.abandoned())

    capsys.readouterr()
    assert lab.samerun("inspect") == 0
    shown = capsys.readouterr().out
    assert {int(line) for line in re.findall(r"source text: train.jsonl, line (\d+)", shown)} == places[13]
    losses = [float(loss) for loss in re.findall(r"row \d: loss ([\d.]+)", shown)]
    assert losses == sorted(losses, reverse=True)
    assert lab.samerun("inspect", "--rollback", "1", "--step", "12") == 0
    losses = [float(loss) for loss in re.findall(r"row \d: loss ([\d.]+)", capsys.readouterr().out)]
    assert abs(sum(losses) / 6 - float(abandoned[0]["loss"])) < 1e-3  # step 12 was trained from the same weights
    lab.set({"rollback.max_times": 5})  # the same rollback, noted under other rules
    assert lab.samerun("inspect") == 0
    assert capsys.readouterr().out == shown
    assert "abandoned steps 12 to 15" in lab.samerun("inspect", "--rollback", "1", "--step", "11")

    assert lab.samerun("verify", "--rollback", "1", "--ranks", "1") == 0
    assert "steps 1 to 15 on 1 rank(s) give the same bits" in capsys.readouterr().out

    by_hand = new_lab(SETTINGS | {"data.skip_steps": manifest["rollbacks"][0]["skip_steps"]})
    (by_hand.folder / "train.jsonl").write_bytes((lab.folder / "train.jsonl").read_bytes())
    by_hand.run_to_results()
    assert by_hand.everything() == lab.everything()
    assert by_hand.manifest()["fingerprints"] == manifest["fingerprints"]


def test_a_loss_that_is_not_finite_up_to_the_limit(new_lab, capsys):
    rules = {"max_times": 1, "patience_steps": 1, "margin_steps": 1, "min_rise": 9}
    lab = new_lab({"model": {"architecture": "net.py:Net"}, "rollback": rules, "data.validation": []})
    (lab.folder / "net.py").write_text(OWN_MODEL)
    lab.run(("train_tokenizer", "tokenize"))
    feed = Feed(lab.spec())
    lab.set(
        {"model.settings": {"poisons": [feed.read(step).micro_batches[0].input_ids[4].tolist() for step in (4, 9)]}}
    )
    lab.run_to_results()

    manifest = lab.manifest()
    assert manifest["rollbacks"] == [{"detected_at": 4, "back_to": 2, "skip_steps": [[3, 5]]}]
    assert [row["batch"] for row in lab.table("metrics.csv")] == ["1", "2", "6", "7", "8", "9"]
    assert (manifest["state"], len(manifest["allocations"])) == ("diverged", 1)
    assert "again at step 6, when no rollback was left" in manifest["warnings"][-1]
    # On a GPU there would be no room for the abandoned model beside the new one.
    assert set(re.findall(r"(\d+) in memory", lab.spec().job.attempts()[0].log().read_text())) == {"1"}
    capsys.readouterr()
    assert lab.samerun("inspect") == 0
    losses = re.findall(r"row (\d): loss (\S+),", capsys.readouterr().out)
    assert losses[0] == ("5", "nan") and [loss for _, loss in losses].count("nan") == 1
