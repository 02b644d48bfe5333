"""A model together with its loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from training.model.attention import is_mask_free
from training.model.config import BALANCING_KEYS
from training.model.fused_loss import linear_cross_entropy
from training.model.inputs import Inputs, idle_inputs
from training.model.loss_kernels import Kernel, LogitTransform, log_softmax_kernel
from training.model.new_tokens import shifted_weight
from training.model.objectives import Objective
from training.model.predictions import Head, Predictions, token_losses
from training.model.structure import output_layer_of


class ModelWithLoss(nn.Module):
    """All work goes through `forward`, because only there does FSDP hold the output layer whole."""

    def __init__(self, model: Any, objective: Objective | None = None, kernel: Kernel = log_softmax_kernel) -> None:
        super().__init__()
        self.model, self.objective, self.kernel = model, objective, kernel
        self.names = objective.names if objective else ("loss",)
        config = getattr(model, "config", None)
        self.config = config if isinstance(config, PreTrainedConfig) else None
        self.transform: LogitTransform | None = None
        """Set by `fuse_head`. While it is None, the model computes its logits itself."""

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()

    def score(
        self, inputs: Inputs, factor: float = 1.0, teacher: Head | None = None, by_token: list[float] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns factor x (summed loss + auxiliary loss), to be differentiated, and a sum for each of `names`.

        Each supervised token's cross-entropy is added to `by_token`.
        """
        return self(lambda: self._score(inputs, factor, teacher, by_token))

    @torch.no_grad()
    def head(self, inputs: Inputs) -> Head:
        """Under FSDP, it can be used until the weights are released."""
        return self(lambda: self._head(inputs)[0])

    @torch.no_grad()
    def row_log_probs(self, inputs: Inputs) -> list[float]:
        return Predictions(self.head(inputs), inputs).row_log_probs().tolist()

    def _score(
        self, inputs: Inputs, factor: float, teacher: Head | None, by_token: list[float] | None
    ) -> tuple[Tensor, Tensor]:
        head, output = self._head(inputs)
        if by_token is not None:
            by_token += (
                Predictions(head, inputs).per_token(lambda chunk: {"loss": token_losses(chunk)})["loss"].tolist()
            )
        if self.objective and inputs.terms:
            parts = self.objective(Predictions(head, inputs, teacher, factor, self.kernel))
            scaled, sums = parts[0] * factor, torch.stack(parts)
        else:  # without a supervised token this gives zeros, for every sum and every gradient
            scaled, loss = self._cross_entropy(head, inputs.targets, factor)
            sums = loss.expand(len(self.names))
        if isinstance(auxiliary := getattr(output, "aux_loss", None), Tensor):
            # It is a mean, and the loss is a sum.
            scaled = scaled + auxiliary.float() * (self._setting(*BALANCING_KEYS, default=1.0) * factor * inputs.terms)
        return scaled, sums.detach()

    def _head(self, inputs: Inputs) -> tuple[Head, Any]:
        """Also returns the model's output."""
        if self.transform is None:
            output = self._run_model(inputs)
            return Head(_supervised_rows(getattr(output, "logits", output), inputs)), output
        layer = self.model.get_output_embeddings()
        hidden: list[Tensor] = []

        def intercept(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            hidden.append(arguments[0])
            return arguments[0][:, :0]  # the layer gets no tokens to work on

        with layer.register_forward_pre_hook(intercept):
            output = self._run_model(inputs)
        return Head(_supervised_rows(hidden.pop(), inputs), shifted_weight(layer), layer.bias, self.transform), output

    def _cross_entropy(self, head: Head, targets: Tensor, factor: float) -> tuple[Tensor, Tensor]:
        if head.weight is None:
            loss = nn.functional.cross_entropy(head.rows.float(), targets, reduction="sum")
            return loss * factor, loss
        return linear_cross_entropy(head.rows, head.weight, head.bias, targets, head.transform, factor, self.kernel)

    @torch.no_grad()
    def fuse_head(self, device: torch.device) -> None:
        """Switches to the fused loss if a trial shows that it computes what the model's own head does."""
        layer = output_layer_of(self.model)
        if type(layer) is not nn.Linear:
            return
        inputs = idle_inputs(device)
        trial = torch.linspace(-60, 60, 2 * layer.out_features, device=device).view(1, 2, -1)
        hidden: list[torch.Size] = []
        outputs: list[Any] = []

        def substitute(module: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> Tensor | None:
            hidden.append(arguments[0].shape[:-1])
            return trial.clone() if result.shape == trial.shape else None

        with (
            layer.register_forward_hook(substitute),
            self.model.register_forward_hook(lambda module, arguments, output: outputs.append(output)),
        ):
            self.eval().head(inputs)
        logits, transform = getattr(outputs[0], "logits", outputs[0]), self._declared_transform()
        is_called_once = hidden == [inputs.input_ids.shape] and logits.shape == trial.shape
        if is_called_once and torch.allclose(logits.float(), transform(trial), atol=1e-5):
            self.transform = transform

    def _run_model(self, inputs: Inputs) -> Any:
        options: dict[str, Any] = {} if inputs.position_ids is None else {"position_ids": inputs.position_ids}
        if self.config is not None:
            options["use_cache"] = False  # with a cache, packed documents would attend to each other
            if is_mask_free(self.config):
                options["documents"] = inputs.documents
            if inputs.layout is not None:
                options["layout"] = inputs.layout
            if inputs.split_over is not None:
                options["split_over"] = inputs.split_over
        return self.model(inputs.input_ids, **options)

    def _setting(self, *names: str, default: Any = None) -> Any:
        text = None if self.config is None else self.config.get_text_config()
        return next((value for name in names if (value := getattr(text, name, None)) is not None), default)

    def _declared_transform(self) -> LogitTransform:
        scale = (self._setting("logit_scale", "lm_head_multiplier") or 1) / (self._setting("logits_scaling") or 1)
        return LogitTransform(scale, self._setting("final_logit_softcapping", "logits_soft_cap"))


def _supervised_rows(values: Tensor, inputs: Inputs) -> Tensor:
    rows = values.flatten(0, 1)
    return rows if inputs.supervised is None else rows.index_select(0, inputs.supervised)
