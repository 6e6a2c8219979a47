"""A job's changes as server-sent events, for an app's own handlers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast

import msgspec
from litestar import Litestar, Request
from litestar.response import ServerSentEvent, ServerSentEventMessage
from litestar.response.base import ASGIResponse
from litestar.response.streaming import ASGIStreamingResponse
from litestar.status_codes import HTTP_204_NO_CONTENT
from litestar.types import Receive, Send

from litestar_queues.errors import ConfigurationError, StoreError
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.results import TaskResult, source_of
from litestar_queues.jobs.rows import JobRow
from litestar_queues.service import QueueService
from litestar_queues.tasks.context import running_service
from litestar_queues.times import to_datetime

_END = "end"
_RECONNECT_AFTER_MS = 1000
# Proxies close a connection that has been silent for 30 or 60 seconds.
_KEEP_ALIVE_INTERVAL = 15.0

_Job = TaskResult[Any] | QueuedTaskRecord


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
    """Does without Litestar's own iterator and stream, which hold 60 more objects for each open response.

    Every full garbage collection visits those, and with 5,000 responses one takes 0.4 s even without them.
    """

    def __init__(self, messages: AsyncIterator[bytes]) -> None:
        super().__init__(messages)
        self.iterator = messages

    def to_asgi_response(self, app: Litestar | None, request: Request[Any, Any, Any], **options: Any) -> ASGIResponse:
        # A browser reconnects whenever a stream closes, until it is answered with a 204.
        if request.headers.get("Last-Event-ID") == _END:
            return ASGIResponse(status_code=HTTP_204_NO_CONTENT, headers={"Cache-Control": "no-store"})
        usual = cast("ASGIStreamingResponse", super().to_asgi_response(app, request, **options))
        stream = _EventStream(iterator=usual.iterator, background=usual.background, status_code=usual.status_code)
        stream.headers.headers, stream.is_head_response = usual.encode_headers(), usual.is_head_response
        return stream


class _EventStream(ASGIStreamingResponse):
    async def send_body(self, send: Send, receive: Receive) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                listener = group.create_task(_raise_on_disconnect(receive))
                async for message in self.iterator:
                    body = message if isinstance(message, bytes) else message.encode()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                listener.cancel()
                await send({"type": "http.response.body", "body": b"", "more_body": False})
        except* _DisconnectError:
            pass


class _DisconnectError(Exception):
    """The client has gone."""


async def _raise_on_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise _DisconnectError


async def _messages(service: QueueService, job: _Job, result: bool) -> AsyncIterator[bytes]:
    # When the server stops, the stream closes with no `end`, and so the browser asks the next server.
    with suppress(StoreError), service.store.watchers.watch(job.id, is_stream=True) as watch:
        yield ServerSentEventMessage(None, retry=_RECONNECT_AFTER_MS).encode()
        # One timer spans many changes. A timeout for each costs 4 microseconds, and more in garbage collection.
        timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_INTERVAL, watch.interrupt)
        try:
            while True:
                try:
                    found = await watch.next()
                except TimeoutError:
                    timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_INTERVAL, watch.interrupt)
                    yield ServerSentEventMessage(None, comment="keep-alive").encode()
                    continue
                if found is None or _is_another(found.row, job):
                    yield _end("missing")
                    return
                yield _summary(service.record_of(found.row, found.now), result)
                if found.status.is_ending:
                    yield _end(found.status.value)
                    return
        finally:
            timer.cancel()


def _is_another(row: JobRow, job: _Job) -> bool:
    """The id of a record from another service's store stands for a stranger's job here."""
    return isinstance(job, QueuedTaskRecord) and to_datetime(row.created_at) != job.created_at


def _summary(record: QueuedTaskRecord, result: bool) -> bytes:
    shown = record.summary()
    if not result:
        del shown["result"]
    return ServerSentEventMessage(msgspec.json.encode(shown)).encode()


def _end(status: str) -> bytes:
    return ServerSentEventMessage(status, event=_END, id=_END).encode()
