"""A probe: how unsure the model is of the next token."""

from torch import Tensor, nn

from training.trainer.probes import ProbeBatch


def entropy(model: nn.Module, batch: ProbeBatch) -> Tensor:
    output = model(batch.input_ids)
    log_probs = getattr(output, "logits", output).float().log_softmax(dim=-1)
    return -(log_probs.exp() * log_probs).sum(dim=-1).mean()
