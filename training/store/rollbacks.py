"""The note of a rollback. Every run that reaches the same step under the same rules follows it."""

from pydantic import BaseModel

from training.store.eras import Pairs


class RollbackNote(BaseModel, frozen=True):
    detected_at: int
    back_to: int
    """The last step that stays."""
    skipped: tuple[int, int]
    """The first and the last batch that are left out, numbered as in `data.skip_steps`."""
    skips_before: Pairs

    @property
    def skips_after(self) -> Pairs:
        """Ranges that touch are joined, as they are in the settings, so that both give a checkpoint the same name."""
        first, last = self.skipped
        touching = [skip for skip in self.skips_before if skip[0] <= last + 1 and skip[1] >= first - 1]
        firsts, lasts = zip(self.skipped, *touching, strict=True)
        return tuple(sorted({*self.skips_before} - {*touching} | {(min(firsts), max(lasts))}))
