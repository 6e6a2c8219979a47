"""The dashboard's notices, and the filters of its templates."""

from collections.abc import Callable
from typing import Any

import msgspec

from litestar_queues.formatting import as_json, clock, duration, plural, relative, storable
from litestar_queues.jobs.display import as_call
from litestar_queues.jobs.selections import Changes

_LONGEST_VALUE = 50_000
_CHANGED = {"retry": "retried", "cancel": "cancelled"}
_SKIPPED_FOR = "a job that has completed or is still active."
# A redirect names one of these, so that no link can put words of its own on a page.
_NOTICES = {
    "queue-pause": "The queue is paused. Running jobs finish, and no more start.",
    "queue-resume": "The queue is resumed.",
    "schedule-pause": "The schedule is paused.",
    "schedule-resume": "The schedule is resumed, from its next future slot.",
    "schedule-run": "An extra run is queued.",
    "schedule-backfill": "Queued {jobs} for past slots.",
    "schedule-backfill-rest": "Queued {jobs} for past slots. Each other slot has " + _SKIPPED_FOR,
    "schedule-backfill-none": "Nothing was queued. Skipped {slots} with " + _SKIPPED_FOR,
    "schedule-save": "The schedule is saved.",
    "schedule-delete": "The schedule is deleted.",
    "schedule-gone": "The schedule no longer exists.",
}


def notice(done: str, count: str) -> str:
    numbers = [int(each) if each.isdecimal() and len(each) < 20 else 0 for each in count.split(".")]
    if done in _CHANGED:
        return Changes(**dict(zip(Changes.__struct_fields__, numbers, strict=False))).describe(_CHANGED[done])
    if done == "schedule-backfill" and not numbers[0]:
        return "Nothing was queued: that span has no past slot."
    return _NOTICES.get(done, "").format(jobs=plural(numbers[0], "job"), slots=plural(numbers[0], "slot"))


def figures_of(changes: Changes) -> str:
    """Return what was changed as the ``count`` of a redirect."""
    return ".".join(map(str, msgspec.structs.astuple(changes)))


FILTERS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (plural, duration, relative, clock, as_call)},
    "number": "{:,}".format,
    "as_json": lambda value: storable(as_json(value), _LONGEST_VALUE),
}
