"""Taking due jobs, by priority and then by due time, and surveying which route to them is open."""

from typing import Any, NamedTuple

from sqlalchemy import Select, func, select

from litestar_queues.store.claiming.gated_claims import claim_through_gate
from litestar_queues.store.claiming.requests import (
    Claim,
    ClaimRequest,
    Route,
    WorkerSpec,
    is_limited,
    is_served,
    promote,
    rank,
    take,
)
from litestar_queues.store.claiming.start_checks import admit
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, old_statement, param
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import has_status, in_order, to_jobs

_SURVEYED, _BLOCKING = 1000, 500


class QueueHead(NamedTuple):
    has_work: bool
    route: Route
    next_due_in: int | None


async def claim(db: Connection, claimant: WorkerSpec, demand: ClaimRequest) -> Claim:
    if demand.promote:
        await db.fetch(promote)
    if demand.route is Route.DIRECT:
        params = await _params_for_head(db, claimant, demand.most + _BLOCKING)
        rows = to_jobs(await db.fetch(_take_in_order, count=demand.most, **params | {"prefetch": demand.is_prefetch}))
        taken = Claim(rows, more=len(rows) == demand.most)
    else:
        taken = await claim_through_gate(db, claimant, demand)
    taken.jobs.sort(key=rank)
    taken.jobs, refused = await admit(db, taken.jobs)
    taken.refused += refused
    return taken


async def survey(db: Connection, claimant: WorkerSpec) -> QueueHead:
    """Look at the head of the order, and at when the next scheduled job falls due."""
    [(seen, served, limited, next_due_in)] = await db.fetch(_survey, **await _params_for_head(db, claimant, _SURVEYED))
    route = Route.BY_LANE if seen - served + limited >= _BLOCKING else Route.GATED if limited else Route.DIRECT
    return QueueHead(served > limited, route, next_due_in)


async def _params_for_head(db: Connection, claimant: WorkerSpec, depth: int) -> dict[str, Any]:
    """A statement pays for each task that it names. Past a point, it is cheaper to ask which ones are in question."""
    if len(claimant.tasks) > 2 * depth:
        claimant = claimant.narrowed_to(name for name, _ in await db.fetch(_select_first_names, depth=depth))
    return claimant.params


@old_statement
def _select_first_names(sql: Dialect) -> Any:
    return _head().limit(param("depth"))


def _head() -> Select[Any]:
    return select(jobs.c.task_name, jobs.c.queue).where(has_status("pending")).order_by(*in_order(jobs))


@old_statement
def _take_in_order(sql: Dialect) -> Any:
    ready = jobs.alias("ready")
    first = select(ready.c.id).where(has_status("pending", ready), is_served(sql, ready)).order_by(*in_order(ready))
    # A limited job keeps its place but is not taken: the short claim that results leads to a gated one.
    return take(sql, first.limit(param("count")).with_for_update(skip_locked=True)).where(~is_limited(sql, jobs))


@old_statement
def _survey(sql: Dialect) -> Any:
    seen = _head().limit(_SURVEYED).subquery()
    next_due = select(jobs.c.scheduled_at).where(has_status("scheduled")).order_by(jobs.c.scheduled_at).limit(1)
    served = is_served(sql, seen)
    return select(
        func.count(),
        func.count().filter(served),
        func.count().filter(served, is_limited(sql, seen)),
        next_due.scalar_subquery() - sql.now,
    ).select_from(seen)
