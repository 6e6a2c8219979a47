"""A fresh, fully durable database for each measurement."""

import tempfile
from contextlib import contextmanager

import asyncpg

from tests.support.postgres import PostgresCluster, postgres_available

STORES = {"postgres": "PostgreSQL", "sqlite": "SQLite"}
POSTGRES_SETTINGS = {"fsync": "on", "synchronous_commit": "on", "shared_buffers": "512MB", "max_wal_size": "4GB"}


async def execute(url, statement):
    """Run one statement on PostgreSQL, over a connection of its own, and return the first value."""
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


class SQLiteFiles:
    store = "sqlite"

    @contextmanager
    def fresh(self):
        with tempfile.TemporaryDirectory(prefix="litestar-queues-bench-") as directory:
            yield f"sqlite:///{directory}/bench.db"


class PostgresDatabases:
    store = "postgres"
    name = "bench"

    def __init__(self, cluster):
        self.cluster = cluster

    @contextmanager
    def fresh(self):
        try:
            yield self.cluster.create_database(self.name)
        finally:
            self.cluster.drop_database(self.name)


@contextmanager
def open_store(store, **postgres_settings):
    if store == "sqlite":
        yield SQLiteFiles()
        return
    if not postgres_available():
        raise SystemExit("No PostgreSQL server is installed: install one, or choose --store sqlite.")
    with PostgresCluster(POSTGRES_SETTINGS | postgres_settings) as cluster:
        yield PostgresDatabases(cluster)
