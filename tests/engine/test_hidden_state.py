"""State that no checkpoint would hold is removed, saved or noticed. So is a kernel that does not repeat its bits."""

import sys
from itertools import count

import pytest
import torch

from tests.engine import stand_ins, tiny
from tests.model import own_code
from tests.ranks import on_ranks
from training.engine.kernel_trial import repeats_its_bits
from training.trainer.repetition import why_not_repeatable

DYNAMIC = {"max_position_embeddings": 4, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10}}
CASES = {
    "dynamic rope": {"model": {"settings": tiny.GROUPED | DYNAMIC}},
    "an optimizer's attributes and groups": {"optimizer": {"name": f"{own_code.__file__}:Forgetful"}},
}


def whole_and_resumed(spec, folder):
    """The batches after the save are shorter than the one before."""
    engine = tiny.start(spec)
    tiny.take_step(engine, 0)
    tiny.save(engine, folder)
    both = (engine, tiny.resume(spec, folder))
    short = tiny.global_batch(1, length=7)
    return [([tiny.take_step(each, step, short) for step in (1, 2)], tiny.digest(each.weights())) for each in both]


@pytest.mark.parametrize("case", CASES)
def test_a_resume_keeps_the_bits(tokenizer, tmp_path, case):
    whole, resumed = on_ranks(1, whole_and_resumed, tiny.make_spec(tokenizer, **CASES[case]), tmp_path)[0]
    assert whole == resumed


def references_twice(spec):
    engine, pair = tiny.start(spec), tiny.rows_of(tiny.paired(tiny.global_batch(0, 16)), 0, 1)
    before = engine.row_log_probs(pair)
    tiny.take_step(engine, 0, lr=0.1)
    trained = engine.row_log_probs(pair)
    with engine.with_starting_weights():
        return before, trained, engine.row_log_probs(pair)


@pytest.mark.slow
def test_a_reference_is_scored_without_dropout_also_in_an_adapter_on_the_output_layer(tokenizer):
    peft = {"targets": ["lm_head"], "dropout": 0.5}
    spec = tiny.make_spec(tokenizer, "gpt2", peft=peft, objective={"name": "dpo"}, has_pairs=True)
    before, trained, again = on_ranks(1, references_twice, spec)[0]
    assert before == again != trained


def problems_of_own_models(tokenizer):
    found = {}
    for keeps in ("nothing", "a counter", "a mean", "a buffer"):
        model = {"architecture": f"{own_code.__file__}:Remembering", "settings": {"keeps": keeps}}
        engine = tiny.start(tiny.make_spec(tokenizer, model=model))
        before = tiny.digest(engine.weights())
        found[keeps] = why_not_repeatable(engine, tiny.rows_of(tiny.global_batch(0), 0, 2))
        assert tiny.digest(engine.weights()) == before
    return found


def test_a_pass_that_leaves_something_behind_is_noticed(tokenizer):
    first, second = on_ranks(2, problems_of_own_models, tokenizer)
    assert first == second and first["nothing"] is None
    assert "computed twice, gave two gradients for head.bias" in first["a counter"]
    assert "buffer mean, which so depends on the number of ranks" in first["a mean"]
    assert "buffer unsaved, which no checkpoint holds" in first["a buffer"]


def trials(spec):
    """The stand-in for flash-attn 3 is given its fault: on one rank, the last bit of a gradient comes and goes."""
    stand_ins.install()
    library, passes = sys.modules["flash_attn_interface"], count()

    def unsteady(query, *others, **options):
        query = query.view_as(query)
        query.register_hook(lambda gradient: gradient * (1 + next(passes) % 2 / 128))
        return stand_ins.stand_in_attention3(query, *others, **options)

    if torch.distributed.get_rank():
        library.flash_attn_func = unsteady
    return [repeats_its_bits(spec, tiny.CPU, "attention", kernel, "bf16-mixed") for kernel in ("flash", "flash3")]


def test_a_kernel_whose_backward_pass_wavers_on_one_rank_fails_its_trial_on_all(tokenizer):
    spec = tiny.make_spec(tokenizer, model={"settings": tiny.SIXTEENS})
    assert on_ranks(2, trials, spec) == [[True, False]] * 2


def precision_of_products(spec):
    torch.set_float32_matmul_precision("high")  # as NVIDIA's images have it
    tiny.start(spec)
    return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32


def test_tf32_is_switched_off(tokenizer):
    assert on_ranks(1, precision_of_products, tiny.make_spec(tokenizer)) == [("highest", False)]
