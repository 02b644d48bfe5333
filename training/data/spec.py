"""Everything that a job needs to know in order to make batches."""

from pydantic import BaseModel

from training.settings.data import Data


class SourceTokens(BaseModel, frozen=True):
    """Where a source's tokens lie: in the store entries of its pieces, in order, or under Megatron prefixes."""

    entries: list[str] = []
    megatron: list[str] = []
    supervised: bool = False


class DataSpec(BaseModel, frozen=True):
    settings: Data
    sources: dict[str, SourceTokens]
    tokenizer: str
    seed: int
    global_batch_size: int
