"""Between timestamps and wall times, which are naive datetimes: what a zone's clocks show."""

from bisect import bisect_left
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from litestar_queues import validation
from litestar_queues.times import EPOCH, SECOND, to_datetime

TICK = timedelta(microseconds=1)
DAY = timedelta(days=1)


def wall_time(timestamp: int, zone: tzinfo) -> datetime:
    return to_datetime(timestamp).astimezone(zone).replace(tzinfo=None, fold=0)


def midnight(day: date) -> datetime:
    return datetime.combine(day, time.min)


def passes(wall: datetime, zone: tzinfo) -> list[int]:
    """Return when the clocks show a wall time: once as a rule, but never or twice where they change."""
    first, second = _timestamp(wall, zone, fold=0), _timestamp(wall, zone, fold=1)
    return [] if second < first else [first] if second == first else [first, second]


def reached_at(wall: datetime, zone: tzinfo) -> int:
    """Return when the clocks first reach a wall time, or jump past it. A fixed time fires then."""
    first, second = _timestamp(wall, zone, fold=0), _timestamp(wall, zone, fold=1)
    if first <= second:
        return first
    around_gap = range(second - second % SECOND, first + SECOND, SECOND)
    return around_gap[bisect_left(around_gap, wall, key=lambda each: wall_time(each, zone))]


def bound(moment: datetime, option: str) -> int:
    """Return one end of a span of slots. A time that the clocks skip counts as when a run at that time fires."""
    timestamp = validation.to_timestamp(moment, option)
    wall, zone = moment.replace(tzinfo=None), moment.tzinfo or UTC
    return timestamp if passes(wall, zone) else reached_at(wall, zone)


def _timestamp(wall: datetime, zone: tzinfo, fold: int) -> int:
    return (wall.replace(tzinfo=zone, fold=fold) - EPOCH) // TICK
