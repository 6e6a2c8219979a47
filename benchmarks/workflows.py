"""Workloads H, I and J beside DBOS and Absurd, and a replay.

The clock runs from the first start to the last stored ending, with client and worker in one process.
"""

import asyncio
import sqlite3
import time
from contextlib import closing

import asyncpg

from benchmarks.contenders import Contender
from benchmarks.environments import interpreter
from benchmarks.processes import run_for_figures
from benchmarks.scenarios import Figure, run_suite
from benchmarks.timing import check, seconds, settle
from litestar_queues import Worker, current_job, step, task

PEERS = (
    Contender("dbos", "DBOS", "", "dbos", ("postgres", "sqlite"), requirements=("dbos==3.9.0",)),
    Contender(
        "absurd",
        "Absurd",
        "",
        "absurd-sdk",
        ("postgres",),
        requirements=("absurd-sdk==0.5.1", "absurdctl==0.5.1", "psycopg[binary]"),
    ),
)


@step
async def noop(number: int) -> int:
    return number


@task
async def in_steps(count: int) -> int:
    return sum([await noop(number) for number in range(count)])


@task
async def child(number: int) -> int:
    return number


@task
async def gather_children(count: int) -> int:
    return sum(await child.map([(number,) for number in range(count)]))


async def rates(bench, letter, what, workflows, size, unit):
    for settings in ("default", "tuned"):
        async with (await bench.another()).service(what, child, settings=settings) as service, Worker(service):

            async def run(workflows, size):
                jobs = await service.enqueue_many(what, [(size,)] * workflows)
                await jobs[-1].wait(timeout=100)  # Like the peers' clients, it polls one job at a time meanwhile.
                ended = await asyncio.gather(*(job.wait(timeout=100) for job in jobs))
                check("results", {job.result for job in ended}, {sum(range(size))})

            await run(2, 2)  # Statements are compiled at their first use.
            await settle()
            yield Figure(f"{letter}, {settings}", workflows * size / await seconds(run(workflows, size)), unit)


async def many_workflows(bench):
    """H: 500 workflows of 10 no-op steps."""
    async for figure in rates(bench, "H", in_steps, bench.scaled(500), 10, "steps/s"):
        yield figure


async def long_workflow(bench):
    """I: one workflow of 500 steps."""
    async for figure in rates(bench, "I", in_steps, 1, bench.scaled(500), "steps/s"):
        yield figure


async def fan_out(bench):
    """J: one parent gathers 1,000 children."""
    async for figure in rates(bench, "J", gather_children, 1, bench.scaled(1_000), "children/s"):
        yield figure


async def floor(bench):
    """The floor of I: a bare driver's synced commit for each step, with no fence, encoding or second thread."""
    count, insert = bench.scaled(500), "INSERT INTO floor VALUES ($1, 'result')"
    table = "CREATE TABLE floor (number bigint PRIMARY KEY, result text)"
    if bench.on_postgres:
        connection = await asyncpg.connect(bench.url)
        await connection.execute(table)
        began = time.perf_counter()
        for number in range(count):
            await connection.execute(insert, number)
        took = time.perf_counter() - began
        await connection.close()
    else:
        with closing(sqlite3.connect(bench.url.removeprefix("sqlite:///"), isolation_level=None)) as file:
            file.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {table}")
            began = time.perf_counter()
            for number in range(count):
                file.execute(insert, {"1": number})
            took = time.perf_counter() - began
    yield Figure("I, bare driver", count / took, "steps/s")


async def peers(bench):
    """H, I and J on DBOS and Absurd, which are installed at the first run."""
    sizes = {"H": (bench.scaled(500), 10), "I": (1, bench.scaled(500)), "J": (1, bench.scaled(1_000))}
    for peer in (each for each in PEERS if ("postgres" if bench.on_postgres else "sqlite") in each.stores):
        for letter, (workflows, size) in sizes.items():
            url = (await bench.another()).url
            arguments = ["-m", "benchmarks.workflow_peers", peer.name, url, letter, str(workflows), str(size)]
            rate = workflows * size / run_for_figures(interpreter(peer), arguments, 300)
            yield Figure(f"{letter}, {peer.label}", rate, "children/s" if letter == "J" else "steps/s")


async def replay(bench):
    """A replay of 10,000 stored steps, with the read of its journal."""
    count, times = bench.scaled(10_000), []

    @task
    async def replayed() -> None:
        began = time.perf_counter()
        await in_steps(count)
        times.append(time.perf_counter() - began)
        for _ in range(3):
            await current_job().sleep(0.05)

    async with bench.service(replayed) as service, Worker(service):
        await settle()
        check("status", (await (await service.enqueue(replayed)).wait(timeout=100)).status, "completed")
    yield Figure("replay", 1e3 * sum(times[1:]) / len(times[1:]), "ms", at_most=100)


if __name__ == "__main__":
    run_suite("workflows", [many_workflows, long_workflow, floor, fan_out, peers, replay])
