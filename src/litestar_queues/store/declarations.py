"""Bringing the stored schedules into line with what a process's code declares, when other versions may be running.

The definition that was first stored later is the newer, and holds. An older one returns when nothing vouches for
the newer any more. Having no schedule counts as a definition too, which is how a schedule is retired.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from sqlalchemy import Text, select, true

from litestar_queues.records import JobRow
from litestar_queues.store import catalog, job_rows, occurrences, processes
from litestar_queues.store.database import Connection
from litestar_queues.store.occurrences import RETIRED, ScheduleRow, with_occurrences
from litestar_queues.store.statements import NAMESPACE, Dialect, in_namespace, statement
from litestar_queues.store.tables import declarations, schedules
from litestar_queues.tasks.definition import ScheduleDefinition

logger = logging.getLogger(__name__)

Code = Mapping[str, ScheduleDefinition | None]
"""What a process declares for each of its tasks."""

_VOTES_TO_RETURN = 3


class Standing(Enum):
    """What it takes for this code's definition to replace a newer one."""

    NEVER = auto()
    UNOPPOSED = auto()
    """No live process declares the newer."""
    BY_VOTE = auto()
    """Several maintenance runs in a row come from this code. For deployments where nothing stays alive."""
    IMPOSED = auto()


@dataclass
class Declared:
    now: int = 0
    occurrences: list[JobRow] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    """Tasks whose stored schedule differs from this code's, or lacks its occurrence."""
    deleted: list[str] = field(default_factory=list)
    settled: int = 0
    problems: list[str] = field(default_factory=list)


def fingerprints(code: Code) -> dict[str, str]:
    return {name: definition.fingerprint if definition else RETIRED for name, definition in code.items()}


async def compare(db: Connection, code: Code) -> Declared:
    """Read how the store stands against the code, in one statement."""
    ours, found = fingerprints(code), Declared()
    for row in await db.fetch(_select_declared):
        name, fingerprint, paused, deleted, outvoted, found.now, job_id = row[:7]
        if (our_fingerprint := ours.pop(name, None)) is None:
            continue
        is_enabled = fingerprint != RETIRED and not paused and not deleted
        if fingerprint != our_fingerprint or outvoted or (is_enabled and job_id is None):
            found.unsettled.append(name)
        if is_enabled and job_id is not None and our_fingerprint != RETIRED:
            found.occurrences.append(JobRow(*row[6:]))
        if deleted and our_fingerprint != RETIRED:
            found.deleted.append(name)
    found.unsettled += [name for name, fingerprint in ours.items() if fingerprint != RETIRED]
    return found


async def note_unscheduled(db: Connection, code: Code) -> None:
    """Record which tasks have no schedule, so that this code counts as older than code that later gives them one."""
    if rows := [(name, RETIRED) for name in sorted(code) if code[name] is None]:
        await db.fetch(_record.variant(False), rows=rows)


async def reconcile(db: Connection, code: Code, standing: Standing) -> list[str]:
    """Store those of the code's definitions that hold, and repair their occurrences. Return what stood in the way."""
    await db.lock("declarations")
    ours, now = fingerprints(code), await db.now()
    await db.fetch(_record.variant(standing is Standing.IMPOSED), rows=sorted(ours.items()))
    ages = {(name, fingerprint): age for name, fingerprint, age in await db.fetch(_select_ages, names=list(code))}
    vouched_for = await processes.live_declarations(db) if standing is Standing.UNOPPOSED else set()
    locked = await catalog.lock_or_create(db, list(code), now)

    def holds(schedule: ScheduleRow) -> bool:
        theirs = schedule.name, schedule.fingerprint
        if not schedule.declared or ages[schedule.name, ours[schedule.name]] >= ages.get(theirs, 0):
            return True
        schedule.outvoted += standing is Standing.BY_VOTE
        return schedule.outvoted >= _VOTES_TO_RETURN or (standing is Standing.UNOPPOSED and theirs not in vouched_for)

    problems = []
    for schedule in locked:
        definition = code[schedule.name]
        if not schedule.declared and schedule.exists and (definition is None or schedule.task_name != schedule.name):
            if definition:
                problems.append(
                    f"The schedule of task {schedule.name!r} is not stored, because a registered schedule of "
                    f"{schedule.task_name!r} has that name. Delete that one, or rename the task."
                )
                logger.error("%s", problems[-1])
        elif schedule.declared and schedule.fingerprint == ours[schedule.name]:
            schedule.outvoted = 0
        elif holds(schedule):
            if definition:
                catalog.redefine(schedule, definition, now, declared=True)
            else:
                schedule.fingerprint, schedule.outvoted = RETIRED, 0
    return problems + await occurrences.save(db, locked, now)


@statement
def _select_declared(sql: Dialect) -> Any:
    state = (schedules.c[name] for name in ("name", "fingerprint", "paused", "deleted", "outvoted"))
    query = select(*state, sql.now, *job_rows.COLUMNS).select_from(with_occurrences(sql))
    return query.where(in_namespace(schedules), schedules.c.declared)


@statement
def _record(sql: Dialect, as_newest: bool) -> Any:
    given = select(NAMESPACE, *sql.rows(task_name=Text, fingerprint=Text).c, sql.now).where(true())
    insert = sql.insert(declarations).from_select(["namespace", "task_name", "fingerprint", "first_stored"], given)
    if as_newest:
        return insert.on_conflict_do_update(index_elements=declarations.primary_key, set_={"first_stored": sql.now})
    return insert.on_conflict_do_nothing()


@statement
def _select_ages(sql: Dialect) -> Any:
    known = declarations.c
    is_named = sql.among(known.task_name, sql.values("names", Text))
    return select(known.task_name, known.fingerprint, known.first_stored).where(in_namespace(declarations), is_named)
