"""The jobs that a slot has had. A retry by hand never runs the slot a second time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import select

from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.statements import Dialect, as_filter, in_namespace, statement
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs import job_rows
from litestar_queues.store.schedules import completed_slots

BACKFILL_PREFIX = "backfill:"


async def find_repeats(db: Connection, ended: Sequence[JobRow]) -> set[int]:
    """Return those of the jobs whose slot another has taken since. Of several for one slot, the newest may run."""
    by_schedule: defaultdict[tuple[str, str], dict[int, JobRow]] = defaultdict(dict)
    for job in sorted(ended, key=lambda job: job.id):
        by_schedule[job.schedule_name or "", job.task_name][job.scheduled_for or 0] = job
    repeats = {job.id for job in ended}
    for (name, task_name), by_slot in by_schedule.items():
        taken = {
            other.scheduled_for
            for other in await select_for_slots(
                db, name=name, task_name=task_name, start=min(by_slot), end=max(by_slot)
            )
            if other.scheduled_for in by_slot and _has_taken_over(other, by_slot[other.scheduled_for])
        }
        # A backfill may be meant as a rerun, and nothing says whether the removed job came before it.
        own = sorted(slot for slot, job in by_slot.items() if not (job.key or "").startswith(BACKFILL_PREFIX))
        taken |= (await completed_slots.read(db, name, task_name)).among(own)
        repeats -= {job.id for slot, job in by_slot.items() if slot not in taken}
    return repeats


def _has_taken_over(other: JobRow, job: JobRow) -> bool:
    if other.finished_at is None:
        return True
    return other.status == JobStatus.COMPLETED and (other.finished_at, other.id) > (job.created_at, job.id)


@statement(JobRow)
def select_for_slots(sql: Dialect, *, name: str, task_name: str, start: int, end: int) -> Any:
    is_wanted = (jobs.c.task_name == task_name) & jobs.c.scheduled_for.between(start, end)
    its_own = select(*job_rows.COLUMNS).where(in_namespace(jobs), jobs.c.schedule_name == name)
    return its_own.where(as_filter(is_wanted)).order_by(jobs.c.id)
