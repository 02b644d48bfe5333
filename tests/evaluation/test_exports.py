"""Loaded as the manual says, an export is the model that was measured, whatever its family, adapter and vocabulary."""

import csv
import json
import random
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.engine.tiny import write_pretrained
from tests.support.lab import sentences
from training.errors import UserError
from training.plan.actions import PREPARATION

TEMPLATE = (
    "{% for turn in messages %}<|from|>{{ turn.role }}\n{{ turn.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|from|>assistant\n{% endif %}"
)
ANSWER, UNLEARNED, THETA = " rivers", " our queen paints the moon", 500_000.0
SCALED = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
EVERYWHERE = {"targets": ["all-linear"], "dropout": 0}
BASES = {
    "llama": {"rope_theta": THETA},
    "gpt2": {"n_positions": 64, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gemma2": {"final_logit_softcapping": 30.0},
    "mixtral": {"output_router_logits": False},
}
NEW_TOKENS = {
    "tokenizer": {"pretrained": "with new tokens"},
    "data.sources.text.chat_template": None,
    "data.sources.held.chat_template": None,
}
RUNS = {
    "whole,scaled": {"model": {"pretrained": "llama", "settings": SCALED}},
    "adapter,scaled": {"model": {"pretrained": "llama", "settings": SCALED}, "peft": EVERYWHERE},
    "merged,tied": {
        "model.pretrained": "llama",
        "peft": {"targets": ["embed_tokens", "lm_head", "down_proj"]},
        "export.merge_adapter": True,
    },
    "adapter,new-tokens": {"model": {"pretrained": "gpt2", "pad_vocabulary_to": 64}, "peft": EVERYWHERE} | NEW_TOKENS,
    "merged,new-tokens": {"model.pretrained": "gemma2", "peft": EVERYWHERE, "export.merge_adapter": True} | NEW_TOKENS,
    "experts,averaged": {"model.pretrained": "mixtral", "train.ema": 0.5, "export.ema": True},
    "adapter,later": {"from": {"run": "whole,scaled", "load": "weights"}, "peft": EVERYWHERE, "train.steps": 2},
}
CHAT = {"messages": "messages", "chat_template": TEMPLATE}
EXPERIMENT = {
    "tokenizer": None,
    "model": {"pretrained": "llama"},
    "data.sequence_length": 64,
    "data.sources": {"text": CHAT | {"path": "chat.jsonl"}, "held": CHAT | {"path": "held-chat.jsonl"}},
    "train": {"steps": 50, "global_batch_size": 2, "micro_batch_size": 2},
    "optimizer.lr": 0.02,
    "evaluation": {"generation": {"prompts": ["the cat"], "max_new_tokens": 6}},
    "runs": RUNS,
}


def chats(count, seed, answer=ANSWER):
    pick, words = random.Random(seed), " ".join(sentences(9, 1)).split()
    questions = (" ".join(pick.choices(words, k=pick.randint(2, 6))) for _ in range(count))
    return [[{"role": "user", "content": each}, {"role": "assistant", "content": answer}] for each in questions]


def write_tokenizer(folder, specials, **options):
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        [*sentences(50, 1), "user assistant"] * 3, vocab_size=320, special_tokens=["</s>", "<s>"], show_progress=False
    )
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    bpe.add_special_tokens(specials)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, bos_token="<s>", eos_token="</s>", **options)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def write_inputs(lab):
    write_tokenizer(lab.folder / "with new tokens", ["<|from|>", "<|over|>"], chat_template=TEMPLATE)
    for family, settings in BASES.items():
        size = write_tokenizer(lab.folder / family, ["<|from|>", "<|over|>"] * (family in ("llama", "mixtral")))
        write_pretrained(lab.folder / family, family, vocab_size=size, initializer_range=0.3, **settings)
    for name, each in {"chat": chats(100, 1), "held-chat": chats(6, 2, UNLEARNED)}.items():
        (lab.folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in each))


@pytest.fixture
def lab(copied_lab):
    def work(lab):
        write_inputs(lab)
        lab.run_to_results()
        shutil.rmtree(lab.store)

    return copied_lab("exports", EXPERIMENT, work)


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_it_has_the_reported_loss_and_its_template_and_stops_where_its_turns_end(lab, run):
    folder = lab.results / "runs" / run / "model"
    loader = AutoPeftModelForCausalLM if run.startswith("adapter") else AutoModelForCausalLM
    model, tokenizer = loader.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)
    losses, over = [], tokenizer.convert_tokens_to_ids("<|over|>")
    for chat in chats(6, 2, UNLEARNED):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        logits = model(input_ids=ids[None, :-1]).logits[0, len(prompt) - 1 :]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    with (folder.parent / "evaluations.csv").open() as file:
        reported = {row["metric"]: float(row["value"]) for row in csv.DictReader(file)}
    assert sum(losses) / len(losses) == pytest.approx(reported["ema_loss" if "averaged" in run else "loss"], rel=1e-4)

    batch = tokenizer.apply_chat_template(
        [chat[:1] for chat in chats(6, 2)], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    assert not batch["attention_mask"].all()
    written = model.generate(**batch, max_new_tokens=8)[:, batch["input_ids"].shape[1] :]
    assert written.tolist() == [[*tokenizer.encode(ANSWER, add_special_tokens=False), over]] * 6
    assert json.loads((folder.parent / "samples.json").read_text())[-1]["text"] == ANSWER
    if "scaled" in run:
        assert model.config.rope_parameters == {"rope_type": "linear", "factor": 4.0, "rope_theta": THETA}


@pytest.mark.parametrize(
    ("renamed", "settings", "message"),
    [
        (lambda name: f"_orig_mod.{name}", {}, r"lack \d+ of the model's weights.*They have _orig_mod"),
        (lambda name: name.replace("1.mlp.up", "1.mlp.upper"), {}, r"lack 1 .* model.layers.1.mlp.up_proj.weight"),
        (str, {"num_hidden_layers": 3}, r"lack 9 .* model.layers.2"),
        (str, {"intermediate_size": 40}, r"is \[24, 38\], and the config and model.settings make it \[24, 40\]"),
    ],
)
def test_a_base_whose_weights_would_not_be_loaded_is_refused_before_any_job(new_lab, renamed, settings, message):
    lab = new_lab({"tokenizer": None, "model": {"pretrained": "base", "settings": settings}})
    write_pretrained(lab.folder / "base", "llama", vocab_size=write_tokenizer(lab.folder / "base", []))
    file = lab.folder / "base/model.safetensors"
    save_file({renamed(name): tensor.clone() for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(UserError, match=f"model.pretrained: .*{message}"):
        lab.run(PREPARATION)
