"""The sampler against transformers' `generate`, and against the model's own probabilities."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from tests.engine import tiny
from training.engine.grpo.sampler import sample

PROMPTS, STOPS = [[5, 9, 3, 7, 7, 2], [8], [4, 4, 90]], range(0, tiny.VOCABULARY, 7)


def model_of(folder, family):
    return AutoModelForCausalLM.from_pretrained(tiny.write_pretrained(folder, family), attn_implementation="eager")


def draws(prompts, answers, tokens):
    return np.random.default_rng(0).random((prompts, answers, tokens))


@pytest.mark.parametrize("family", tiny.SETTINGS)
def test_at_temperature_0_it_is_generate(tmp_path, family):
    model = model_of(tmp_path, family)
    for prompt, group in zip(PROMPTS, sample(model, PROMPTS, draws(3, 2, 9), 0, STOPS), strict=True):
        options = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": list(STOPS), "pad_token_id": 0}
        expected = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        assert [(answer.ids, answer.is_cut_off) for answer in group] == [(expected, expected[-1] not in STOPS)] * 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_answers_of_any_length_have_the_probabilities_of_a_plain_pass(tmp_path, family):
    model, lengths = model_of(tmp_path, family), set()
    for prompt, group in zip(PROMPTS, sample(model, PROMPTS, draws(3, 6, 9), 0.7, STOPS), strict=True):
        for answer in group:
            logits = model(torch.tensor([prompt + answer.ids])).logits[0, len(prompt) - 1 : -1].detach()
            choices = torch.distributions.Categorical(logits=logits / 0.7)
            assert answer.log_probs == pytest.approx(choices.log_prob(torch.tensor(answer.ids)).tolist(), abs=1e-4)
            assert answer.entropy == pytest.approx(choices.entropy().sum().item(), abs=1e-3)
            assert not set(answer.ids[:-1]) & set(STOPS)
            lengths.add(len(answer.ids))
    assert len(lengths) > 4


def test_at_temperature_1_its_frequencies_fit_the_model(tmp_path):
    model, prompt, count = model_of(tmp_path, "llama"), PROMPTS[0], 20_000
    [group] = sample(model, [prompt], draws(1, count, 2), 1, ())
    with torch.no_grad():
        first = model(torch.tensor([prompt])).logits[0, -1].double()
        longer = torch.tensor([[*prompt, token] for token in range(tiny.VOCABULARY)])
        second = first.softmax(0) @ model(longer).logits[:, -1].double().softmax(1)
    seen = [np.bincount([answer.ids[place] for answer in group], minlength=tiny.VOCABULARY) for place in (0, 1)]
    assert chisquare(seen[0], count * first.softmax(0)).pvalue > 0.01
    assert chisquare(seen[1], count * second).pvalue > 0.01
    assert chisquare(seen[0], count * (first / 1.2).softmax(0)).pvalue < 1e-6  # the test can tell


def test_a_prompt_is_computed_once_and_an_ended_answer_no_longer(tmp_path):
    model, shapes = model_of(tmp_path, "llama"), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    answers = [answer for group in sample(model, PROMPTS, draws(3, 4, 9), 1, STOPS) for answer in group]
    going = (sum(len(answer.ids) > place for answer in answers) for place in range(1, 9))
    assert shapes == [(3, 6), *((rows, 1) for rows in going if rows)]
