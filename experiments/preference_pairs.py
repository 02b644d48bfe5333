"""Writes `stand-ins/pairs.jsonl` for dpo.yaml: sentences of Python's documentation, with a true and a shuffled end."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics


def write_pairs(file: Path) -> None:
    sentences = dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split(". "))
    shuffler, lines = random.Random(0), []
    for words in (sentence.split() for sentence in sentences if 12 <= len(sentence.split()) <= 24):
        parts = {"beginning": words[:6], "ending": words[6:], "shuffled": shuffler.sample(words[6:], len(words) - 6)}
        lines.append(json.dumps({name: " ".join(part) for name, part in parts.items()}) + "\n")
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(lines))


if __name__ == "__main__":
    write_pairs(Path("stand-ins/pairs.jsonl"))
