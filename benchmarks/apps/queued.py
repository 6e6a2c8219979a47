"""The same app with the plugin, and the `WorkerConfig` options in $BENCH_WORKER."""

import json
import os

from litestar import Litestar, post
from litestar.di import NamedDependency

from benchmarks.apps import plain
from litestar_queues import QueueConfig, QueuePlugin, QueueService, WorkerConfig, task


@task("noop")
async def noop(number: int) -> None:
    plain.counts["runs"] += 1


@post("/jobs")
async def enqueue(queue_service: NamedDependency[QueueService]) -> int:
    return (await queue_service.enqueue(noop, 0)).id


def create_app() -> Litestar:
    worker = WorkerConfig(**json.loads(os.environ["BENCH_WORKER"]))
    return plain.create_app([enqueue], [QueuePlugin(QueueConfig(queue_backend=plain.URL, worker=worker))])
