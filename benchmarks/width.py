"""Each feature timed through the interface that users call. `plain` gives the figures to compare with.

Name scenarios to run only those, as in `python -m benchmarks.width debounced -s sqlite --scale 10`.
"""

import asyncio
import inspect
import itertools
import random
import statistics
import subprocess
import sys
import time
from contextvars import ContextVar
from dataclasses import replace

from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig, SQLAlchemyPlugin
from litestar import Litestar
from litestar.di import NamedDependency
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from benchmarks.bench import SETTINGS, Runs, drain_rate, fill
from benchmarks.payloads import Order, receipts
from benchmarks.scenarios import Figure, run_suite
from benchmarks.servers import app_environment, serve
from benchmarks.timing import check, median_ms, percentile, seconds, until_count
from litestar_queues import (
    Fail,
    Partition,
    QueueConfig,
    QueueMaintenanceService,
    QueuePlugin,
    QueueService,
    Snooze,
    Worker,
    WorkerConfig,
    current_job,
    task,
)

CLAIMED = "status = 'running', prefetched = true, started_at = 1"
COMPLETED = "status = 'completed', finished_at = 1"


async def call_rate(label, call, count, coroutines=1):
    """Calls a second of `call(number)`."""

    async def take_share(first):
        for number in range(first, count, coroutines):
            await call(number)

    elapsed = await seconds(asyncio.gather(*map(take_share, range(coroutines))))
    return Figure(label + (f", from {coroutines} coroutines" if coroutines > 1 else ""), count / elapsed, "calls/s")


async def check_waiting(service, expected):
    check("jobs stored", (await service.get_statistics()).pending, expected)


async def round_trip(bench, runs, what, count, argument=lambda number: number):
    """Enqueue singly and in bulk, and drain on default and tuned settings."""
    singly, arguments = count // 10 + 1, [(argument(number),) for number in range(count)]
    figures = []
    for settings in SETTINGS:
        async with (await bench.another()).service(what, settings=settings) as service:
            one = await call_rate("enqueue", lambda number: service.enqueue(what, *arguments[number]), singly)
            bulk = Figure("enqueue_many", count / await seconds(service.enqueue_many(what, arguments)), "jobs/s")
            figures.append(Figure(f"drain, {settings}", await drain_rate(service, runs, count + singly), "jobs/s"))
    return [one, bulk, *figures]


async def drain_backlog(bench, runs, what, count):
    async with bench.service(what, settings="default") as service:
        await fill(service, what, count)
        return await drain_rate(service, runs, count)


async def against_plain(bench, runs, drain, at_least, unit="jobs/s"):
    """The rate of `drain(bench, count)` and its share of workload D's, as medians of interleaved rounds."""
    noop, count = runs.task(), bench.scaled(20_000, least=20)

    async def drain_plain(bench, count):
        return await drain_backlog(bench, runs, noop, count)

    rounds = [[await each(await bench.another(), count) for each in (drain_plain, drain)] for _ in range(3)]
    plain_rate, rate = map(statistics.median, zip(*rounds, strict=True))
    return [Figure("drain", rate, unit), Figure("of D", 100 * rate / plain_rate, "%", at_least=at_least)]


async def bare_share(bench, tasks, changes):
    """The share of a plain job's rate that the writes alone leave to an attempt: no look, lock, result or worker.

    The jobs go through `changes` in the order of their ids, a thousand to a commit, as at full pace.
    """
    noop, count = Runs().task("bare"), bench.scaled(20_000, least=20)

    async def update(db, statement):
        if inspect.isawaitable(done := db.raw.execute(statement)):
            await done

    async def taken(tasks, changes):
        jobs = count // changes.count(CLAIMED)
        async with (await bench.another()).service(*tasks) as service:
            await asyncio.gather(*(service.enqueue(each, 0) for each in random.Random(0).choices(tasks, k=jobs)))
            began = time.perf_counter()
            for first, change in itertools.product(range(0, jobs, 1000), changes):
                where = f"id > {first} AND id <= {first + 1000}"
                await service.store.database.write(update, f"UPDATE litestar_queues_jobs SET {change} WHERE {where}")
            return time.perf_counter() - began

    shares = [await taken([noop], [CLAIMED, COMPLETED]) / await taken(tasks, changes) for _ in range(3)]
    return Figure("the bare writes, of a plain job's", 100 * statistics.median(shares), "%")


async def plain(bench):
    """A no-op async task."""
    runs = Runs()
    for figure in await round_trip(bench, runs, runs.task(), bench.scaled(10_000, least=10)):
        yield figure


async def sync_tasks(bench):
    """A no-op task that runs in a thread."""
    runs = Runs()

    @task("blocking")
    def blocking(number: int) -> None:
        runs.note()

    async def drain(bench, count):
        return await drain_backlog(bench, runs, blocking, count)

    for figure in await against_plain(bench, runs, drain, at_least=60):
        yield figure


async def typed(bench):
    """A nested dataclass as argument and result, with a few lines and with 1,000."""
    runs, [(_, small)] = Runs(), receipts([0])

    @task("typed")
    async def echo(order: Order) -> Order:
        runs.note()
        return order

    for size, order, count in [("small", small, 10_000), ("large", replace(small, lines=small.lines[:1] * 1_000), 200)]:
        for figure in await round_trip(bench, runs, echo, bench.scaled(count, least=10), lambda _, order=order: order):
            yield replace(figure, label=f"{size}, {figure.label}")


async def payloads(bench):
    """100 KB of random hexadecimal text, as argument and result."""
    runs, noise = Runs(), random.Random(0)

    @task("large")
    async def echo(data: str) -> str:
        runs.note()
        return data

    count = bench.scaled(1_000, least=10)
    for figure in await round_trip(bench, runs, echo, count, lambda _: noise.randbytes(50_000).hex()):
        yield figure


async def keyed(bench):
    """Enqueueing with new keys, and with keys that an active job holds."""
    runs, count = Runs(), bench.scaled(2_000)
    noop = runs.task()
    async with bench.service(noop) as service:
        for coroutines in (1, 100):

            def enqueue(number, prefix=coroutines):
                return service.enqueue(noop.using(key=f"{prefix}:{number}"), number)

            yield await call_rate("new key", enqueue, count, coroutines)
            yield await call_rate("held key", enqueue, count, coroutines)
        await check_waiting(service, 2 * count)
        yield Figure("drain", await drain_rate(service, runs, 2 * count), "jobs/s")


async def debounced(bench):
    """Debounced enqueues, each of a new key and all of one."""
    noop, count = Runs().task(), bench.scaled(2_000)
    async with bench.service(noop) as service:
        for coroutines in (1, 100):
            for label, keys in (("new key", count), ("one key", 1)):

                def enqueue(number, prefix=f"{label} {coroutines}", keys=keys):
                    return service.enqueue(noop.using(key=f"{prefix}:{number % keys}", debounce=3600), number)

                yield await call_rate(label, enqueue, count, coroutines)
        check("jobs stored", await service.count_jobs(), 2 * count + 2)


async def partitioned(bench):
    """Each job in a capped partition of its own, which a field of a dataclass names."""
    runs, count = Runs(), bench.scaled(10_000, least=10)

    @task("partitioned", partition=Partition("order.number", max_concurrent=2))
    async def ship(order: Order) -> None:
        runs.note()

    for figure in await round_trip(
        bench, runs, ship, count, [order for _, order in receipts(range(count))].__getitem__
    ):
        yield figure


async def propagated(bench):
    """A no-op task with two context variables."""
    runs, count, variables = Runs(), bench.scaled(10_000), [ContextVar("tenant"), ContextVar("request_id")]
    noop = runs.task()
    for each in variables:
        each.set("0b0e7a52")
    async with QueueService(QueueConfig(queue_backend=bench.url, tasks=[noop], propagate=variables)) as service:
        yield await call_rate("enqueue", lambda number: service.enqueue(noop, number), count, coroutines=100)
        yield Figure("drain", await drain_rate(service, runs, count), "jobs/s")


async def exactly_once(bench):
    """Each job inserts a row through `db_session`, which commits with its ending."""
    runs, count = Runs(), bench.scaled(1_000)

    @task("ledger")
    async def ledger(number: int, db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(text("INSERT INTO ledger VALUES (:number)"), {"number": number})
        runs.note()

    database = SQLAlchemyAsyncConfig(connection_string=bench.async_url)
    async with database.get_engine().begin() as connection:
        await connection.execute(text("CREATE TABLE ledger (number integer PRIMARY KEY)"))
    plugin = QueuePlugin(QueueConfig(queue_backend=database, tasks=[ledger], worker=WorkerConfig(placement="external")))
    app = Litestar(plugins=[SQLAlchemyPlugin(database), plugin], logging_config=None)
    async with app.lifespan():
        await fill(plugin.service, ledger, count)
        yield Figure("drain", await drain_rate(plugin.service, runs, count, app=app), "jobs/s")


async def transactional(bench):
    """Enqueueing in the caller's transaction, commit included."""
    noop, count = Runs().task(), bench.scaled(1_000)
    engine = create_async_engine(bench.async_url)
    async with bench.service(noop) as service:

        async def enqueue(number):
            async with AsyncSession(engine) as session, session.begin():
                await service.enqueue(noop.using(session=session), number)

        yield await call_rate("one job a transaction", enqueue, count)
        yield await call_rate("one job a transaction", enqueue, count, coroutines=5)
        async with AsyncSession(engine) as session, session.begin():
            elapsed = await seconds(fill(service, noop.using(session=session), 10 * count))
        yield Figure("enqueue_many, before the commit", 10 * count / elapsed, "jobs/s")
        await check_waiting(service, 12 * count)
    await engine.dispose()


async def limits(bench):
    """Draining under caps and rate limits."""
    runs = Runs()
    cases = {
        "max_concurrent=1": ({"max_concurrent": 1}, 1_000),
        "max_concurrent=100": ({"max_concurrent": 100}, 10_000),
        "a rate limit that is never reached": ({"rate_limit": "1000000/s"}, 10_000),
        "rate_limit=1000/s": ({"rate_limit": "1000/s"}, 5_000),
    }
    for position, (label, (options, count)) in enumerate(cases.items()):
        limited = runs.task(f"limited_{position}", **options)
        async with bench.service(limited) as service:
            await fill(service, limited, bench.scaled(count))
            yield Figure(label, await drain_rate(service, runs, bench.scaled(count)), "jobs/s")


async def many_tasks(bench):
    """200 task names over 20 queues and 5 priorities, enqueued in random order."""
    runs, count = Runs(), bench.scaled(20_000)
    tasks = [runs.task(f"task_{each}", queue=f"queue_{each % 20}", priority=each % 5) for each in range(200)]
    chosen = random.Random(0).choices(tasks, k=count)
    for settings in SETTINGS:
        async with (await bench.another()).service(*tasks, settings=settings) as service:
            enqueued = await call_rate("enqueue", lambda number: service.enqueue(chosen[number], number), count, 100)
            yield Figure(f"drain, {settings}", await drain_rate(service, runs, count), "jobs/s")
    yield enqueued


async def many_limited(bench):
    """200 task names over 20 queues, one in ten of them capped, enqueued in random order."""
    runs = Runs()
    tasks = [
        runs.task(f"task_{each}", queue=f"queue_{each % 20}", max_concurrent=None if each % 10 else 3)
        for each in range(200)
    ]

    async def drain(bench, count):
        async with bench.service(*tasks, settings="default") as service:
            await asyncio.gather(*(service.enqueue(each, 0) for each in random.Random(0).choices(tasks, k=count)))
            return await drain_rate(service, runs, count)

    for figure in await against_plain(bench, runs, drain, at_least=70):
        yield figure
    yield await bare_share(bench, tasks, [CLAIMED, COMPLETED])


async def retry_storm(bench):
    """Every job raises on its first three attempts."""
    runs, attempts = Runs(), []

    @task("flaky", retries=3, retry_backoff=0.01)
    async def flaky(number: int) -> None:
        attempts.append(number)
        if current_job().record.retry_count < 3:
            raise ConnectionError("The other side is down")
        runs.note()

    async def drain(bench, count):
        attempts.clear()
        async with bench.service(flaky, settings="default") as service:
            await fill(service, flaky, jobs := count // 4)
            rate = 4 * await drain_rate(service, runs, jobs)
        check("attempts", len(attempts), 4 * jobs)
        return rate

    for figure in await against_plain(bench, runs, drain, at_least=40, unit="attempts/s"):
        yield figure
    # With as much text as these failures have, and each retry due at once.
    retried = (f"status = 'pending', retry_count = {n}, failures = '{'x' * (230 + 110 * n)}'" for n in (1, 2, 3))
    changes = [change for each in (*retried, COMPLETED) for change in (CLAIMED, each)]
    yield await bare_share(bench, [flaky], changes)


async def detours(bench):
    """Every job snoozes once; every job fails, and is followed by its `on_failure`."""
    runs, count, snoozed = Runs(), bench.scaled(5_000), set()

    @task("snoozer")
    async def snoozer(number: int) -> None:
        if number not in snoozed:
            snoozed.add(number)
            raise Snooze(0.01)
        runs.note()

    @task("doomed", on_failure=runs.task())
    async def doomed(number: int) -> None:
        raise Fail("It will never work")

    for label, what in (("Snooze", snoozer), ("on_failure", doomed)):
        async with (await bench.another()).service(what, settings="default") as service:
            await fill(service, what, count)
            yield Figure(label, 2 * await drain_rate(service, runs, count), "attempts/s")


async def signals(bench):
    """Waking suspended jobs, each with a signal."""
    runs, count = Runs(), bench.scaled(2_000)

    @task("approval")
    async def approval(number: int) -> None:
        check("the signal", await current_job().receive("approved", int), number)
        runs.note()

    async with bench.service(approval, settings="default") as service:
        jobs = await service.enqueue_many(approval, [(number,) for number in range(count)])
        async with Worker(service):
            elapsed = await seconds(until_count(lambda: service.count_jobs(status="waiting"), count, pause=0.02))
        yield Figure("suspending", count / elapsed, "jobs/s")
        yield await call_rate("send_signal", lambda at: service.send_signal(jobs[at].id, "approved", at), count, 100)
        yield Figure("resuming", await drain_rate(service, runs, count), "jobs/s")


async def watch(bench):
    """From enqueue to the last record of watch(), for one job at a time and for 1,000 at once."""
    noop, count = Runs().task(), bench.scaled(100, least=10)
    async with bench.service(noop, settings="default") as service, Worker(service):

        async def follow(number=0):
            seen = [record.status async for record in (await service.enqueue(noop, number)).watch()]
            check("the last status", seen[-1], "completed")

        figures = percentiles("one job", [await seconds(follow()) * 1e3 for _ in range(count)])
        figures.append(await call_rate("watch", follow, 30 * count, coroutines=10 * count))
    for figure in figures:
        yield figure


async def wait(bench):
    """From enqueue to the return of wait(), with the worker in this process and in another."""
    noop, count = Runs().task(), bench.scaled(200, least=10)

    async def measure(service, where):
        async def call(number=0):
            result = await service.enqueue(noop, number)
            check("status", (await result.wait(timeout=60)).status, "completed")

        times = [await seconds(call()) * 1e3 for _ in range(count)]
        crowd = await call_rate(f"worker {where}", call, 25 * count, coroutines=1_000)
        return [*percentiles(f"worker {where}", times), crowd]

    async with bench.service(noop, settings="default") as service:
        async with Worker(service):
            figures = await measure(service, "here")
        async with serve(bench, "queued"):
            figures += await measure(service, "elsewhere")
    for figure in figures:
        yield figure


def percentiles(label, times):
    return [Figure(f"{label}, p{rank}", percentile(times, rank / 100), "ms") for rank in (50, 99)]


async def catalog(bench):
    """Managing 10,000 stored schedules."""
    noop, count = Runs().task(), bench.scaled(10_000, least=10)
    some = count // 10
    async with bench.service(noop) as service:

        def register(number):
            cron = f"{number % 60} {number // 60 % 24} * * *"
            return service.register_schedule(f"tenant-{number}", noop, cron=cron, args=(number,))

        yield await call_rate("register_schedule", register, count)
        yield await call_rate("register_schedule, unchanged", register, some)
        counts = await service.get_statistics()
        check("occurrences", counts.scheduled + counts.pending, count)
        for call in (service.list_schedules, service.reassert_schedules):
            yield Figure(call.__name__, await median_ms(call), "ms")
        for verb in ("get", "pause", "resume", "trigger", "delete"):

            async def act(number, verb=verb):
                check(f"{verb} found it", bool(await getattr(service, f"{verb}_schedule")(f"tenant-{number}")), True)

            yield await call_rate(f"{verb}_schedule", act, some)


async def rules(bench):
    """Registering schedules that have a recurrence rule and a zone."""
    noop = Runs().task()
    async with bench.service(noop) as service:

        def register(number):
            rule = f"FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1;BYHOUR={number // 60 % 24};BYMINUTE={number % 60}"
            return service.register_schedule(f"rule-{number}", noop, rrule=rule, timezone="Europe/Berlin", args=(0,))

        for label in ("register_schedule", "register_schedule, unchanged"):
            yield await call_rate(label, register, bench.scaled(1_000))


async def maintenance(bench):
    """Maintenance with nothing to do among 100,000 jobs, then expiring and deleting as many."""
    runs, count = Runs(), bench.scaled(100_000)
    noop = runs.task()
    async with bench.service(noop) as service:
        upkeep = QueueMaintenanceService(service)

        async def clearing_rate(phase, status, remaining):
            elapsed = 0
            while getattr(await service.get_statistics(), status) > remaining:
                elapsed += await seconds(upkeep.run(phases=[phase]))
            return count / elapsed

        await fill(service, noop, count)
        await drain_rate(service, runs, count)
        yield Figure("a run with nothing to do", await median_ms(upkeep.run), "ms")
        await fill(service, noop.using(expires=0.001, result_ttl=0.001), count)
        yield Figure("expired", await clearing_rate("expired", "pending", 0), "jobs/s")
        check("expired jobs", (await service.get_statistics()).expired, count)
        await asyncio.sleep(30)  # Retention leaves an ending for that long, until it has been counted.
        yield Figure("retention", await clearing_rate("retention", "expired", 0), "jobs/s")


async def cli(bench):
    """Whole commands among 100,000 jobs, start-up included, beside one of Litestar's own without the plugin."""
    commands = [
        ("plain", "routes"),
        ("queued", "queues --help"),
        ("queued", "queues status --json"),
        ("queued", "queues jobs list --json"),
        ("queued", "queues jobs list --search 99999"),
        ("queued", "queues run-maintenance"),
        ("queued", "queues worker --burst"),
    ]
    noop = Runs().task()
    async with bench.service(noop) as service:
        await fill(service, noop.using(delay=3600), bench.scaled(100_000))
    for app, command in commands:
        line = [sys.executable, "-m", "litestar", "--app", f"benchmarks.apps.{app}:create_app", *command.split()]
        times = []
        for _ in range(min(bench.scaled(5), 5)):
            began = time.perf_counter()
            subprocess.run(line, env=app_environment(bench), stdout=subprocess.DEVNULL, check=True)
            times.append(time.perf_counter() - began)
        yield Figure(f"litestar {command}", statistics.median(times) * 1e3, "ms")


async def web(bench):
    """A trivial request's latency while its process is idle, while it drains 100,000 jobs, and while another does.

    The last is the floor: what the cores that a drain takes cost a request, with no worker on its loop.
    """
    noop, count, quiet = Runs().task(), bench.scaled(100_000, least=5_000), bench.scaled(1_000, least=50)

    async def timed_request(server):
        await asyncio.sleep(0.002)
        return await seconds(server.count_runs()) * 1e3

    async def during_drain(service, draining, asked):
        await service.pause_queue("default")
        await fill(service, noop, count)
        before = await draining.count_runs()
        await service.resume_queue("default")
        while await draining.count_runs() == before:
            await asyncio.sleep(0.002)
        drained = asyncio.create_task(until_count(draining.count_runs, before + count, pause=0.05))
        times = [await timed_request(asked)]
        while not drained.done():
            times.append(await timed_request(asked))
        await drained
        return times

    for settings in SETTINGS:
        fresh = await bench.another()
        async with (
            fresh.service(noop) as service,
            serve(fresh, "queued", settings) as server,
            serve(fresh, "plain") as bystander,
        ):
            await bystander.count_runs()
            figures = percentiles(f"{settings}, idle", [await timed_request(server) for _ in range(quiet)][1:])
            figures += percentiles(f"{settings}, draining", await during_drain(service, server, server))
            figures += percentiles(f"{settings}, beside a drain", await during_drain(service, server, bystander))
            posts = [await seconds(server.client.post("/jobs")) * 1e3 for _ in range(quiet)]
            await until_count(server.count_runs, 2 * count + quiet)
        for figure in figures + percentiles(f"{settings}, a request that enqueues", posts):
            yield figure


if __name__ == "__main__":
    run_suite("width", [each for each in list(globals().values()) if inspect.isasyncgenfunction(each)])
