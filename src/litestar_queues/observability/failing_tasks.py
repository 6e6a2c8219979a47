"""Telling a task that is broken from one with a stray failure."""

from collections import Counter
from collections.abc import Mapping

from litestar_queues.formatting import in_words
from litestar_queues.observability.problems import Problem, ProblemKind
from litestar_queues.store.db.database import Connection
from litestar_queues.store.queries import health, lists, rollups, search
from litestar_queues.store.queries.task_rollups import KEPT, PERIOD
from litestar_queues.times import SECOND
from litestar_queues.validation import MAX_BIG_INTEGER

# The short span notices an outage of a busy task soon, and the long one that of a task that seldom runs.
_SPANS = (KEPT, PERIOD)
_LEAST_FAILURES = 5
_LEAST_SHARE = 0.2
_SAMPLE = 200


async def find(db: Connection, now: int, reported: Mapping[str, int], limit: int) -> list[Problem]:
    """Return the failing tasks, most failures first. ``reported`` counts the failures that other problems cover."""
    if not await health.find_a_failure(db, since=now - KEPT):
        return []
    suspects: dict[str, tuple[int, float, int]] = {}
    for span in _SPANS:
        failed: Counter[str] = Counter()
        ended: Counter[str] = Counter()
        for row in (await rollups.read_by_task(db, now - span))[0]:
            failed[row.task_name] += row.failed
            ended[row.task_name] += row.failed + row.completed
        for name, count in failed.items():
            if count >= max(_LEAST_FAILURES, _LEAST_SHARE * ended[name], reported.get(name, 0) + 1):
                suspects.setdefault(name, (count, count / ended[name], span))
    problems = []
    for name in sorted(suspects, key=suspects.__getitem__, reverse=True)[:limit]:
        count, share, span = suspects[name]
        since = now - span - now % PERIOD
        # Jobs that were retried since then need no more attention.
        match = {"status": "failed", "task_name": name}
        ids = await search.newest_ids(db, match | {"finished_since": since}, MAX_BIG_INTEGER, _SAMPLE)
        if len(ids) >= _LEAST_FAILURES and (groups := await lists.group_failures(db, ids, has_more=False)):
            message = (
                f"The task {name!r} is failing: {count:,} jobs, or {share:.0%}, in the last "
                f"{in_words(-((since - now) // rollups.MINUTE) * rollups.MINUTE / SECOND)}. "
                f"The commonest cause is {groups[0].cause}"
            )
            problems.append(Problem(ProblemKind.TASK_FAILING, name, message, jobs=match))
    return problems
