"""`samerun inspect`."""

from argparse import Namespace
from pathlib import Path

from training.cli.common import chosen_specs, open_planner
from training.errors import UserError
from training.loop.feed import Feed
from training.loop.schedule import batch_number
from training.preflight.batch_text import render_batch


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    store = planner.store
    for spec in chosen_specs(planner, arguments.runs):
        way = spec.trajectory
        step = way.start + 1 if arguments.step is None else arguments.step
        if not way.start < step <= way.steps:
            raise UserError(f"--step: run {spec.name} has steps {way.start + 1} to {way.steps}")
        if not all(store.holds(Path(entry)) for source in spec.data.sources.values() for entry in source.entries):
            raise UserError(f"the data of run {spec.name} is not tokenized yet; run `samerun prepare`")
        batch = Feed(spec).read(step)
        number, tokens = batch_number(way, step), batch.supervised_tokens
        print(f"Run {spec.name}, step {step} (batch {number}): {tokens:,} supervised tokens\n")
        print(render_batch(batch.micro_batches[0], Path(spec.data.tokenizer)))
