import sqlite3
import threading
from contextlib import asynccontextmanager, closing

from benchmarks.adapters.base import Adapter

WATCH_EVERY = 0.0002


class Queue(Adapter):
    """Not a queue: a blocking insert, and a thread that watches as closely as ours and deletes rows to start them."""

    def open(self):
        database = sqlite3.connect(self.sqlite_path, isolation_level=None)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        return closing(database)

    @asynccontextmanager
    async def connected(self, install=False):
        self.started = 0
        with self.open() as self.database:
            self.database.execute("CREATE TABLE IF NOT EXISTS jobs (number INTEGER)")
            yield

    @asynccontextmanager
    async def working(self):
        stopping = threading.Event()
        thread = threading.Thread(target=self.work, args=[stopping])
        thread.start()
        yield
        stopping.set()
        thread.join()

    def work(self, stopping):
        seen = None
        with self.open() as database:
            while not stopping.wait(WATCH_EVERY):
                if seen != (seen := database.execute("PRAGMA data_version").fetchone()):
                    for (number,) in database.execute("DELETE FROM jobs RETURNING number").fetchall():
                        self.on_start(number)
                        self.started += 1

    async def enqueue(self, number):
        self.database.execute("INSERT INTO jobs VALUES (?)", [number])

    async def count_completed(self):
        return self.started
