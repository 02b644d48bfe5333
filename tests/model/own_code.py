"""A model and an optimizer as a user would write them."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, vocab_size, width=10, shifted=False):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(2))
        self.head = nn.Linear(width, vocab_size)
        self.shift = nn.Parameter(torch.zeros(vocab_size))  # unused unless `shifted`
        self.register_buffer("gain", torch.rand(width))
        self.shifted = shifted

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids):
        hidden = self.embedding(input_ids) * self.gain
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.head(hidden) + self.shift if self.shifted else self.head(hidden)


class Momentum(torch.optim.Optimizer):
    def __init__(self, groups, lr, beta=0.9):
        super().__init__(groups, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state.setdefault("velocity", torch.zeros_like(weight)).mul_(group["beta"]).add_(weight.grad)
                weight -= state["velocity"] * (group["lr"] / state["count"])


class Focal:
    def __init__(self, gamma):
        self.gamma = gamma

    def __call__(self, predictions):
        def focal(chunk):
            losses = nn.functional.cross_entropy(chunk.logits, chunk.targets, reduction="none")
            return {"loss": (1 - (-losses).exp()) ** self.gamma * losses, "cross_entropy": losses}

        return {name: values.sum() for name, values in predictions.per_token(focal).items()}


class Forgetful(torch.optim.Optimizer):
    """Keeps nothing in its `state`."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "count": 0})
        self.damping = torch.ones(())

    @torch.no_grad()
    def step(self):
        self.damping = self.damping * 0.5
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                weight -= weight.grad * (group["lr"] * self.damping.item() / group["count"])


class Remembering(nn.Module):
    def __init__(self, vocab_size, keeps):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 4), nn.Linear(4, vocab_size)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.keeps, self.passes = keeps, 1

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        self.passes += self.keeps == "a counter"
        self.unsaved += self.keeps == "a buffer"
        if self.keeps == "a mean":
            self.mean.lerp_(hidden.detach().mean(dim=(0, 1)), 0.1)
        return self.head(hidden * self.passes)
