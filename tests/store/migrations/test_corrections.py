"""Runs that a release has trained wrongly."""

import contextlib
import io
import json
import re
from pathlib import Path

import pytest

from tests.engine.tiny import GROUPED, write_pretrained
from tests.store.migrations.release import LATEST, TEMPLATE, TO_RESULTS, run_release, write_inputs
from tests.support.lab import make_costly, sentences, write_documents
from training.errors import UserError
from training.plan.actions import PREPARATION

pytestmark = pytest.mark.slow

RATE = {"optimizer.lr": 0.01}


def test_it_is_trained_anew_with_one_notice_and_the_old_run_stays(release, new_lab, capsys):
    source = {"path": "chat.jsonl", "messages": "messages", "chat_template": TEMPLATE}
    lab = new_lab(
        {"data.sources.text": source, "data.batching": "packing", "train.steps": 3, "evaluation.inline": True}
    )
    roles = [{"role": "user"}, {"role": "assistant", "weight": 0}, {"role": "user"}, {"role": "assistant"}]
    chats = [
        [role | {"content": part} for role, part in zip(roles, text.split(". "), strict=True)]
        for text in sentences(40, 4)
    ]
    (lab.folder / "chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    run_release(release, lab)
    wrong, [old_weights] = lab.outcome(), lab.store.glob("runs/*/*/steps/*/weights")

    lab.set({"on_code_change": "keep"})
    assert {action.stage for action in lab.stale()} <= {"export", "publish", "plots", "report"}
    lab.set({"on_code_change": "protect"})
    make_costly(lab, hours=2)
    with pytest.raises(UserError, match=r"loss mask of source text wrong, and 2.0 device-hours are at stake"):
        lab.run_to_results()

    lab.set({"on_code_change": "retrain"})
    lab.run_to_results()
    lab.run_to_results()
    assert capsys.readouterr().err.count("so it is trained anew. The old run stays") == 1
    assert lab.outcome() != wrong and lab.samerun("gc", "--delete") == 0 and old_weights.is_dir()
    lab.set({"on_code_change": "keep"})
    lab.run_to_results()
    assert lab.outcome() == wrong and lab.attempts() == 2


@pytest.mark.parametrize("release", [LATEST], indirect=True)
def test_each_corrected_run_is_stale_and_says_why_and_the_others_stay_finished(release, new_lab):
    chat = {"data.sources.text": {"path": "chat.jsonl", "messages": "messages", "chat_template": TEMPLATE}}
    tuned = {"model": {"pretrained": "base"}}
    reasons = {
        "cut its examples apart": chat | {"data.sequence_length": 96},
        "cut off the examples": chat
        | {"data.batching": "padding", "data.max_too_long": 0.9, "data.sequence_length": 44},
        "rate of pretraining": tuned,
        "rope_theta": RATE
        | {"model": {"pretrained": "base", "settings": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}},
        "balancing loss": {"model": {"architecture": "mixtral", "settings": GROUPED | {"intermediate_size": 40}}},
        "all splits": {"data.sources.text": {"path": "set"}},
        "tokens or the loss mask": {"data.sources.text": {"path": "stories.txt"}},
    }
    runs = {f"wrong-{number}": run for number, run in enumerate(reasons.values())}
    right = {"tuned": tuned | RATE, "whole": chat | {"data.batching": "whole", "data.sequence_length": 80}}
    released = {
        name: {key: value for key, value in run.items() if "too_long" not in key}
        for name, run in (runs | right).items()
    }
    lab = new_lab({"train.steps": 1, "data.validation": [], "data.mixture": ["text"], "runs": released})
    lab.set({"optimizer": {}})
    write_inputs(lab)
    write_pretrained(lab.folder / "base", "llama", vocab_size=300, rope_theta=5e5)
    for split in ("train", "test"):
        write_documents(lab.folder / f"set/{split}.jsonl", 30, seed=len(split))
    (lab.folder / "stories.txt").write_text("\n<|endoftext|>\n".join(sentences(30, 5)))
    run_release(release, lab, *TO_RESULTS[:-2])
    lab.set({"runs": runs | right})
    with contextlib.redirect_stderr(said := io.StringIO()):
        lab.run(PREPARATION)
    assert {action.spec.name for action in lab.stale() if action.stage == "train"} == set(runs)
    for name, reason in zip(runs, reasons, strict=True):
        assert re.search(f"run {name}: an earlier samerun .*{reason}.*The old run stays", said.getvalue()), name
    weights = set(lab.store.glob("runs/*/*/steps*/*/weights"))
    assert lab.samerun("gc", "--delete") == 0 and all(map(Path.exists, weights)) and len(weights) == len(released)


@pytest.mark.parametrize("release", [LATEST], indirect=True)
def test_a_run_from_a_wrongly_merged_adapter_starts_anew_from_the_right_model(release, new_lab, capsys):
    child = {"from": {"run": "adapter", "load": "weights"}, "optimizer.lr": 1e-12, "train.steps": 1}
    lab = new_lab({"model": {"pretrained": "base"}, "train.steps": 4, "evaluation.inline": True})
    lab.set({"runs": {"adapter": {"peft": {"targets": ["lm_head"]}}, "child": child}})
    write_pretrained(lab.folder / "base", "llama", vocab_size=300, tie_word_embeddings=True)

    def gap():
        adapter, child = (
            next(float(row["value"]) for row in lab.table("evaluations.csv", run) if row["metric"] == "loss")
            for run in ("adapter", "child")
        )
        return abs(child - adapter)

    run_release(release, lab, *TO_RESULTS)
    assert gap() > 1e-3
    lab.set({"on_code_change": "keep"})
    assert not [action for action in lab.stale() if action.stage == "train"]
    lab.set({"on_code_change": "protect"})
    lab.run_to_results()
    assert "run child: an earlier samerun started it from an adapter" in capsys.readouterr().err
    assert gap() < 1e-5 and lab.attempts() == 3
