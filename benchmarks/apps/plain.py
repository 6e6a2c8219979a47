"""An app that already uses advanced-alchemy, on the database in $BENCH_URL."""

import os

from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig, SQLAlchemyPlugin
from litestar import Litestar, get
from sqlalchemy import text

from benchmarks.adapters.base import with_async_driver

URL = os.environ["BENCH_URL"]
database = SQLAlchemyAsyncConfig(connection_string=with_async_driver(URL))
counts = {"runs": 0}


@get("/runs")
async def count_runs() -> int:
    return counts["runs"]


async def connect() -> None:
    async with database.get_session() as session:
        await session.execute(text("SELECT 1"))


def create_app(handlers=(), plugins=()) -> Litestar:
    return Litestar([count_runs, *handlers], plugins=[SQLAlchemyPlugin(database), *plugins], on_startup=[connect])
