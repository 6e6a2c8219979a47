"""What the fault tests have in common."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta
from itertools import pairwise

import pytest

from litestar_queues import QueueConfig, QueueService, WorkerConfig, current_job, task
from tests.support.queue import QUICK, run_sql, until

HOUR = timedelta(hours=1)
MINUTE = timedelta(minutes=1)
LEASE = QUICK["lease"]
JOBS = "litestar_queues_jobs"

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


class Probe:
    """A task for workers in the test's own process. It notes each start, waits for `gate`, and raises `error`."""

    def __init__(self, name="tick", *, held=False, error=None, **options):
        self.starts = []
        self.notes = []
        self.gate = asyncio.Event()
        self.error = error
        if not held:
            self.gate.set()

        @task(name, **options)
        async def run(note: str = "") -> str:
            self.starts.append(current_job().scheduled_for)
            self.notes.append(note)
            await self.gate.wait()
            if self.error:
                raise self.error
            return note

        self.task = run

    async def started(self, count=1):
        await until(lambda: len(self.starts) >= count, timeout=30)


def service_on(url, *probes, **worker):
    tasks = [each.task for each in probes]
    return QueueService(QueueConfig(queue_backend=url, tasks=tasks, worker=WorkerConfig(**QUICK | worker)))


@asynccontextmanager
async def refusing(url, writes, when="true"):
    """Have the database refuse these writes to the jobs' table, such as "INSERT", as if its disk were full."""
    if url.startswith("sqlite"):
        action, removal = f"WHEN {when} BEGIN SELECT RAISE(ABORT, 'disk full'); END", "DROP TRIGGER refuse"
    else:
        body = f"BEGIN IF {when} THEN RAISE disk_full; END IF; RETURN NEW; END"
        run_sql(url, f"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
        action, removal = "EXECUTE FUNCTION refuse()", "DROP FUNCTION refuse CASCADE"
    # These wait for the table's lock, which a worker on this very loop may hold.
    await asyncio.to_thread(run_sql, url, f"CREATE TRIGGER refuse BEFORE {writes} ON {JOBS} FOR EACH ROW {action}")
    yield
    await asyncio.to_thread(run_sql, url, removal)


def move_clock(service, by):
    service.store.database.scope.clock_offset += by // timedelta(microseconds=1)


async def until_it_may_recover(service):
    """A process that has just started takes nobody's jobs, whatever their leases say."""
    grace = service.store.heartbeat.grace
    await until(lambda: grace.is_over and grace.left_of_startup <= 0)


async def active_occurrences(service, name="tick"):
    # A listing reads ids and then rows, so it can show an ending without the successor that came with it.
    while True:
        listed, again = [await service.list_jobs(key=f"scheduled:{name}") for _ in range(2)]
        if [job.id for job in listed] == [job.id for job in again]:
            return [job for job in listed if not job.status.is_ending]


async def occurrence(service, name="tick"):
    """Return a schedule's one active job."""
    [job] = await active_occurrences(service, name)
    return job


async def ending_of(service, job):
    return await asyncio.wait_for(service.wait_for_job(job.id), 30)


async def reaches(service, job, status):
    async def is_there():
        record = await service.get_job(job.id)
        return record.status == status and record

    return await until(is_there, timeout=30)


def steps(slots, interval):
    """Return how many intervals lie between each slot and the next."""
    return [(later - earlier) / timedelta(seconds=interval) for earlier, later in pairwise(slots)]


def is_on_grid(slots, interval):
    """Whether slots keep to one grid, each at most once."""
    return all(step >= 1 and step.is_integer() for step in steps(slots, interval))
