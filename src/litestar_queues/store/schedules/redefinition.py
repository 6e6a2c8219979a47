"""Giving a stored schedule another definition, and the slot from which that goes on."""

from contextlib import suppress

import msgspec

from litestar_queues.schedules.config import Timetable
from litestar_queues.store.schedules.schedule_rows import UNREADABLE, ScheduleRow
from litestar_queues.tasks.identity import template_text
from litestar_queues.tasks.schedules import ScheduleDefinition

_TIMETABLES_REMEMBERED = 10


def redefine(schedule: ScheduleRow, definition: ScheduleDefinition, now: int, *, declared: bool) -> None:
    """Give a schedule a definition. It keeps its slot unless cron, interval or zone change, and it keeps a pause."""
    _move_to_timetable(schedule, Timetable.stored(definition.timing), now)
    schedule.task_name, schedule.timing = definition.template.task_name, definition.timing
    schedule.template, schedule.payload = template_text(definition.template), definition.payload
    schedule.fingerprint, schedule.declared = definition.fingerprint, declared
    schedule.deleted, schedule.rollback_votes = False, 0


def _move_to_timetable(schedule: ScheduleRow, timetable: Timetable, now: int) -> None:
    """Choose the next slot, so that no run of changes starves a schedule.

    Only the first change since an ending starts the wait afresh, and a timetable that comes back gets back its slot.
    """
    slot, displaced = timetable.first(now), {}
    with suppress(*UNREADABLE):  # It is new, or cannot be read.
        old = Timetable.stored(schedule.timing)
        if schedule.exists and old.key == timetable.key:
            return
        if not schedule.deleted:
            displaced = msgspec.json.decode(schedule.displaced or "{}", type=dict[str, int])
            if displaced and schedule.exists:
                slot = timetable.first_in_place_of(old, schedule.slot, now)
            # Only a schedule that is not enabled can rest on a slot that has run.
            if schedule.slot > (schedule.spent_slot or 0):
                displaced[old.key] = schedule.slot
            if (own := displaced.pop(timetable.key, None)) and timetable.after(own) > now:
                slot = own
    schedule.slot, schedule.spent_slot = slot, None
    schedule.displaced = msgspec.json.encode(dict(list(displaced.items())[-_TIMETABLES_REMEMBERED:])).decode()
