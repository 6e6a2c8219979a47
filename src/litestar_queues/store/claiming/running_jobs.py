"""What a worker holds: the store's side of the jobs that it is running."""

from typing import Any

from sqlalchemy import BigInteger, Text, func, select, update

from litestar_queues.store.claiming.pauses import is_paused
from litestar_queues.store.claiming.prefetching import Held
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_id, has_status


async def held_by(db: Connection, worker_id: str, ids: list[int] | None = None) -> dict[tuple[int, int], Held]:
    """Return how each of a worker's jobs stands, by id and fence: all of them, or those with these ids."""
    held = await _select_held(db, ids is None, worker=worker_id, ids=ids or [])
    return {(each.id, each.fence): each for each in held}


@statement(Held)
def _select_held(sql: Dialect, is_all: bool, *, worker: str, ids: list[int]) -> Any:
    shown = select(jobs.c.id, jobs.c.fence, jobs.c.cancelled_at.is_not(None), is_paused(jobs), sql.now)
    is_held = has_status("running") & (jobs.c.worker_id == worker)
    return shown.where(is_held if is_all else has_id(sql) & as_filter(is_held))


@statement()
def save_progress(sql: Dialect, *, rows: list[tuple[int, int, str | None]]) -> Any:
    """Store the progress of attempts by id and fence, and with it that they have started, and so cannot expire."""
    given = sql.rows(id=BigInteger, fence=BigInteger, progress=Text)
    # An attempt that has reported none leaves alone what its children have counted.
    changes = {"progress": func.coalesce(given.c.progress, jobs.c.progress), "prefetched": False, "expires_at": None}
    return update(jobs).where(sql.looked_up(jobs.c.id, given.c.id), jobs.c.fence == given.c.fence).values(changes)
