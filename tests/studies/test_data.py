"""What a kind of data or model does to a whole run."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.support import NumberedBatches
from tests.support.lab import sentences
from training.trainer.tracking.outbox import Outbox
from training.trainer.tracking.rows import Onlooker


def test_text_a_flat_file_and_input_ids_give_the_same_weights(finished_lab):
    lab = finished_lab
    model, before = lab.results / "runs/main/model", lab.outcome()
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.save_pretrained(lab.folder / "tokenizer")
    rows = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in sentences(200, seed=1)]
    np.concatenate(rows).astype(np.uint16).tofile(lab.folder / "train.bin")
    (lab.folder / "ids.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    sources = {"flat": {"path": "train.bin", "dtype": "uint16"}, "rows": {"path": "ids.jsonl"}}
    runs = {name: {"data.sources.text": source | {"format": "tokens"}} for name, source in sources.items()}
    lab.set({"tokenizer": {"pretrained": "tokenizer"}, "runs": runs, "evaluation": {"inline": True, "samples": 2}})
    lab.run_to_results()
    assert lab.outcome("flat") == lab.outcome("rows") == before


@pytest.mark.slow
def test_experts_are_watched_without_a_change_of_bits_on_whole_documents(new_lab, tmp_path):
    experts = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    lab = new_lab({"model.architecture": "mixtral", "data.batching": "whole", "data.sequence_length": 64})
    lab.set({f"model.settings.{key}": value for key, value in experts.items()})
    lab.set({"evaluation.inline": True, "train.steps": 3, "monitor.experts_every_steps": None})
    watched = new_lab(lab.settings.values | {"runs": {"main": {}, "longer": {"train.steps": 4}}})
    watched.set({"monitor": {"experts_every_steps": 2}, "resources": {"device": "cpu", "devices_per_node": 2}})
    for each in (lab, watched):
        each.run_to_results()
    assert watched.outcome() == lab.outcome() and not (lab.results / "runs/main/experts.csv").exists()

    _, fourth = watched.table("experts.csv", "longer")  # measured before the update, so on the weights of step 3
    batch = NumberedBatches(lab.spec().data).micro_batch(3, 0, 2)
    model = AutoModelForCausalLM.from_pretrained(lab.results / "runs/main/model")
    inputs = {"input_ids": torch.tensor(batch.input_ids), "position_ids": torch.tensor(batch.position_ids)}
    output = model(**inputs, output_router_logits=True, use_cache=False)
    loads = torch.bincount(output.router_logits[0].topk(2).indices.flatten(), minlength=4) / (batch.input_ids.size / 2)
    expected = {
        "step": 4,
        "balancing_loss": output.aux_loss.item(),
        "max_load": loads.max().item(),
        "min_load": loads.min().item(),
    }
    assert {key: float(value) for key, value in fourth.items()} == pytest.approx(expected, rel=1e-4)

    Onlooker(watched.spec("longer"), outbox := Outbox(tmp_path / "for W&B"), live_after=None).look(is_over=True)
    sent = [row["experts/max_load"] for row in outbox.take().values() if "experts/max_load" in row]
    assert sent == [float(row["max_load"]) for row in watched.table("experts.csv", "longer")]
    assert watched.samerun("report") == 0 and "<h2>Experts" in (watched.results / "report.html").read_text()
