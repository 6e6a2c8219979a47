"""A schedule's row: reading, locking and writing it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, and_, false, select

from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.options import JobTemplate
from litestar_queues.schedules.recurrence import NEVER
from litestar_queues.schedules.timetable import Timetable
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, constant, in_namespace, statement
from litestar_queues.store.db.tables import schedules
from litestar_queues.tasks.schedules import ScheduleDefinition

RETIRED = ""
"""The fingerprint of a task that has no schedule."""

UNREADABLE = (ConfigurationError, msgspec.DecodeError)
"""What a stored definition raises when this process cannot follow it."""


class ScheduleRow(msgspec.Struct, gc=False):
    """``store.db.tables`` explains the columns. The defaults stand for a name that has no schedule."""

    name: str
    task_name: str = ""
    timing: str = ""
    template: str = ""
    payload: str = ""
    fingerprint: str = RETIRED
    declared: bool = False
    slot: int = 0
    paused: bool = False
    deleted: bool = False
    ended_slot: int | None = None
    last_run: int | None = None
    last_status: str | None = None
    rollback_votes: int = 0
    failure_streak: int = 0
    overrides: str | None = None
    follows: str | None = None
    displaced: str | None = None
    flips: int | None = None
    flipped_at: int | None = None
    written_at: int | None = None
    ran_early: str | None = None
    run_count: int | None = None

    @property
    def exists(self) -> bool:
        return not self.deleted and self.fingerprint != RETIRED

    @property
    def enabled(self) -> bool:
        return self.exists and not self.paused

    @property
    def is_finished(self) -> bool:
        return self.slot == NEVER

    @property
    def needs_occurrence(self) -> bool:
        return self.enabled and not self.is_finished

    @property
    def runs_made(self) -> int | None:
        return self.run_count and max(self.run_count, 0)

    @property
    def known_slot(self) -> int:
        """Any one of its slots, from which those of an interval follow."""
        return (self.ended_slot or 0) if self.is_finished else self.slot

    @property
    def job_template(self) -> JobTemplate:
        return _job_template(self.template, self.timing)

    def is_defined_as(self, definition: ScheduleDefinition | None) -> bool:
        if definition is None or self.fingerprint == RETIRED:
            return definition is None and self.fingerprint == RETIRED
        return self.fingerprint == definition.fingerprint or definition.matches(
            self.timing, self.template, self.payload, self.fingerprint
        )

    def note_time(self, time: int) -> None:
        self.written_at = max(self.written_at or 0, time)

    def note_ran_early(self, slots: list[int], timetable: Timetable, owed_from: int) -> None:
        """Add slots to the spans that its occurrence passes over, and forget those that end before ``owed_from``."""
        spans: list[list[int]] = []
        for first, last in sorted([*read_spans(self.ran_early), *((slot, slot) for slot in slots)]):
            if spans and first <= timetable.after(spans[-1][1]):
                spans[-1][1] = max(spans[-1][1], last)
            elif last >= owed_from:
                spans.append([first, last])
        self.ran_early = msgspec.json.encode(spans).decode() if spans else None


FIELDS = ScheduleRow.__struct_fields__
COLUMNS = [schedules.c[name] for name in FIELDS]
EXISTS = and_(in_namespace(schedules), ~schedules.c.deleted, schedules.c.fingerprint != constant(RETIRED))
IS_FINISHED = schedules.c.slot == constant(NEVER)
NEEDS_OCCURRENCE = and_(EXISTS, ~schedules.c.paused, ~IS_FINISHED)


def read_spans(ran_early: str | None) -> list[tuple[int, int]]:
    """Return the slots that ran before their time, while the clock was ahead, as pairs of first and last."""
    return msgspec.json.decode(ran_early, type=list[tuple[int, int]]) if ran_early else []


def is_named(sql: Dialect, names: list[str]) -> ColumnElement[bool]:
    return and_(in_namespace(schedules), sql.among(schedules.c.name, sql.values(names)))


async def read(db: Connection, names: list[str]) -> list[ScheduleRow]:
    return await _select(db, False, names=names) if names else []


async def lock(db: Connection, names: Iterable[str]) -> list[ScheduleRow]:
    return await _select(db, True, names=wanted) if (wanted := list(names)) else []


async def lock_or_create(db: Connection, names: list[str], now: int) -> list[ScheduleRow]:
    """Lock the schedules of these names. Where there is none, a retired one is made to stand in for it."""
    blanks = [ScheduleRow(name, slot=now) for name in sorted(names)]
    await _insert_or_lock(db, rows=list(map(msgspec.structs.astuple, blanks)))
    return await lock(db, names)


async def write(db: Connection, locked: Sequence[ScheduleRow], fields: tuple[str, ...] = FIELDS[1:]) -> None:
    if locked:
        await _update(db, fields, rows=list(map(attrgetter("name", *fields), locked)))


@lru_cache(maxsize=4096)
def _job_template(stored: str, timing: str) -> JobTemplate:
    template = msgspec.json.decode(stored, type=JobTemplate)
    metadata = msgspec.json.decode(template.metadata or "{}") | {"schedule": msgspec.Raw(timing.encode())}
    return template._replace(metadata=msgspec.json.encode(metadata).decode())


@statement(ScheduleRow)
def _select(sql: Dialect, lock: bool, *, names: list[str]) -> Any:
    named = select(*sql.packed(*COLUMNS)).where(is_named(sql, names)).order_by(schedules.c.name)
    return named.with_for_update() if lock else named


@statement()
def _insert_or_lock(sql: Dialect, *, rows: list[tuple[object, ...]]) -> Any:
    # An update that matches nothing still locks the row. Without that, a delete could take it before it is read.
    return sql.insert_rows(schedules, FIELDS).on_conflict_do_update(
        index_elements=schedules.primary_key, set_={"slot": schedules.c.slot}, where=false()
    )


@statement()
def _update(sql: Dialect, fields: tuple[str, ...], *, rows: list[tuple[object, ...]]) -> Any:
    return sql.update_rows(schedules, ["name"], fields)
