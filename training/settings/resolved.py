"""Settings with names resolved to folders, and `auto` to values: what batches and the engine are built from."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from training.settings.data import Data, Source
from training.settings.model import Model, Peft
from training.settings.objective import Objective
from training.settings.optimizer import Optimizer
from training.settings.run import Settings
from training.settings.samples import ANSWER, PREFERENCE_PAIR, SEQUENCE, SampleKind
from training.settings.train import CpuKernels, Determinism, Precision, Train, determinism_of


class SourceTokens(BaseModel, frozen=True):
    """Where a source's tokens lie: in the store entries of its pieces, in order, or under Megatron prefixes."""

    entries: list[str] = []
    megatron: list[str] = []
    supervised: bool = False
    max_tokens: int | None = None
    in_place: dict[str, str] = {}
    """For each entry that holds only an index: the user's file of tokens."""


class DataSpec(BaseModel, frozen=True):
    settings: Data
    sources: dict[str, SourceTokens]
    tokenizer: str
    seed: int
    global_batch_size: int
    repeats: int = 1
    """How many rows of a batch each sample fills: a prompt has one for each answer."""
    answer_tokens: int = 0
    """The room for an answer, which has been taken from `settings.sequence_length`."""

    @classmethod
    def of(cls, settings: Settings, sources: dict[str, SourceTokens], tokenizer: Path) -> Self:
        length = settings.data.sequence_length - settings.answer_tokens
        return cls(
            settings=settings.data.model_copy(update={"sequence_length": length}),
            sources=sources,
            tokenizer=str(tokenizer),
            seed=settings.seed,
            global_batch_size=settings.train.first_batch_size,
            repeats=settings.objective.group_size if settings.objective.samples else 1,
            answer_tokens=settings.answer_tokens,
        )

    def entries(self, names: Iterable[str] | None = None) -> list[Path]:
        """Those that hold the tokens of these sources, by default of all."""
        return [Path(entry) for name in names or self.sources for entry in self.sources[name].entries]

    @property
    def token_files(self) -> list[str]:
        """The user's files of tokens, which are read where they lie."""
        sources = self.sources.values()
        megatron = [prefix + suffix for source in sources for prefix in source.megatron for suffix in (".bin", ".idx")]
        return megatron + [path for source in sources for path in source.in_place.values()]


class EngineSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Model
    peft: Peft | None = None
    train: Train
    objective: Objective = Objective()
    optimizer: Optimizer
    seed: int
    sequence_length: int
    isolate_documents: bool = False
    has_pairs: bool = False
    tokenizer: str
    """A local folder."""
    pretrained: str | None = None
    """A local folder. It wins over `model.architecture` and `model.pretrained`."""
    teacher: str | None = None
    """A local folder."""
    taught: list[Source] = []
    """The sources of examples or conversations that it learns from, or else those of the run that it goes on from."""
    own_templates: list[str] = []
    """The chat templates that its sources bring along, whose control tokens the base may never have learned."""
    is_chat_model: bool = False
    """Whether it learns conversations, in this run or an earlier one."""
    has_own_tokenizer: bool = False
    """Whether that is another than the pretrained model's."""
    devices_per_node: int = 1
    most_ranks: int = 1
    """That the run may be given. An elastic one can start on fewer."""

    @classmethod
    def of(cls, settings: Settings, tokenizer: Path, pretrained: Path | None, teacher: Path | None) -> Self:
        sources = map(settings.data.sources.__getitem__, settings.data.training_sources())
        taught = [source for source in sources if source.supervised]
        given = settings.tokenizer
        is_own = given and (given.train or given.pretrained not in (None, settings.model.pretrained))
        return cls(
            taught=taught,
            own_templates=[source.chat_template for source in taught if source.chat_template],
            has_own_tokenizer=bool(is_own),
            model=settings.model,
            peft=settings.peft,
            train=settings.train,
            objective=settings.objective,
            optimizer=settings.optimizer,
            seed=settings.seed,
            sequence_length=settings.data.sequence_length,
            isolate_documents=settings.data.isolates,
            has_pairs=settings.data.has_pairs,
            tokenizer=str(tokenizer),
            pretrained=str(pretrained) if pretrained else None,
            teacher=str(teacher) if teacher else None,
            devices_per_node=settings.resources.ranks_per_node,
            most_ranks=settings.resources.ranks,
        )

    @property
    def determinism(self) -> Determinism:
        return determinism_of(self.model, self.train, self.optimizer)

    @property
    def sample(self) -> SampleKind:
        return ANSWER if self.objective.samples else PREFERENCE_PAIR if self.has_pairs else SEQUENCE

    @property
    def exact(self) -> bool:
        return self.determinism == "exact"


class Backends(BaseModel, frozen=True):
    """What each `auto` has come to. A default is the value of stored runs whose notes lack the field."""

    precision: Precision
    attention: Literal["eager", "sdpa", "flash", "flash3", "cudnn"]
    optimizer: Literal["apex", "torch"]
    loss: Literal["flash", "chunked"]
    compile: bool
    micro_batch_size: int
    cpu_threads: int
    cpu_kernels: CpuKernels = "standard"
    sum_group: int = 1


# By its field in `Backends`, each setting that a run's first start decides if it is `auto`.
DECIDED_AT_START = {
    "precision": ("train", "precision"),
    "attention": ("model", "attention"),
    "optimizer": ("optimizer", "backend"),
    "loss": ("train", "loss_backend"),
    "compile": ("train", "compile"),
    "micro_batch_size": ("train", "micro_batch_size"),
    "cpu_threads": ("train", "cpu_threads"),
    "cpu_kernels": ("train", "cpu_kernels"),
    "sum_group": ("train", "sum_group"),
}
