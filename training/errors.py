"""The one exception that is shown to users without a traceback."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the settings, the data or the set-up. The message names the key, file or line, and the fix."""


# Many libraries pass the system's error on as mere text.
_DISK_FULL = ("No space left on device", "Disk quota exceeded")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Around an entry point: what the user can mend ends the process with its message alone."""
    try:
        yield
    except Exception as error:
        if not (message := in_plain_words(error)):
            raise
        sys.exit(f"samerun: error: {message}")


def in_plain_words(error: BaseException) -> str | None:
    """None for a fault in the code, which deserves its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if is_disk_full(error):
        place = f" for {name}" if (name := getattr(error, "filename", None)) else ""
        return (
            f"disk full: there is no room{place}. Nothing is lost. Free some, for instance with `samerun gc --delete`, "
            "and run the same command again"
        )
    return denial(error) if isinstance(error, PermissionError) else None


def is_disk_full(error: BaseException) -> bool:
    details = "".join(traceback.format_exception(error))
    return any(sign in details for sign in _DISK_FULL)


def denial(error: PermissionError) -> str:
    return (
        f"{error.filename}: {error.strerror}. To share a store with a group, its owner runs "
        "`chgrp -R GROUP STORE && chmod -R g+rwX STORE`, and then `samerun check`"
    )


def notify(message: str) -> None:
    print(f"samerun: {message}\n", end="", file=sys.stderr, flush=True)  # in one piece, as threads share the stream


@contextmanager
def naming_run(run: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"run {run}: {error}") from None


def listed(items: Iterable[object], most: int = 6, between: str = ", ") -> str:
    words = list(dict.fromkeys(map(str, items)))
    return between.join(words[:most]) + f" and {len(words) - most} more" * (len(words) > most)
