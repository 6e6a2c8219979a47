"""Telling a task that is broken from one with a stray failure.

A job is *failing* if its last attempt failed, whether it has ended or will be retried. It counts once, however many
attempts it has had.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from litestar_queues.formatting import in_words
from litestar_queues.jobs.reports import AtLeast
from litestar_queues.observability.problems import Problem, ProblemKind
from litestar_queues.store.db.database import Connection
from litestar_queues.store.queries import health, matching, retrying, rollups, search
from litestar_queues.times import SECOND
from litestar_queues.validation import MAX_BIG_INTEGER

# The short span notices an outage of a busy task soon, and the long one that of a task that seldom runs.
_SPANS = (rollups.TASK_KEPT, rollups.TASK_PERIOD)
_LEAST_FAILURES = 5
_LEAST_SHARE = 0.2
_SAMPLE = 50


class _Candidate(NamedTuple):
    failing: int
    to_retry: int
    completed: int
    since: int


async def find(db: Connection, now: int, reported: Mapping[str, int], limit: int) -> list[Problem]:
    """Return the failing tasks, most failures first. ``reported`` counts the failures that other problems cover."""
    candidates: dict[str, _Candidate] = {}
    for span in _SPANS:
        for name, candidate in (await _find_candidates(db, now - span - now % rollups.TASK_PERIOD)).items():
            if candidate.failing > reported.get(name, 0):
                candidates.setdefault(name, candidate)
    gravest = sorted(candidates, key=candidates.__getitem__, reverse=True)[:limit]
    return [problem for name in gravest if (problem := await _confirm(db, name, candidates[name], now))]


async def _find_candidates(db: Connection, since: int) -> dict[str, _Candidate]:
    to_retry = await retrying.count_by_task(db, since)
    if not (to_retry or await health.find_a_failure(db, since=since)):
        return {}
    failing, completed = Counter(to_retry), Counter[str]()
    for row in (await rollups.read_by_task(db, since))[0]:
        failing[row.task_name] += row.failed
        completed[row.task_name] += row.completed
    return {
        name: _Candidate(count, to_retry.get(name, 0), completed[name], since)
        for name, count in failing.items()
        # A count that stopped at its cap is too many, whatever its share.
        if count >= max(_LEAST_FAILURES, _LEAST_SHARE * (count + completed[name])) or isinstance(count, AtLeast)
    }


async def _confirm(db: Connection, name: str, candidate: _Candidate, now: int) -> Problem | None:
    """Describe a task's failures, unless its jobs have been retried by hand since."""
    failing, to_retry, completed, since = candidate
    jobs = {"status": "failed", "task_name": name}
    to_be_retried = await retrying.latest(db, task=name, since=since, limit=_SAMPLE) if to_retry else []
    failed = []
    if failing > to_retry:
        failed = await search.newest_ids(db, jobs | {"finished_since": since}, MAX_BIG_INTEGER, _SAMPLE)
    ids = failed + [job_id for job_id, _ in to_be_retried]
    if len(ids) < _LEAST_FAILURES or not (groups := await matching.group_failures(db, ids, has_more=False)):
        return None
    if len(to_be_retried) > len(failed):
        [(jobs["status"], _)] = Counter(status for _, status in to_be_retried).most_common(1)
    span = in_words(-((since - now) // rollups.MINUTE) * rollups.MINUTE / SECOND)
    retries = f" Of those, {to_retry:,} will be retried." if to_retry else ""
    message = (
        f"The task {name!r} is failing: {failing:,} jobs, or {failing / (failing + completed):.0%}, in the last {span}."
        f"{retries} The commonest cause is {groups[0].cause}"
    )
    return Problem(ProblemKind.TASK_FAILING, name, message, jobs=jobs)
