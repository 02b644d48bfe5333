"""On given answers and rewards, a step's loss and gradient are those of TRL's `GRPOTrainer`."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tests.engine import tiny
from tests.ranks import on_ranks
from training.engine.grpo.feed import stack, training_rows
from training.engine.grpo.groups import Group
from training.engine.grpo.prompts import Prompt
from training.engine.grpo.sampler import Answer

pytestmark = pytest.mark.slow

PROMPTS = [[5, 9, 3, 7], [8, 2], [4, 4, 90]]
# Token 0 ends an answer. The last group has no spread, and None means that a reward does not apply.
ANSWERS = [[11, 12, 0], [0], [13, 14, 15, 16], [17, 0], [3, 0], [4, 5, 6, 7], [8, 9, 9, 0], [2, 0], *[[6, 0]] * 4]
SCORES = [[1, 0, 0.5, 0, 2, 1, None, 0, 1, 1, 1, 1], [0, 3, None, 1, 0, 0, None, 2, 0, 0, 0, 0]]
WEIGHTS = [1, 0.25]
CASES = {
    "default": ({}, {}),
    "all options": (
        {"beta": 0.3, "temperature": 0.7, "divide_by_spread": True, "leave_out_cut_off": True},
        {"beta": 0.3, "temperature": 0.7, "scale_rewards": "group", "mask_truncated_completions": True},
    ),
}


def our_step(spec, start):
    """`start` is the model of the KL term."""
    answers = [Answer(ids, [0] * len(ids), 0, ids[-1] != 0) for ids in ANSWERS]
    groups = [
        Group(Prompt(ids, "", {}), answers[first : first + 4], [""] * 4, [each[first : first + 4] for each in SCORES])
        for first, ids in zip((0, 4, 8), PROMPTS, strict=True)
    ]
    engine, (rows, terms), gradients = tiny.start(spec), training_rows(groups, spec.objective), {}
    batches = [stack(rows[first : first + count]) for first, count in engine.micro_batches()]
    with engine.with_shards(tiny.start(spec.model_copy(update={"pretrained": start})).copy_of_shards()):
        for batch in batches:
            batch.sampled.reference[:] = engine.log_probs(batch, spec.objective.temperature)

    def keep():
        gradients.update(tiny.whole({name: each.grad for name, each in engine.module.named_parameters()}))

    return engine.step(1, batches, terms, 0, before_update=keep), gradients


def step_of_trl(folder, start, tokenizer, options):
    def given(prompts, trainer):
        return {"prompt_ids": [each for each in PROMPTS for _ in range(4)], "completion_ids": ANSWERS, "logprobs": None}

    sizes = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 4}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_dropout": True}
    config = GRPOConfig(
        f"{folder}/out", reward_weights=WEIGHTS, **sizes, **plain, **{"scale_rewards": "none"} | options
    )
    records = [{"prompt": "w1"}] * 12
    rewards = [lambda scores=scores, **_: scores for scores in SCORES]
    words = AutoTokenizer.from_pretrained(tokenizer, pad_token="w1")
    trainer = GRPOTrainer(folder, rewards, config, Dataset.from_list(records), None, words, rollout_func=given)
    if trainer.ref_model:
        trainer.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(start).state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(records))
    loss.backward()
    return loss.item(), {name: each.grad for name, each in trainer.model.named_parameters()}


@pytest.mark.parametrize(("family", "case"), [("llama", "default"), ("llama", "all options"), ("mistral", "default")])
def test_loss_and_gradient(tokenizer, tmp_path, monkeypatch, family, case):
    """Llama's rows share their prompts. Mistral's window keeps them apart."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    start, folder = tiny.write_pretrained(tmp_path / "start", family), str(tmp_path / "now")
    model = AutoModelForCausalLM.from_pretrained(start)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    ours, theirs = CASES[case]
    rewards = [{"function": "regex", "pattern": ".", "weight": weight} for weight in WEIGHTS]
    objective = {"name": "grpo", "rewards": rewards, "group_size": 4, "max_new_tokens": 4} | ours
    train = {"global_batch_size": 12, "micro_batch_size": 3}
    spec = tiny.make_spec(tokenizer, pretrained=folder, objective=objective, train=train)

    result, gradients = on_ranks(2, our_step, spec, start)[0]
    loss, expected = step_of_trl(folder, start, tokenizer, theirs)
    assert abs(loss) > 0.01 and result.loss == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6)
