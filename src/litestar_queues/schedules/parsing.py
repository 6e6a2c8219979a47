"""Durations and times as people type them, on the command line and in the dashboard.

The parsers are imported on first use, since they would add 5 ms to every app's start.
"""

import re
import warnings
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

from litestar_queues import validation
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import brief

_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_RELATIVE = re.compile(r"in (?P<ahead>.+)|(?P<ago>.+) ago", re.IGNORECASE)
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
# Months and years have no one length, and "1:30" could be hours and minutes, or minutes and seconds.
_UNIT = r"(?:w|wks?|weeks?|d|dys?|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?|ms|millis|milliseconds?)"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER} ?{_UNIT}(?:,? )?)+", re.IGNORECASE | re.ASCII)
_WITHOUT_UNITS = re.compile(rf"{_NUMBER}|\d+:[0-5]\d:[0-5]\d", re.ASCII)
_MONTH_OR_MINUTE = re.compile(r"[^Hh]*\d ?M(?![A-Za-z])[^Ss]*")
_LONGEST = 100


def duration(text: str) -> float:
    """Read ``90``, ``90s``, ``1h30m`` or ``2 days`` as seconds. As an option's ``type``, it names that in errors."""
    import pytimeparse2

    words = " ".join(text.split())
    unsigned = words[1:] if words.startswith(("+", "-")) else words
    is_clear = len(words) < _LONGEST and (_WITH_UNITS.fullmatch(unsigned) or _WITHOUT_UNITS.fullmatch(unsigned))
    if is_clear and _MONTH_OR_MINUTE.fullmatch(words):
        raise ConfigurationError(
            f"{brief(text)} could mean minutes or months. Write minutes as 1m, and months in days."
        )
    parsed = pytimeparse2.parse(words) if is_clear else None
    if not isinstance(parsed, int | float):
        raise ConfigurationError(f"{brief(text)} is not a duration. Write it like 90s, 15m, 1h30m or '2 days'.")
    return validation.seconds(parsed, "A duration")


def moment(
    text: str | None, option: str, zone: str = "UTC", *, end_of_day: bool = False, past: bool = False
) -> datetime | None:
    """Read a time, in ``zone`` unless it has an offset. A day without a time means its start, or else its end.

    Where the time can only be in the ``past``, a bare duration means so long ago.
    """
    if text is None:
        return None
    typed = " ".join(text.split())
    words, now = typed.lower(), datetime.now(ZoneInfo(zone))
    midnight = datetime.combine(now, time.min, now.tzinfo)
    try:
        if words in ("now", "just now"):
            return now
        if past and _WITH_UNITS.fullmatch(typed):
            typed += " ago"
        if relative := _RELATIVE.fullmatch(typed):
            ahead = duration(relative["ahead"]) if relative["ahead"] else -duration(relative["ago"])
            return now.astimezone(UTC) + timedelta(seconds=ahead)
        day, _, rest = words.partition(" ")
        if day in _DAYS_FROM_TODAY:
            words = f"{now.date() + timedelta(days=_DAYS_FROM_TODAY[day])} {rest}"
        parsed, has_time = _parse_date(words.upper(), midnight)
    except (ValueError, ArithmeticError, RuntimeWarning):  # The last is for a zone that the parser does not know.
        raise ConfigurationError(
            f"{option} is not a time with one clear meaning: {brief(text)}. "
            "Write it like 2030-01-31, '2030-01-31 09:00', 2030-01-31T09:00+01:00, yesterday, '2h ago' or 'in 10m'."
        ) from None
    return datetime.combine(parsed, time.max, parsed.tzinfo) if end_of_day and not has_time else parsed


def _parse_date(text: str, midnight: datetime) -> tuple[datetime, bool]:
    """Return the time and whether an hour was given. Raise where the parser would have to guess."""
    from dateutil import parser

    # The parser gives "UTC+2" the sign that POSIX does, which is the opposite of what people mean.
    text = re.sub(r"(UTC|GMT)(?=[+-])", "", text)
    if len(text) > _LONGEST:
        raise ValueError(text)
    with warnings.catch_warnings(action="error"):
        parsed = parser.parse(text, default=midnight)
        # Whatever was left out follows the default.
        one, other = (parser.parse(text, default=datetime(1996 + 4 * n, n, n, n, tzinfo=UTC)) for n in (1, 3))
        has_month, has_day, has_time = one.month == other.month, one.day == other.day, one.hour == other.hour
        is_ambiguous = not re.match(r"\d{4}", text) and parsed != parser.parse(text, default=midnight, dayfirst=True)
    # The parser reads "2h" as two o'clock, a weekday as the next one, and any pair of digits as a year.
    is_guessed = not has_day and ((one.day, other.day) != (1, 3) or re.search(r"\d ?[HMS]", text))
    is_guessed = is_guessed or (one.year == other.year and f"{parsed.year:04}" not in text)
    if is_ambiguous or is_guessed or has_month != has_day or not (has_day or has_time):
        raise ValueError(text)
    parsed.astimezone(UTC)  # Raises for an offset that no place has, and at the ends of the calendar.
    return parsed, has_time
