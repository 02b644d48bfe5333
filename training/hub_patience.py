"""When to ask the Hugging Face Hub again: as its answer says, or after pauses that grow."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from training.errors import UserError, notify

# With these the pauses add up to more than the five minutes over which the Hub counts requests.
RETRIES, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 10, 2, 60
LONGEST_WAIT_SECONDS = 3600

Result = TypeVar("Result")


def status_of(error: Exception) -> int:
    """0 if there was no answer. The client often wraps the error that holds it."""
    cause: BaseException | None = error
    while cause and not hasattr(getattr(cause, "response", None), "status_code"):
        cause = cause.__cause__
    return cause.response.status_code if cause else 0  # type: ignore[attr-defined]


def is_temporary(status: int) -> bool:
    return status in (408, 409, 412, 429) or status >= 500


def pause_after(error: Exception, failures: int) -> float:
    answered = error if hasattr(error, "response") else error.__cause__
    headers = getattr(getattr(answered, "response", None), "headers", {})
    if (asked := headers.get("Retry-After", "").strip()).isdecimal():
        return int(asked)
    with suppress(ValueError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    if status_of(error) == 429 and (reset := re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))):
        return int(reset[1]) + 1
    return min(FIRST_PAUSE_SECONDS * 2 ** (failures - 1), LONGEST_PAUSE_SECONDS)


def patiently(ask: Callable[[], Result], retries: int = RETRIES, *, even_if_silent: bool = False) -> Result:
    """No answer at all mostly means a mistyped folder, on a machine without a network."""
    for failures in range(1, retries + 1):
        try:
            return ask()
        except Exception as error:
            may_pass = is_temporary(status) if (status := status_of(error)) else even_if_silent
            if not may_pass or (pause := pause_after(error, failures)) > LONGEST_WAIT_SECONDS:
                raise
        notify(f"the Hub has {f'answered {status}' if status else 'not answered'}; asking again in {pause:.0f} s")
        time.sleep(pause)
    return ask()


def without_token(error: Exception) -> str:
    """On one line. An error may quote the request, with the user's token in it."""
    from huggingface_hub import get_token

    return " ".join(str(error).replace(get_token() or "\0", "***").split()) or type(error).__name__


def not_on_the_hub(setting: str, name: str, error: Exception) -> UserError:
    return UserError(f"{setting}: {name} is no folder here and cannot be fetched from the Hub: {without_token(error)}")
