"""Why a job is not running. The command line and the dashboard show these words as they are."""

from collections.abc import Iterator
from dataclasses import dataclass

from litestar_queues.formatting import in_words, plural, relative
from litestar_queues.jobs.options import Limits
from litestar_queues.jobs.partitions import value_and_group
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.reports import Reason, ReasonKind
from litestar_queues.jobs.rows import BEHIND_JOB, JobRow
from litestar_queues.jobs.schedule_reports import ScheduleState, ScheduleView
from litestar_queues.jobs.states import BLOCKED, JobStatus
from litestar_queues.observability.workers import LiveWorkers
from litestar_queues.store.claiming import pauses
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.queries import waits
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.registry import TaskRegistry
from litestar_queues.times import SECOND, to_datetime


async def explain(db: Connection, job_id: int, tasks: TaskRegistry, in_cloud: bool) -> list[Reason]:
    found, wait = await job_rows.get_states(db, [job_id]), await waits.get(db, ids=[job_id])
    if not (found and wait) or found[0].finished_at:
        return []
    job = _ActiveJob(
        row=found[0],
        wait=wait[0],
        task=tasks.find(found[0].task_name),
        now=await db.now(),
        is_paused=found[0].queue in await pauses.get_paused(db),
        workers=None if in_cloud else await LiveWorkers.read(db),
        held=dict(await waits.count_by_worker(db)),
    )
    return list(job.while_claimed() if job.row.status == JobStatus.RUNNING else job.obstacles()) or job.in_line()


def of_schedule(schedule: ScheduleView) -> list[Reason]:
    """Return what keeps a schedule from having a next job."""
    match schedule.info.state:
        case ScheduleState.FINISHED:
            return [Reason(ReasonKind.SCHEDULE_FINISHED, "The schedule has no run left.")]
        case ScheduleState.PAUSED:
            return [Reason(ReasonKind.SCHEDULE_PAUSED, "The schedule is paused. Resume it.")]
        case ScheduleState.UNREADABLE:
            message = f"The schedule cannot be followed here. {schedule.info.problem}"
            return [Reason(ReasonKind.SCHEDULE_UNREADABLE, message)]
    message = "Its next job is gone. Run `litestar queues run-maintenance --phase schedules`."
    return [] if schedule.occurrence_id else [Reason(ReasonKind.JOB_MISSING, message)]


@dataclass
class _ActiveJob:
    row: JobRow
    wait: waits.Wait
    task: Task[..., object] | None
    now: int
    is_paused: bool
    workers: LiveWorkers | None
    """``None`` under a cloud back end."""
    held: dict[str, int]
    """How many jobs each worker holds."""

    def while_claimed(self) -> Iterator[Reason]:
        if self.wait.is_lost:
            recovery = "A live worker" if self.workers else "The next maintenance run"
            message = f"Its worker has died or is stalled. {recovery} recovers the job once that is certain."
            yield Reason(ReasonKind.WORKER_LOST, message)
            yield from self._lack_of_workers()
        elif self.row.cancelled_at:
            yield Reason(ReasonKind.STOPPING, "It was cancelled, and ends once its attempt has stopped.")

    def obstacles(self) -> Iterator[Reason]:
        job = self.row
        if awaited := QueuedTaskRecord(job, self.now, None).waiting_for:
            listed = " or ".join(f"{each.kind} {each.name!r}" if each.name else each.kind for each in awaited)
            yield Reason(ReasonKind.SUSPENDED, f"The workflow waits for: {listed}.")
        elif job.status == JobStatus.SCHEDULED and job.scheduled_at > self.now:
            when = self._when(job.scheduled_at)
            if job.unfit_count:
                message = f"Its arguments do not fit the task's code. Deploy code that takes them; it is tried {when}."
                yield Reason(ReasonKind.UNFIT, message)
            else:
                yield Reason(ReasonKind.NOT_DUE, f"{'Its next attempt' if job.started_at else 'It'} is due {when}.")
        if self.is_paused:
            yield Reason(ReasonKind.QUEUE_PAUSED, f"The queue {job.queue!r} is paused. Resume it.")
        yield from self._lack_of_workers()
        if job.status == BLOCKED:
            yield self._limit()

    def in_line(self) -> list[Reason]:
        """What a due job waits for when nothing is in its way."""
        if self.row.status == JobStatus.RUNNING:
            return []
        if self.workers is None and self.wait.is_dispatched:
            message = "It is dispatched, and waits for Google Cloud. If that lasts, look there for failed calls."
            return [Reason(ReasonKind.DISPATCHED, message)]
        if self.workers is None:
            message = "It has not been dispatched. If that lasts, run `litestar queues run-maintenance`."
            return [Reason(ReasonKind.NOT_DISPATCHED, message)]
        able = self.workers.able_to_run(self.row.task_name, self.row.queue)
        free = [worker for worker in able if self.held.get(worker.id, 0) < worker.concurrency]
        if not free:
            slots = plural(sum(worker.concurrency for worker in able), "slot")
            message = f"The workers that can run it are busy ({slots}). Add workers, or raise their concurrency."
            return [Reason(ReasonKind.WORKERS_BUSY, message)]
        problems = list(filter(None, map(self.workers.problem_of, free)))
        if len(problems) == len(free):
            return [Reason(ReasonKind.WORKER_STUCK, problems[0])]
        return [Reason(ReasonKind.IN_LINE, f"It waits for its turn in the queue {self.row.queue!r}.")]

    def _lack_of_workers(self) -> Iterator[Reason]:
        if self.workers is None and self.task is None:
            message = f"This app does not import the task {self.row.task_name!r}. Deploy it, or cancel the job."
            yield Reason(ReasonKind.UNKNOWN_TASK, message)
        elif self.workers and (lack := self.workers.lack_for(self.row.task_name, self.row.queue)):
            yield lack

    def _limit(self) -> Reason:
        key = self.row.limit_key or ""
        if key.startswith(BEHIND_JOB):
            message = f"Job {key.removeprefix(BEHIND_JOB)} holds its key. It starts after that one has ended."
            return Reason(ReasonKind.KEY_HELD, message)
        limits = self.task.limits if self.task else Limits()
        if key == self.row.partition_key:
            return self._partition_limit(limits.partition or Limits(), f"the partition {value_and_group(key)[0]!r}")
        owner = f"the task {self.row.task_name!r}"
        if self.wait.rate_frees_at or (limits.rate_limit and not limits.max_concurrent):
            return Reason(ReasonKind.RATE_LIMIT, self._on_rate(limits, owner))
        return Reason(ReasonKind.MAX_CONCURRENT, _on_cap(limits, owner))

    def _partition_limit(self, limits: Limits, owner: str) -> Reason:
        if limits.ordered and (first := self.wait.first_in_partition) != self.row.id:
            return Reason(ReasonKind.PARTITION_ORDER, f"Jobs run in order in {owner}, and job {first} is first.")
        if self.wait.rate_frees_at:
            return Reason(ReasonKind.PARTITION_RATE_LIMIT, self._on_rate(limits, owner))
        if limits.max_concurrent and self.wait.running_in_partition >= limits.max_concurrent:
            return Reason(ReasonKind.PARTITION_MAX_CONCURRENT, _on_cap(limits, owner))
        return Reason(ReasonKind.PARTITION_TURN, f"Partitions take turns, and it waits in line in {owner}.")

    def _on_rate(self, limits: Limits, owner: str) -> str:
        frees_at = self.wait.rate_frees_at or 0
        room = f" There is room again {self._when(frees_at)}." if frees_at >= self.now + SECOND else ""
        return f"It waits on the rate_limit{_of(limits.rate_limit)} of {owner}.{room}"

    def _when(self, time: int) -> str:
        return relative(to_datetime(max(time, self.now + 1)), to_datetime(self.now), in_words)


def _on_cap(limits: Limits, owner: str) -> str:
    return f"It waits on the max_concurrent{_of(limits.max_concurrent)} of {owner}, until a running job ends."


def _of(limit: object) -> str:
    return f" ({limit})" if limit else ""
