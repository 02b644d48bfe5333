"""Which stored run an experiment goes on with after the training code has changed."""

from dataclasses import dataclass, field
from pathlib import Path

from training.errors import UserError
from training.store.files import read_json, write_json
from training.store.fingerprint import fingerprint
from training.store.trajectory import Trajectory

PROTECTED_DEVICE_SECONDS = 3600


@dataclass(frozen=True)
class Generation:
    lineage: Path
    code: dict[str, str]
    adopted: bool = False
    notices: list[str] = field(default_factory=list)

    def write(self) -> None:
        if self.adopted:  # remembered, so that `keep` need not stay in the settings
            write_json(_adoption(self.lineage.parent, self.code), self.lineage.name)
        if not (self.lineage / "code.json").exists():
            write_json(self.lineage / "code.json", self.code)


def _name(code: dict[str, str]) -> str:
    return fingerprint(code)[:10]


def _adoption(family: Path, code: dict[str, str]) -> Path:
    return family / f"{_name(code)}.adopts"


def choose_generation(run: str, family: Trajectory, code: dict[str, str], policy: str) -> Generation:
    """`family` is the run's trajectory with the folder that holds all its generations in place of a lineage."""

    def progress(lineage: Path) -> tuple[float, float] | None:
        states = [state for state in family.model_copy(update={"lineage": lineage}).states() if state.step]
        return (states[-1].record.committed, states[-1].record.device_seconds) if states else None

    current = family.lineage / read_json(_adoption(family.lineage, code), _name(code))
    others = [folder for folder in family.lineage.glob("*/") if folder != current]
    stored = {folder: found for folder in others if (found := progress(folder))}
    if not stored or progress(current):
        return Generation(current, code)
    latest = max(stored, key=lambda folder: stored[folder])
    old = read_json(latest / "code.json", {})
    changed = ", ".join(sorted(name for name in old | code if old.get(name) != code.get(name)))
    what = f"the code has changed since it was trained ({changed})"
    if policy == "keep":
        return Generation(latest, code, adopted=True, notices=[f"run {run}: {what}; going on with the stored run"])
    if policy == "protect" and stored[latest][1] > PROTECTED_DEVICE_SECONDS:
        raise UserError(
            f"{what}, and {stored[latest][1] / 3600:.1f} device-hours are at stake. Set `on_code_change: retrain` to "
            "train it anew, or `on_code_change: keep` to go on with the stored run."
        )
    return Generation(current, code, notices=[f"run {run}: {what}; training it anew"])
