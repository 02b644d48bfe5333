"""What nothing in the store needs any more."""

import time
from collections.abc import Iterator
from pathlib import Path

from training.store.files import ASIDE_PREFIX
from training.store.retention import Claim, read_claims, unwanted
from training.store.store import Store
from training.store.trajectory import lineage_states

INPUT_KINDS = ("downloads", "tokenizers", "tokens", "checks")
# A younger draft may still have its writer.
ABANDONED_SECONDS = 24 * 3600


def find_garbage(store: Store, used: set[Path], claims: list[Claim], *, spare_inputs: bool) -> Iterator[Path]:
    """`used` holds entries and claim files. `claims` count as well, filed or not."""
    patterns = ["plans/*", "code/*", *(() if spare_inputs else (f"{kind}/*/*" for kind in INPUT_KINDS))]
    for pattern in patterns:
        for entry in sorted(store.root.glob(pattern)):
            is_draft = entry.name.startswith(ASIDE_PREFIX) or entry.suffix == ".partial"
            if entry not in used and (not is_draft or time.time() - entry.stat().st_mtime > ABANDONED_SECONDS):
                yield entry
    for lineage in sorted(store.root.glob("runs/*/*/")):
        filed = read_claims(lineage)
        holding = [claim for file, claim in filed.items() if file in used]
        holding += [claim for claim in claims if claim.trajectory.lineage == lineage]
        states = lineage_states(lineage)
        if not holding and not any(state.pin.exists() for state in states):
            yield lineage
            continue
        yield from (file for file in filed if file not in used)
        yield from unwanted(states, holding)
        wanted = {
            claim.trajectory.state(step) for claim in holding for step in (claim.trajectory.steps, *claim.branches)
        }
        for state in states:
            if state not in wanted and not state.pin.exists():
                yield from state.results.glob("*/")  # exports
