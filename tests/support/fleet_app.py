"""The app that a fleet's worker processes run. Its tasks do what their arguments say, and keep a journal."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import time_machine
import uvicorn
from litestar import Litestar, get
from litestar.cli.main import litestar_group
from litestar.response import ServerSentEvent

from litestar_queues import QueueConfig, QueuePlugin, WorkerConfig, current_job, task


class Event(msgspec.Struct):
    """A line of the journal. `at` is on the monotonic clock, which all processes share."""

    kind: str
    task: str
    job: int
    slot: datetime
    pid: int
    at: float


class Launch(msgspec.Struct):
    """What one process is started with. `tasks` maps names to the options of `@task`."""

    directory: Path
    url: str
    tasks: dict
    worker: dict
    clock_error: float
    start_up: str
    """How a start-up hook waits for ever: "async", "blocking", or not at all."""
    command: tuple[str, ...]
    """What follows `litestar queues`."""
    port: int
    """If there is one, uvicorn serves the app there, on uvloop, in place of the command."""


launch: Launch
task_named = {}


def note(kind):
    job = current_job()
    event = Event(kind, job.record.task_name, job.record.id, job.scheduled_for, os.getpid(), time.monotonic())
    with (launch.directory / "journal").open("ab") as journal:
        journal.write(msgspec.json.encode(event) + b"\n")


def is_shut(gate):
    return gate and not (launch.directory / f"{gate}.open").exists()


async def act(gate: str = "", seconds: float = 0, manner: str = "polite", ballast: str = "") -> int:
    """Wait for a gate to open and for some seconds, and return the process's id."""
    note("start")
    if manner == "fatal":
        os._exit(1)
    if manner == "takes_signals":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if manner == "blocking":
        time.sleep(seconds)
        seconds = 0
    if manner == "holds_gil":
        ctypes.PyDLL(None).usleep(round(seconds * 1e6))
        seconds = 0
    if manner == "in_executor":
        await asyncio.to_thread(time.sleep, seconds)
    while True:
        try:
            while is_shut(gate):
                await asyncio.sleep(0.02)
            await asyncio.sleep(seconds)
            break
        except asyncio.CancelledError:
            note("stopped")
            if manner != "deaf":
                raise
    if manner == "fertile":
        await task_named[current_job().record.task_name].enqueue()
    note("end")
    return os.getpid()


def act_in_thread(gate: str = "", seconds: float = 0, manner: str = "polite") -> None:
    note("start")
    forking = multiprocessing.get_context("fork")
    if manner == "holds_gil":
        ctypes.PyDLL(None).usleep(round(seconds * 1e6))
    elif manner == "shares_gil":
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            ctypes.PyDLL(None).usleep(100_000)
    elif manner == "pool":
        with forking.Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    elif manner in ("terminates", "leaves_child"):
        child = forking.Process(target=time.sleep, args=[seconds])
        child.start()
        if manner == "terminates":
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
    elif manner == "subprocess":
        subprocess.run(["sleep", str(seconds)], check=True)
    elif manner == "own_threads":
        with ThreadPoolExecutor(1) as threads:
            for _ in range(100):
                threads.submit(time.sleep, seconds)
    else:
        time.sleep(seconds)
    while is_shut(gate):
        time.sleep(0.02)
    note("end")


async def start_up() -> None:
    if launch.start_up:
        print("Starting up", flush=True)
        time.sleep(600 if launch.start_up == "blocking" else 0)
        await asyncio.sleep(600)


@get("/events")
async def events() -> ServerSentEvent:
    async def until_told():
        while is_shut("events"):
            yield "tick"
            await asyncio.sleep(0.02)

    return ServerSentEvent(until_told())


def create_app() -> Litestar:
    for name, options in launch.tasks.items():
        task_named[name] = task(name, **options)(act_in_thread if name.endswith("in_thread") else act)
    tasks = list(task_named.values())
    config = QueueConfig(queue_backend=launch.url, tasks=tasks, worker=WorkerConfig(**launch.worker))
    routes = [events] if launch.port else []
    return Litestar(routes, on_startup=[start_up], plugins=[QueuePlugin(config)], openapi_config=None)


def main(given):
    """Be `litestar queues ...` or uvicorn, with all output in a file named after the process."""
    global launch
    launch = given
    log = os.open(launch.directory / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    if launch.clock_error:
        time_machine.travel(datetime.now(UTC) + timedelta(seconds=launch.clock_error)).start()
    if launch.port:
        uvicorn.run(create_app(), host="127.0.0.1", port=launch.port, loop="uvloop")
    else:
        litestar_group(["--app", f"{__name__}:create_app", "queues", *launch.command])
