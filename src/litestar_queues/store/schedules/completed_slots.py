"""The slots whose completed jobs retention has removed, so that a backfill does not run them again.

Retention notes them in the commit that removes the jobs, so an occurrence pays nothing. They are stored as plain
times, which stay true when the schedule's timetable changes.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import and_, delete, select

from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, in_namespace, or_replacing, statement
from litestar_queues.store.db.tables import completed_slots, schedules
from litestar_queues.store.jobs.retention import Removed
from litestar_queues.store.schedules.schedule_rows import is_named

MAX_SERIES = 400
_FIELDS = ("name", "task_name", "slots")


class _Series(NamedTuple):
    """Evenly spaced slots. A single one has the step 0."""

    first: int
    last: int
    step: int

    def has(self, slot: int) -> bool:
        return self.first <= slot <= self.last and (slot - self.first) % (self.step or 1) == 0


class CompletedSlots(msgspec.Struct, omit_defaults=True):
    series: list[_Series] = []
    forgotten: tuple[int, int] | None = None
    """The span of the oldest series, which were dropped to keep within ``MAX_SERIES``."""

    def among(self, slots: list[int]) -> set[int]:
        """Return those of these slots, which are in order, that are known to have completed."""
        return {
            slot
            for each in self.series
            for slot in slots[bisect_left(slots, each.first) : bisect_left(slots, each.last + 1)]
            if each.has(slot)
        }

    def has_forgotten(self, slot: int) -> bool:
        return self.forgotten is not None and self.forgotten[0] <= slot <= self.forgotten[1]

    def add(self, slots: set[int]) -> None:
        new = [_Series(slot, slot, 0) for slot in slots - self.among(sorted(slots))]
        if not new:
            return
        untouched = bisect_left(self.series, min(new))
        joined = self.series[:untouched]
        for each in sorted(self.series[untouched:] + new):
            gap = each.first - joined[-1].last if joined else 0
            if gap > 0 and {joined[-1].step, each.step} <= {0, gap}:
                joined[-1] = _Series(joined[-1].first, each.last, gap)
            else:
                joined.append(each)
        self.series = joined[-MAX_SERIES:]
        if dropped := [slot for each in joined[:-MAX_SERIES] for slot in (each.first, each.last)]:
            dropped += self.forgotten or ()
            self.forgotten = min(dropped), max(dropped)


async def read(db: Connection, name: str, task_name: str) -> CompletedSlots:
    return _decode({task: slots for _, task, slots in await _select(db, names=[name])}.get(task_name))


async def note(db: Connection, removed: Iterable[Removed]) -> None:
    slots: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for job in removed:
        if job.completed_slot is not None and job.schedule_name:
            slots[job.schedule_name, job.task_name].add(job.completed_slot)
    if not slots:
        return
    await db.lock("completed slots")
    stored = {(name, task): text for name, task, text in await _select(db, names=[name for name, _ in slots])}
    existing, rows = {name for name, _ in stored}, []
    for (name, task_name), new in slots.items():
        if name in existing:
            known = _decode(stored.get((name, task_name)))
            known.add(new)
            rows.append((name, task_name, msgspec.json.encode(known).decode()))
    if rows:
        await _write(db, rows=rows)


def _decode(stored: str | None) -> CompletedSlots:
    return msgspec.json.decode(stored or "{}", type=CompletedSlots)


@statement()
def forget(sql: Dialect, *, name: str) -> Any:
    return delete(completed_slots).where(in_namespace(completed_slots), completed_slots.c.name == name)


@statement(tuple[str, str | None, str | None])
def _select(sql: Dialect, *, names: list[str]) -> Any:
    """Those of the schedules that exist, each with what is stored for the tasks that it has had."""
    is_its_own = and_(in_namespace(completed_slots), completed_slots.c.name == schedules.c.name)
    found = select(schedules.c.name, completed_slots.c.task_name, completed_slots.c.slots)
    return found.select_from(schedules.outerjoin(completed_slots, is_its_own)).where(is_named(sql, names))


@statement()
def _write(sql: Dialect, *, rows: list[tuple[str, str, str]]) -> Any:
    return or_replacing(sql.insert_rows(completed_slots, _FIELDS), "slots")
