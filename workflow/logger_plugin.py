"""A logger plugin that leaves out Snakemake's bookkeeping, and shows the runs in its place.

It is attached from the Snakefile, so it also serves a profile of an earlier release and a checkout that is not
installed. The log file in `.snakemake/log` still gets everything.
"""

import logging
import sys
from typing import Any

from rich.console import Console
from rich.live import Live
from snakemake.logging import get_event
from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from training.plan.stages import STAGES
from training.terminal.board import BOARD
from training.terminal.live import can_redraw, live_table

BOOKKEEPING_EVENTS = (LogEvent.RESOURCES_INFO, LogEvent.JOB_STARTED, LogEvent.PROGRESS, LogEvent.JOB_FINISHED)
# These have no event of their own. Any message that is not listed is shown.
BOOKKEEPING = (
    "Assuming unrestricted shared filesystem usage",
    "Building DAG of jobs",
    "Using shell:",
    "Select jobs to execute",
    "DAG of jobs will be updated",
    "Updating checkpoint dependencies",
    "Complete log(s):",
    "Elapsed time:",
    "The run involves checkpoint jobs",
    "Reasons:",
    "Terminating processes on user request",
    "Job failed, going on",
    "Exiting because a job execution failed",
    "WorkflowError:\nAt least one job did not complete successfully",
    "SLURM run ID:",
    "MinJobAge",
    "Warning: the following output files of rule publish_model",  # `publish` has written the model first
)
# Before training, these can take long with nothing else to show for it.
ANNOUNCED = ("fetch", "hash", "restore", "review", "train_tokenizer", "tokenize", "check", "rehearse", "upload")


class LogHandler(LogHandlerBase):
    writes_to_stream, writes_to_file = True, False
    has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True, no_color=self.common_settings.nocolor or None)
        self._live: Live | None = None
        self._may_redraw = self._stages_have_logs = self._has_shown_counts = False
        self._writing_jobs: set[int] = set()
        """Those that run now and write straight to the terminal, where the table would be drawn over their lines."""

    def go_live(self, *, stages_have_logs: bool) -> None:
        self._may_redraw, self._stages_have_logs = can_redraw(self._console), stages_have_logs
        self._redraw()

    def end_live(self) -> None:
        self._may_redraw = False
        self._redraw()

    def close(self) -> None:
        self.end_live()
        super().close()

    def emit(self, record: Any) -> None:
        event = get_event(record)
        if event == LogEvent.JOB_INFO:
            self._job_starts(record)
        elif event == LogEvent.JOB_FINISHED:
            self._job_ends(record.job_id)
        elif event == LogEvent.JOB_ERROR:
            self._job_ends(record.jobid)
        elif event == LogEvent.PROGRESS and record.done == record.total:  # a user's `onsuccess` may print next
            self.end_live()
        if self._is_worth_showing(record) and (text := self.format(record)):
            self._print(text)

    def _is_worth_showing(self, record: Any) -> bool:
        event = get_event(record)
        if event == LogEvent.RUN_INFO:  # the number of jobs of each rule, which a dry run logs twice
            is_first, self._has_shown_counts = not self._has_shown_counts, True
            return is_first and self.common_settings.dryrun
        if event == LogEvent.JOB_ERROR:
            return record.rule_name not in (*STAGES, "publish_model")
        return event not in (LogEvent.JOB_INFO, *BOOKKEEPING_EVENTS) and not str(record.msg).startswith(BOOKKEEPING)

    def _job_starts(self, record: Any) -> None:
        rule = record.rule_name
        if not record.output and not record.shellcmd:  # a target such as `all`
            return
        label = record.rule_msg or f"rule {rule}: {', '.join(record.output)}".removesuffix(": ")
        if self.common_settings.dryrun:
            self._print(label if rule in STAGES else self.format(record))
            return
        if rule != "train":
            BOARD.jobs[record.jobid] = label
        if record.local and not (rule in STAGES and self._stages_have_logs):
            self._writing_jobs.add(record.jobid)
            self._redraw()
        if rule not in STAGES or (rule in ANNOUNCED and not BOARD.is_live):
            BOARD.say(label)

    def _job_ends(self, job_id: int) -> None:
        BOARD.jobs.pop(job_id, None)
        self._writing_jobs.discard(job_id)
        self._redraw()

    def _redraw(self) -> None:
        BOARD.is_live = self._may_redraw and not self._writing_jobs
        if BOARD.is_live and not self._live:  # a new one, since an old one would first erase as many lines as it had
            self._live = live_table(self._console, lambda: list(BOARD.runs.values()), BOARD.jobs_line)
            self._live.start()
            self._console.show_cursor()  # a kill would leave it hidden
        elif self._live and not BOARD.is_live:
            self._live.stop()
            self._live = None

    def _print(self, text: str) -> None:
        print(f"{text}\n", end="", file=sys.stdout if self.common_settings.stdout else sys.stderr, flush=True)


def take_over_terminal(workflow: Any) -> LogHandler | None:
    """Takes the place of Snakemake's own output, unless `--verbose` or `--logger` asks for another."""
    logger: logging.Logger = workflow.logger_manager.logger
    BOARD.is_verbose = workflow.output_settings.verbose
    default = next((handler for handler in logger.handlers if handler.name == "DefaultStreamHandler"), None)
    if default is None or BOARD.is_verbose:
        return None
    handler = LogHandler(workflow.output_settings, None)
    handler.filters, handler.formatter = default.filters, default.formatter
    logger.removeHandler(default)
    logger.addHandler(handler)
    return handler
