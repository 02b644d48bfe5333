"""Whether a rerun gave a bundle's bits and, if not, which of its inputs differ."""

import io
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from training.errors import UserError
from training.results.manifest import build_manifest
from training.settings.resolved import Backends
from training.settings.run import OPERATIONAL, Settings
from training.store.chains import differing
from training.store.checkpoints import METRICS, parse_rows
from training.store.run.inventory import Inventory
from training.store.run.spec import RunSpec

EXPECTED = "expected"
_INCIDENTAL = ("name", "store", "on_code_change", *OPERATIONAL)  # all other settings decide the model
# What lies there is compared by content.
_LOCATIONS = (".path", ".pretrained", ".revision", ".teacher_revision", ".piece_bytes")

Difference = tuple[str, Any, Any]  # a dotted key and both values


def compare_with_bundle(specs: list[RunSpec], bundle: Path) -> bool:
    same = True
    for spec in specs:
        theirs, ours = json.loads(_read(bundle, spec.name, "manifest.json")), build_manifest(Inventory(spec))
        if ours["weights_digest"] is None and ours["state"] not in ("diverged", "halved"):
            raise UserError(f"run {spec.name} has no model yet with these settings; run snakemake first")
        step = _first_different_step(spec, _read(bundle, spec.name, "metrics.csv"))
        if ours["weights_digest"] == theirs["weights_digest"] and (ours["weights_digest"] or step is None):
            print(f"{spec.name}: the same bits")
            continue
        same = False
        print(f"{spec.name}: the weights differ" + (f", from step {step} on" if step else ""))
        lines = [
            f"{key.replace('.', ' ', 1)}: {there} in the bundle, {here} here"
            for key, there, here in differences(_inputs(theirs), _inputs(ours))
        ]
        print("\n".join(f"  {line}" for line in lines or ["no recorded input differs"]))
        if not spec.engine.exact:
            print("  only `train.determinism: exact` promises the same bits on another number of ranks")
    return same


def _read(bundle: Path, run: str, file: str) -> bytes:
    name = f"{EXPECTED}/{run}/{file}"
    try:
        if bundle.is_dir():
            return (bundle / name).read_bytes()
        with tarfile.open(bundle) as archive:
            return (archive.extractfile(name) or io.BytesIO()).read()
    except (OSError, KeyError, EOFError, tarfile.TarError):
        raise UserError(f"--against: {bundle} is not a bundle that holds run {run}") from None


def _first_different_step(spec: RunSpec, their_metrics: bytes) -> int | None:
    ours = {row["step"]: row for row in spec.trajectory.chain().rows(METRICS)}
    theirs = parse_rows(METRICS, their_metrics)
    return next((int(row["step"]) for row in theirs if differing(ours.get(row["step"], {}), row)), None)


def _inputs(manifest: dict[str, Any]) -> dict[str, Any]:
    return {
        "setting": training_settings(with_picks(manifest)),
        "content": {key: value for key, value in manifest["fingerprints"].items() if key != "run"},
        **{key: manifest[key] for key in ("packages", "hardware", "backends")},
    }


def with_picks(manifest: dict[str, Any]) -> dict[str, Any]:
    """Its config, with what each `auto` of `train` came to. A kernel package stays `auto`, as it may be missing."""
    config = manifest["config"]
    picks = {"determinism": manifest.get("determinism", config["train"]["determinism"])}
    if manifest["backends"]:
        backends = Backends.model_validate(manifest["backends"])
        picks |= backends.model_dump(exclude={"attention", "optimizer", "loss"})
    return config | {"train": config["train"] | picks}


def training_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Of a manifest's config, those that decide the model. A setting that it lacks has its default."""
    complete = Settings.model_validate(config).as_written()
    return {key: value for key, value in complete.items() if key not in _INCIDENTAL}


def differences(theirs: Any, ours: Any, key: str = "", skip: tuple[str, ...] = _LOCATIONS) -> Iterator[Difference]:
    """Each leaf that differs, unless its key ends in one of `skip`."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for name in theirs | ours:
            yield from differences(theirs.get(name), ours.get(name), f"{key}.{name}" if key else name, skip)
    elif theirs != ours and not key.endswith(skip):
        yield key, theirs, ours
