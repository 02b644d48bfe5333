"""From format 1 to format 2.

The migration only adds files: seals, refs, and registrations that two folders wrote over. So it can be interrupted and
repeated at any point, and a job of the first release goes on undisturbed. Checkpoints stay where and as they are.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from training.fingerprint import fingerprint
from training.store import own
from training.store.entries import SEAL, seal
from training.store.files import DamagedFile, read_checked_json, write_json, write_text
from training.store.retention import read_claims

KINDS = ("downloads", "tokenizers", "tokens", "checks", "code")


def migrate(root: Path) -> None:
    if not (own.registrations(root) or own.written(root, "plans") or own.written(root, "runs")):
        return  # nothing here is samerun's yet
    for entry in all_entries(root):
        if not (entry / SEAL).exists() and looks_whole(entry):
            seal(entry, checksums=False)  # reading a corpus of terabytes would take hours
    _recover_registrations(root)
    for lineage in own.written(root, "runs"):
        with suppress(DamagedFile):
            for claim in read_claims(lineage).values():
                claim.trajectory.settle()


def all_entries(root: Path) -> list[Path]:
    """Without drafts and unfinished downloads."""
    exports = sorted(root.glob(f"{own.LINEAGES}/results/*/[!.]*/"))
    return [*(entry for kind in KINDS for entry in own.named_like(root, kind)), *exports]


def looks_whole(entry: Path) -> bool:
    """Format 1 has no seals, so each kind of entry is asked for the files that it must have."""
    if (entry / SEAL).exists() or not entry.is_dir():
        return False
    kind = entry.parents[1].name
    if kind == "tokens":
        summary = read_checked_json(entry / "summary.json")
        shards = range(len(summary["shards"])) if summary else ()
        suffixes = ["bin", "idx", "documents", *(["mask"] if any(entry.glob("*.mask")) else [])]
        needed = ["summary.json", *(f"{shard}.{suffix}" for shard in shards for suffix in suffixes)]
    elif kind == "tokenizers":
        needed = ["tokenizer.json", "tokenizer_config.json"]
    elif kind == "results":
        index = read_checked_json(entry / "model.safetensors.index.json")
        weights = set(index["weight_map"].values()) if index else ["*model.safetensors"]
        description = "model.json" if any(entry.glob("*.py")) else "[ac]*onfig.json"
        needed = ["samerun.json", "tokenizer_config.json", "tokenizer.*", description, *weights]
    else:
        needed = ["*"]
    return all(any(file.is_dir() or file.stat().st_size for file in entry.glob(name)) for name in needed)


def _recover_registrations(root: Path) -> None:
    """Folders that link to one store and use the same `name` had one registration. Their plans tell them apart."""
    known = {(read_checked_json(file) or {}).get("results") for file in own.registrations(root)}
    for plan in sorted(root.glob(f"plans/{own.KEY}/runs/"), key=lambda folder: -folder.stat().st_mtime_ns):
        files = {file: spec for file in sorted(plan.glob("[!.]*.json")) if (spec := read_checked_json(file))}
        results = next((spec["results"] for spec in files.values() if "experiment" not in spec), None)
        if results is None or results in known:
            continue
        known.add(results)
        uses = {os.path.relpath(plan.parent, root)}
        for spec in files.values():
            lineage = os.path.relpath(spec["claim"]["trajectory"]["lineage"], spec["store"])
            claim = f"{lineage}/claims/{fingerprint(results, spec['name'])}.json"
            write_text(root / claim, json.dumps(spec["claim"]))
            tokens = [entry for source in spec["data"]["sources"].values() for entry in source["entries"]]
            inputs = filter(None, [spec["check"], spec["engine"]["tokenizer"], spec["engine"]["pretrained"], *tokens])
            uses |= {claim, *(os.path.relpath(path, spec["store"]) for path in inputs)}
        runs = [os.path.relpath(file, root) for file in files]
        registration = {"results": results, "decided": True, "runs": runs, "uses": sorted(uses)}
        write_json(root / "experiments" / f"{fingerprint(results)}.json", registration)
