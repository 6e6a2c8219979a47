"""Times and durations as they are stored."""

from datetime import UTC, datetime, timedelta
from typing import TypeAlias

Duration: TypeAlias = timedelta | float
"""A ``timedelta``, or a number of seconds."""

SECOND = 1_000_000
"""Times and durations are stored as whole microseconds."""

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def micros(duration: float) -> int:
    return round(duration * SECOND)


def to_datetime(timestamp: int) -> datetime:
    return EPOCH + timedelta(microseconds=timestamp)


def to_datetime_or_none(timestamp: int | None) -> datetime | None:
    return None if timestamp is None else to_datetime(timestamp)
