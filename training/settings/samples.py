"""What one sample of a batch is. Code that counts, sizes or names samples asks this, and not which kind it has."""

from typing import NamedTuple


class SampleKind(NamedTuple):
    rows: int
    """How many documents it is made of, each in a row of its own."""
    unit: str
    """What a loss is the mean over."""
    has_reference: bool
    """Whether the starting model scores it too."""
    is_sampled: bool = False
    """Whether the data holds only a prompt, which the model answers."""

    @property
    def has_dropout(self) -> bool:
        """It would set a score apart from the starting model's, or the sampler's, by chance alone."""
        return not (self.has_reference or self.is_sampled)

    @property
    def unit_in_words(self) -> str:
        return "supervised tokens" if self.unit == "tokens" else self.unit


SEQUENCE = SampleKind(rows=1, unit="tokens", has_reference=False)
PREFERENCE_PAIR = SampleKind(rows=2, unit="pairs", has_reference=True)
ANSWER = SampleKind(rows=1, unit="tokens", has_reference=False, is_sampled=True)
# What an evaluation's means may be taken over.
UNITS = (SEQUENCE.unit, PREFERENCE_PAIR.unit, "prompts")
