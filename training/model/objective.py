"""A model together with its loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from training.model.attention import is_mask_free
from training.model.fused_loss import linear_cross_entropy
from training.model.inputs import Inputs, idle_inputs
from training.model.loss_kernels import Kernel, LogitTransform, log_softmax_kernel
from training.model.structure import output_layer_of


class Objective(nn.Module):
    """The loss is computed inside `forward`, because only there does FSDP hold the output layer whole."""

    def __init__(self, model: Any, kernel: Kernel = log_softmax_kernel) -> None:
        super().__init__()
        self.model = model
        self.kernel = kernel
        config = getattr(model, "config", None)
        self.config = config if isinstance(config, PreTrainedConfig) else None
        self.transform: LogitTransform | None = None
        """Set by `fuse_head`. While it is None, the model computes its logits itself."""

    def forward(self, inputs: Inputs, factor: float = 1.0) -> tuple[Tensor, Tensor]:
        """Returns factor x (summed loss + auxiliary loss), to be differentiated, and the summed loss alone."""
        if self.transform is None:
            output = self._run_model(inputs)
            logits = _supervised_rows(getattr(output, "logits", output), inputs)
            loss = nn.functional.cross_entropy(logits.float(), inputs.targets, reduction="sum")
            objective = loss * factor
        else:
            layer = self.model.get_output_embeddings()
            with _intercepted(layer) as hidden:
                output = self._run_model(inputs)
            rows = _supervised_rows(hidden.pop(), inputs)
            objective, loss = linear_cross_entropy(
                rows, layer.weight, layer.bias, inputs.targets, self.transform, factor, self.kernel
            )
        if isinstance(auxiliary := getattr(output, "aux_loss", None), Tensor):
            # It is a mean, so it counts once for each supervised token.
            objective = objective + auxiliary.float() * (self._auxiliary_weight() * factor * len(inputs.targets))
        return objective, loss.detach()

    @torch.no_grad()
    def fuse_head(self, device: torch.device) -> None:
        """Switches to the fused loss if a probe shows that it computes what the model's own head does."""
        layer = output_layer_of(self.model)
        if type(layer) is not nn.Linear:
            return
        inputs = idle_inputs(device)
        probe = torch.linspace(-60, 60, 2 * layer.out_features, device=device).view(1, 2, -1)
        hidden: list[torch.Size] = []
        outputs: list[Any] = []

        def substitute(module: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> Tensor | None:
            hidden.append(arguments[0].shape[:-1])
            return probe.clone() if result.shape == probe.shape else None

        with (
            layer.register_forward_hook(substitute),
            self.model.register_forward_hook(lambda module, arguments, output: outputs.append(output)),
        ):
            self.eval()(inputs)
        logits, transform = getattr(outputs[0], "logits", outputs[0]), self._declared_transform()
        is_called_once = hidden == [inputs.input_ids.shape] and logits.shape == probe.shape
        if is_called_once and torch.allclose(logits.float(), transform(probe), atol=1e-5):
            self.transform = transform

    def _run_model(self, inputs: Inputs) -> Any:
        options: dict[str, Any] = {} if inputs.position_ids is None else {"position_ids": inputs.position_ids}
        if self.config is not None:
            options["use_cache"] = False  # with a cache, packed documents would attend to each other
            if is_mask_free(self.config):
                options["documents"] = inputs.documents
        return self.model(inputs.input_ids, **options)

    def _setting(self, *names: str) -> Any:
        text = None if self.config is None else self.config.get_text_config()
        return next((value for name in names if (value := getattr(text, name, None)) is not None), None)

    def _declared_transform(self) -> LogitTransform:
        scale = (self._setting("logit_scale", "lm_head_multiplier") or 1) / (self._setting("logits_scaling") or 1)
        return LogitTransform(scale, self._setting("final_logit_softcapping", "logits_soft_cap"))

    def _auxiliary_weight(self) -> float:
        weight = self._setting("router_aux_loss_coef", "aux_loss_coef")
        return 1.0 if weight is None else weight


@contextmanager
def _intercepted(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Collects the layer's input, and gives the layer no tokens to work on."""
    captured: list[Tensor] = []

    def capture(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        captured.append(arguments[0])
        return arguments[0][:, :0]

    with layer.register_forward_pre_hook(capture):
        yield captured


def _supervised_rows(values: Tensor, inputs: Inputs) -> Tensor:
    rows = values.flatten(0, 1)
    return rows if inputs.supervised is None else rows.index_select(0, inputs.supervised)
