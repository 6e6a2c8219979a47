"""Real worker processes, to kill, freeze and restart."""

import multiprocessing
import os
import signal
import sqlite3
import time
from contextlib import closing, contextmanager, nullcontext, suppress

import msgspec
import psutil
from sqlalchemy import make_url

from litestar_queues.store.db.sqlite.file_locks import LockFile
from litestar_queues.store.db.sqlite.write_turns import TURN_LOCK
from tests.support import fleet_app
from tests.support.queue import QUICK, until

STARTED = "Queue worker started"

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.support.warm_up"])


@contextmanager
def write_lock(sqlite_url):
    with closing(sqlite3.connect(make_url(sqlite_url).database, timeout=20, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def between_writes(sqlite_url):
    """The queue's writers take their turn before SQLite's lock, and one that froze with either would bar the rest."""
    index = LockFile.open(f"{make_url(sqlite_url).database}-shm")
    try:
        while True:
            with suppress(BlockingIOError):
                index.take(TURN_LOCK)
                break
            time.sleep(0.001)
        with write_lock(sqlite_url):
            yield
    finally:
        index.release()


class WorkerProcess:
    def __init__(self, launch):
        self._process = _processes.Process(target=fleet_app.main, args=[launch])
        self._process.start()
        self._url = launch.url
        self.pid = self._process.pid
        self._log = launch.directory / f"{self.pid}.log"

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def is_alive(self):
        return self._process.is_alive()

    async def ready(self):
        await until(lambda: STARTED in self.output or not self.is_alive, timeout=60)
        assert STARTED in self.output, self.output
        return self

    def send(self, number):
        os.kill(self.pid, number)

    def freeze(self):
        """Send SIGSTOP between transactions: frozen within one, it would keep all others out of a SQLite file."""
        with between_writes(self._url) if self._url.startswith("sqlite") else nullcontext():
            self.send(signal.SIGSTOP)
            while psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.join()

    async def terminate(self):
        """Send SIGTERM, and return the exit code."""
        self.send(signal.SIGTERM)
        await until(lambda: not self.is_alive)
        return self._process.exitcode


class Fleet:
    """Starts workers of `fleet_app` on one database, and reads their journal. On exit it kills those that are left."""

    def __init__(self, url, directory):
        self._url = url
        self._directory = directory
        self._workers = []
        (directory / "journal").touch()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self._workers:
            worker.kill()
            print(f"--- Worker {worker.pid}\n{worker.output}")  # pytest shows it if the test fails.

    def launch(self, tasks, *, settings=QUICK, clock_error=0, start_up="", command=("worker",), port=0, **overrides):
        """`overrides` are settings of the worker. `fleet_app.Launch` explains the rest."""
        worker = settings | overrides
        launch = fleet_app.Launch(self._directory, self._url, tasks, worker, clock_error, start_up, command, port)
        self._workers.append(WorkerProcess(launch))
        return self._workers[-1]

    async def start(self, tasks, **options):
        return await self.launch(tasks, **options).ready()

    def open(self, gate):
        (self._directory / f"{gate}.open").touch()

    def events(self, kind=None, **match):
        whole_lines = (self._directory / "journal").read_bytes().rpartition(b"\n")[0]
        events = msgspec.json.Decoder(fleet_app.Event).decode_lines(whole_lines)
        wanted = match | ({"kind": kind} if kind else {})
        return [each for each in events if all(getattr(each, name) == value for name, value in wanted.items())]

    async def seen(self, kind, count=1, timeout=50, **match):
        """Wait for so many events, and return the last of them."""
        await until(lambda: len(self.events(kind, **match)) >= count, timeout)
        return self.events(kind, **match)[count - 1]
