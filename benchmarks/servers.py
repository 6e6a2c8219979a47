"""Running the apps in `apps/` as their users would."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
import psutil
from litestar import Litestar

from benchmarks.bench import SETTINGS
from benchmarks.timing import check
from litestar_queues import DashboardConfig, QueueConfig, QueuePlugin, WorkerConfig
from tests.support.postgres import HOST, free_port


@dataclass
class Server:
    process: psutil.Process
    client: httpx.AsyncClient
    start_up_seconds: float

    async def count_runs(self):
        return (await self.client.get("/runs")).raise_for_status().json()

    def memory_in_mib(self):
        return self.process.memory_info().rss / 2**20


def app_environment(bench, settings="default"):
    return os.environ | {"BENCH_URL": bench.url, "BENCH_WORKER": json.dumps(SETTINGS[settings])}


async def accepts_connections(port):
    try:
        _, writer = await asyncio.open_connection(HOST, port)
    except ConnectionRefusedError:
        return False
    writer.close()
    return True


@asynccontextmanager
async def serve(bench, app, settings="default"):
    """Serve "plain" or "queued" under uvicorn, which opens its port once start-up is complete."""
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", f"benchmarks.apps.{app}:create_app", "--no-access-log"]
    command += ["--host", HOST, "--port", str(port)]
    began = time.perf_counter()
    with subprocess.Popen(command, env=app_environment(bench, settings), stdout=sys.stderr) as process:
        try:
            while not await accepts_connections(port):
                check("the server's exit status", process.poll(), None)
                await asyncio.sleep(0.005)
            elapsed = time.perf_counter() - began
            async with httpx.AsyncClient(base_url=f"http://{HOST}:{port}", timeout=60, trust_env=False) as client:
                yield Server(psutil.Process(process.pid), client, elapsed)
        finally:
            process.terminate()


@asynccontextmanager
async def dashboard_reader(bench, *tasks):
    """Yield a function that fetches a page of the dashboard, from an app in this process that runs no jobs."""
    config = QueueConfig(
        queue_backend=bench.url,
        tasks=list(tasks),
        worker=WorkerConfig(placement="external"),
        dashboard=DashboardConfig(public=True),
    )
    app = Litestar(plugins=[QueuePlugin(config)], logging_config=None)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://{HOST}")

    async def read(page):
        (await client.get(config.dashboard.path + page)).raise_for_status()

    async with app.lifespan(), client:
        yield read
