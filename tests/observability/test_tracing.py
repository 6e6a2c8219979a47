import asyncio

import httpx
import pytest
from litestar import Litestar, post
from litestar.plugins.opentelemetry import OpenTelemetryConfig, OpenTelemetryPlugin
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from litestar_queues import PayloadError, QueueConfig, QueuePlugin, TracingConfig, current_job, task
from tests.support.queue import async_url, drain


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.config = TracingConfig(tracer_provider=self.provider)
        self.span = self.provider.get_tracer("app").start_as_current_span

    def named(self, name):
        return [each for each in self.exporter.get_finished_spans() if each.name == name]

    def ancestors(self, span):
        by_id = {each.context.span_id: each for each in self.exporter.get_finished_spans()}
        parent = span.parent and by_id.get(span.parent.span_id)
        return [parent.name, *self.ancestors(parent)] if parent else []


@pytest.fixture
def traces():
    return Traces()


async def test_a_trace_runs_from_the_request_through_jobs_in_another_service(open_service, url, traces):
    @task
    def deliver(address: str):
        with traces.span("smtp"):
            pass

    @task
    async def welcome(address: str):
        await deliver.enqueue(address)

    @post("/users")
    async def sign_up() -> int:
        return (await welcome.enqueue("ada@example.org")).id

    plugins = [
        OpenTelemetryPlugin(OpenTelemetryConfig(tracer_provider=traces.provider)),
        plugin := QueuePlugin(QueueConfig(queue_backend=url, tracing=traces.config)),
    ]
    app, trace_id = Litestar([sign_up], plugins=plugins, logging_config=None), "ab" * 16
    headers = {"traceparent": f"00-{trace_id}-{'cd' * 8}-01", "baggage": "token=hunter2"}
    async with plugin.without_worker(app), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        job_id = (await client.post("http://app/users", headers=headers)).json()
    service = await open_service(tracing=traces.config)
    await drain(service)

    [smtp], [attempt] = traces.named("smtp"), traces.named("process welcome")
    assert traces.ancestors(smtp) == [
        "process deliver",
        "send deliver",
        "process welcome",
        "send welcome",
        "POST /users",
    ]
    assert smtp.context.trace_id == int(trace_id, 16)
    assert (attempt.kind, attempt.attributes["messaging.message.id"]) == (SpanKind.CONSUMER, str(job_id))
    assert "hunter2" not in str((await service.get_job(job_id)).metadata)
    assert "ada@" not in "".join(each.to_json() for each in traces.exporter.get_finished_spans())


async def test_every_way_to_enqueue_carries_the_trace_and_keeps_the_options(open_service, url, traces):
    @task
    async def work(): ...

    service, engine = await open_service(tracing=traces.config), create_async_engine(async_url(url))
    metadata = {"price": "1.10", "count": 2**62}
    with traces.span("request"):
        await service.enqueue_many(task=work, calls=[(), ()])
        keyed = await service.enqueue(work.using(key="once", metadata=metadata, priority=3))
        await service.enqueue("work")
        async with AsyncSession(engine) as session:
            await service.enqueue(work.using(session=session))
            await service.enqueue_many(work, [()], session=session)
            await session.commit()
            await service.enqueue(work.using(session=session))
    await engine.dispose()
    await drain(service)
    assert [traces.ancestors(each) for each in traces.named("process work")] == [["send work", "request"]] * 6
    assert traces.named("send work")[0].attributes["messaging.batch.message_count"] == 2
    record = (await keyed.refresh()).record
    assert (record.key, record.priority, record.metadata["price"], record.metadata["count"]) == (
        "once",
        3,
        "1.10",
        2**62,
    )


async def test_each_attempt_has_a_span_and_untraced_jobs_start_their_own_trace(open_service, traces):
    @task(retries=1, retry_backoff=0)
    async def flaky():
        assert current_job().attempt == 2

    @task
    async def plain(): ...

    service = await open_service(tracing=traces.config)
    await service.enqueue(flaky)
    await service.enqueue(plain.using(metadata={"otel": {"traceparent": 5}}))
    await service.register_schedule("nightly", plain, cron="@daily")
    await service.trigger_schedule("nightly")
    with traces.span("worker"):
        await drain(service)
    first, second = traces.named("process flaky")
    assert first.parent == second.parent
    assert (first.status.status_code, second.status.status_code) == (StatusCode.ERROR, StatusCode.UNSET)
    assert [each.attributes.get("error.type") for each in (first, second)] == ["AssertionError", None]
    assert first.events[0].attributes["exception.type"] == "AssertionError"
    assert [each.attributes["litestar_queues.outcome"] for each in (first, second)] == ["retry", "completed"]
    assert {
        (each.parent, each.attributes.get("litestar_queues.schedule")) for each in traces.named("process plain")
    } == {
        (None, None),
        (None, "nightly"),
    }


async def test_every_failed_span_names_the_type_of_its_error(open_service, traces):
    @task
    def leave(code: int):
        raise SystemExit(code)

    @task(timeout=0.05)
    async def hang():
        await asyncio.Event().wait()

    service = await open_service(tracing=traces.config)
    with pytest.raises(PayloadError):
        await service.enqueue(leave)
    await service.enqueue(leave, 1)
    await service.enqueue(hang)
    await drain(service)
    failed = [each for each in traces.exporter.get_finished_spans() if each.status.status_code == StatusCode.ERROR]
    assert {each.name: each.attributes["error.type"] for each in failed} == {
        "send leave": "litestar_queues.errors.PayloadError",
        "process leave": "SystemExit",
        "process hang": "TimeoutError",
    }
