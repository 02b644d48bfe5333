"""A run's rates, skipped batches, batch sizes and length, and the checkpoints that were made with them.

A lineage is the folder of the runs that differ only in their learning rates, skipped batches, later batch sizes and
length. A checkpoint is named STEP-ERA-BITS. ERA is a digest of the rates, skips and batch sizes up to STEP, so these
two say which runs can use it: to resume, to train longer, or to share their first steps. BITS is a digest of its
weights, so a step that is trained again with other bits lies beside the first (a fork), and never replaces it.

A rollback puts a run on another trajectory: that of the same settings with more skipped batches.
"""

from collections.abc import Iterator
from itertools import groupby, takewhile
from operator import itemgetter
from pathlib import Path

from pydantic import BaseModel

from training.fingerprint import fingerprint
from training.settings.rollback import Rollback
from training.store.chains import Chain
from training.store.checkpoints import FORMAT_1_FOLDER, Checkpoint
from training.store.eras import Era, Pairs, Segment, find_eras
from training.store.files import names_in, read_checked, write_checked_json
from training.store.refs import Fork, Ref
from training.store.rollbacks import RollbackNote

AGAIN = "-again-"


class Retrace(BaseModel, frozen=True):
    """Makes a trajectory a replay: it trains steps of a run again, for what is not kept, without touching its ref."""

    tag: str
    base: str | None
    """The checkpoint to begin with. None for the beginning of the run."""
    follows: str | None = None
    """Under `exact`, a checkpoint of the run. Each step up to there has to come out as its chain has it."""


class Trajectory(BaseModel, frozen=True):
    lineage: Path
    start: int = 0
    """The step that the lineage begins at: above 0 if it takes over another run's checkpoint."""
    steps: int
    schedule: tuple[Segment, ...]
    skips: Pairs = ()
    batch_changes: Pairs = ()
    """After which step the batch takes which other size."""
    retrace: Retrace | None = None
    rollback: Rollback | None = None
    rollbacks: tuple[RollbackNote, ...] = ()
    """Those that have led to this trajectory. `skips` has their batches."""

    @property
    def eras(self) -> list[Era]:
        return find_eras(self.start, self.steps, self.schedule, self.skips, self.batch_changes)

    def digest(self, step: int) -> str:
        return next(era.digest for era in reversed(self.eras) if era.first <= step)

    def name(self, step: int) -> str:
        return f"{step:09d}-{self.digest(step)}"

    @property
    def key(self) -> str:
        """Names the run's ref: the file that points to its newest checkpoint."""
        return self.name(self.steps) + (AGAIN + self.retrace.tag if self.retrace else "")

    @property
    def job_key(self) -> str:
        """Names the run's job and its claim (what it wants kept), which stay the same through its rollbacks."""
        return self.key if self.retrace else self.planned_name(self.steps)

    def planned_name(self, step: int) -> str:
        """A name for the step that follows from the settings alone, whatever rollbacks are to come."""
        planned = self._before_rollback(0)
        return f"{planned.name(step)}-{planned.notes_key}" if self.rollback else self.name(step)

    def until(self, step: int) -> "Trajectory":
        """The first steps of this very trajectory."""
        return self.model_copy(update={"steps": step})

    def ending_at(self, step: int) -> "Trajectory":
        """The trajectory of the same run if it ended at this step, and so never saw a later spike."""
        seen = takewhile(lambda note: note.detected_at <= step, self.rollbacks)
        return self._before_rollback(len(list(seen))).until(step)

    @property
    def reach(self) -> int:
        """How many of its newest steps a rollback may still abandon."""
        rules = self.rollback
        return rules.reach if rules and len(self.rollbacks) < rules.max_times and not self.retrace else 0

    @property
    def notes_key(self) -> str:
        """Runs with the same key and the same losses take the same next rollback. Empty without `rollback`."""
        earlier = [note.model_dump() for note in self.rollbacks]
        return fingerprint(self.rollback.identity(), earlier)[:12] if self.rollback else ""

    def note_file(self, detected_at: int) -> Path:
        return self.lineage / "rollbacks" / self.notes_key / f"{self.name(detected_at)}.json"

    def after_rollback(self, note: RollbackNote) -> "Trajectory":
        return self.model_copy(update={"skips": note.skips_after, "rollbacks": (*self.rollbacks, note)})

    def current(self) -> "Trajectory":
        """The trajectory after the rollbacks that have been noted since this one was known."""
        for name in names_in(self.lineage / "rollbacks" / self.notes_key) if self.reach else ():
            step = int(name.partition("-")[0])
            is_on_the_way = self.start < step <= self.steps and name == self.note_file(step).name
            if is_on_the_way and (note := read_checked(RollbackNote, self.note_file(step))):
                return self.after_rollback(note).current()
        return self

    def abandoned(self) -> list[tuple["Trajectory", RollbackNote]]:
        """For each rollback, the trajectory that it left."""
        return [(self._before_rollback(count), note) for count, note in enumerate(self.rollbacks)]

    def note_rollbacks(self) -> None:
        for left, note in self.abandoned():
            if read_checked(RollbackNote, file := left.note_file(note.detected_at)) is None:
                write_checked_json(file, note.model_dump(mode="json"))

    def _before_rollback(self, count: int) -> "Trajectory":
        if count == len(self.rollbacks):
            return self
        earlier = {"skips": self.rollbacks[count].skips_before, "rollbacks": self.rollbacks[:count], "retrace": None}
        return self.model_copy(update=earlier)

    def shared_steps(self, other: "Trajectory") -> int:
        """The last step at which the two are still the same run; -1 if they never are."""
        theirs = {era.digest: era.last for era in other.eras} if self.lineage == other.lineage else {}
        return max((min(era.last, theirs[era.digest]) for era in self.eras if era.digest in theirs), default=-1)

    def place(self, step: int, bits: str) -> Checkpoint:
        """Each era has a folder, so that a run never has to list the checkpoints of the others."""
        return Checkpoint(self.lineage / f"{FORMAT_1_FOLDER}-{self.digest(step)}" / f"{self.name(step)}-{bits}")

    def format_1_place(self, step: int) -> Checkpoint:
        return Checkpoint(self.lineage / FORMAT_1_FOLDER / self.name(step))

    def passes(self, checkpoint: Checkpoint) -> bool:
        is_within = checkpoint.lineage == self.lineage and self.start <= checkpoint.step <= self.steps
        return is_within and checkpoint.folder.name.startswith(self.name(checkpoint.step))

    def ends_with(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.step == self.steps and self.passes(checkpoint)

    def stored(self, after: int = -1) -> list[Checkpoint]:
        """All checkpoints on the trajectory after a step, of whichever fork, oldest first."""
        if self.retrace:
            return [checkpoint for step, checkpoint in self.chain().own.items() if step > after]
        return [Checkpoint(self.lineage / name) for _, name in self._listing(after)]

    def _listing(self, after: int) -> list[tuple[int, str]]:
        """Steps and names only, which takes a tenth of the time."""
        lasts = {era.digest: era.last for era in self.eras if era.last > after}
        found = []
        for folder in [FORMAT_1_FOLDER, *(f"{FORMAT_1_FOLDER}-{digest}" for digest in lasts)] if lasts else []:
            for name in names_in(f"{self.lineage}/{folder}"):
                step, _, rest = name.partition("-")
                if step.isdigit() and after < int(step) <= lasts.get(rest[:12], -1):
                    found.append((int(step), f"{folder}/{name}"))
        return sorted(found)

    def _newest_first(self) -> Iterator[list[Checkpoint]]:
        """The forks at each step together."""
        if self.retrace:
            yield from ([checkpoint] for checkpoint in reversed(self.stored()))
            return
        for _, rivals in groupby(reversed(self._listing(-1)), key=itemgetter(0)):
            yield [Checkpoint(self.lineage / name) for _, name in rivals]

    @property
    def ref_file(self) -> Path:
        return self.lineage / "refs" / f"{self.key}.json"

    def head(self) -> Checkpoint | None:
        """What the ref names, unless a run that shares the trajectory has got further. Without a ref, the furthest."""
        ref = Ref.read(self.ref_file)
        if self.retrace:
            name = ref.head if ref else self.retrace.base
            return Checkpoint(self.lineage / name) if name else None
        if ref is None:
            recorded = ([each for each in rivals if each.link] for rivals in self._newest_first())
            return self._furthest(next(filter(None, recorded), []))
        named = Checkpoint(self.lineage / ref.head)
        further = [
            each
            for each in self.stored(after=named.step)
            if each.diverged or each.resumable or (each.step == self.steps and each.has("weights"))
        ]
        return self._furthest(further) or named

    def chain(self) -> Chain:
        return self.chain_of(self.head())

    def chain_of(self, head: Checkpoint | None) -> Chain:
        return Chain(head, self._presumed_parent)

    def followed(self) -> Chain | None:
        """For a replay, the record that it is held to."""
        name = self.retrace and self.retrace.follows
        return self.chain_of(Checkpoint(self.lineage / name)) if name else None

    def final(self) -> Checkpoint | None:
        return head if (head := self.head()) and head.step == self.steps else None

    def divergence(self) -> Checkpoint | None:
        return head if (head := self.head()) and head.diverged else None

    def resume_checkpoint(self) -> Checkpoint | None:
        for rivals in self._newest_first():
            if resumable := [checkpoint for checkpoint in rivals if checkpoint.resumable]:
                own = set(self.chain().checkpoints) if len(resumable) > 1 else set()
                return self._furthest([checkpoint for checkpoint in resumable if checkpoint in own] or resumable)
        return None

    def resume_step(self) -> int:
        checkpoint = self.resume_checkpoint()
        return checkpoint.step if checkpoint else self.start

    def forks(self) -> list[Fork]:
        """Where this run was trained again with other bits, also if its ref does not say so yet."""
        ref = Ref.read(self.ref_file)
        return self._ref_after(ref, Checkpoint(self.lineage / ref.head), self.head()).forks if ref else []

    def move_ref(self, before: Checkpoint | None, to: Checkpoint, drafts: Path | None = None) -> None:
        """`before` was the head until `to` was committed."""
        ref = Ref.read(self.ref_file)
        settled = self._ref_after(ref, Checkpoint(self.lineage / ref.head), before) if ref else None
        if (moved := self._ref_after(settled, before or to, to)) != ref:
            write_checked_json(self.ref_file, moved.model_dump(), drafts)

    def settle(self) -> None:
        """A run that another's job has finished gets its ref, so that no later fork can be taken for it."""
        self.note_rollbacks()
        if final := self.final():
            self.move_ref(final, final)

    def _ref_after(self, ref: Ref | None, old: Checkpoint, new: Checkpoint | None) -> Ref:
        forks, new = ref.forks if ref else [], new or old
        follows = new == old or ((link := new.link) and link.parent == old)
        if not follows and (step := self.chain_of(old).parting_step(self.chain_of(new))) is not None:
            return Ref(head=new.name, forks=[*forks, Fork(head=old.name, first_step=step)])
        return Ref(head=(old if old.step > new.step else new).name, forks=forks)

    def _furthest(self, checkpoints: list[Checkpoint]) -> Checkpoint | None:
        """Of forks at the same step: the one that a run ended with, else the most complete, else the latest."""
        step = max((checkpoint.step for checkpoint in checkpoints), default=None)
        rivals = [checkpoint for checkpoint in checkpoints if checkpoint.step == step]
        if len(rivals) < 2:
            return rivals[0] if rivals else None
        ended = Ref.read(self.until(rivals[0].step).ref_file)

        def rank(rival: Checkpoint) -> tuple[bool, bool, bool, float]:
            committed = record.committed if (record := rival.record) else 0
            return ended is not None and ended.head == rival.name, rival.resumable, rival.has("weights"), committed

        return max(rivals, key=rank)

    def _presumed_parent(self, orphan: Checkpoint) -> Checkpoint | None:
        """For a checkpoint whose record is lost: the one before it, unless the trajectory has forked."""
        earlier = self.model_copy(update={"retrace": None}).stored() if self.passes(orphan) else []
        has_forked = len({checkpoint.step for checkpoint in earlier}) < len(earlier)
        return None if has_forked else next((each for each in reversed(earlier) if each.step < orphan.step), None)
