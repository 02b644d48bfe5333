"""The table of runs, redrawn in place at the foot of a terminal."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from training.terminal.table import WHILE_TRAINING, Status, at_most, run_table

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
