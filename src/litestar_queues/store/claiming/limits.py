"""Rates across all workers, as sliding windows: no span of one period ever holds more than the rate allows."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from sqlalchemy import Text, select, true

from litestar_queues.jobs.options import Rate
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import NAMESPACE, Dialect, constant, old_statement, param
from litestar_queues.store.db.tables import rate_windows
from litestar_queues.times import micros

Kind = Literal["starts", "retries"]

# Close entries merge under the later time, which keeps a window small and errs on the safe side.
_ENTRIES_PER_PERIOD = 200


class Window:
    """What a task has spent of one rate lately."""

    def __init__(self, rate: Rate, stored: str, now: int) -> None:
        self._period = micros(rate.period)
        self._now = now
        entries = msgspec.json.decode(stored, type=list[tuple[int, int]])
        self.entries = [(time, count) for time, count in entries if time > now - self._period]
        self.room = rate.amount - sum(count for _, count in self.entries)

    @property
    def frees_in(self) -> int:
        """How long until the oldest entry leaves the window."""
        return self.entries[0][0] + self._period - self._now

    def spend(self) -> bool:
        """Take one, if there is room."""
        if self.room <= 0:
            return False
        self.room -= 1
        step = self._period // _ENTRIES_PER_PERIOD
        merges = self.entries and self.entries[-1][0] // step == self._now // step
        *earlier, (_, count) = self.entries if merges else [*self.entries, (0, 0)]
        self.entries = [*earlier, (self._now, count + 1)]  # A new list, so that a copy of the window is left alone.
        return True


async def lock_windows(db: Connection, kind: Kind, rates: Mapping[str, Rate]) -> dict[str, Window]:
    """Return the windows of tasks, locked until the transaction ends."""
    if not rates:
        return {}
    rows = await db.fetch(_lock, kind=kind, names=sorted(rates))
    return {name: Window(rates[name], spent, now) for name, spent, now in rows}


async def save_windows(db: Connection, kind: Kind, windows: Mapping[str, Window]) -> None:
    if rows := [(name, kind, msgspec.json.encode(window.entries).decode()) for name, window in windows.items()]:
        await db.fetch(_save, rows=rows)


@old_statement
def _lock(sql: Dialect) -> Any:
    names = sql.values("names", Text).subquery()
    empty = select(NAMESPACE, names.c.value, param("kind", Text), constant("[]")).where(true())
    insert = sql.insert(rate_windows).from_select(["namespace", "task_name", "kind", "spent"], empty)
    touch = insert.on_conflict_do_update(index_elements=rate_windows.primary_key, set_={"spent": rate_windows.c.spent})
    return touch.returning(rate_windows.c.task_name, rate_windows.c.spent, sql.now)


@old_statement
def _save(sql: Dialect) -> Any:
    return sql.update_rows(rate_windows, ("task_name", "kind"), ["spent"])
