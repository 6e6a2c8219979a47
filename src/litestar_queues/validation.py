"""Checks for the plain values that users give: durations, times, names and numbers."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief, printable
from litestar_queues.times import EPOCH

MAX_NAME_LENGTH = 200
MAX_KEY_LENGTH = 400
MAX_INTEGER = 2**31 - 1
MAX_BIG_INTEGER = 2**63 - 1
"""Beyond every id and every time."""
_MAX_DURATION = timedelta(days=36_525)
_LAST_YEAR = 2250


def seconds(value: object, option: str, *, positive: bool = False) -> float:
    """Return a duration as seconds, refusing one that is negative, endless or no duration at all."""
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        raise ConfigurationError(f"{option} must be a timedelta or a number of seconds, not {brief(value)}.")
    least = 0.001 if positive else 0
    if not least <= amount <= _MAX_DURATION.total_seconds():
        raise ConfigurationError(f"{option} must be between {least} seconds and 100 years, not {brief(value)}.")
    return float(amount)


def to_timestamp(value: object, option: str) -> int:
    """Return an aware datetime as microseconds since 1970."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ConfigurationError(
            f"{option} must be a datetime with a time zone, such as datetime.now(UTC), not {brief(value)}."
        )
    if not EPOCH.year <= value.year <= _LAST_YEAR:
        raise ConfigurationError(f"{option} must lie between the years {EPOCH.year} and {_LAST_YEAR}, not {value}.")
    return (value - EPOCH) // timedelta(microseconds=1)


def name(value: object, option: str, limit: int = MAX_NAME_LENGTH) -> str:
    """Return a name without the spaces around it, refusing one that a database or a log line could not hold."""
    text = value.strip() if isinstance(value, str) else ""
    if not 0 < len(text) <= limit or printable(text) != text:
        raise ConfigurationError(
            f"{option} must be text of 1 to {limit} characters with no control characters, not {brief(value)}."
        )
    return text


def integer(value: object, option: str, least: int = 0, most: int = MAX_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigurationError(f"{option} must be a whole number from {least:,} to {most:,}, not {brief(value)}.")
    return int(value)


def job_id(value: object) -> int:
    """Return a job's id, given as a number or as the digits from a URL or a command line."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value):
        value = int(value)
    return integer(value, "A job id", most=MAX_BIG_INTEGER)


def choice(value: object, option: str, choices: Iterable[str]) -> str:
    """Return one of ``choices``, whatever its letter case."""
    known = list(choices)
    text = value.strip().lower() if isinstance(value, str) else None
    if text is None or text not in known:
        raise ConfigurationError(f"{option} must be one of {', '.join(map(repr, known))}, not {brief(value)}.")
    return text
