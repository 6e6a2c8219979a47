"""The dashboard's notices, and the filters of its templates."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from litestar_queues.formatting import as_json, clock, duration, plural, relative, storable
from litestar_queues.jobs.schedule_reports import ScheduleInfo
from litestar_queues.schedules.config import ScheduleConfig

_LONGEST_VALUE = 50_000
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


def in_words(schedule: ScheduleInfo) -> str:
    return _describe(schedule.config) if schedule.config else schedule.describe()


_describe = lru_cache(maxsize=1024)(ScheduleConfig.describe)


def number(count: int) -> str:
    return f"{count:,}"


FILTERS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (plural, duration, relative, clock, in_words)},
    "number": "{:,}".format,
    "as_json": lambda value: storable(as_json(value), _LONGEST_VALUE),
}
