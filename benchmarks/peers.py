"""Other trainers as contenders, on the same Llama. Each imports only its own library, which may be in another venv.

litgpt and OLMo-core bring their model, their loss and their way of compiling. The loop around them is the least that
trains, which can only flatter them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.shapes import DEVICE, ON_GPU
from benchmarks.turns import Seat

LR, WEIGHT_DECAY = 6e-4, 0.1


def trainer(seat: Seat, next_turn: Callable[[], None]) -> None:
    import transformers

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            next_turn()

    shape = seat.shape
    config = transformers.LlamaConfig(**shape.settings)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")  # also its default
    arguments = transformers.TrainingArguments(
        output_dir=str(seat.folder),
        per_device_train_batch_size=shape.micro_batch,
        gradient_accumulation_steps=shape.accumulation,
        max_steps=1000,
        learning_rate=LR,
        weight_decay=WEIGHT_DECAY,
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **seat.settings,
    )
    tokens = torch.randint(config.vocab_size, (64 * shape.rows, shape.length))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[TakeTurns()]).train()


def litgpt(seat: Seat, next_turn: Callable[[], None]) -> None:
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    sizes = seat.shape.settings
    config = Config(
        block_size=seat.shape.length,
        padded_vocab_size=sizes["vocab_size"],
        n_layer=sizes["num_hidden_layers"],
        n_head=sizes["num_attention_heads"],
        n_embd=sizes["hidden_size"],
        intermediate_size=sizes["intermediate_size"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    model: Any = torch.compile(GPT(config))
    _train(seat, model, lambda ids, targets: chunked_cross_entropy(model(ids), targets), next_turn)


def olmo_core(seat: Seat, next_turn: Callable[[], None]) -> None:
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.transformer import TransformerConfig

    sizes = seat.shape.settings
    model = TransformerConfig.llama_like(
        d_model=sizes["hidden_size"],
        vocab_size=sizes["vocab_size"],
        n_layers=sizes["num_hidden_layers"],
        n_heads=sizes["num_attention_heads"],
        feed_forward=FeedForwardConfig(hidden_size=sizes["intermediate_size"], bias=False),
    ).build()
    model.apply_compile()
    model.init_weights(max_seq_len=seat.shape.length, device=DEVICE)
    _train(seat, model, lambda ids, targets: model(ids, labels=targets, return_logits=False).loss, next_turn)


def _train(
    seat: Seat, model: torch.nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor], next_turn: Callable[[], None]
) -> None:
    shape = seat.shape
    assert sum(weight.numel() for weight in model.parameters()) == shape.parameters, "it is another model"
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    while True:
        for rows in torch.randint(shape.settings["vocab_size"], (shape.rows, shape.length + 1)).split(
            shape.micro_batch
        ):
            (loss_of(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) / shape.accumulation).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()
        optimizer.step()
        optimizer.zero_grad()
        next_turn()
