"""HTTP clients for calls to Google. httpx is imported on first use, so that nobody else pays for it."""

import logging
from collections.abc import Awaitable
from contextvars import ContextVar
from functools import cache
from ssl import SSLContext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx

_is_unlogged = ContextVar("litestar_queues_unlogged", default=False)


def http_client(**options: Any) -> "httpx.AsyncClient":
    import httpx

    return httpx.AsyncClient(verify=_trusted_certificates(), **options)


async def unlogged(request: Awaitable["httpx.Response"]) -> "httpx.Response":
    """Await a request without httpx's own log line, which would add one to the app's log for every job."""
    logging.getLogger("httpx").addFilter(_is_wanted)
    token = _is_unlogged.set(True)
    try:
        return await request
    finally:
        _is_unlogged.reset(token)


def _is_wanted(record: logging.LogRecord) -> bool:
    return not _is_unlogged.get()


@cache
def _trusted_certificates() -> SSLContext:
    """Loading them takes 20 ms, and the rest of a client 0.1."""
    import httpx

    return httpx.create_ssl_context()
