"""Settings of what lies outside the pipeline: W&B, the Hub, benchmark tasks and text samples."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from training.hub_patience import RETRIES
from training.settings.base import Count, Natural, Section

Text = Annotated[str, Field(min_length=1)]
_REPO_PART = r"\w([\w.-]{0,94}\w)?"


class Wandb(Section):
    """Weights & Biases. The key comes from `WANDB_API_KEY` or `wandb login`, never from the settings."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]+$", max_length=128)] = "samerun"
    """The project that the runs are logged to."""
    entity: Text | None = None
    """The user or team that owns the project; by default the account's own."""
    name: Text | None = None
    """The name shown in W&B, in which `{run}` stands for the run's name; by default the run's name."""
    group: Text | None = None
    """The group that the runs are shown in."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = Field(default=[])
    """Labels to filter by."""
    notes: str | None = None
    """A description of the run."""
    job_type: Text | None = None
    """The kind of job, such as `pretrain`."""
    mode: Literal["online", "offline", "disabled"] = "online"
    """`offline` writes files for a later `wandb sync`, for compute nodes without a network. The environment's
    `WANDB_MODE=offline` or `disabled` overrides `online`."""


class Tracking(Section):
    """Services that receive a copy of the metrics. The local files remain the record."""

    wandb: Wandb | None = None
    """Log to Weights & Biases (the `wandb` extra)."""


class Upload(Section):
    """Upload to the Hugging Face Hub. The token comes from `HF_TOKEN` or `hf auth login`, never from the settings."""

    repo: str
    """The model repository, as `owner/name`, in which `{run}` stands for the run's name."""
    checkpoints: Literal["all", "final"] = "final"
    """`final` puts the final model on `main`; `all` also puts each checkpoint on a revision `step-N`."""
    retries: Natural = RETRIES
    """How often an upload is repeated after a network or server failure, with the pauses that the Hub asks for."""
    private: bool = True
    """Whether a repository that does not exist yet is created as private."""

    @field_validator("repo")
    @classmethod
    def _is_repository_name(cls, repo: str) -> str:
        example = repo.replace("{run}", "run")
        if not re.fullmatch(f"{_REPO_PART}/{_REPO_PART}", example, re.ASCII) or re.search(r"--|\.\.", example):
            raise ValueError("must be `owner/name`, made of letters, digits, single `-` and `.`, `_` and `{run}`")
        return repo

    def repo_of(self, run: str) -> str:
        """The repository of one run. A sweep's names hold `=` and `,`, which the Hub does not allow."""
        return self.repo.replace("{run}", re.sub(r"[^\w.]+|\.{2,}", "-", run, flags=re.ASCII).strip("-."))


class Tasks(Section):
    """Benchmarks run by lm-evaluation-harness (the `tasks` extra). A bare list stands for `names`."""

    names: list[Text] = Field(min_length=1)
    """Tasks, groups or tags: the harness's own, or those defined in `include_path`."""
    include_path: Text | None = None
    """A folder of local task files, in the harness's YAML format."""
    num_fewshot: Natural | None = None
    """Solved examples put before each question; by default each task's own number."""
    limit: Count | None = None
    """Score only the first so many examples of each task."""
    chat: bool | None = None
    """Put each question into the chat template. Default: if the run has learned conversations."""

    legacy_values: ClassVar = {"chat": None}

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_names(cls, value: Any) -> Any:
        return {"names": value} if isinstance(value, list) else value


class Generation(Section):
    """Text samples, decoded greedily at each evaluation and shown in the report."""

    prompts: list[Text] = Field(min_length=1)
    """The texts that the model continues."""
    max_new_tokens: Count = 64
    """The length at which a sample is cut, unless the model ends it sooner."""
    chat: bool | None = None
    """Make each prompt a user's turn. Default: if the run has learned conversations, and it has no control token."""

    legacy_values: ClassVar = {"chat": None}
