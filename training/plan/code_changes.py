"""Which lineage a run belongs to when the store holds it as other code trained it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from training.errors import UserError
from training.fingerprint import fingerprint
from training.plan.numerics import Code
from training.store.attempts import Job
from training.store.checkpoints import Checkpoint
from training.store.files import names_in, read_checked_json, write_json
from training.store.trajectory import Trajectory

PROTECTED_DEVICE_SECONDS = 3600
IMPORTED = "imported.json"
REPLAY = "`samerun verify` replays a few steps with the new code and shows whether the bits still agree"


@dataclass(frozen=True)
class Choice:
    lineage: Path
    code: Code
    """What the lineage was begun with."""
    adoption: dict[str, str] = field(default_factory=dict)
    """For the experiment's registration, so that `keep` need not stay in the settings."""
    notices: list[str] = field(default_factory=list)
    imported: Code = field(default_factory=dict)
    """For a lineage in format 1, whose `code` leaves out imported files: those files as first seen."""

    def write(self, files: dict[str, str]) -> None:
        """`files` are the digests of the present source, with which a later edit can be named."""
        if self.imported:
            write_json(self.lineage / IMPORTED, self.imported)
        if not self.adoption:
            for name, content in {"code.json": self.code, "source.json": files}.items():
                if read_checked_json(self.lineage / name) != content:
                    write_json(self.lineage / name, content)


class LineageChooser:
    """A family is the folder of all lineages with the same settings and inputs: one for each version of the code."""

    def __init__(self, adoptions: dict[str, str], files: dict[str, str]) -> None:
        self._adoptions, self._files = adoptions, files

    def choose(
        self,
        run: str,
        family: Path,
        code: Code,
        imported: Code,
        policy: str,
        trajectory_in: Callable[[Path, Code], Trajectory],
    ) -> Choice:
        """Each run decides for itself, so that its neighbours in a sweep cannot move it."""
        without_imports = family / fingerprint(code)[:10]
        if imported and without_imports.exists() and read_checked_json(without_imports / IMPORTED) in (None, imported):
            return Choice(without_imports, code, imported=imported)
        code = code | imported
        current = Choice(family / fingerprint(code)[:10], code)
        others = [family / name for name in names_in(family) if "." not in name and name != current.lineage.name]
        if not others:
            return current
        codes = {lineage: read_checked_json(lineage / "code.json") or {} for lineage in others}
        heads = {
            lineage: head for lineage in others if (head := trajectory_in(lineage, codes[lineage]).head()) and head.step
        }
        if not heads:
            return current
        key, trajectory = f"{family.name}/{current.lineage.name}/{run}", trajectory_in(current.lineage, code)
        # Format 1 keeps adoptions in the family.
        released = current.lineage.with_suffix(".adopts")
        adopted = self._adoptions.get(key) or (released.read_text().strip('"\n') if released.exists() else "")
        is_begun = bool(Job.of(trajectory).submission or Job.of(trajectory).attempts())
        if policy != "retrain" and family / adopted in heads and (key in self._adoptions or not is_begun):
            return Choice(family / adopted, codes[family / adopted], {key: adopted})

        furthest = max(heads, key=lambda lineage: _progress(heads[lineage]))
        if ((own := trajectory.head()) and own.step >= heads[furthest].step) or (is_begun and policy != "keep"):
            return current
        what = f"the code has changed since it was trained ({self._changes(furthest, codes[furthest], code)})"
        if policy == "keep":
            notice = f"run {run}: {what}; going on with the stored run"
            return Choice(furthest, codes[furthest], {key: furthest.name}, [notice])
        protect(heads[furthest], policy, what, f"{REPLAY}, and `on_code_change: keep` goes on with the stored run")
        notice = f"run {run}: {what}; training it anew. {REPLAY}, and `on_code_change: keep` keeps the stored run"
        return Choice(current.lineage, code, notices=[notice])

    def _changes(self, lineage: Path, old: Code, new: Code) -> str:
        if not old:
            return "the note of its code is lost"
        then, named = read_checked_json(lineage / "source.json") or self._files, []
        for name in sorted(name for name in old | new if old.get(name) != new.get(name)):
            files = [file for file in then | self._files if file.startswith(f"{name}/")]
            named += [file for file in files if then.get(file) != self._files.get(file)] or [name]
        return ", ".join(named)


def protect(head: Checkpoint, policy: str, why_stale: str, how_to_keep: str) -> None:
    """A costly run is trained anew only if the user says so."""
    record = head.record
    if policy == "protect" and (not record or record.device_seconds > PROTECTED_DEVICE_SECONDS):
        stake = f"{record.device_seconds / 3600:.1f} device-hours" if record else f"{head.step} steps"
        raise UserError(
            f"{why_stale}, and {stake} are at stake. {how_to_keep}. `on_code_change: retrain` trains it anew"
        )


def _progress(head: Checkpoint) -> tuple[int, float]:
    return head.step, record.committed if (record := head.record) else 0
