"""Tasks in child processes: the cost of a job, and the gain over threads for work that needs the CPU."""

import asyncio
import os

from benchmarks.bench import fill
from benchmarks.scenarios import Figure, run_suite
from benchmarks.timing import check, seconds, until_count
from litestar_queues import Worker, WorkerConfig, task


@task(executor="process")
def nothing(number: int) -> None:
    pass


@task(executor="process")
async def stay(number: int) -> int:
    await asyncio.sleep(0.2)
    return os.getpid()


def compute(number: int) -> int:
    return sum(each * each for each in range(2_000_000))


in_process = task("in_process", executor="process")(compute)
in_thread = task("in_thread")(compute)


async def start_every_child(service):
    children = set()
    while len(children) < (most := WorkerConfig().concurrency):
        jobs = await service.enqueue_many(stay, [(number,) for number in range(most)])
        children |= {(await job.wait()).result for job in jobs}


async def rate(service, what, count):
    """Jobs a second, from before the first is enqueued until the last ending is stored."""

    async def completed():
        return (await service.get_statistics()).completed

    async def run(goal):
        await fill(service, what, count)
        await until_count(completed, goal, pause=0.02)

    elapsed = await seconds(run(await completed() + count))
    check("failed jobs", (await service.get_statistics()).failed, 0)
    return count / elapsed


async def no_op(bench):
    """Jobs that do nothing, on default settings: from no child at all, and with every child started."""
    count = bench.scaled(15_000)
    async with bench.service(nothing, stay, settings="default") as service, Worker(service):
        yield Figure("first job", 1e3 * await seconds((await service.enqueue(nothing, 0)).wait()), "ms")
        yield Figure("while children start", await rate(service, nothing, count), "jobs/s")
        await start_every_child(service)
        yield Figure("with children started", await rate(service, nothing, count), "jobs/s", at_least=1500)


async def cpu_bound(bench):
    """One pure-Python computation in threads and in started children, on default settings."""
    count = bench.scaled(100, least=10)
    async with bench.service(in_process, in_thread, stay, settings="default") as service, Worker(service):
        await start_every_child(service)
        threads, processes = [await rate(service, each, count) for each in (in_thread, in_process)]
    yield Figure("threads", threads, "jobs/s")
    yield Figure("processes", processes, "jobs/s")
    yield Figure("processes over threads", processes / threads, "times", at_least=1.8)


if __name__ == "__main__":
    run_suite("executors", [no_op, cpu_bound])
