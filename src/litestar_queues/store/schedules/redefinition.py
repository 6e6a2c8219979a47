"""Giving a stored schedule another definition, and the slot from which that goes on."""

from contextlib import suppress

import msgspec

from litestar_queues.schedules.stored import stored_timetable
from litestar_queues.schedules.timetable import Timetable
from litestar_queues.store.schedules.schedule_rows import UNREADABLE, ScheduleRow
from litestar_queues.tasks.identity import template_text
from litestar_queues.tasks.schedules import ScheduleDefinition

_TIMETABLES_REMEMBERED = 10


def redefine(schedule: ScheduleRow, definition: ScheduleDefinition, now: int, *, declared: bool) -> None:
    """Give a schedule a definition. It keeps a pause, and its slot unless the new timetable lacks that."""
    timetable, old = stored_timetable(definition.timing), None
    with suppress(*UNREADABLE):  # It is new, or cannot be read.
        old = stored_timetable(schedule.timing)
    begins_again = schedule.is_finished and old and (old.key, old.start) != (timetable.key, timetable.start)
    if schedule.run_count is None or schedule.deleted or begins_again:
        schedule.run_count = 0 if timetable.max_runs else None
    if old and schedule.exists and old.key == timetable.key:
        _keep_within_bounds(schedule, old, timetable, now)
    else:
        _move_to_timetable(schedule, None if schedule.deleted else old, timetable, now)
    schedule.task_name, schedule.timing = definition.template.task_name, definition.timing
    schedule.template, schedule.payload = template_text(definition.template), definition.payload
    schedule.fingerprint, schedule.declared = definition.fingerprint, declared
    schedule.deleted, schedule.rollback_votes = False, 0


def _keep_within_bounds(schedule: ScheduleRow, old: Timetable, timetable: Timetable, now: int) -> None:
    """Only bounds and excluded days can differ. They may rule out the slot, or allow an earlier one that is to come."""
    is_delayed = old.initial_delay and schedule.ended_slot is None and not schedule.is_finished
    earliest = schedule.slot if is_delayed else min(schedule.slot, now + 1)
    schedule.slot = timetable.first_from(earliest, schedule.known_slot)


def _move_to_timetable(schedule: ScheduleRow, old: Timetable | None, timetable: Timetable, now: int) -> None:
    """Choose the next slot, so that no run of changes starves a schedule.

    Only the first change since an ending starts the wait afresh, and a timetable that comes back gets back its slot.
    """
    slot, displaced = timetable.first(now), {}
    if old:
        with suppress(msgspec.DecodeError):
            displaced = msgspec.json.decode(schedule.displaced or "{}", type=dict[str, int])
        if displaced and schedule.exists and not schedule.is_finished:
            slot = timetable.first_in_place_of(old, schedule.slot, now)
        # Only a schedule that is not enabled can rest on a slot that has run.
        if schedule.slot > (schedule.ended_slot or 0) and not schedule.is_finished:
            displaced[old.key] = schedule.slot
        own = displaced.pop(timetable.key, None)
        if own and timetable.first_from(own, own) == own and timetable.after(own) > now:
            slot = own
        if schedule.enabled and (schedule.ended_slot or 0) < schedule.slot:
            slot = timetable.first_shared_with(old, schedule.slot, now) or slot  # It is late, and both owe it.
    schedule.slot, schedule.ended_slot = slot, None
    schedule.displaced = msgspec.json.encode(dict(list(displaced.items())[-_TIMETABLES_REMEMBERED:])).decode()
