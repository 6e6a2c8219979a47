"""Several worker processes on one PostgreSQL: their shares, locks, and the database's processor time per job.

Where workers and database share a few cores, rates say little; the time per job tells where one database ends.
"""

import asyncio
import json
import sys
import time
from collections import Counter
from contextlib import suppress

import asyncpg
import psutil
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from benchmarks.bench import fill
from benchmarks.fleet_worker import limited, noop, slow
from benchmarks.scenarios import Figure, run_suite
from benchmarks.timing import check

WORKERS = 4
LOCK_WAITERS = "SELECT wait_event, left(query, 45) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
DEADLOCKS = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"


class WorkerProcess:
    async def start(self, url, settings):
        pipe = asyncio.subprocess.PIPE
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "benchmarks.fleet_worker", url, settings, stdin=pipe, stdout=pipe, limit=2**28
        )
        self.count = int(await self.process.stdout.readline())
        self.numbers = asyncio.create_task(self._follow())
        return self

    async def _follow(self):
        while isinstance(report := json.loads(await self.process.stdout.readline()), int):
            self.count = report
        await self.process.wait()
        return report


def database_seconds(monitor):
    """Processor time of the server's processes, living and ended, except the one that watches them."""
    server = psutil.Process(monitor.get_server_pid()).parent()
    total = sum(server.cpu_times()[:4])
    for child in server.children():
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2]) if child.pid != monitor.get_server_pid() else 0
    return total


async def work_together(bench, service, count, feed, size=WORKERS, settings="tuned"):
    """Watch `size` workers run `count` jobs, which `feed` supplies once all are up, so that none has a head start."""
    workers = await asyncio.gather(*(WorkerProcess().start(bench.url, settings) for _ in range(size)))
    monitor = await asyncpg.connect(bench.url)
    samples = []
    spent, began = database_seconds(monitor), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        group.create_task(feed())
        while sum(worker.count for worker in workers) < count:
            check("workers that ended early", sum(worker.numbers.done() for worker in workers), 0)
            samples.append(await monitor.fetch(LOCK_WAITERS))
            await asyncio.sleep(0.01)
    elapsed, spent = time.perf_counter() - began, database_seconds(monitor) - spent
    for worker in workers:
        worker.process.stdin.close()
    numbers = [await worker.numbers for worker in workers]
    check("each job ran once", sorted(number for each in numbers for number in each) == list(range(count)), True)
    check("stored endings", (await service.get_statistics()).completed, count)
    # A session reports its deadlocks when it ends, at the latest; the workers' sessions have.
    deadlocks = await monitor.fetchval(DEADLOCKS)
    await monitor.close()
    waits = Counter(f"{lock}: {' '.join(query.split())}" for sample in samples for lock, query in sample)
    return [
        Figure("rate", count / elapsed, "jobs/s"),
        Figure("smallest share", 100 * min(map(len, numbers)) / count, "%", at_least=50 / size),
        Figure("largest share", 100 * max(map(len, numbers)) / count, "%"),
        Figure("deadlocks", deadlocks, "", at_most=0),
        Figure("sessions waiting for a lock, mean", waits.total() / len(samples), ""),
        Figure("sessions waiting for a lock, most", max(map(len, samples)), ""),
        *(Figure(f"mean waiting on {wait}", seen / len(samples), "") for wait, seen in waits.most_common(2)),
        Figure("database processor time", spent / count * 1e6, "µs/job"),
    ]


def backlog(name, description, what, count, **fleet):
    async def scenario(bench):
        engine = create_async_engine(bench.async_url)
        async with bench.service(what) as service, AsyncSession(engine) as session:
            # One commit reveals the whole backlog, and keeps enqueueing out of the database's time.
            await fill(service, what.using(session=session), bench.scaled(count))
            figures = await work_together(bench, service, bench.scaled(count), session.commit, **fleet)
        await engine.dispose()
        for figure in figures:
            yield figure

    scenario.__name__, scenario.__doc__ = name, description
    return scenario


async def stream(bench):
    """Four default workers take 5,000 jobs that arrive singly; the database's time includes enqueueing."""
    count = bench.scaled(5_000)
    async with bench.service(noop) as service:

        async def feed():
            for number in range(count):
                await service.enqueue(noop, number)
                await asyncio.sleep(0.002)

        for figure in await work_together(bench, service, count, feed, settings="default"):
            yield figure


if __name__ == "__main__":
    run_suite(
        "fleet",
        [
            backlog("alone", "One tuned worker drains 200,000 jobs.", noop, 200_000, size=1),
            backlog("tuned", "Four tuned workers drain 200,000 jobs.", noop, 200_000),
            backlog("default", "Four default workers drain 50,000 jobs.", noop, 50_000, settings="default"),
            backlog("slow", "Four default workers drain 10,000 jobs of 20 ms.", slow, 10_000, settings="default"),
            backlog("limited", "Four tuned workers drain 20,000 jobs under a cap and a rate limit.", limited, 20_000),
            stream,
        ],
        offered_stores=["postgres"],
    )
