"""Writes `stand-ins/digits.jsonl` for grpo.yaml: five digits, the largest of them, and a guess at it."""

import json
import random
from itertools import permutations
from pathlib import Path


def write_digits(file: Path) -> None:
    chooser, lines = random.Random(0), []
    for digits in chooser.sample(list(permutations(range(10), 5)), 10_000):
        guess = chooser.choice([digits[0], *digits])  # the first is the likeliest
        record = {"digits": " ".join(map(str, digits)), "largest": max(digits), "guess": guess}
        lines.append(json.dumps(record) + "\n")
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(lines))


if __name__ == "__main__":
    write_digits(Path("stand-ins/digits.jsonl"))
