"""The workers and producers of a soak: real processes, forked from a server that has done the imports."""

import asyncio
import ctypes
import multiprocessing
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from tests.soak.workload import SETTINGS_VARIABLE

STORE_WAS_DOWN = 1

forking = multiprocessing.get_context("forkserver")


def preload():
    modules = [
        "alembic.command",
        "litestar.cli.main",
        "litestar_queues.cli",
        "litestar_queues.store.db.postgres.database",
    ]
    forking.set_forkserver_preload([*modules, "sqlalchemy.ext.asyncio", "tests.support.queue", __name__])


class Share(ctypes.Structure):
    """The jobs that one producer is to have stored within `seconds`, in shared memory."""

    _fields_ = (
        ("jobs", ctypes.c_int64),
        ("seconds", ctypes.c_double),
        ("since", ctypes.c_double),
        ("stored", ctypes.c_int64),
    )

    def due(self):
        return min(self.jobs, int(self.jobs * (time.time() - self.since) / self.seconds))

    @property
    def is_done(self):
        return self.stored >= self.jobs and time.time() >= self.since + self.seconds


class Process:
    def __init__(self, settings, work, *args):
        self.name = settings.name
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
        return "Queue worker started" in self._log.read_text()

    @property
    def left_jobs_behind(self):
        return self.exit_code != 0 or "The store is out of reach" in self._log.read_text()

    @property
    def traceback(self):
        """The first that is not a failed attempt's, which the worker indents."""
        found = re.search(r"^Traceback .*\n(?: .*\n)*.*", self._log.read_text(), re.MULTILINE)
        return found and found[0]

    def send(self, number):
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def ended(self):
        while self.exit_code is None:
            await asyncio.sleep(0.02)


def _main(settings, log, work, args):
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ[SETTINGS_VARIABLE] = msgspec.json.encode(settings).decode()
    work(*args)


def work():
    from litestar.__main__ import run_cli

    sys.argv = ["litestar", "--app", "tests.soak.app:app", "queues", "worker"]
    run_cli()


def produce(*args):
    from litestar_queues import StoreError
    from tests.soak.producer import Producer

    try:
        asyncio.run(Producer(*args).run())
    except StoreError:
        sys.exit(STORE_WAS_DOWN)
