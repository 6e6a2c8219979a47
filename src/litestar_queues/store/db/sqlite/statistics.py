"""The queue's tables keep no statistics for SQLite's planner, which chooses the right indexes without any.

An app that shares the file may run ``ANALYZE`` or ``PRAGMA optimize``. From 3.46 on, SQLite then scans a table that was
tiny at the time in place of looking ids up, however large it has grown. A connection keeps the statistics that it has
read until the schema changes.
"""

from litestar_queues.store.db.sqlite.links import Link
from litestar_queues.store.db.tables import PREFIX

_IS_OURS = f"tbl GLOB '{PREFIX}*'"


async def find(db: Link) -> list[str]:
    """Return the names of SQLite's tables that hold statistics of ours."""
    names = [name for name in ("sqlite_stat1", "sqlite_stat4") if await db.has_table(name)]
    return [name for name in names if db.raw.execute(f"SELECT 1 FROM {name} WHERE {_IS_OURS} LIMIT 1").fetchall()]


async def forget(db: Link) -> None:
    """Remove them, and change the schema and back, so that every connection of every process reads it again."""
    for name in await find(db):
        db.raw.execute(f"DELETE FROM {name} WHERE {_IS_OURS}")
    db.raw.execute(f"CREATE VIEW {PREFIX}passing AS SELECT 1")
    db.raw.execute(f"DROP VIEW {PREFIX}passing")
    db.raw.execute("PRAGMA writable_schema = RESET")  # A connection does not read it again after its own change.
