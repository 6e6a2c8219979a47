"""One worker of the fleet. It reports its count of runs until its input ends, then the jobs that it ran."""

import asyncio
import json
import sys

import uvloop

from benchmarks.bench import Bench
from litestar_queues import Worker, task

ran = []


@task("noop")
async def noop(number: int) -> None:
    ran.append(number)


@task("slow")
async def slow(number: int) -> None:
    await asyncio.sleep(0.02)
    ran.append(number)


@task("limited", max_concurrent=20, rate_limit="1000000/s")
async def limited(number: int) -> None:
    ran.append(number)


async def main(url, settings):
    async with Bench(url, scale=1).service(noop, slow, limited, settings=settings) as service, Worker(service):
        end_of_input = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
        while not end_of_input.done():
            await asyncio.wait([end_of_input], timeout=0.02)
            print(len(ran), flush=True)
    print(json.dumps(ran))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
