"""The training loop, for pretraining and fine-tuning alike."""

from training.trainer.trainer import Trainer
from training.trainer.watch import Flag


def train(trainer: Trainer) -> str:
    """Trains until the run's end or a request to stop, and returns which it was."""
    way, engine = trainer.spec.trajectory, trainer.engine
    flag = trainer.begin()
    for step in range(trainer.step + 1, way.steps + 1):
        if flag.ends_attempt:
            break
        batch, lr = trainer.feed.take(step), way.lr(step)
        with trainer.monitors.watching(step, batch) as before_update:
            result = engine.step(step, batch.micro_batches, batch.supervised_tokens, lr, trainer.flag, before_update)
        trainer.record(step, lr, batch, result)
        if not result.finite:
            return "diverged"
        flag = trainer.evaluate_and_save(Flag(result.flag))
    return "finished" if trainer.is_complete() else flag.name.lower()
