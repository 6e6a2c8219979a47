"""Workflows that hold ordered partitions, and whose children wait in each other's. One child fails to free the rest."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Text, select

from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.store.claiming.ahead import Waits, find_waits
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.workflows.waking import decode_waits

_PARTITIONS_AT_ONCE = 100


async def find(db: Connection, tasks: Mapping[str, Limits], keys: list[str]) -> list[Outcome]:
    """Return the failure of the newest child in each deadlock that holds up one of these lines."""
    if not any(each.partition and each.partition.ordered for each in tasks.values()):
        return []
    holders, circles = await _select_held_up(db, rows=[(key,) for key in keys]), dict[int, list[int]]()
    for start in range(0, len(holders), _PARTITIONS_AT_ONCE):
        ids = set(holders[start : start + _PARTITIONS_AT_ONCE])
        if found := _circles(await find_waits(db, tasks, ids)):
            # Each look takes several statements, so it may join waits that never held at one time.
            again = _circles(await find_waits(db, tasks, ids))
            circles |= {child: circle for child, circle in found.items() if again.get(child) == circle}
    queued = [job for job in await job_rows.get_states(db, list(circles)) if job.status != "running"]
    return [Outcome(job, OutcomeKind.FAILED, error=_error(circles[job.id])) for job in queued]


def _error(circle: list[int]) -> str:
    return (
        f"WorkflowError: Deadlock: jobs {', '.join(map(str, circle))} each wait for the next, and the last for the "
        "first. Do not call a child in an ordered partition whose workflows call children in yours. Enqueue it instead."
    )


def _circles(waits: dict[int, Waits]) -> dict[int, list[int]]:
    """Return circles of jobs that can never go on, each under its newest child that waits for its turn."""
    stuck, circles, seen = set(waits), {}, set[int]()
    while freed := {job_id for job_id in stuck if not _held_by(waits[job_id], stuck)}:
        stuck -= freed
    for job_id in sorted(stuck):
        path = []
        while job_id not in seen:
            seen.add(job_id)
            path.append(job_id)
            job_id = min(_held_by(waits[job_id], stuck))
        circle = path[path.index(job_id) :] if job_id in path else []
        if in_line := [each for each in circle if waits[each].is_child and not waits[each].waiting_for]:
            circles[max(in_line)] = circle
    return circles


def _held_by(job: Waits, stuck: set[int]) -> set[int]:
    """A workflow may be waiting for whichever comes first, so it is stuck only if all that it waits for is."""
    if not job.waiting_for:
        return stuck.intersection(job.ahead)
    awaits_children = all(each.kind == "children" for each in decode_waits(job.waiting_for))
    return set(job.children) if awaits_children and stuck.issuperset(job.children) else set()


@statement(int)
def _select_held_up(sql: Dialect, *, rows: list[tuple[str]]) -> Any:
    """The jobs whose turn it is in these partitions, and which are suspended or wait behind their key."""
    given = sql.rows(key=Text)
    first = select(job_rows.next_in(sql, jobs.alias("other"), given.c.key).label("id")).select_from(given).subquery()
    is_held_up = jobs.c.waiting_for.is_not(None) | job_rows.key_of(jobs).is_not(None)
    return select(jobs.c.id).where(sql.among(jobs.c.id, select(first.c.id)), as_filter(is_held_up))
