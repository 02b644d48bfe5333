"""A batch that makes the loss non-finite, the way past it, and what `verify` says of a run that is not repeatable."""

import pytest

from training.engine.loop.feed import Feed

pytestmark = pytest.mark.slow

OWN_MODEL = """
from pathlib import Path

import torch


class Net(torch.nn.Module):
    def __init__(self, vocab_size, poison=None):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(vocab_size, 8), torch.nn.Linear(8, vocab_size)
        self.poison = poison

    def forward(self, input_ids, position_ids=None):
        factor = float(Path("factor").read_text())
        return self.head(self.embedding(input_ids)) * (torch.nan if input_ids.tolist() == self.poison else factor)
"""


def test_skipping_the_batch_goes_on_from_the_checkpoint_before(new_lab, capsys):
    lab = new_lab({"model": {"architecture": "net.py:Net"}, "checkpoint": {"every_steps": 3, "keep_last": 1}})
    (lab.folder / "net.py").write_text(OWN_MODEL)
    (lab.folder / "factor").write_text("1")
    lab.run(("train_tokenizer", "tokenize"))
    lab.set(
        {
            "model.settings": {
                "poison": Feed(lab.spec(), lambda step: [(2, 2)]).read(8).micro_batches[0].input_ids.tolist()
            }
        }
    )

    lab.run_to_results()
    manifest = lab.manifest()
    assert (manifest["state"], manifest["step"], len(manifest["allocations"])) == ("diverged", 8, 1)
    assert lab.table("metrics.csv")[-1]["loss"] == "nan"
    assert lab.spec().trajectory.resume_step() == 6
    assert {action.stage for action in lab.stale()} == {"plots", "report"}

    lab.set({"rollback": {"patience_steps": 1, "margin_steps": 1}})
    assert (lab.spec().trajectory.skips, lab.spec().trajectory.resume_step()) == (((7, 9),), 6)

    lab.set({"rollback": None, "data.skip_steps": [[7, 8]]})
    lab.run_to_results()
    assert lab.manifest()["state"] == "finished"
    assert lab.manifest()["allocations"][-1]["first_step"] == 7
    assert [int(row["batch"]) for row in lab.table("metrics.csv")] == [1, 2, 3, 4, 5, 6, 9, 10, 11, 12, 13, 14]

    (lab.folder / "factor").write_text("1.001")  # an input that no fingerprint sees
    capsys.readouterr()
    assert lab.samerun("verify") == 1
    report = capsys.readouterr().out
    assert "first difference is at step 7" in report
    assert "the first is embedding.weight" in report
