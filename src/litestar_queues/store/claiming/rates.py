"""Rates across all workers, as sliding windows: no span of one period ever holds more than the rate allows.

A window's row is also the lock of its limit.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from sqlalchemy import ColumnElement, FromClause, and_, delete, func, select

from litestar_queues.jobs.options import Rate
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, constant, in_namespace, statement
from litestar_queues.store.db.tables import rate_windows
from litestar_queues.times import SECOND, micros

Kind = Literal["starts", "retries"]

# Close entries merge under the later time, which keeps a window small and errs on the safe side.
_ENTRIES_PER_PERIOD = 200
# A statement reads the clock before it waits for the lock, so the holder's entries may be a little later.
_LONGEST_LOCK_WAIT = 60 * SECOND


@dataclass
class Window:
    """What has been spent of one rate lately, as pairs of time and count."""

    key: str
    entries: list[tuple[int, int]]
    frees_at: int | None
    """While blocked jobs may wait on the rate: when it has room again."""
    now: int
    idle_at: int | None = None
    """When all that was spent will have left the window, if a rate has been held against it."""

    def room(self, rate: Rate) -> int:
        self.entries = [entry for entry in self.entries if entry[0] > self.now - micros(rate.period)]
        self.idle_at = self.now + micros(rate.period)
        return rate.amount - sum(count for _, count in self.entries)

    def spend(self, rate: Rate) -> None:
        step = micros(rate.period) // _ENTRIES_PER_PERIOD
        merges = self.entries and self.entries[-1][0] // step == self.now // step
        self.entries.append((self.now, 1 + (self.entries.pop()[1] if merges else 0)))

    def next_room(self, rate: Rate) -> int:
        return self.entries[0][0] + micros(rate.period)


async def lock_windows(db: Connection, kind: Kind, keys: Collection[str]) -> dict[str, Window]:
    """Return windows by key, locked until the transaction ends."""
    return {each.key: each for each in await _lock(db, kind=kind, keys=sorted(keys))} if keys else {}


async def save_windows(db: Connection, kind: Kind, windows: Iterable[Window]) -> None:
    if rows := [
        (each.key, str(kind), msgspec.json.encode(each.entries).decode(), each.frees_at, each.idle_at)
        for each in windows
    ]:
        await _save(db, rows=rows)


async def remove_idle(db: Connection, most: int) -> int:
    """Remove the windows of partitions that hold nothing any more, and return how many."""
    return len(await delete_idle(db, most=most))


def _window(key: str, spent: str, frees_at: int | None, now: int) -> Window:
    """What was spent while the clock was far ahead counts as spent now."""
    entries = msgspec.json.decode(spent, type=list[tuple[int, int]])
    if entries and max(entries)[0] > now + _LONGEST_LOCK_WAIT:
        entries = sorted((min(at, now), count) for at, count in entries)
    return Window(key, entries, frees_at, now)


@statement(_window)
def _lock(sql: Dialect, *, kind: str, keys: list[str]) -> Any:
    window = rate_windows.c
    empty = {"task_name": sql.values(keys).subquery().c.value, "kind": kind, "spent": constant("[]")}
    insert = sql.insert_select(rate_windows, empty)
    touch = insert.on_conflict_do_update(index_elements=rate_windows.primary_key, set_={"spent": window.spent})
    return touch.returning(window.task_name, window.spent, window.frees_at, sql.now)


@statement()
def _save(sql: Dialect, *, rows: list[tuple[str, str, str, int | None, int | None]]) -> Any:
    return sql.update_rows(rate_windows, ("task_name", "kind"), ["spent", "frees_at", "idle_at"])


@statement(str)
def delete_idle(sql: Dialect, *, most: int) -> Any:
    def is_idle(table: FromClause) -> ColumnElement[bool]:
        return and_(table.c.frees_at.is_(None), func.coalesce(table.c.idle_at, constant(0)) < sql.now)

    key, other = rate_windows.c.task_name, rate_windows.alias("idle")
    # The mark of a partition sorts before every name.
    idle = select(other.c.task_name).where(other.c.task_name < constant(" "), in_namespace(other), is_idle(other))
    has_key = sql.among(key, idle.limit(most).with_for_update(skip_locked=True))
    # A window and a reminder share their key, so each row is tested again.
    return (
        delete(rate_windows).where(has_key, in_namespace(rate_windows), as_filter(is_idle(rate_windows))).returning(key)
    )
