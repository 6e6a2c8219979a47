"""Registering, editing, pausing and deleting schedules."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from sqlalchemy import delete, select

from litestar_queues.encoding.signature import Signature
from litestar_queues.errors import ConfigurationError, UnknownScheduleError
from litestar_queues.formatting import suggestion
from litestar_queues.jobs.options import JobTemplate
from litestar_queues.jobs.schedule_reports import ScheduleInfo
from litestar_queues.schedules.stored import stored_config, stored_timetable, timing_text
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, in_namespace, statement
from litestar_queues.store.db.tables import schedules
from litestar_queues.store.schedules import completed_slots, listing, occurrences, schedule_rows, task_options
from litestar_queues.store.schedules.redefinition import redefine
from litestar_queues.store.schedules.schedule_rows import EXISTS, RETIRED, ScheduleRow
from litestar_queues.tasks.identity import fingerprint
from litestar_queues.tasks.schedules import ScheduleDefinition

# A process may edit the timing of a task that it lacks, so it takes the arguments as they are stored.
_ANY_CALL = Signature(lambda *args, **kwargs: None, "the schedule", lambda name: "")


def name_is_declared(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name!r} is the name of a schedule that @task declares. Choose another name, or change the decorator."
    )


async def register(
    db: Connection, definitions: Sequence[ScheduleDefinition], options: str, overrides: str
) -> list[ScheduleInfo]:
    """Store schedules of one task. ``options`` are the task's in this code, and count only if none are stored."""
    now = await db.now()
    options = await task_options.get(db, definitions[0].template.task_name) or options
    by_name = {each.name: each for each in definitions}
    locked = await schedule_rows.lock_or_create(db, list(by_name), now)
    changed, new = [], {each.name: each for each in locked if not each.exists}
    for schedule in locked:
        if schedule.declared and schedule.fingerprint != RETIRED:
            raise name_is_declared(schedule.name)
        before = msgspec.structs.astuple(schedule)
        if not schedule.is_defined_as(by_name[schedule.name]):
            redefine(schedule, by_name[schedule.name], now, declared=False)
        task_options.follow(schedule, options, overrides)
        if msgspec.structs.astuple(schedule) != before:
            changed.append(schedule)
    await occurrences.leave_out_of_count(db, new)
    await occurrences.save(db, changed, now)
    return await listing.describe(db, list(by_name))


async def create(db: Connection, definition: ScheduleDefinition, options: str) -> bool:
    """Store a new schedule. Return ``False`` if another definition has its name."""
    [schedule] = await schedule_rows.lock_or_create(db, [definition.name], await db.now())
    if schedule.declared and schedule.fingerprint != RETIRED:
        return False
    if schedule.exists:
        stored = schedule.template  # Its options are the task's stored ones, which need not be this code's.
        template = msgspec.json.decode(stored, type=JobTemplate)
        ours = fingerprint(definition.timing, template, definition.payload, definition.signature)
        is_same = definition._replace(fingerprint=ours).matches(schedule.timing, stored, schedule.payload)
        return is_same and schedule.task_name == definition.template.task_name
    await register(db, [definition], options, "{}")
    return True


async def edit(db: Connection, name: str, change: Callable[[ScheduleRow], tuple[str, str]]) -> None:
    """Give a registered schedule the timing and the payload that ``change`` returns. All else stays."""
    schedule, now = await require(db, name), await db.now()
    if schedule.declared:
        raise ConfigurationError(f"@task declares {name!r}, so it is changed in code.")
    timing, payload = change(schedule)
    if (timing, payload) == (timing_text(stored_config(schedule.timing)), schedule.payload):
        return
    template, old = msgspec.json.decode(schedule.template, type=JobTemplate), schedule.fingerprint
    digest = fingerprint(timing, template, payload, _ANY_CALL)
    redefine(schedule, ScheduleDefinition(name, timing, template, payload, digest, _ANY_CALL), now, declared=False)
    if schedule.follows and schedule.follows.startswith(old):  # That is what keeps its overrides valid.
        schedule.follows = digest + schedule.follows.removeprefix(old)
    await occurrences.save(db, [schedule], now)


async def read(db: Connection, name: str) -> ScheduleRow:
    for schedule in await schedule_rows.read(db, [name]):
        if schedule.exists:
            return schedule
    raise await unknown_schedule(db, name)


async def rehearse(db: Connection, name: str | None, timing: str) -> tuple[ScheduleRow, int]:
    """Return a schedule, or a new one, as it would be with this timing, and the time. Nothing is stored."""
    now = await db.now()
    schedule = await read(db, name) if name else ScheduleRow("", slot=now)
    redefine(schedule, ScheduleDefinition("", timing, JobTemplate(""), "", "-", _ANY_CALL), now, declared=False)
    return schedule, now


async def pause(db: Connection, name: str) -> bool:
    if (schedule := await _lock(db, name)).exists:
        schedule.paused = True
        await occurrences.save(db, [schedule], await db.now())
    return schedule.exists


async def resume(db: Connection, name: str) -> bool:
    schedule, now = await _lock(db, name), await db.now()
    if schedule.fingerprint == RETIRED:
        return False
    if not schedule.enabled and schedule.slot <= now:
        schedule.slot = stored_timetable(schedule.timing).first_from(now + 1, schedule.slot)
    schedule.paused = schedule.deleted = False
    await occurrences.save(db, [schedule], now)
    return True


async def remove(db: Connection, name: str) -> bool:
    """Delete a schedule. A declared one leaves its row as a marker, or the next start would bring it back."""
    if existed := (schedule := await _lock(db, name)).exists:
        schedule.deleted = True
        await occurrences.save(db, [schedule], await db.now())
        if not schedule.declared:
            await _delete(db, name=name)
            await completed_slots.forget(db, name=name)
    return existed


async def require(db: Connection, name: str) -> ScheduleRow:
    """Lock a schedule, or raise ``UnknownScheduleError``."""
    if not (schedule := await _lock(db, name)).exists:
        raise await unknown_schedule(db, name)
    return schedule


async def unknown_schedule(db: Connection, name: str) -> UnknownScheduleError:
    hint = suggestion(name, await _select_names(db))
    return UnknownScheduleError(f"No schedule is named {name!r}.{hint or ' See `litestar queues schedules list`.'}")


async def _lock(db: Connection, name: str) -> ScheduleRow:
    return next(iter(await schedule_rows.lock(db, [name])), ScheduleRow(name))


@statement()
def _delete(sql: Dialect, *, name: str) -> Any:
    return delete(schedules).where(in_namespace(schedules), schedules.c.name == name)


@statement(str)
def _select_names(sql: Dialect) -> Any:
    return select(schedules.c.name).where(EXISTS).limit(20_000)
