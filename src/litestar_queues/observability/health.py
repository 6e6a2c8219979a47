"""What needs an operator's attention, judged from the store alone: no canary job has to run."""

from collections import Counter
from enum import StrEnum
from itertools import islice
from shlex import quote

import msgspec

from litestar_queues.cloud.health import find_stuck
from litestar_queues.errors import ConfigurationError, StoreError
from litestar_queues.formatting import in_words, printable, relative
from litestar_queues.jobs.reports import WorkerInfo
from litestar_queues.schedules.stored import stored_timetable
from litestar_queues.store.claiming import pauses
from litestar_queues.store.db.database import Connection
from litestar_queues.store.processes import recovery, registry
from litestar_queues.store.queries import health
from litestar_queues.store.schedules.declarations import FLIPS_FORGOTTEN_AFTER
from litestar_queues.store.store import Store
from litestar_queues.times import SECOND, micros, to_datetime

_MOST_OF_A_KIND = 20
_FAILURES_IN_A_ROW = 3
# A rollback, a second try and a second rollback make three.
_FLIPS_IN_A_ROW = 4
# An instance of a replaced revision may linger, and its lease is long.
_CLOUD_DEPLOY = 3600 * SECOND
# One more than is shown, to learn whether any are left out.
_LIMIT = _MOST_OF_A_KIND + 1


class ProblemKind(StrEnum):
    """What is wrong, gravest first. Each member equals its string."""

    STORE_UNREACHABLE = "store_unreachable"
    NO_WORKER = "no_worker"
    WORKER_STUCK = "worker_stuck"
    WORKER_LOST = "worker_lost"
    DISPATCH_STUCK = "dispatch_stuck"
    SCHEDULE_UNREADABLE = "schedule_unreadable"
    SCHEDULE_ORPHANED = "schedule_orphaned"
    SCHEDULE_OVERDUE = "schedule_overdue"
    SCHEDULE_FAILING = "schedule_failing"
    SCHEDULE_DISPUTED = "schedule_disputed"


class Problem(msgspec.Struct, frozen=True):
    """One thing that is wrong. ``subject`` names the schedule or the queue, and is ``None`` for the store."""

    kind: ProblemKind
    subject: str | None
    message: str


class HealthReport(msgspec.Struct, frozen=True):
    """At most 20 problems of each kind, gravest first. ``truncated`` says whether there are more."""

    healthy: bool
    problems: list[Problem]
    truncated: bool = False


_Findings = dict[ProblemKind, dict[str, str]]


def unreachable(error: StoreError) -> HealthReport:
    return HealthReport(False, [Problem(ProblemKind.STORE_UNREACHABLE, None, str(error))])


async def check_health(store: Store, *, overdue_after: float, in_cloud: bool) -> HealthReport:
    check = _HealthCheck(micros(store.lease), micros(overdue_after), in_cloud)
    try:
        found = await store.database.read(check.of_queues) | await store.database.report(check.of_schedules)
    except StoreError as error:
        return unreachable(error)
    problems = [
        Problem(kind, *each) for kind in ProblemKind for each in sorted(found.get(kind, {}).items())[:_MOST_OF_A_KIND]
    ]
    return HealthReport(not problems, problems, len(problems) < sum(map(len, found.values())))


class _HealthCheck:
    """One look at the store. Each check gives a message for each subject."""

    def __init__(self, lease: int, overdue_after: int, in_cloud: bool) -> None:
        self._lease = lease
        self._overdue_after = overdue_after
        self._in_cloud = in_cloud

    async def of_queues(self, db: Connection) -> _Findings:
        self._now = await db.now()
        self._long_ago = self._now - self._overdue_after
        self._paused = await pauses.get_paused(db)
        workers = [(worker, set(tasks)) for worker, tasks in await registry.live_workers(db)]
        self._known = set(db.scope.tasks_on_call).union(*(tasks for _, tasks in workers))
        found = await self._of_workers(db, {worker.id: f"{worker.host}:{worker.pid}" for worker, _ in workers})
        if self._in_cloud:
            return found | {ProblemKind.DISPATCH_STUCK: await self._stuck(db)}
        work = [(task_name, queue) for task_name, queue in await health.find_work(db) if queue not in self._paused]
        return found | {ProblemKind.NO_WORKER: self._unserved(work, workers)}

    async def _of_workers(self, db: Connection, names: dict[str, str]) -> _Findings:
        stuck = {
            names[worker_id]: f"The worker {names[worker_id]} is held up. {problem}"
            for worker_id, problem in await registry.live_problems(db)
            if worker_id in names
        }
        lost = {
            lapse.worker_id: f"A worker that holds jobs lost its lease {self._ago(self._now - lapse.lapsed_for)}. "
            "Unless a task is stalling it, run `litestar queues run-maintenance`, and check that something calls that."
            for lapse in await recovery.find_lapses(db)
            if lapse.lapsed_for > 2 * self._lease
        }
        return {ProblemKind.WORKER_STUCK: stuck, ProblemKind.WORKER_LOST: lost}

    async def of_schedules(self, db: Connection) -> _Findings:
        """This builds on what ``of_queues`` has read."""
        unreadable, overdue = await self._unreadable(db), await self._overdue(db)
        return {
            ProblemKind.SCHEDULE_UNREADABLE: unreadable,
            ProblemKind.SCHEDULE_ORPHANED: await self._orphaned(db),
            ProblemKind.SCHEDULE_OVERDUE: {name: text for name, text in overdue.items() if name not in unreadable},
            ProblemKind.SCHEDULE_FAILING: await self._failing(db),
            ProblemKind.SCHEDULE_DISPUTED: await self._disputed(db),
        }

    def _unserved(self, work: list[tuple[str, str]], workers: list[tuple[WorkerInfo, set[str]]]) -> dict[str, str]:
        unserved = {}
        for task_name, queue in work:
            serving = [tasks for worker, tasks in workers if worker.queues is None or queue in worker.queues]
            if not serving:
                command = f"litestar queues worker --queue {quote(queue)}"
                unserved[queue] = f"The queue {queue!r} has due jobs and no live worker. Start one with `{command}`."
            elif not any(task_name in tasks for tasks in serving):
                unserved[queue] = (
                    f"The queue {queue!r} has due jobs of {task_name!r}, which none of its workers knows. "
                    "Start a worker that imports the task, or cancel the jobs."
                )
        return unserved

    async def _stuck(self, db: Connection) -> dict[str, str]:
        return {
            queue.name: f"Jobs in the queue {queue.name!r}, due {self._ago(queue.due_at)}, {queue.cause}"
            for queue in await find_stuck(db, self._long_ago)
            if queue.name not in self._paused
        }

    async def _unreadable(self, db: Connection) -> dict[str, str]:
        broken = list(islice(filter(_fault_in, await health.find_timings(db)), _LIMIT))
        return {
            name: f"The schedule {name!r} cannot be followed here. {_fault_in(timing)} Mend that, or define it again."
            for name, timing in (await health.find_with_timings(db, timings=broken, limit=_LIMIT) if broken else ())
        }

    async def _orphaned(self, db: Connection) -> dict[str, str]:
        missing = "this app does not import" if self._in_cloud else "no live worker knows"
        remedy = "Deploy the task" if self._in_cloud else "Start a worker that imports the task"
        return {
            name: f"The schedule {name!r} runs {task_name!r}, which {missing}. {remedy}, or delete the schedule."
            for name, task_name in await health.find_orphaned(db, known_tasks=list(self._known), limit=_LIMIT)
        }

    async def _overdue(self, db: Connection) -> dict[str, str]:
        overdue = {}
        for name, due, queue in await health.find_overdue(
            db, before=self._long_ago, tasks=list(self._known), except_queues=list(self._paused), limit=_LIMIT
        ):
            if queue is None:
                rest = "its job is gone. Run `litestar queues run-maintenance --phase schedules`."
            elif self._in_cloud:
                rest = f"has not started. Check that the queue {queue!r} is delivering and that maintenance runs."
            else:
                rest = f"has not started. Give the queue {queue!r} more workers, or the task a higher priority."
            overdue[name] = f"The schedule {name!r} was due {self._ago(due)} and {rest}"
        return overdue

    async def _failing(self, db: Connection) -> dict[str, str]:
        return {
            name: f"The schedule {name!r} has failed {count} times in a row. Its latest job shows the cause."
            for name, count in await health.find_failing(db, streak=_FAILURES_IN_A_ROW, limit=_LIMIT)
        }

    async def _disputed(self, db: Connection) -> dict[str, str]:
        before = min(self._long_ago, self._now - _CLOUD_DEPLOY) if self._in_cloud else self._long_ago
        declared = [msgspec.json.decode(each) for each in await health.find_declarations(db, started_before=before)]
        versions = Counter(name for name, _ in {pair for each in declared for pair in each.items()})
        names = sorted(name for name, count in versions.items() if count > 1)
        disputed = {
            name: f"Live processes define the schedule {name!r} differently, and only the newer definition runs. "
            "Stop the version that should not run or, if they are two apps, give each its own namespace."
            for name in (await health.find_declared(db, names=names, limit=_LIMIT) if names else ())
        }
        flipping = await health.find_flipping(
            db, flips=_FLIPS_IN_A_ROW, since=self._now - FLIPS_FORGOTTEN_AFTER, limit=_LIMIT
        )
        return disputed | {
            name: f"The schedule {name!r} has gone back and forth between definitions {count} times. Stop what still "
            "runs the wrong version, such as a timer, and run `litestar queues schedules sync` from the right one."
            for name, count in flipping
        }

    def _ago(self, time: int) -> str:
        return relative(to_datetime(time), to_datetime(self._now), in_words)


def _fault_in(timing: str) -> str | None:
    try:
        stored_timetable(timing)
    except ConfigurationError as error:
        return printable(str(error))
    return None
