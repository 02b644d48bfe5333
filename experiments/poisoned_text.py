"""Writes the data of rollback.yaml: Python's own documentation, with garbage in the lines of steps 91 to 102."""

import json
import random
import string
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

from training.engine.loop.feed import Feed
from training.launch.devices import settle_devices
from training.plan.plan import Planner
from training.plan.without_snakemake import run_without_snakemake
from training.settings.experiment import load_experiment

SETTINGS = Path(__file__).with_name("rollback.yaml")
POISONED_STEPS = range(91, 103)
CHARACTERS = 200  # more than a row takes, so all rows are equally long and the garbage does not change their order


def write_poisoned_text() -> None:
    # Some topics repeat others, and the validation text should not be in the training text.
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    lines = [line for line in textwrap.wrap(" ".join(paragraphs), CHARACTERS) if len(line) > CHARACTERS - 30]
    _write("clean", lines[:50])
    _write("poisoned", lines := lines[50:])
    planner = Planner(settle_devices(load_experiment([SETTINGS]), "local"))
    [spec] = run_without_snakemake(planner, ("scan", "train_tokenizer", "tokenize")).specs
    feed, chance = Feed(spec), random.Random(0)
    for step in POISONED_STEPS:
        for [(shard, start, _)] in feed.rows(step):
            garbage = chance.choices(string.ascii_letters + string.digits + string.punctuation, k=CHARACTERS)
            lines[len(shard.file.starts_between(0, start))] = "".join(garbage)
    _write("poisoned", lines)


def _write(name: str, lines: list[str]) -> None:
    Path("stand-ins").mkdir(exist_ok=True)
    Path(f"stand-ins/{name}.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))


if __name__ == "__main__":
    write_poisoned_text()
