"""What needs an operator's attention, judged from the store alone: no canary job has to run.

Each cause is reported once. What only follows from a graver problem, as late schedules do from having no worker, is
left out.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from litestar_queues.cloud.health import find_stuck
from litestar_queues.errors import ConfigurationError, StoreError
from litestar_queues.formatting import in_words, plural, printable, relative
from litestar_queues.jobs.rows import JobRow
from litestar_queues.observability import failing_tasks
from litestar_queues.observability.problems import HealthReport, Problem, ProblemKind
from litestar_queues.observability.workers import LiveWorkers
from litestar_queues.schedules.stored import stored_timetable
from litestar_queues.store.claiming import pauses
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs import limit_waits
from litestar_queues.store.processes import recovery, registry
from litestar_queues.store.queries import health
from litestar_queues.store.queries.health import ScheduleGroup
from litestar_queues.store.schedules.declarations import FLIPS_FORGOTTEN_AFTER
from litestar_queues.store.store import Store
from litestar_queues.store.workflows import stranded
from litestar_queues.times import SECOND, micros, to_datetime

_MOST_OF_A_KIND = 20
_FAILURES_IN_A_ROW = 3
# A burst of jobs may take a while to drain, so a queue gets longer than a schedule.
_BACKLOG_FACTOR = 3
# Three can be one team at work: a rollback, a second try and a second rollback.
_FLIPS_IN_A_ROW = 4
# An instance of a replaced revision may linger, and its lease is long.
_CLOUD_DEPLOY = 3600 * SECOND
# One more than is shown, to learn whether any are left out.
_LIMIT = _MOST_OF_A_KIND + 1


def unreachable(error: StoreError) -> HealthReport:
    return HealthReport(False, [Problem(ProblemKind.STORE_UNREACHABLE, None, str(error))])


async def check_health(store: Store, *, overdue_after: float, in_cloud: bool) -> HealthReport:
    check = _HealthCheck(micros(store.lease), micros(overdue_after), in_cloud)
    try:
        found = await store.database.read(check.of_queues) + await store.database.report(check.of_schedules_and_tasks)
    except StoreError as error:
        return unreachable(error)
    problems = [each for kind in ProblemKind for each in [own for own in found if own.kind is kind][:_MOST_OF_A_KIND]]
    return HealthReport(not problems, problems, len(problems) < len(found))


class _HealthCheck:
    """One look at the store."""

    def __init__(self, lease: int, overdue_after: int, in_cloud: bool) -> None:
        self._lease = lease
        self._overdue_after = overdue_after
        self._in_cloud = in_cloud

    async def of_queues(self, db: Connection) -> list[Problem]:
        self._now = await db.now()
        self._long_ago = self._now - self._overdue_after
        self._paused = await pauses.get_paused(db)
        self._workers = await LiveWorkers.read(db)
        self._known = list(self._workers.known_tasks.union(db.scope.tasks_on_call))
        self._unserved: set[str] = set()
        self._lapses = await recovery.find_lapses(db)
        if self._in_cloud:
            return [*self._of_workers(), *await self._stuck(db)]
        work = [(task_name, queue) for task_name, queue in await health.find_work(db) if queue not in self._paused]
        if not self._workers.all:
            return [*await self._no_worker_at_all(db, {queue for _, queue in work}), *self._of_workers()]
        return [*self._of_workers(), *self._lacking_workers(work), *await self._backlogs(db)]

    async def of_schedules_and_tasks(self, db: Connection) -> list[Problem]:
        """This builds on what ``of_queues`` has read."""
        unreadable, failing = await self._unreadable(db), await health.find_failing(db, streak=_FAILURES_IN_A_ROW)
        return [
            *map(_stranded, await stranded.find(db)),
            *unreadable,
            *(await self._orphaned(db) if self._in_cloud or self._workers.all else ()),
            *await self._overdue(db),
            *map(_failing, failing),
            *await self._disputed(db),
            *await failing_tasks.find(db, self._now, {each.shared: each.figure for each in failing}, _LIMIT),
        ]

    async def _no_worker_at_all(self, db: Connection, queues: set[str]) -> list[Problem]:
        schedules = sum(each.size for each in await health.find_orphaned(db, known_tasks=[]))
        only_queue = min(queues) if len(queues) == 1 else None
        effects = (
            queues and f"due jobs wait in {f'the queue {only_queue!r}' if only_queue else f'{len(queues):,} queues'}",
            schedules and f"{plural(schedules, 'schedule')} cannot run",
            self._lapses and f"{plural(len(self._lapses), 'worker')} went silent in the middle of a job",
        )
        if not any(effects):
            return []
        listed = "; ".join(each for each in effects if each)
        message = f"There is no live worker: {listed}. Start one with `litestar queues worker`."
        jobs = {"status": "running" if self._lapses else "pending"} if queues or self._lapses else None
        return [Problem(ProblemKind.NO_WORKER, only_queue, message, jobs, None if jobs else {})]

    def _of_workers(self) -> Iterator[Problem]:
        for worker in self._workers.all:
            if message := self._workers.problem_of(worker):
                yield Problem(ProblemKind.WORKER_STUCK, f"{worker.host}:{worker.pid}", message, {"status": "running"})
        if lost := [lapse for lapse in self._lapses if lapse.lapsed_for > 2 * self._lease]:
            who = f"{len(lost)} workers that hold jobs lost their leases, the first" if lost[1:] else None
            message = (
                f"{who or 'A worker that holds jobs lost its lease'} "
                f"{self._ago(self._now - max(each.lapsed_for for each in lost))}. Unless a task is stalling it, "
                "run `litestar queues run-maintenance`, and check that something calls that."
            )
            yield Problem(ProblemKind.WORKER_LOST, None if who else lost[0].worker_id, message, {"status": "running"})

    def _lacking_workers(self, work: list[tuple[str, str]]) -> Iterator[Problem]:
        for task_name, queue in work:
            if queue not in self._unserved and (lack := self._workers.lack_for(task_name, queue)):
                self._unserved.add(queue)
                jobs = _pending_in(queue) | ({"task_name": task_name} if lack.kind == "unknown_task" else {})
                yield Problem(ProblemKind.NO_WORKER, queue, lack.message, jobs)

    async def _backlogs(self, db: Connection) -> list[Problem]:
        oldest: dict[str, int] = {}
        for queue, task_name, due_at in await health.find_backlogs(
            db, before=self._now - _BACKLOG_FACTOR * self._overdue_after
        ):
            if queue not in self._paused and self._workers.able_to_run(task_name, queue):
                oldest.setdefault(queue, due_at)
        return [
            Problem(
                ProblemKind.QUEUE_BACKLOG,
                queue,
                f"The queue {queue!r} is behind: its oldest waiting job was due {self._ago(due_at)}. "
                "Give it more workers, or see what keeps them busy.",
                _pending_in(queue),
            )
            for queue, due_at in oldest.items()
        ]

    async def _stuck(self, db: Connection) -> list[Problem]:
        stuck = [queue for queue in await find_stuck(db, self._long_ago) if queue.name not in self._paused]
        self._unserved.update(queue.name for queue in stuck)
        return [
            Problem(
                ProblemKind.DISPATCH_STUCK,
                queue.name,
                f"Jobs in the queue {queue.name!r}, due {self._ago(queue.due_at)}, {queue.cause}",
                _pending_in(queue.name),
            )
            for queue in stuck
        ]

    async def _unreadable(self, db: Connection) -> list[Problem]:
        broken = list(islice((each for each in await health.find_timings(db) if _fault_in(each.shared)), 1000))
        self._broken = [each.shared for each in broken]
        by_fault = defaultdict(list)
        for each in broken:
            by_fault[_fault_in(each.shared)].append(each)
        return [
            _of_schedules(
                ProblemKind.SCHEDULE_UNREADABLE,
                own[0]._replace(size=sum(each.size for each in own)),
                f"cannot be followed here. {fault} Mend that, or change the definition.",
                state="unreadable",
            )
            for fault, own in by_fault.items()
        ]

    async def _orphaned(self, db: Connection) -> list[Problem]:
        missing = "This app does not import" if self._in_cloud else "No live worker knows"
        remedy = "Deploy it" if self._in_cloud else "Start a worker that imports it"
        return [
            _of_schedules(
                ProblemKind.SCHEDULE_ORPHANED,
                each,
                f"cannot run. {missing} the task {each.shared!r}. {remedy} or, if it is gone, delete its schedules.",
                task=each.shared,
            )
            for each in await health.find_orphaned(db, known_tasks=self._known)
        ]

    async def _overdue(self, db: Connection) -> list[Problem]:
        def advice(queue: str) -> str:
            if not queue:
                return "The job is gone. Run `litestar queues run-maintenance --phase schedules`."
            if self._in_cloud:
                return f"Check that the queue {queue!r} is delivering and that maintenance runs."
            return f"Give the queue {queue!r} more workers, or the task a higher priority."

        found = await health.find_overdue(
            db,
            before=self._long_ago,
            tasks=self._known,
            except_queues=list(self._paused),
            except_timings=self._broken,
            full=await limit_waits.find_full(db),
        )
        return [
            _of_schedules(
                ProblemKind.SCHEDULE_OVERDUE,
                each,
                f"should have started {self._ago(each.figure)}. {advice(each.shared)}",
                state="overdue",
            )
            for each in found
            if each.shared not in self._unserved
        ]

    async def _disputed(self, db: Connection) -> list[Problem]:
        before = min(self._long_ago, self._now - _CLOUD_DEPLOY) if self._in_cloud else self._long_ago
        versions = Counter(name for name, _ in await registry.live_declarations(db, started_by=before))
        names = sorted(name for name, count in versions.items() if count > 1)
        disputed = {
            name: f"Live processes define the schedule {name!r} differently, and only the newer definition runs. "
            "Stop the version that should not run or, if they are two apps, give each its own namespace."
            for name in (await health.find_declared(db, names=names, limit=_LIMIT) if names else ())
        }
        flipping = await health.find_flipping(
            db, flips=_FLIPS_IN_A_ROW, since=self._now - FLIPS_FORGOTTEN_AFTER, limit=_LIMIT
        )
        disputed |= {
            name: f"The schedule {name!r} has gone back and forth between definitions {count} times. Stop what still "
            "runs the wrong version, such as a timer, and run `litestar queues schedules sync` from the right one."
            for name, count in flipping
        }
        return [Problem(ProblemKind.SCHEDULE_DISPUTED, *each) for each in sorted(disputed.items())]

    def _ago(self, time: int) -> str:
        return relative(to_datetime(time), to_datetime(self._now), in_words)


def _pending_in(queue: str) -> dict[str, str]:
    return {"status": "pending", "queue": queue}


def _of_schedules(kind: ProblemKind, group: ScheduleGroup, predicate: str, **match: str) -> Problem:
    if group.size == 1:
        return Problem(kind, group.name, f"The schedule {group.name!r} {predicate}")
    return Problem(kind, None, f"{group.size:,} schedules, such as {group.name!r}, {predicate}", schedules=match)


def _stranded(job: JobRow) -> Problem:
    message = (
        f"Job {job.id} of {job.task_name!r} waits for something that is over or was removed, so nothing will wake it. "
        f"Have it look again with `litestar queues jobs signal {job.id} wake`, or cancel it."
    )
    return Problem(ProblemKind.WORKFLOW_STRANDED, str(job.id), message, {"search": f"#{job.id}"})


def _failing(group: ScheduleGroup) -> Problem:
    times = group.figure if group.size == 1 else f"at least {_FAILURES_IN_A_ROW}"
    predicate = f"failed {times} times in a row. The latest job shows the cause."
    return _of_schedules(ProblemKind.SCHEDULE_FAILING, group, predicate, task=group.shared, state="failing")


def _fault_in(timing: str) -> str | None:
    try:
        stored_timetable(timing)
    except ConfigurationError as error:
        return printable(str(error))
    return None
