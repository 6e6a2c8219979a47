"""The dashboard's notices, and the filters of its templates."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from litestar_queues.formatting import as_json, clock, duration, plural, relative, storable
from litestar_queues.jobs.display import as_call
from litestar_queues.jobs.schedule_reports import ScheduleInfo
from litestar_queues.jobs.selections import Changes
from litestar_queues.schedules.config import ScheduleConfig

_LONGEST_VALUE = 50_000
_CHANGED = {"retry": "retried", "cancel": "cancelled"}
# A redirect names one of these, so that no link can put words of its own on a page.
_NOTICES = {
    "queue-pause": "The queue is paused. Running jobs finish, and no more start.",
    "queue-resume": "The queue is resumed.",
    "schedule-pause": "The schedule is paused.",
    "schedule-resume": "The schedule is resumed, from its next future slot.",
    "schedule-run": "An extra run is queued.",
    "schedule-backfill": "Queued {jobs} for past slots.",
}


def notice(done: str, count: str) -> str:
    numbers = [int(each) if each.isdecimal() and len(each) < 20 else 0 for each in count.split(".")]
    if done in _CHANGED:
        return Changes(**dict(zip(Changes.__struct_fields__, numbers, strict=False))).describe(_CHANGED[done])
    return _NOTICES.get(done, "").format(jobs=plural(numbers[0], "job"))


def figures_of(changes: Changes) -> str:
    """Return what was changed as the ``count`` of a redirect."""
    return ".".join(map(str, msgspec.structs.astuple(changes)))


def in_words(schedule: ScheduleInfo) -> str:
    return _describe(schedule.config) if schedule.config else schedule.describe()


_describe = lru_cache(maxsize=1024)(ScheduleConfig.describe)


def number(count: int) -> str:
    return f"{count:,}"


FILTERS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (plural, duration, relative, clock, in_words, as_call)},
    "number": "{:,}".format,
    "as_json": lambda value: storable(as_json(value), _LONGEST_VALUE),
}
