"""Times, numbers and outcomes in the dashboard's words."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from litestar_queues.formatting import storable
from litestar_queues.jobs.schedule_reports import ScheduleInfo
from litestar_queues.schedules.config import ScheduleConfig

_LONGEST_VALUE = 50_000
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
# A redirect names one of these, so that no link can put words of its own on a page.
_NOTICES = {
    "queue-pause": "The queue is paused. Running jobs finish, and no more start.",
    "queue-resume": "The queue is resumed.",
    "schedule-pause": "The schedule is paused.",
    "schedule-resume": "The schedule is resumed, from its next future slot.",
    "schedule-run": "An extra run is queued.",
    "schedule-backfill": "Queued {jobs} for past slots.",
    "retry": "Queued {jobs} to run again.",
    "cancel": "Cancelled {jobs}.",
    "key-taken": "This job now holds the key of the one that you retried, so it runs in its place.",
}


def notice(done: str, count: str) -> str:
    number = int(count) if count.isdecimal() and len(count) < 20 else 0
    return _NOTICES.get(done, "").format(jobs=plural(number, "job"))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(span: timedelta | float) -> str:
    """Return a span, or seconds, in its one or two largest units."""
    seconds = max(span.total_seconds() if isinstance(span, timedelta) else span, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.2g} s"
    place = next(place for place, (_, size) in enumerate(_UNITS) if seconds >= size)
    parts = []
    for unit, size in _UNITS[place : place + 2]:
        count, seconds = divmod(seconds, size)
        parts += [f"{count:,.0f} {unit}"] if count else []
    return " ".join(parts)


def relative(time: datetime, now: datetime) -> str:
    seconds = abs((time - now) // timedelta(milliseconds=1)) // 1000
    if not seconds:
        return "just now" if time <= now else "now"
    words = duration(seconds if seconds < 60 else seconds - seconds % 60)
    return f"in {words}" if time > now else f"{words} ago"


def clock(time: datetime, zone: str = "UTC") -> str:
    return f"{time.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M:%S %Z}"


def as_json(value: object) -> str:
    return storable(msgspec.json.format(msgspec.json.encode(value)).decode(), _LONGEST_VALUE)


def in_words(schedule: ScheduleInfo) -> str:
    return _describe(schedule.config) if schedule.config else schedule.describe()


_describe = lru_cache(maxsize=1024)(ScheduleConfig.describe)


def number(count: int) -> str:
    return f"{count:,}"


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (number, plural, duration, relative, clock, as_json, in_words)
}
