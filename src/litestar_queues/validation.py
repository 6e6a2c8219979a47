"""Checks and conversions for the plain values that users give: durations, times, names and numbers."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from reprlib import Repr
from typing import TypeAlias

from litestar_queues.errors import ConfigurationError

Duration: TypeAlias = timedelta | float
"""A ``timedelta``, or a number of seconds."""

SECOND = 1_000_000
"""Times and durations are stored as whole microseconds."""

MAX_NAME_LENGTH = 200
MAX_KEY_LENGTH = 400
MAX_INTEGER = 2**31 - 1
MAX_BIG_INTEGER = 2**63 - 1
"""Beyond every id and every time."""
_MAX_DURATION = timedelta(days=36_525)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_YEAR = 2250
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

_brief = Repr()
_brief.maxstring = _brief.maxother = 80
brief = _brief.repr


def seconds(value: object, option: str, *, positive: bool = False) -> float:
    """Return a duration as seconds, refusing one that is negative, endless or no duration at all."""
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        raise ConfigurationError(f"{option} must be a timedelta or a number of seconds, not {brief(value)}.")
    least = 0.001 if positive else 0
    if not least <= amount <= _MAX_DURATION.total_seconds():
        raise ConfigurationError(f"{option} must be between {least} seconds and 100 years, not {brief(value)}.")
    return float(amount)


def micros(duration: float) -> int:
    return round(duration * SECOND)


def to_timestamp(value: object, option: str) -> int:
    """Return an aware datetime as microseconds since 1970."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ConfigurationError(
            f"{option} must be a datetime with a time zone, such as datetime.now(UTC), not {brief(value)}."
        )
    if not _EPOCH.year <= value.year <= _LAST_YEAR:
        raise ConfigurationError(f"{option} must lie between the years {_EPOCH.year} and {_LAST_YEAR}, not {value}.")
    return (value - _EPOCH) // timedelta(microseconds=1)


def to_datetime(timestamp: int) -> datetime:
    return _EPOCH + timedelta(microseconds=timestamp)


def to_datetime_or_none(timestamp: int | None) -> datetime | None:
    return None if timestamp is None else to_datetime(timestamp)


def name(value: object, option: str, limit: int = MAX_NAME_LENGTH) -> str:
    """Return a name without the spaces around it, refusing one that a database or a log line could not hold."""
    text = value.strip() if isinstance(value, str) else ""
    if not 0 < len(text) <= limit or _UNPRINTABLE.search(text):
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


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known name, or nothing when none is near."""
    by_lower_case = {each.lower(): each for each in known}
    nearest = get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def storable(text: str, limit: int) -> str:
    """Return text that both databases accept: NUL and lone surrogates escaped, the middle cut out past ``limit``."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\x00", "\\x00")


def printable(text: str) -> str:
    """Return text that stays one plain line in a log or a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def in_words(duration: float) -> str:
    """Return seconds as, say, "1 hour 30 minutes"."""
    parts = []
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1)):
        count, duration = divmod(duration, size) if size > 1 else (round(duration, 3), 0)
        if count:
            parts.append(f"{count:g} {unit}{'' if count == 1 else 's'}")
    return " ".join(parts) or "0 seconds"
