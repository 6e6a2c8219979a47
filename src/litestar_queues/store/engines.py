"""Connections that are made as an app's own engine makes them."""

import asyncio
from typing import Any

from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.util import greenlet_spawn

from litestar_queues.store.sources import Source
from litestar_queues.store.urls import describe, parse_url


def source_of(engine: AsyncEngine) -> Source:
    if engine.dialect.driver == "asyncpg":
        return _AsyncpgEngine(engine)
    source = parse_url(engine.url.render_as_string(hide_password=False))
    assert isinstance(source, Source)
    return source


class _AsyncpgEngine(Source):
    def __init__(self, engine: AsyncEngine) -> None:
        self.label = describe(engine.url)
        self.hosts = [lambda: greenlet_spawn(_detached_connection, engine)]
        self.app_loop = asyncio.get_running_loop()


def _detached_connection(engine: AsyncEngine) -> Any:
    pooled = engine.pool.recreate().connect()
    pooled.commit()  # Keeps what the engine's connect hooks have set.
    raw = pooled.driver_connection
    pooled.detach()
    return raw
