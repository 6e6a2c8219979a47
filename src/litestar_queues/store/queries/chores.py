"""Whether a phase of maintenance has anything to do.

Each answer is one statement, made of the phase's own. With them an idle run of maintenance sends 7 statements and takes
no write lock, where it would send 23.
"""

from typing import Any

from sqlalchemy import or_, select

from litestar_queues.store.claiming import lines, rates
from litestar_queues.store.db.statements import Dialect, constant, statement
from litestar_queues.store.jobs import clock_repair as job_clocks
from litestar_queues.store.jobs import retention
from litestar_queues.store.processes import recovery, registry
from litestar_queues.store.queries import rollups
from litestar_queues.store.schedules import clock_repair as schedule_clocks
from litestar_queues.store.schedules import occurrences, task_options
from litestar_queues.validation import MAX_BIG_INTEGER


def _touches_rows(*statements: Any) -> Any:
    """Whether any of these would select or delete a row. A subquery keeps its order and limit, and so its plan."""
    reads = (select(each.table).where(each.whereclause) if each.is_delete else each for each in statements)
    return or_(*(select(constant(1)).select_from(each.subquery()).exists() for each in reads))


@statement(bool)
def any_for_schedules(sql: Dialect) -> Any:
    is_damaged = _touches_rows(
        schedule_clocks.find_ahead.build(sql, limit=1), occurrences.find_vacant.build(sql, after="", limit=1)
    )
    return select(is_damaged | task_options.has_outdated_followers.build(sql).scalar_subquery())


@statement(bool)
def any_for_stale(sql: Dialect) -> Any:
    return select(
        _touches_rows(
            recovery.find_lapses.build(sql),
            registry.forget_departed.build(sql),
            job_clocks.find_ahead.build(sql, limit=1),
            lines.select_keys.build(sql, after="", most=1),
        )
    )


@statement(bool)
def any_for_retention(sql: Dialect, /, *endings: str, **kept_for: int) -> Any:
    return select(
        _touches_rows(
            *rollups.next_to_roll_up(sql),
            retention.delete_old.build(sql, *endings, limit=1, ended_by=MAX_BIG_INTEGER),
            rates.delete_idle.build(sql, most=1),
        )
    )
