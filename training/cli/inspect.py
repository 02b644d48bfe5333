"""`samerun inspect`."""

from argparse import Namespace
from pathlib import Path

from training.cli.common import chosen_specs, open_planner
from training.data.show import render_batch
from training.errors import UserError
from training.trainer.feed import Feed


def main(arguments: Namespace) -> None:
    for spec in chosen_specs(open_planner(arguments), arguments.runs):
        way = spec.trajectory
        step = way.start + 1 if arguments.step is None else arguments.step
        if not way.start < step <= way.steps:
            raise UserError(f"--step: run {spec.name} has steps {way.start + 1} to {way.steps}")
        if not all(Path(entry).exists() for source in spec.data.sources.values() for entry in source.entries):
            raise UserError(f"the data of run {spec.name} is not tokenized yet; run `samerun prepare`")
        if spec.origin_state and not spec.origin_state.exists:
            raise UserError(f"the batches of run {spec.name} are known once the run that it goes on from has got there")
        batch = Feed(spec, [(0, spec.data.global_batch_size)]).read(step)
        print(
            f"Run {spec.name}, step {step} (batch {way.batch(step)}): {batch.supervised_tokens:,} supervised tokens\n"
        )
        print(render_batch(batch.micro_batches[0], Path(spec.data.tokenizer)))
