"""The one exception that is shown to users without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the settings, the data or the set-up. The message names the key, file or line, and the fix."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """Around an entry point: a UserError or a missing permission ends the process with its message alone."""
    try:
        yield
    except UserError as error:
        sys.exit(f"samerun: error: {error}")
    except PermissionError as error:
        sys.exit(f"samerun: error: {denial(error)}")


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
