"""`logger: samerun`: leaves out Snakemake's account of each job, and shows the runs in its place.

The log file in `.snakemake/log` still gets everything, and so does the terminal under `--verbose`.
"""

import logging
import sys
from functools import cached_property
from typing import Any

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

BOOKKEEPING = (
    LogEvent.RESOURCES_INFO,
    LogEvent.JOB_STARTED,
    LogEvent.PROGRESS,
    LogEvent.JOB_FINISHED,
    LogEvent.JOB_INFO,
)


class LogHandler(LogHandlerBase):
    writes_to_stream, writes_to_file = True, False
    has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        self._has_begun = False
        self._held: list[str] = []
        """What the workflow says of itself before any job. It is of interest only if none follows."""

    @cached_property
    def _display(self) -> Any:
        """Only once the workflow has chosen which samerun to import."""
        from training.launch.terminal.live import Display

        return Display(no_color=self.common_settings.nocolor, is_verbose=self.common_settings.verbose)

    def close(self) -> None:
        if self._has_begun:
            self._display.end()
        while self._held and not self._has_begun:
            self._print(self._held.pop(0))
        super().close()

    def emit(self, record: Any) -> None:
        event, is_first = getattr(record, "event", None), not self._has_begun
        self._has_begun |= event == LogEvent.RUN_INFO  # the number of jobs of each rule
        is_shown = self._follow(event, record) if self._has_begun else event not in BOOKKEEPING
        if event == LogEvent.RUN_INFO:
            is_shown = is_first and self.common_settings.dryrun
        if not self._has_begun and record.module == "workflow" and record.levelno == logging.INFO:
            self._held += [self.format(record)] * (is_shown and not self.common_settings.verbose)
            is_shown = False
        if (is_shown or self.common_settings.verbose) and (text := self.format(record)):
            self._print(text)

    def _follow(self, event: LogEvent | None, record: Any) -> bool:
        """Returns whether Snakemake's own words are to be shown."""
        display = self._display
        if event == LogEvent.JOB_INFO and (record.output or record.shellcmd):  # not a target such as `all`
            label = display.label_of(list(record.log))
            if self.common_settings.dryrun:
                self._print(label or self.format(record))
            else:
                display.job_starts(record.jobid, record.rule_name, list(record.output), label, is_local=record.local)
        elif event == LogEvent.JOB_FINISHED:
            display.job_ends(record.job_id)
        elif event == LogEvent.JOB_ERROR:
            display.job_ends(record.jobid)
            return not display.has_explained(list(record.log))
        elif event == LogEvent.PROGRESS and record.done == record.total:  # a user's `onsuccess` may print next
            display.end()
        return event not in BOOKKEEPING and (record.levelno > logging.INFO or event == LogEvent.SHELLCMD)

    def _print(self, text: str) -> None:
        print(f"{text}\n", end="", file=sys.stdout if self.common_settings.stdout else sys.stderr, flush=True)
