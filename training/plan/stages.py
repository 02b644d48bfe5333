"""The kinds of work that a plan is made of. Each is a Snakemake rule of the same name."""

from typing import NamedTuple


class Stage(NamedTuple):
    function: str
    """Within the package `training`."""
    queued: bool = False
    """Whether it is a job under Slurm. The others copy, draw or need the network, and stay on the submitting host."""
    decides: bool = False
    """Whether the rest of a plan can depend on its result, so that the planner runs again after it."""
    threads: int = 1
    results_folder: int = 0
    """2 if it writes the runs' folders and 1 if it reads them. Jobs that run together have at most 2 in all."""


STAGES = {
    "fetch": Stage("stages.fetch:run", decides=True),
    "scan": Stage("stages.scan:run", decides=True),
    "hash": Stage("stages.scan:run", queued=True, decides=True),
    "restore": Stage("results.restore:restore", decides=True),
    "train_tokenizer": Stage("stages.train_tokenizer:run", queued=True),
    "load_tokenizer": Stage("stages.load_tokenizer:run"),
    "review": Stage("stages.review:run", queued=True, decides=True),
    "tokenize": Stage("stages.tokenize:run", queued=True),
    "check": Stage("stages.check:run", queued=True, decides=True),
    "rehearse": Stage("stages.rehearse:run"),
    "train": Stage("launch.waiting:wait_for_step", queued=True, threads=0),
    "evaluate": Stage("stages.evaluate:run", queued=True),
    "halve": Stage("plan.halving:announce", decides=True),
    "export": Stage("stages.export:run", queued=True),
    "publish": Stage("results.files:publish_planned", results_folder=2),
    "publish_run": Stage("results.files:publish_alone", results_folder=2),
    "plots": Stage("results.figures:draw_plots", results_folder=1),
    "report": Stage("results.figures:write_page", results_folder=1),
    "track": Stage("services.track:run"),
    "upload": Stage("services.upload:run"),
}
