"""Values as people read them."""

import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import wraps
from numbers import Real
from typing import Any

ABSENT = "–"


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def short_setting(value: Any) -> str:
    """Much as it is written in YAML, but a formula can give a number seventeen digits."""
    if isinstance(value, dict):
        given = (f"{key}: {_nested(item)}" for key, item in value.items() if item is not None)
        return ", ".join(given) or "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_nested, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else setting_text(value)


def _nested(value: Any) -> str:
    return f"{{{short_setting(value)}}}" if isinstance(value, dict) and value else short_setting(value)


def listed(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _or_absent(write: Callable[[float], str]) -> Callable[[Any], str]:
    return wraps(write)(lambda value: write(value) if is_number(value) and math.isfinite(value) else ABSENT)


@_or_absent
def decimal(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 1e4 else f"{value:.3g}"


@_or_absent
def whole(value: float) -> str:
    return f"{value:,.0f}"


@_or_absent
def percent(value: float) -> str:
    return f"{value:.1%}"


def _in_thousands(value: float, units: list[str]) -> str:
    value = float(f"{value:.3g}")
    power = min(int(math.log10(max(abs(value), 1))) // 3, len(units) - 1)
    return f"{value / 1000**power:.3g} {units[power]}".strip()


@_or_absent
def compact(value: float) -> str:
    """1234567 as `1.23 M`."""
    return _in_thousands(value, ["", "k", "M", "B", "T"])


@_or_absent
def scientific(value: float) -> str:
    return f"{value:.2e}".replace("e+", "e")


@_or_absent
def size(count: float) -> str:
    return _in_thousands(count, ["bytes", "kB", "MB", "GB", "TB", "PB"])


@_or_absent
def duration(seconds: float) -> str:
    length, unit = next(
        pair for pair in [(86400, "d"), (3600, "h"), (60, "min"), (1, "s")] if max(seconds, 2) >= 2 * pair[0]
    )
    return f"{seconds / length:.1f} {unit}"


@_or_absent
def moment(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M} UTC"
