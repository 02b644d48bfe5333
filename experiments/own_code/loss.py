"""The focal loss: tokens that the model already predicts well count for less."""

from torch import nn

from training.model.predictions import Chunk, Predictions, Values


class Focal:
    def __init__(self, gamma: float) -> None:
        self.gamma = gamma

    def __call__(self, predictions: Predictions) -> Values:
        return {name: values.sum() for name, values in predictions.per_token(self.of_chunk).items()}

    def of_chunk(self, chunk: Chunk) -> Values:
        losses = nn.functional.cross_entropy(chunk.logits, chunk.targets, reduction="none")
        return {"loss": (1 - (-losses).exp()) ** self.gamma * losses, "cross_entropy": losses}
