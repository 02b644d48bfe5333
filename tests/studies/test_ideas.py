"""The settings of docs/ideas.md and docs/fine-tuning.md, through the planner and real trainers."""

import json
import math
import re
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import load_model as load_safetensors

from tests.support.lab import REPOSITORY, edit, sentences
from training.engine.loop.feed import Feed
from training.errors import UserError
from training.launch.stages.export import write_export
from training.plan.trunks import Legs
from training.settings.user_code import load_definition

OWN_CODE = {
    "model": {"architecture": "my/net.py:Net", "settings": {"width": 8, "depth": 2}},
    "objective": {"name": "my/loss.py:Focal", "settings": {"gamma": 1}},
    "train": {"steps": 8, "batch_ramp": {0: 6, 5: 8}, "micro_batch_size": 2, "determinism": "exact", "ema": 0.7},
    "evaluation.every_steps": 4,
    "export.ema": True,
}
MORE_PROBES = """

def sizes(model, batch):
    import torch
    from layers import GatedConvolution

    torch.rand(9)
    batch.input_ids.zero_()
    blocks = sum(isinstance(module, GatedConvolution) for module in model.modules())
    return {"blocks": blocks, "norm": model.blocks[0].convolution.weight.norm()}


def broken(model, batch):
    return model(batch.input_ids[0])[9, 9, 9, 9]


def meddling(model, batch):
    model.blocks[0].norm.weight.data.mul_(2)
    return 0
"""


def with_own_code(new_lab, changes):
    lab = new_lab(OWN_CODE | changes)
    shutil.copytree(REPOSITORY / "experiments/own_code", lab.folder / "my")
    with (lab.folder / "my/probes.py").open("a") as file:
        file.write(MORE_PROBES)
    return lab


def probes(*names):
    return {name: {"function": f"my/probes.py:{name}", "every_steps": 2} for name in names}


def logs(lab, run="main"):
    return "".join(attempt.log().read_text() for attempt in lab.spec(run).job.attempts())


@pytest.mark.slow
def test_own_code_an_average_and_a_ramp_resume_on_other_ranks_and_probes_change_nothing(new_lab):
    plain = with_own_code(new_lab, {"evaluation.inline": False, "monitor.norms_every_steps": 1})
    plain.run_to_results()
    lab = with_own_code(new_lab, {"evaluation.inline": True, "train.steps": 4})
    lab.run_to_results()
    lab.set({"monitor.probes": probes("sizes", "broken", "entropy")})
    replay, *rest = lab.stale()
    assert replay.spec.trajectory.retrace and [action.stage for action in rest] == ["publish", "plots", "report"]
    lab.set({"train.steps": 8, "resources.devices_per_node": 3})
    lab.run_to_results()
    assert lab.everything()[:2] == plain.everything()[:2]

    metrics = lab.table("metrics.csv")
    assert [int(row["tokens_seen"]) // 16 for row in metrics] == [6, 12, 18, 24, 30, 38, 46, 54]
    assert lab.manifest()["data"]["sources"][0]["tokens_taken"] == 54 * 16
    assert all(float(row["perplexity"]) == math.exp(float(row["cross_entropy"])) for row in metrics)
    last = {row["metric"]: float(row["value"]) for row in lab.table("evaluations.csv") if row["step"] == "8"}
    assert last["loss"] < last["ema_loss"] < last["ema_cross_entropy"]

    measured = {(row["step"], row["name"]): float(row["value"]) for row in lab.table("probes.csv")}
    assert set(measured) == {(step, name) for step in "2468" for name in ("sizes.blocks", "sizes.norm", "entropy")}
    weight = ("6", "blocks.0.convolution.weight", "weight")
    [norm] = [row for row in plain.table("norms.csv") if (row["step"], row["parameter"], row["tensor"]) == weight]
    assert (measured["6", "sizes.blocks"], measured["6", "sizes.norm"]) == (2, pytest.approx(float(norm["l2"])))
    assert logs(lab).count("monitor.probes.broken failed at step") == 1

    exported = lab.results / "runs/main/model"
    described = json.loads((exported / "model.json").read_text())
    model = load_definition(f"{exported}/{described['class']}", "")(**described["arguments"])
    spec = lab.spec()
    write_export(spec, spec.trajectory.final(), lab.folder / "raw", merge=False, averaged=False)
    lab.set({"train.steps": 9, "monitor.probes": {"entropy": probes("entropy")["entropy"] | {"every_steps": 9}}})
    lab.run_to_results()
    load_safetensors(model, lab.folder / "raw/model.safetensors")
    ids = torch.tensor(Feed(lab.spec()).read(9).micro_batches[0].input_ids[:2])
    entropy = torch.distributions.Categorical(logits=model(ids)).entropy().mean().item()
    assert float(lab.table("probes.csv")[-1]["value"]) == pytest.approx(entropy, rel=1e-5)
    assert (lab.folder / "raw/model.safetensors").read_bytes() != plain.outcome()[1]

    assert plain.samerun("bundle") == 0
    with tarfile.open(plain.results / "bundle.tar.gz") as archive:
        assert {name for name in archive.getnames() if name.startswith("my/")} == {
            "my/net.py",
            "my/layers.py",
            "my/loss.py",
        }
    edit(plain.folder / "my/layers.py", "The block", "A block")
    assert "train" not in {action.stage for action in plain.stale()}
    plain.set({"train.steps": 10, "monitor.probes": probes("meddling")})
    with pytest.raises(UserError, match=r"monitor\.probes\.meddling: it changed the model's weights"):
        plain.run_to_results()
    edit(plain.folder / "my/layers.py", "reach: int = 4", "reach: int = 3")
    assert plain.spec().trajectory.resume_step() == 0
    plain.set({"monitor.probes": probes("entropi")})
    with pytest.raises(UserError, match=r"probes\.entropi\.function: my/probes\.py does not define entropi"):
        plain.stale()


def test_runs_share_their_steps_and_one_check_until_their_ramps_part(new_lab):
    ramps = {"flat": {}, "early": {"train.batch_ramp": {0: 6, 4: 8}}, "late": {"train.batch_ramp": {0: 6, 7: 8}}}
    others = {"z": {"objective.z_loss": 0.1}, "wide": {"model.settings.hidden_size": 32}}
    lab = new_lab({"runs": ramps | others})
    plan = lab.run(())
    assert {leg.spec.name: leg.begin for leg in Legs(plan.runs).all} == {
        "flat": 0,
        "early": 4,
        "late": 7,
        "z": 0,
        "wide": 0,
    }
    assert [action.label for action in plan.actions if action.stage == "check"] == [
        "check data and model of flat and 4 more"
    ]
    lab.set({"runs.wide": {"model.settings.hiden_size": 32}})
    with pytest.raises(UserError, match=r"run wide: model\.settings\.hiden_size"):
        lab.run(("train_tokenizer", "tokenize", "check"))


PAIRS = {"path": "pairs.jsonl", "prompt": "{start}", "chosen": " {good}", "rejected": " {bad}"}
TUNED = {
    "data.sequence_length": 32,
    "from": {"run": "base", "load": "weights"},
    "data": {
        "sources": {"pairs": PAIRS},
        "mixture": ["pairs"],
        "validation": [],
        "holdout": 0.2,
        "batching": "padding",
    },
    "objective": {"name": "dpo"},
    "evaluation.at_start": True,
}


@pytest.mark.slow
def test_dpo_scores_each_pair_once_with_the_starting_model_also_after_a_resume(new_lab, capsys):
    labs = [
        new_lab({"train.steps": 4, "runs": {"base": {}, "tuned": TUNED}, "evaluation.inline": each})
        for each in (False, True)
    ]
    plain, lab = labs
    for each in labs:
        records = [
            {"start": f"{n}:", "good": text[:20], "bad": text[20::-1]} for n, text in enumerate(sentences(60, 3))
        ]
        (each.folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    plain.run_to_results()
    lab.set({"runs.tuned": TUNED | {"train.steps": 2}})
    lab.run_to_results()
    held_out = int(next(row["value"] for row in lab.table("evaluations.csv", "tuned") if row["metric"] == "pairs"))
    trained, validated = lab.manifest("tuned")["data"]["sources"]
    not_counted = validated["set_aside"]
    assert (trained["documents"], validated["documents"]) == (60 - held_out - not_counted, held_out)
    assert lab.samerun("inspect", "tuned", "--step", "1") == 0
    assert re.findall(r"--- pair 1, (\w+)", capsys.readouterr().out) == ["chosen", "rejected"]
    assert f"scored {12 + held_out} new pairs" in logs(lab, "tuned")
    lab.set({"runs.tuned": TUNED | {"resources.devices_per_node": 3}})
    lab.run_to_results()
    assert "from step 2 on 3 rank(s)" in logs(lab, "tuned") and "scored 12 new pairs" in logs(lab, "tuned")
    assert lab.outcome("tuned") == plain.outcome("tuned")

    metrics = lab.table("metrics.csv", "tuned")
    assert float(metrics[0]["loss"]) == pytest.approx(math.log(2), abs=1e-5) and metrics[0]["perplexity"] == ""
    inline, by_job = (
        {(row["step"], row["metric"]): float(row["value"]) for row in each.table("evaluations.csv", "tuned")}
        for each in (lab, plain)
    )
    assert inline["0", "loss"] == pytest.approx(math.log(2), abs=1e-5) and inline["4", "accuracy"] == 1
    assert {key: inline[key] for key in by_job} == by_job
    assert lab.samerun("gc", "--delete") == 0
    lab.set({"runs.tuned": TUNED | {"objective": {"name": "dpo", "beta": 0.5}}})
    lab.run()
    assert "scored 0 new pairs" in logs(lab, "tuned") and lab.outcome("tuned") != plain.outcome("tuned")
    assert lab.samerun("verify", "tuned") == 0


@pytest.mark.slow
def test_a_split_run_learns_from_a_teacher_whose_files_are_part_of_it(new_lab):
    lab = new_lab({"train.steps": 2, "evaluation.inline": False})
    lab.run_to_results()
    shutil.copytree(lab.results / "runs/main/model", lab.folder / "teacher")
    objective = {"name": "distill", "teacher": "teacher", "weight": 1}
    lab.set(
        {"model": {"pretrained": "teacher"}, "tokenizer": None, "objective": objective, "train.context_parallel": 2}
    )
    with pytest.raises(UserError, match="the number of ranks must be a multiple of it, and it is 1"):
        lab.run(())
    lab.set({"resources.devices_per_node": 2})
    lab.run_to_results()
    first, second = lab.table("metrics.csv")
    [validated] = [float(row["value"]) for row in lab.table("evaluations.csv") if row["metric"] == "kl"]
    assert float(first["kl"]) == 0 < float(second["cross_entropy"]) and validated > 0  # it began as its teacher
    assert lab.samerun("plan") == 0
    shutil.copytree(lab.folder / "teacher", lab.folder / "moved")
    lab.set({"objective.teacher": "moved"})
    assert not lab.run(()).runs["main"].lacks_steps
    shutil.copyfile(lab.results / "runs/main/model/model.safetensors", lab.folder / "moved/model.safetensors")
    assert lab.run(()).runs["main"].lacks_steps
