"""The workers and producers of a soak: real processes, forked from a server that has imported the libraries."""

import asyncio
import compileall
import ctypes
import gc
import multiprocessing
import os
import re
import sys
import time
import zoneinfo
from contextlib import suppress
from pathlib import Path

import msgspec

from tests.soak.workload import SETTINGS_VARIABLE

STORE_WAS_DOWN = 1

forking = multiprocessing.get_context("forkserver")
# SQLAlchemy logs this when a stop interrupts a task that is giving a connection back, and then closes the connection.
_POOL_INTERRUPTED = re.compile(r"sqlalchemy\.pool.*\nTraceback .*\n(?: .*\n)*asyncio\.exceptions\.CancelledError")


def preload():
    """The server must not import the queue, since each process picks its own version."""
    libraries = ["advanced_alchemy.extensions.litestar", "aiosqlite", "alembic.command", "asyncpg", "litestar.cli.main"]
    forking.set_forkserver_preload([*libraries, "sqlalchemy.dialects.postgresql.asyncpg", __name__])
    compileall.compile_dir(Path(__file__).parents[2] / "src", quiet=1)


class Quota(ctypes.Structure):
    """So many are to be stored, at a steady pace, between two times."""

    _fields_ = (
        ("wanted", ctypes.c_int64),
        ("start", ctypes.c_double),
        ("end", ctypes.c_double),
        ("stored", ctypes.c_int64),
    )

    @property
    def behind(self):
        return int(self.wanted * min(1, (time.time() - self.start) / (self.end - self.start))) - self.stored

    @property
    def left(self):
        return max(0, self.wanted - self.stored)


class Share(ctypes.Structure):
    """One producer's part of the work, in shared memory. Its workflows count among its jobs."""

    _fields_ = (("jobs", Quota), ("workflows", Quota))

    @property
    def is_done(self):
        return not (self.jobs.left or self.workflows.left) and time.time() >= self.workflows.end


class Process:
    def __init__(self, settings, work, *args):
        self.name = settings.name
        self.is_released = bool(settings.release)
        self.is_signalled = False
        self._log = Path(settings.directory, f"{settings.name}.log")
        self._log.touch()
        self._process = forking.Process(target=_main, args=(settings, self._log, work, args), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def exit_code(self):
        return self._process.exitcode

    @property
    def has_started(self):
        with self._log.open() as log:
            return any("Queue worker started" in line or "Producer started" in line for line in log)

    @property
    def left_jobs_behind(self):
        return self.exit_code != 0 or "The store is out of reach" in self._log.read_text()

    @property
    def traceback(self):
        """The first that is not a failed attempt's, which the worker indents."""
        found = re.search(
            r"^Traceback .*\n(?: .*\n)*.*", _POOL_INTERRUPTED.sub("", self._log.read_text()), re.MULTILINE
        )
        return found and found[0]

    def send(self, number):
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def ended(self):
        while self.exit_code is None:
            await asyncio.sleep(0.05)


def _main(settings, log, work, args):
    gc.freeze()
    gc.set_threshold(700)  # Python's usual, since the soak measures memory.
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ[SETTINGS_VARIABLE] = msgspec.json.encode(settings).decode()
    zoneinfo.reset_tzpath([os.path.join(settings.directory, "zones"), *zoneinfo.TZPATH])
    if settings.release:
        sys.path.insert(0, settings.release)
        import litestar_queues

        assert litestar_queues.__file__.startswith(settings.release)
    work(*args)


def run_command(name):
    from litestar.__main__ import run_cli

    sys.argv = ["litestar", "--app", "tests.soak.app:create_app", "queues", name]
    run_cli()


def produce(*args):
    from litestar_queues import StoreError
    from tests.soak.producer import Producer

    try:
        asyncio.run(Producer(*args).run())
    except StoreError:
        sys.exit(STORE_WAS_DOWN)
