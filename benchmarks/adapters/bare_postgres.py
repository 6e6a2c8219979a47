from contextlib import asynccontextmanager

import asyncpg

from benchmarks.adapters.base import Adapter


class Queue(Adapter):
    """Not a queue: one column with no index, and nobody is woken."""

    @asynccontextmanager
    async def connected(self, install=False):
        self.database = await asyncpg.connect(self.url)
        await self.database.execute("CREATE TABLE jobs (number bigint)")
        yield
        await self.database.close()

    async def enqueue(self, number):
        await self.database.execute("INSERT INTO jobs VALUES ($1)", number)

    async def count_waiting(self):
        return await self.database.fetchval("SELECT count(*) FROM jobs")
