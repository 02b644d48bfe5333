"""Each objective and the average of the weights, against plain formulas on an unsharded model with all its logits."""

from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.engine import tiny
from tests.model import own_code
from tests.ranks import on_ranks
from training.errors import UserError
from training.evaluation.unsharded.model import load_model
from training.evaluation.unsharded.scorer import Scorer
from training.trainer.preflight.model import describe_model

CHUNK, DECAY = 5, 0.8
OBJECTIVES = {
    "z-loss": {"z_loss": 0.03},
    "distill": {"name": "distill", "teacher": "it", "temperature": 2, "weight": 0.7},
    "own": {"name": f"{own_code.__file__}:Focal", "settings": {"gamma": 2}},
}


def plain_sums(case, logits, taught, targets):
    losses = functional.cross_entropy(logits, targets, reduction="none")
    if case == "z-loss":
        z_loss = 0.03 * logits.exp().sum(1).log().square().sum()
        return {"loss": losses.sum() + z_loss, "cross_entropy": losses.sum(), "z_loss": z_loss}
    if case == "own":
        focal = (1 - logits.softmax(1)[range(len(targets)), targets]) ** 2 * losses
        return {"loss": focal.sum(), "cross_entropy": losses.sum()}
    kl = functional.kl_div((logits / 2).log_softmax(1), (taught[:, : tiny.VOCABULARY] / 2).softmax(1), reduction="sum")
    return {"loss": 0.3 * losses.sum() + 0.7 * 4 * kl, "cross_entropy": losses.sum(), "kl": kl}


class Logits(TorchDispatchMode):
    """The most rows of logits in one tensor, and all that autograd keeps. Weights and their gradients have 24 rows."""

    most = kept = 0

    def rows(self, tensor):
        is_logits = torch.is_tensor(tensor) and tensor.ndim > 1 and tensor.shape[-1] == tiny.VOCABULARY
        return tensor.numel() // tiny.VOCABULARY if is_logits and tensor.shape != (24, tiny.VOCABULARY) else 0

    def keep(self, tensor):
        self.kept += self.rows(tensor)
        return tensor

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.most = max(self.most, self.rows(result))
        return result


def run_cases(specs):
    outcomes = {}
    for case, spec in specs.items():
        engine = tiny.start(spec)
        with (
            mock.patch("training.model.predictions.chunk_rows", lambda *_: CHUNK),
            mock.patch("training.model.fused_loss.chunk_rows", lambda *_: CHUNK),
            Logits() as seen,
            torch.autograd.graph.saved_tensors_hooks(seen.keep, lambda tensor: tensor),
        ):
            evaluated = engine.sums(tiny.global_batch(1))
            result, gradients = tiny.step_with_gradients(engine, 1)
        outcomes[case] = evaluated, result, gradients, (seen.most, seen.kept)
    engine, history = tiny.start(tiny.make_spec(spec.tokenizer, train={"ema": DECAY})), []
    for step in (1, 2, 3):
        tiny.take_step(engine, step, lr=0.1)
        history.append(tiny.whole(engine.weights()))
    with engine.with_averaged_weights():
        history.append(tiny.whole(engine.weights()))
    return outcomes | {"average": [*history, tiny.whole(engine.weights())]}


@pytest.fixture(scope="module")
def specs(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    student = tiny.write_pretrained(folder / "student", "cohere")
    teachers = {"distill": tiny.write_pretrained(folder / "teacher", "gemma2", vocab_size=tiny.VOCABULARY + 3)}
    return {
        case: tiny.make_spec(tokenizer, pretrained=student, objective=objective, teacher=teachers.get(case))
        for case, objective in OBJECTIVES.items()
    }


@pytest.fixture(scope="module")
def outcomes(specs):
    return on_ranks(3, run_cases, specs)[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", OBJECTIVES)
def test_an_objective_agrees_with_its_formula_and_holds_only_a_chunk_of_logits(specs, outcomes, case):
    spec, batch = specs[case], tiny.global_batch(1)
    model = AutoModelForCausalLM.from_pretrained(spec.pretrained)
    teacher = AutoModelForCausalLM.from_pretrained(specs["distill"].teacher, attn_implementation="eager")
    ids, targets = torch.tensor(batch.input_ids), torch.tensor(batch.targets)
    learned = targets != -100
    sums = plain_sums(case, model(ids).logits[learned], teacher(ids).logits[learned].detach(), targets[learned])
    (sums["loss"] / batch.terms).backward()
    expected = {name: value.item() for name, value in sums.items()}

    evaluated, result, gradients, logits = outcomes[case]
    unsharded = load_model(spec, dict(model.named_parameters()), [tiny.CPU], "fp32")
    assert evaluated == pytest.approx(expected, rel=1e-5)
    assert Scorer(spec, [tiny.CPU], "fp32").sums_of(unsharded)(batch) == pytest.approx(expected, rel=1e-5)
    means = {name: value / batch.terms for name, value in expected.items()}
    assert {"loss": result.loss} | result.parts == pytest.approx(means, rel=1e-5)
    torch.testing.assert_close(gradients, {name: p.grad for name, p in model.named_parameters()}, rtol=1e-4, atol=1e-6)
    assert logits == (CHUNK, 0)


def test_the_average_weighs_each_step_by_the_decay_and_leaves_the_weights_as_they_are(outcomes):
    *steps, meanwhile, afterwards = outcomes["average"]
    shares = torch.tensor([DECAY**2, DECAY, 1])
    for name in (name for name in afterwards if not name.startswith("averaged/")):
        expected = sum(share * step[name] for share, step in zip(shares / shares.sum(), steps, strict=True))
        torch.testing.assert_close(afterwards[f"averaged/{name}"], expected)
        assert meanwhile[name].equal(afterwards[f"averaged/{name}"]) and afterwards[name].equal(steps[-1][name])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{'loss': losses.mean()}", "Return sums, not means"),
        ("{'loss': losses.sum().detach()}", "has no gradient"),
        ("losses.sum()", "must return a dict of sums"),
        ("{'loss': losses.sum(), 'lr': losses.sum()}", "cannot be called 'lr'"),
        ("predictions.answers()", "needs preference pairs"),
        ("predictions.per_token(lambda chunk: {'all': chunk.logits.sum()})", "one value for each token"),
        ("1 / 0", "fails on a trial batch: ZeroDivisionError"),
    ],
)
def test_a_faulty_objective_is_found_by_the_check(tokenizer, tmp_path, body, message):
    (tmp_path / "loss.py").write_text(
        "def loss(predictions):\n"
        "    losses = predictions.per_token(lambda chunk: {'each': chunk.logits.logsumexp(1)})['each']\n"
        f"    return {body}\n"
    )
    with pytest.raises(UserError, match=message):
        describe_model(tiny.make_spec(tokenizer, objective={"name": f"{tmp_path}/loss.py:loss"}))


def test_a_teacher_with_another_tokenizer_is_refused(tokenizer, tmp_path):
    small, other = (tiny.write_pretrained(tmp_path / str(rows), "llama", vocab_size=rows) for rows in (90, 101))
    (tmp_path / "101/vocab.json").write_text('{"w1": 0, "w0": 1}')
    for teacher in (small, other):
        with pytest.raises(UserError, match=r"objective\.teacher: it has another tokenizer"):
            describe_model(tiny.make_spec(tokenizer, objective=OBJECTIVES["distill"], teacher=teacher))
