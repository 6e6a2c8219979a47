"""The order of claims: priority first, then each *flow* in turn, and within a flow by due time.

A flow is a queue, or all the jobs of schedules. Each claim begins with the flow after the one on which the last ended.
A prefetch is shared evenly between the next few.
"""

from bisect import bisect
from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, FromClause, case

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.db.statements import constant

OCCURRENCES = ""
_MOST_PRIORITIES = 1000
# Flows lie mixed in the table's pages. With fewer at once, each of those pages is written more often, and with more,
# each page of their lanes is.
_FLOWS_AT_ONCE = 8


def flow_of(table: FromClause) -> ColumnElement[str]:
    """As in the index ``ready``."""
    return case((table.c.schedule_name.is_(None), table.c.queue), else_=constant(OCCURRENCES))


def flow_of_job(job: JobRow) -> tuple[int, str]:
    """With its priority."""
    return job.priority, OCCURRENCES if job.schedule_name else job.queue


def in_turns(table: FromClause) -> tuple[ColumnElement[Any], ...]:
    return table.c.priority.desc(), flow_of(table), table.c.scheduled_at, table.c.id


def give(turns: dict[int, str], flows: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Return the few flows whose turn it is, given all of one priority in order."""
    priority = flows[0][0]
    start = bisect(flows, (priority, turns[priority])) if priority in turns else 0
    chosen = (flows[start:] + flows[:start])[:_FLOWS_AT_ONCE]
    turns[priority] = chosen[-1][1]
    return chosen


def note(turns: dict[int, str], taken: Iterable[JobRow]) -> None:
    """Remember the last flow of each priority that one pass over the order reached."""
    if len(turns) > _MOST_PRIORITIES:
        turns.clear()
    turns.update(sorted(set(map(flow_of_job, taken))))
