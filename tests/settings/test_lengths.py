"""Two real runs whose lengths follow from the model, and what `samerun diff` says of them."""

import json
import math
import shutil

import pytest
from safetensors.numpy import load_file

from tests.support.lab import edit
from tests.support.studies import steps_executed
from training.store.files import read_json, write_json

pytestmark = pytest.mark.slow

TOKENS_PER_STEP = 6 * 16


def test_lengths_by_size_share_their_trunk_and_diff_finds_where_they_part(new_lab, capsys):
    runs = {"short": {"train.tokens_per_parameter": 0.08}, "long": {"train.flops": 9e7}}
    schedule = {"name": "wsd", "warmup_steps": 2, "cooldown_ratio": 0.3}
    lab = new_lab({"runs": runs, "schedule": schedule, "evaluation.inline": True})
    lab.run_to_results()

    weights = load_file(lab.results / "runs/short/model/model.safetensors")
    multiplied = sum(each.size for name, each in weights.items() if each.ndim == 2 and "embed" not in name)
    short = math.ceil(0.08 * sum(each.size for each in weights.values()) / TOKENS_PER_STEP)
    long = math.ceil(9e7 / (6 * multiplied + 12 * 16 * 16) / TOKENS_PER_STEP)
    assert short < 12 < long  # the inherited train.steps is no limit
    assert [len(lab.table("metrics.csv", run)) for run in runs] == [short, long]
    cooldown = round(0.3 * short)
    assert steps_executed(lab) == long + cooldown

    def diff(*words):
        capsys.readouterr()
        assert lab.samerun("diff", *words) == 0
        return " ".join(capsys.readouterr().out.split())

    said = diff("short", "tiny/long")
    assert "train.tokens_per_parameter 0.08 null train.flops null 90000000.0 The same in both: data, code." in said
    trunk = short - cooldown + 1  # a cooldown's first step still has the full rate
    assert f"agree up to step {trunk} and part at step {trunk + 1}: A B lr 0.00666" in said

    copy = shutil.copytree(lab.results / "runs/short", lab.folder / "results/copy/runs/main", symlinks=True)
    assert diff("copy", "short").endswith(f"up to step {short}. Their models have the same bits.")
    manifest = lab.manifest("short")
    manifest["fingerprints"]["data"]["text"] = "other-text"
    manifest["fingerprints"]["code"]["train"] = "other-code"
    lineage = lab.spec("short").trajectory.lineage
    for file, name in {"code.json": "training/engine/loop", "source.json": "training/engine/loop/loop.py"}.items():
        write_json(lineage.with_name("edited") / file, read_json(lineage / file) | {name: "another digest"})
    manifest["stored_as"]["checkpoint"] = manifest["stored_as"]["checkpoint"].replace(lineage.name, "edited")
    (copy / "manifest.json").write_text(json.dumps(manifest))
    edit(copy / "metrics.csv", lab.table("metrics.csv", "short")[2]["loss"], "9.5")
    for part in ("source text other-text", "train other-code", "both: settings.", "part at step 3: A B loss 9.5"):
        assert part in diff("copy", "short")
    assert "The files that differ: training/engine/loop/loop.py The same" in diff("copy", "short")
    assert "name one of tiny/long tiny/short" in lab.samerun("diff", "tiny", "copy")
    assert "no run lnog has results; there are copy/main" in lab.samerun("diff", "short", "lnog")

    lab.set({"runs": {"short": {"train.steps": short}, "long": {"train.steps": long}}})
    assert [action.label for action in lab.stale() if action.stage == "train"] == []
