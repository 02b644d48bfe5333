"""Muon and parameter groups on sharded weights, against torch's optimizers on whole ones."""

from unittest import mock

import pytest
import torch

from tests.engine.tiny import LR, make_spec, start, step_with_gradients, whole
from tests.ranks import on_ranks
from training.engine.optim import muon
from training.errors import UserError
from training.trainer.preflight.model import describe_model

GROUPS = [{"match": "*embed*", "lr_scale": 0.1, "weight_decay": 0.3}, {"match": "*.1.mlp.*", "lr_scale": 2}]


def errors_against_torch(tokenizer):
    """For each case, the largest error of a parameter's change in three steps, as a share of that change."""
    errors = {}
    cases = {"bf16": (torch.bfloat16, "full"), "fp32": (torch.float32, "full"), "replicas": (torch.bfloat16, "none")}
    for case, (dtype, sharding) in cases.items():
        train = {"clip_norm": None, "sharding": sharding}
        engine = start(make_spec(tokenizer, train=train, optimizer={"name": "muon", "groups": GROUPS}))
        first = whole(engine.weights())
        theirs = {name: weight.clone() for name, weight in first.items()}
        optimizers = []
        for name, weight in theirs.items():
            lr = LR * (0.1 if "embed" in name else 2 if ".1.mlp." in name else 1)
            if name.endswith("proj.weight"):
                optimizers.append(torch.optim.Muon([weight], lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"))
            else:
                optimizers.append(torch.optim.AdamW([weight], lr, (0.9, 0.95), weight_decay=0.3 * ("embed" in name)))
        for step in range(3):
            with mock.patch.dict(muon.ITERATION_DTYPE, cpu=dtype):
                _, gradients = step_with_gradients(engine, step)
            for (name, weight), optimizer in zip(theirs.items(), optimizers, strict=True):
                weight.grad = gradients[name]
                with mock.patch.object(
                    torch.Tensor, "bfloat16", lambda tensor, dtype=dtype: tensor.to(dtype, copy=True)
                ):
                    optimizer.step()  # torch always iterates in bf16
        ours = whole(engine.weights())
        errors[case] = max(
            ((ours[name] - theirs[name]).norm() / (theirs[name] - first[name]).norm()).item() for name in ours
        )
    return errors


def test_it_agrees_with_torch(tokenizer):
    errors = on_ranks(3, errors_against_torch, tokenizer)[0]
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "*embd*"}], r"`\*embd\*` matches nothing; .* model.embed_tokens.weight"),
        ([{"match": "*mlp*"}, {"match": "*up_proj*"}], "matches only what an earlier one takes"),
    ],
)
def test_a_pattern_without_effect_is_refused(tokenizer, groups, message):
    with pytest.raises(UserError, match=message):
        describe_model(make_spec(tokenizer, optimizer={"groups": groups}))
