"""The order of claims: priority first, then each *flow* in turn, and within a flow by due time.

A flow is a queue, or all the jobs of schedules. Each claim begins with the flow after the one on which the last ended.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, FromClause, case

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.statements import constant

OCCURRENCES = ""
_MOST_PRIORITIES = 1000


def flow_of(table: FromClause) -> ColumnElement[str]:
    """As in the index ``ready``."""
    return case((table.c.schedule_name.is_(None), table.c.queue), else_=constant(OCCURRENCES))


def in_turns(table: FromClause) -> tuple[ColumnElement[Any], ...]:
    return table.c.priority.desc(), flow_of(table), table.c.scheduled_at, table.c.id


def note(turns: dict[int, str], taken: Iterable[JobRow]) -> None:
    """Remember the last flow of each priority that one pass over the order reached."""
    if len(turns) > _MOST_PRIORITIES:
        turns.clear()
    turns.update(sorted({(job.priority, OCCURRENCES if job.schedule_name else job.queue) for job in taken}))
