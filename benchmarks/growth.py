"""How speed holds as the tables grow, and what a queue costs the app around it.

Autovacuum is off, so that PostgreSQL has only the statistics that a scenario gives it: none; stale ones, taken
before the measured jobs were enqueued; or fresh ones.
"""

import asyncio
import statistics
import time
from functools import partial

import asyncpg

from benchmarks import workloads
from benchmarks.bench import SETTINGS, Runs, drain_rate, fill
from benchmarks.scenarios import Figure, run_suite
from benchmarks.servers import dashboard_reader, serve
from benchmarks.timing import check, median_ms, until_count
from litestar_queues import Worker, task

MILLION = 1_000_000
BLOCKED = 100_000
DRAINED = 20_000
REPEATS = 3
WARM_UP = 1_000


async def drain_beside_ballast(bench, service, runs, noop, on_stop=None):
    """Workload D on the loaded database, in turns with D on an empty one."""
    count = bench.scaled(DRAINED, least=1_000)
    for state in ("no", "stale", "fresh") if bench.on_postgres else (None,):
        loaded, empty = [], []
        for _ in range(REPEATS):
            async with (await bench.another()).service(noop) as control:
                # Warm its connections, as the loaded service's are: a cold control would flatter the ratio.
                await fill(control, noop, WARM_UP)
                await drain_rate(control, runs, WARM_UP)
                await fill(control, noop, count)
                empty.append(await drain_rate(control, runs, count))
            if state == "stale":
                await bench.sql("ANALYZE")
            await fill(service, noop, count)
            if state == "fresh":
                await bench.sql("ANALYZE")
            loaded.append(await drain_rate(service, runs, count, on_stop))
        label = f"D, {state} statistics" if state else "D"
        rate = statistics.median(loaded)
        yield Figure(label, rate, "jobs/s")
        yield Figure(f"{label}, of its rate when empty", 100 * rate / statistics.median(empty), "%", at_least=70)


async def add_finished(bench, service, runs, noop, count):
    await fill(service, noop, count)
    await drain_rate(service, runs, count)
    if bench.on_postgres:
        await bench.sql("VACUUM")


def with_ballast(load):
    """Make a scenario from a function that loads the database."""

    async def scenario(bench):
        runs = Runs()
        noop = runs.task()
        async with bench.service(noop) as service:
            await load(bench, service, runs, noop)
            async for figure in drain_beside_ballast(bench, service, runs, noop):
                yield figure

    scenario.__name__, scenario.__doc__ = load.__name__, load.__doc__
    return scenario


@with_ballast
async def finished(bench, service, runs, noop):
    """D beside 1,000,000 finished jobs."""
    await add_finished(bench, service, runs, noop, bench.scaled(MILLION))


@with_ballast
async def waiting(bench, service, runs, noop):
    """D at the head of 1,000,000 waiting jobs."""
    await fill(service, noop, bench.scaled(MILLION))


@with_ballast
async def later(bench, service, runs, noop):
    """D beside 1,000,000 jobs of higher priority that are due tomorrow."""
    await fill(service, noop.using(delay=86_400, priority=1), bench.scaled(MILLION))


@with_ballast
async def paused(bench, service, runs, noop):
    """D behind 100,000 jobs in a paused queue."""
    await service.pause_queue("paused")
    await fill(service, noop.using(queue="paused"), bench.scaled(BLOCKED))


@with_ballast
async def unknown(bench, service, runs, noop):
    """D behind 100,000 jobs of a task that the worker does not know."""
    await fill(service, runs.task("unknown"), bench.scaled(BLOCKED))


async def capped(bench):
    """D behind 100,000 jobs whose max_concurrent is full."""
    runs, holders = Runs(), []
    noop = runs.task()

    @task("capped", max_concurrent=1)
    async def hold_the_cap(number: int) -> None:
        holders.append(released := asyncio.Event())
        await released.wait()
        runs.note()

    def release():
        check("jobs that held the cap", len(holders), 1)
        holders.pop().set()

    async with bench.service(noop, hold_the_cap) as service:
        await fill(service, hold_the_cap, bench.scaled(BLOCKED))
        async for figure in drain_beside_ballast(bench, service, runs, noop, on_stop=release):
            yield figure


async def open_transaction(bench):
    """D of 500,000 jobs behind an open transaction, and then one job at a time. Only PostgreSQL keeps dead rows."""
    if not bench.on_postgres:
        return
    runs, count = Runs(), bench.scaled(500_000)
    noop = runs.task()

    async def one_at_a_time(service):
        async with Worker(service):
            began, before = time.perf_counter(), runs.count
            while (taken := time.perf_counter() - began) < 4:
                await (await service.enqueue(noop, 0)).wait()
        return (runs.count - before) / taken

    async def drain(service, count):
        await fill(service, noop, count)
        return await drain_rate(service, runs, count)

    async with bench.service(noop, settings="default") as service:
        usual, report = await one_at_a_time(service), await asyncpg.connect(bench.url)
        usual_drain = await drain(service, count // 5)
        await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        rate = await drain(service, count)
        yield Figure("D", rate, "jobs/s")
        yield Figure("D, of its usual rate", 100 * rate / usual_drain, "%", at_least=70)
        yield Figure("one at a time, of its usual rate", 100 * await one_at_a_time(service) / usual, "%", at_least=50)
        await report.close()


async def schedules(bench):
    """F and G per schedule with 100,000 schedules, against 1,000. Each is declared by a task of its own."""
    for letter, function in (("F", workloads.schedule_lateness), ("G", workloads.restart_with_schedules)):
        async for figure in cost_per_schedule(bench, "ours", letter, function):
            yield figure


async def registered(bench):
    """F per schedule with 100,000 run-time schedules of one task, against 1,000."""
    async for figure in cost_per_schedule(bench, "ours_registered", "F", workloads.schedule_lateness):
        yield figure


async def cost_per_schedule(bench, adapter, letter, function):
    async def measure(count, analyze):
        url = (await bench.another()).url
        trial = workloads.Trial(adapter, url, SETTINGS["default"], count, lead=3 + count / 1_500, analyze=analyze)
        return await workloads.figures_of(await trial.spawn(function))

    few, many = 1_000, bench.scaled(100_000, least=2_000)
    for analyze in (False, True) if bench.on_postgres else (False,):
        state = f", {'fresh' if analyze else 'no'} statistics" if bench.on_postgres else ""
        small_runs = [await measure(few, analyze) for _ in range(REPEATS)]
        for name, large in (await measure(many, analyze)).items():
            label, small = f"{letter} {name}{state}", statistics.median(run[name] for run in small_runs)
            yield Figure(f"{label}, with {few:,}", small, "ms")
            yield Figure(f"{label}, with {many:,}", large, "ms")
            yield Figure(f"{label}, cost per schedule", (large / many) / (small / few), "x", at_most=1.5)


async def listings(bench):
    """Pages of listings and of the dashboard among 1,000,000 jobs, nine in ten of them finished."""
    runs = Runs()
    noop, rare = runs.task(), runs.task("rare", queue="rare")
    async with bench.service(noop, rare) as service, dashboard_reader(bench, noop, rare) as read:
        oldest = await service.enqueue(rare.using(key="oldest"), 0)
        await drain_rate(service, runs, 1)
        await add_finished(bench, service, runs, noop, bench.scaled(900_000))
        await fill(service, noop, bench.scaled(100_000))
        pages = {
            "all jobs": service.list_jobs,
            "a common status": partial(service.list_jobs, status="completed"),
            "waiting jobs": partial(service.list_jobs, status="pending"),
            "a status that no job has": partial(service.list_jobs, status="failed"),
            "a common task": partial(service.list_jobs, task_name="noop"),
            "a rare task": partial(service.list_jobs, task_name="rare"),
            "a rare queue": partial(service.list_jobs, queue="rare"),
            "one key": partial(service.list_jobs, key="oldest"),
            "one job": partial(service.get_job, oldest.id),
            "statistics": service.get_statistics,
        }
        for page in ("", "/jobs", "/jobs?status=completed", "/jobs?queue=rare", f"/jobs/{oldest.id}", "/schedules"):
            pages[f"dashboard {page or '/'}"] = partial(read, page)
        check("jobs of the rare task", [job.id for job in await pages["a rare task"]()], [oldest.id])
        for state in (", no statistics", ", fresh statistics") if bench.on_postgres else ("",):
            for label, call in pages.items():
                yield Figure(label + state, await median_ms(call), "ms", at_most=100)
            if bench.on_postgres:
                await bench.sql("ANALYZE")


async def idle(bench):
    """Statements and processor time of an app whose worker has nothing to do, over three runs of maintenance."""
    window = bench.scaled(120, least=5)

    async def count_statements():
        if not bench.on_postgres:
            return 0
        others = "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'"
        return int(await bench.sql(others))

    if bench.on_postgres:
        await bench.sql("CREATE EXTENSION pg_stat_statements")
    shares = {}
    async with serve(bench, "plain") as plain, serve(bench, "queued") as queued:
        await asyncio.sleep(10)  # Past the work of starting up.
        statements = await count_statements()
        before = {name: sum(server.process.cpu_times()[:2]) for name, server in (("plain", plain), ("queued", queued))}
        await asyncio.sleep(window)
        for name, server in (("plain", plain), ("queued", queued)):
            shares[name] = 100 * (sum(server.process.cpu_times()[:2]) - before[name]) / window
        statements = await count_statements() - statements
    if bench.on_postgres:
        yield Figure("statements", statements * 60 / window, "a minute", at_most=60)
    yield Figure("processor, without the plugin", shares["plain"], "% of a core")
    yield Figure("processor, with it", shares["queued"], "% of a core", at_most=1)


async def memory(bench):
    """Resident memory of an app whose worker runs 1,000,000 jobs, against the same app without the plugin."""
    step = bench.scaled(MILLION / 10)
    noop = Runs().task()
    async with serve(bench, "plain") as plain:
        await plain.count_runs()
        without = plain.memory_in_mib()
    readings = []
    async with serve(bench, "queued", "tuned") as queued, bench.service(noop) as service:
        for steps in range(1, 11):
            await fill(service, noop, step)
            await until_count(queued.count_runs, steps * step, pause=0.1)
            readings.append(queued.memory_in_mib())
    yield Figure("without the plugin", without, "MiB")
    yield Figure("most added by the plugin", max(readings) - without, "MiB", at_most=25)
    yield Figure("growth after the first tenth of the jobs", readings[-1] - readings[0], "MiB")


async def cold_start(bench):
    """From starting uvicorn to its open port, with the plugin and without, when the schema is current."""
    times = {"plain": [], "queued": []}
    for _ in range(1 + bench.scaled(9, least=2)):
        for app, samples in times.items():
            async with serve(bench, app) as server:
                samples.append(server.start_up_seconds * 1e3)
    # The first start creates the schema and fills the disk cache.
    without, with_plugin = (statistics.median(samples[1:]) for samples in times.values())
    yield Figure("without the plugin", without, "ms")
    yield Figure("added by the plugin", 100 * (with_plugin / without - 1), "%", at_most=15)


if __name__ == "__main__":
    run_suite(
        "growth",
        [
            *(finished, waiting, later, paused, capped, unknown, open_transaction),
            *(schedules, registered, listings, idle, memory, cold_start),
        ],
        autovacuum="off",
        shared_preload_libraries="pg_stat_statements",
    )
