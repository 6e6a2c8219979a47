"""Signals at awkward times and places: during start-up, inside uvicorn, and when Cloud Run moves an execution."""

import asyncio
import signal
import time

import httpx
import psutil
import pytest

from tests.support.postgres import free_port
from tests.support.probes import on_postgres
from tests.support.queue import QUICK, free_lost_jobs, run_sql, until

WORK = {"work": {}, "work_in_thread": {}}


async def under_uvicorn(fleet, port):
    server = await fleet.start(WORK, port=port)
    await until(lambda: "Uvicorn running" in server.output)
    return server


async def test_a_task_may_fork_and_end_its_children_under_uvicorn_with_uvloop(fleet, client):
    server = await under_uvicorn(fleet, port := free_port())
    for manner in ["pool", "terminates"] * 3:
        job = await client.enqueue("work_in_thread", seconds=60, manner=manner)
        assert (await job.wait(timeout=20)).status == "completed"

    fleet.open("events")
    async with httpx.AsyncClient(trust_env=False, timeout=60) as browser:
        assert (await browser.get(f"http://127.0.0.1:{port}/events")).status_code == 200
    assert "Shutting down" not in server.output


async def test_claiming_stops_at_the_signal_while_uvicorn_waits_for_an_event_stream(fleet, client):
    server = await under_uvicorn(fleet, port := free_port())
    running = await client.enqueue("work", "never")
    await fleet.seen("start")
    async with (
        httpx.AsyncClient(trust_env=False, timeout=60) as browser,
        browser.stream("GET", f"http://127.0.0.1:{port}/events"),
    ):
        server.send(signal.SIGTERM)
        await until(lambda: "Waiting up to" in server.output)
        late = await client.enqueue("work")
        await fleet.seen("stopped")

        async def has_left():
            return not (await client.get_statistics()).workers

        await until(has_left)
        assert server.is_alive
        assert [(await job.refresh()).status for job in (running, late)] == ["pending", "pending"]
        assert len(fleet.events("start")) == 1
        fleet.open("events")
        await until(lambda: not server.is_alive)
    assert "Application shutdown complete" in server.output


@pytest.mark.parametrize(("hook", "exit_code"), [("async", 0), ("blocking", 1)])
async def test_sigterm_ends_a_worker_whose_start_up_hook_waits(fleet, client, hook, exit_code):
    job = await client.enqueue("work")
    worker = fleet.launch(WORK, start_up=hook, shutdown_grace=4)
    await until(lambda: "Starting up" in worker.output)
    signalled_at = time.monotonic()

    assert await worker.terminate() == exit_code
    assert time.monotonic() - signalled_at < 7
    assert ("in start_up" in worker.output) == (hook == "blocking")
    assert (await job.refresh()).status == "pending"


@on_postgres
async def test_an_execution_that_cloud_run_moves_keeps_its_job(url, fleet, client):
    job = await client.enqueue("work", "gate")
    execution = fleet.launch(WORK, command=("run-job", str(job.id)), lease=0.5, stall_limit=60)
    await fleet.seen("start")
    leases = "SELECT FROM litestar_queues_processes WHERE lease_until > extract(epoch FROM now() + '30 s') * 1e6"
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"

    execution.send(signal.SIGTSTP)
    await until(lambda: run_sql(url, leases))
    execution.freeze()
    run_sql(url, f"SELECT pg_terminate_backend(pid, 5000) {others}")
    await asyncio.sleep(QUICK["lease"])
    assert await free_lost_jobs(client) == 0
    execution.send(signal.SIGCONT)
    await until(lambda: not run_sql(url, leases))
    fleet.open("gate")

    assert ((await job.wait(timeout=20)).status, job.record.failures) == ("completed", [])
    assert [each.kind for each in fleet.events()] == ["start", "end"]


async def test_a_stop_that_signals_a_tasks_subprocess_too_does_not_fail_the_job(fleet, client):
    worker = psutil.Process((await fleet.start(WORK)).pid)
    job = await client.enqueue("work_in_thread", seconds=600, manner="subprocess")
    [program] = await until(lambda: [each for each in worker.children() if each.name() == "sleep"])

    worker.terminate()  # As systemd stops a service.
    program.terminate()

    async def failures():
        return (await job.refresh()).record.failures

    assert "CalledProcessError" in (await until(failures))[0].error
    assert job.status in ("scheduled", "pending")
