"""A job's changes as server-sent events, for an app's own handlers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast

import msgspec
from litestar import Litestar, Request
from litestar.response import ServerSentEvent, ServerSentEventMessage
from litestar.response.base import ASGIResponse
from litestar.status_codes import HTTP_204_NO_CONTENT

from litestar_queues.errors import ConfigurationError, StoreError
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.results import TaskResult, source_of
from litestar_queues.service import QueueService
from litestar_queues.tasks.context import running_service

_END = "end"
_RECONNECT_AFTER_MS = 1000
# Proxies close a connection that has been silent for 30 or 60 seconds.
_KEEP_ALIVE_INTERVAL = 15.0


def job_events(job: TaskResult[Any] | QueuedTaskRecord, *, result: bool = False) -> ServerSentEvent:
    """Return a response that sends ``job.summary()`` now and at each change, and then an event named ``end``.

    It checks no rights: the handler must first make sure that this client may see this job.

    Args:
        job: What an enqueue returned, or a record of the app's own queue.
        result: Whether to send the job's result too.
    """
    if not isinstance(job, TaskResult | QueuedTaskRecord):
        raise ConfigurationError(
            f"job_events takes a job, not a {type(job).__name__}. Read it with `await queue_service.get_job(id)`, "
            "and raise NotFoundException if that is None or another user's."
        )
    service = source_of(job) if isinstance(job, TaskResult) else running_service()
    return _JobEvents(_messages(cast("QueueService", service), job, result))


class _JobEvents(ServerSentEvent):
    def to_asgi_response(self, app: Litestar | None, request: Request[Any, Any, Any], **options: Any) -> ASGIResponse:
        # A browser reconnects whenever a stream closes, until it is answered with a 204.
        if request.headers.get("Last-Event-ID") == _END:
            return ASGIResponse(status_code=HTTP_204_NO_CONTENT, headers={"Cache-Control": "no-store"})
        return super().to_asgi_response(app, request, **options)


async def _messages(
    service: QueueService, job: TaskResult[Any] | QueuedTaskRecord, result: bool
) -> AsyncIterator[ServerSentEventMessage]:
    # When the server stops, the stream closes with no `end`, and so the browser asks the next server.
    with suppress(StoreError), service.store.watchers.watch(job.id, is_stream=True) as watch:
        yield ServerSentEventMessage(None, retry=_RECONNECT_AFTER_MS)
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_INTERVAL):
                    found = await watch.next()
            except TimeoutError:
                yield ServerSentEventMessage(None, comment="keep-alive")
                continue
            record = found and service.record_of(found.row, found.now)
            # The id of a record from another service's store stands for a stranger's job here.
            if record is None or (isinstance(job, QueuedTaskRecord) and record.created_at != job.created_at):
                yield ServerSentEventMessage("missing", event=_END, id=_END)
                return
            shown = record.summary()
            if not result:
                del shown["result"]
            yield ServerSentEventMessage(msgspec.json.encode(shown))
            if record.status.is_ending:
                yield ServerSentEventMessage(record.status.value, event=_END, id=_END)
                return
