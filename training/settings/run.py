"""The settings of one run, and of the file that describes one or more of them."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from training.settings.audit import Audit
from training.settings.base import Count, Name, Natural, Section
from training.settings.checkpoints import Checkpointing, Export
from training.settings.data import Data, Tokenizer
from training.settings.evaluation import Evaluation
from training.settings.grpo import check_grpo, with_messages_as_prompts
from training.settings.halving import Halving
from training.settings.model import Model, Peft
from training.settings.monitor import Monitor
from training.settings.objective import Objective
from training.settings.optimizer import Optimizer
from training.settings.ranking import Ranking, parse_ranking
from training.settings.resources import Resources
from training.settings.rollback import Rollback
from training.settings.schedule import Schedule
from training.settings.services import Tracking, Upload
from training.settings.train import Train, check_combination, determinism_of
from training.settings.tuning import with_tuning_defaults

# These say where a run trains and how it is watched. A job keeps those that it was started with.
OPERATIONAL = (
    *("resources", "checkpoint", "audit", "evaluation", "halving"),
    *("monitor", "tracking", "upload", "on_platform_change"),
)


class Origin(Section):
    """Another run of the same file to go on from."""

    run: Name
    """Its name. In a sweep, the one with the same swept values is taken."""
    step: Count | None = None
    """Its step. Default: its last."""
    load: Literal["all", "weights"] = "all"
    """`all`: also the optimizer, the step and each source's position. `weights`: start anew from its model."""
    same_holdout: bool = True
    """Of a file that both runs train on, hold out the same records, even if this one reads other fields of them."""


class Settings(Section):
    """Everything about one run."""

    name: Name = "experiment"
    """Results go to `results/NAME/`."""
    seed: Natural = 0
    """Seeds the initial weights, the sample order and dropout."""
    store: str = "store"
    """Folder for tokens and checkpoints. It may lie on scratch and serve many experiments."""
    on_code_change: Literal["protect", "retrain", "keep"] = "protect"
    """After an edit of training code. `protect`: retrain, but stop and ask if over a device-hour is at stake."""
    on_platform_change: Literal["stop", "continue"] = "stop"
    """If a begun run meets other hardware or kernel packages. `continue` goes on with other bits, and records it."""
    tokenizer: Tokenizer | None = None
    """Default: the pretrained model's."""
    data: Data
    """What is trained on and evaluated on."""
    model: Model
    """What is trained."""
    peft: Peft | None = None
    """Train an adapter instead of the model."""
    train: Train
    """Length, batch and numerics."""
    objective: Objective = Objective()
    """The loss."""
    optimizer: Optimizer = Optimizer()
    """The update rule."""
    schedule: Schedule = Schedule()
    """The learning rate over time."""
    checkpoint: Checkpointing = Checkpointing()
    """What is saved and kept."""
    evaluation: Evaluation = Evaluation()
    """Validation and tests."""
    export: Export = Export()
    """The final model."""
    resources: Resources = Resources()
    """Where it trains."""
    audit: Audit | None = Audit()
    """Find a device that computes wrongly."""
    rollback: Rollback | None = None
    """Go back and skip batches after a spike of the loss. Default: off."""
    halving: Halving | None = None
    """Stop the worse runs of a sweep early. Default: off."""
    monitor: Monitor = Monitor()
    """Norms, probes, profiler and FLOP counter."""
    tracking: Tracking = Tracking()
    """Weights & Biases."""
    upload: Upload | None = None
    """Upload to the Hugging Face Hub."""
    origin: Origin | None = Field(default=None, alias="from")
    """Within `runs`: go on from another run."""

    @model_validator(mode="before")
    @classmethod
    def _suits_the_job(cls, values: Any) -> Any:
        return with_tuning_defaults(with_messages_as_prompts(values)) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _sections_fit(self) -> Self:
        check_combination(self.model, self.peft, self.train, self.optimizer)
        if self.tokenizer is None and self.model.pretrained is None:
            raise ValueError(
                "tokenizer: a model from scratch needs one: {pretrained: NAME} or {train: {vocab_size: N}}"
            )
        if (self.schedule.min_lr or 0) > self.optimizer.lr:
            raise ValueError(f"schedule.min_lr: {self.schedule.min_lr} is above optimizer.lr ({self.optimizer.lr})")
        if self.data.decontaminate and not (self.data.validation or self.data.test or self.evaluation.tasks):
            raise ValueError("data.decontaminate: needs data.validation, data.test or evaluation.tasks to compare with")
        if not self.can_be_ranked and self.export.which == "best":
            raise ValueError("export.which: `best` needs data.validation or data.holdout")
        if self.export.merge_adapter and (self.peft is None or self.peft.method != "lora"):
            raise ValueError("export.merge_adapter: only a LoRA adapter can be merged")
        if self.export.ema and not self.train.ema:
            raise ValueError("export.ema: needs train.ema, which keeps the average")
        if self.train.batch_changes and self.schedule.name == "epoch_decay":
            raise ValueError("train.batch_ramp: epoch_decay needs epochs of equally many steps; use another schedule")
        is_exact = determinism_of(self.model, self.train, self.optimizer) == "exact"
        if self.audit and self.audit.interval(gpus=0) and not is_exact:
            raise ValueError("audit.every_steps: needs train.determinism: exact, or two devices need not agree")
        if self.resources.min_nodes and not is_exact:
            raise ValueError(
                "resources.min_nodes: needs train.determinism: exact, or the weights would depend on what was free"
            )
        return self

    @model_validator(mode="after")
    def _objective_fits_data(self) -> Self:
        objective, has_pairs = self.objective, self.data.has_pairs
        if objective.name == "dpo" and not has_pairs:
            raise ValueError("objective.name: dpo needs preference pairs: give each source `chosen` and `rejected`")
        if has_pairs and objective.name != "dpo" and not objective.user_file():
            raise ValueError(f"objective.name: {objective.name} cannot learn from preference pairs; set it to dpo")
        if has_pairs and self.train.context_parallel > 1:
            raise ValueError("train.context_parallel: preference pairs cannot be split, as an answer is scored whole")
        if has_pairs and self.train.fp8:
            raise ValueError("train.fp8: preference pairs are scored as in an evaluation, which never uses fp8")
        check_grpo(objective, self.data, self.model, self.train, rolls_back=self.rollback is not None)
        return self

    def user_files(self) -> list[str]:
        """The user's Python files that decide the weights."""
        files = [file for section in (self.model, self.objective, self.optimizer) if (file := section.user_file())]
        return files + self.objective.reward_files()

    @property
    def answer_tokens(self) -> int:
        """Of data.sequence_length, the room that is kept for the model's own answer."""
        return self.objective.max_new_tokens if self.objective.samples else 0

    def busy_sizes(self, micro_batch_size: int = 1) -> list[int]:
        """The allowed numbers of nodes. Of an elastic run's, those whose ranks all get the same share of a step."""
        resources, train = self.resources, self.train
        if not resources.min_nodes:
            return [resources.nodes]
        rows = micro_batch_size if train.micro_batch_size == "auto" else train.micro_batch_size
        rows_per_node = rows * resources.ranks_per_node
        slices = train.batch_divisor * train.context_parallel
        even = [n for n in range(resources.min_nodes, resources.nodes + 1) if slices % (n * rows_per_node) == 0]
        return [nodes for nodes in even if nodes * resources.ranks_per_node % train.context_parallel == 0]

    @property
    def validates(self) -> bool:
        return bool(self.data.validation or self.data.holdout)

    @property
    def ranking(self) -> Ranking | None:
        """None for the mean of the validation losses."""
        data, evaluation = self.data, self.evaluation
        usual = "reward" if self.objective.samples and self.validates else None
        if not (figure := evaluation.rank_by or usual):
            return None
        sources = [*(data.training_sources() if data.holdout else []), *data.validation]
        tasks = evaluation.tasks.names if evaluation.tasks else []
        return parse_ranking(figure, evaluation.higher_is_better, sources, tasks, self.objective)

    @property
    def can_be_ranked(self) -> bool:
        return bool(self.ranking or self.validates)

    @property
    def evaluates(self) -> bool:
        return bool(self.validates or self.evaluation.tasks or self.evaluation.generation)

    @property
    def needs_counts(self) -> bool:
        """Whether the length or the schedule follows from what the check counts."""
        train = self.train
        return bool(train.epochs or train.tokens_per_parameter or train.flops) or self.schedule.name == "epoch_decay"

    def as_written(self) -> dict[str, Any]:
        """For results and services, which get passed on. So it lacks accounts, the site's names, and any shell line."""
        site = {"partition", "cpu_partition", "account", "qos", "constraint", "setup", "sbatch", "jobs", "container"}
        private: dict[str, Any] = {"resources": site, "store": True, "tracking": True, "upload": True}
        return self.model_dump(mode="json", by_alias=True, exclude=private)


class SettingsFile(Settings):
    """A samerun experiment."""

    extends: str | None = None
    """Another file, beside this one or relative to the working folder, that this one is merged into."""
    runs: dict[Name, dict[str, Any]] | str = Field(default={"main": dict[str, Any]()})
    """Named overrides, in which a dotted key replaces that whole value; or a CSV file with a row per run."""
    sweep: dict[str, list[Any] | dict[Name, dict[str, Any]] | dict[Literal["sample"], Count]] = Field(default={})
    """Dotted keys and their values, or named groups of overrides. Each run is trained with every combination.
    `data.mixture: {sample: 32}` draws so many mixtures."""
