"""What replays have added to a run afterwards: checkpoints between its own, and the rows of probes.

Each is filed under the run's checkpoint whose metrics have the step, so it counts only for a run with those bits.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from training.store.chains import Chain
from training.store.checkpoints import FORMAT_1_FOLDER, Checkpoint
from training.store.files import names_in, write_text

PROBED = "probed.jsonl"


def note_replayed(followed: Chain, checkpoint: Checkpoint) -> None:
    if (holder := followed.holding(checkpoint.step)).step != checkpoint.step:
        write_text(checkpoint.lineage / "replays" / f"{holder.folder.name}+{checkpoint.folder.name}", "")


def replayed(lineage: Path, chain: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that lie between those of a chain, and have its bits."""
    pairs = [name.split("+") for name in names_in(lineage / "replays")]
    holders = {checkpoint.folder.name for checkpoint in chain} if pairs else set()
    return [
        Checkpoint(lineage / f"{FORMAT_1_FOLDER}-{name.split('-')[1]}" / name)
        for holder, name in pairs
        if holder in holders
    ]


def note_probed(followed: Chain, step: int, probe: str, values: dict[str, float]) -> None:
    file = followed.holding(step).results / PROBED
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a", encoding="utf-8") as lines:
        lines.write("\n" + json.dumps([step, probe, values]))  # the break first, since a kill may have cut a line off


def probed(chain: Chain) -> Iterator[tuple[int, str, dict[str, Any]]]:
    for file in filter(Path.exists, (checkpoint.results / PROBED for checkpoint in chain.checkpoints)):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):
                step, probe, values = json.loads(line)
                yield step, probe, values
