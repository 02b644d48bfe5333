"""The table of runs, redrawn in place at the foot of a terminal."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from training.launch.actions import action_of_log
from training.launch.terminal.board import BOARD
from training.launch.terminal.table import WHILE_TRAINING, Status, at_most, run_table

COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "diverged": "red", "unknown": "yellow"}
DISPENSABLE = ("validation_loss", "tokens_per_second", "steps")


def can_redraw(console: Console) -> bool:
    return console.file.isatty() and not console.is_dumb_terminal


def live_table(console: Console, runs: Callable[[], Sequence[Status]], footer: Callable[[], str] = str) -> Live:
    """While it is started, whatever this process prints appears above it."""

    def draw() -> Text:
        return Text("\n", no_wrap=True, overflow="ellipsis").join(_lines(runs(), footer(), *console.size))

    return Live(console=console, get_renderable=draw, refresh_per_second=2, transient=True, redirect_stdout=False)


def _lines(runs: Sequence[Status], footer: str, width: int, height: int) -> list[Text]:
    # A run may need a second line, for why it waits.
    room = max(1, height - 5)
    shown, others = at_most(room // 2 if any(run.get("message") for run in runs) else room, runs)
    titles, *rows = _narrowed(shown, width)
    lines = [Text(titles, "bold")] if shown else []
    for run, row in zip(shown, rows, strict=True):
        lines.append(Text(row, COLOURS.get(run["state"], "")))
        if run.get("message"):
            lines.append(Text(f"  {' '.join(run['message'].split())}", "dim"))
    return lines + [Text(line, "dim") for line in (others, footer) if line]


def _narrowed(runs: Sequence[Status], width: int) -> list[str]:
    """Beside a sweep's long names, some columns give way, so that the time left is not cut off."""
    for count in range(len(DISPENSABLE) + 1):
        table = run_table(runs, [key for key in WHILE_TRAINING if key not in DISPENSABLE[:count]])
        if max(map(len, table)) <= width:
            break
    return table


# Before training, these can take long with nothing else to show for it.
ANNOUNCED = ("fetch", "hash", "restore", "train_tokenizer", "tokenize", "check_length", "check", "rehearse", "upload")


class Display:
    def __init__(self, *, no_color: bool, is_verbose: bool) -> None:
        self._console = Console(stderr=True, soft_wrap=True, no_color=no_color or None)
        self._live: Live | None = None
        self._may_redraw = can_redraw(self._console) and not is_verbose
        self._writing_jobs: set[int] = set()
        BOARD.is_verbose = is_verbose

    def label_of(self, logs: list[str]) -> str | None:
        return BOARD.labels.get(action_of_log(logs))

    def has_explained(self, logs: list[str]) -> bool:
        return BOARD.is_fed and self.label_of(logs) is not None

    def job_starts(self, job_id: int, rule: str, outputs: list[str], label: str | None, *, is_local: bool) -> None:
        shown = label or f"rule {rule}: {', '.join(outputs)}".removesuffix(": ")
        if rule != "train":
            BOARD.jobs[job_id] = shown
        if is_local and not (label and BOARD.has_local_logs):
            self._writing_jobs.add(job_id)
        self._redraw()
        if not label or (rule in ANNOUNCED and not BOARD.is_live):
            BOARD.say(shown)

    def job_ends(self, job_id: int) -> None:
        BOARD.jobs.pop(job_id, None)
        self._writing_jobs.discard(job_id)
        self._redraw()

    def end(self) -> None:
        self._may_redraw = False
        self._redraw()

    def _redraw(self) -> None:
        BOARD.is_live = self._may_redraw and BOARD.is_fed and not self._writing_jobs
        if BOARD.is_live and not self._live:  # a new one, since an old one would first erase as many lines as it had
            self._live = live_table(self._console, lambda: list(BOARD.runs.values()), BOARD.jobs_line)
            self._live.start()
            self._console.show_cursor()  # a kill would leave it hidden
        elif self._live and not BOARD.is_live:
            self._live.stop()
            self._live = None
