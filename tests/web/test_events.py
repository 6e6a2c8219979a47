"""`job_events`, over real HTTP."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from litestar import Litestar, get, post
from litestar.background_tasks import BackgroundTask
from litestar.params import FromPath, FromQuery
from litestar.response import ServerSentEvent

from litestar_queues import ConfigurationError, QueueConfig, QueuePlugin, WorkerConfig, job_events
from tests.cloud.deployment import serve
from tests.support.postgres import free_port
from tests.support.queue import QUICK
from tests.support.stepper import Stepper


@pytest.fixture
def stepper():
    return Stepper()


@pytest.fixture
async def site(url, stepper):
    """A client of an app that has a worker, and the app's service."""
    plugin = QueuePlugin(QueueConfig(queue_backend=url, worker=WorkerConfig(**QUICK)))

    @get("/{job_id:int}")
    async def follow(job_id: FromPath[int], result: FromQuery[bool] = False) -> ServerSentEvent:
        return job_events(await plugin.service.get_job(job_id), result=result)

    @post("/")
    async def start(key: FromQuery[str | None] = None) -> ServerSentEvent:
        return job_events(await stepper.task.using(key=key).enqueue())

    async with serve(Litestar([follow, start], plugins=[plugin], logging_config=None)) as client:
        yield client, plugin.service


async def parse(response):
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            assert name not in fields
            fields[name] = value
        else:
            if "data" in fields:
                yield fields if "event" in fields else json.loads(fields["data"])
            fields = {}


@asynccontextmanager
async def stream(client, path, method="GET"):
    async with asyncio.timeout(60), client.stream(method, path) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        yield parse(response)


async def all_events(client, path, method="GET"):
    async with stream(client, path, method) as events:
        return [each async for each in events]


async def next_progress(events):
    return await anext(each["progress"] async for each in events if each["progress"])


def end(status):
    return {"id": "end", "event": "end", "data": status}


async def test_text_stays_text_and_neither_arguments_nor_errors_are_sent(site, stepper):
    client, service = site
    job = await service.enqueue(stepper.task.using(metadata={"owner": "hidden"}), "hidden")
    message = "Zoë\r\n\r\nevent: end\ndata: <b>completed</b>"
    async with stream(client, f"/{job.id}?result=true") as events:
        stepper.report(1, message)
        assert await next_progress(events) == {"done": 1, "total": 10, "message": message}
        stepper.finish(RuntimeError("hidden"))
        last, ending = [each async for each in events]
    assert (last, ending) == ((await job.refresh()).record.summary(), end("failed"))
    assert "hidden" not in str(last)


@pytest.mark.parametrize("query", ["", "?key=once"])
async def test_the_result_is_sent_only_if_asked(site, stepper, query):
    client, _ = site
    stepper.finish()
    *changes, ending = await all_events(client, f"/{query}", "POST")
    assert (changes[-1]["status"], ending) == ("completed", end("completed"))
    assert not any("result" in each for each in changes)
    last, _ = await all_events(client, f"/{changes[0]['id']}?result=true")
    assert last["result"] == "done"


async def test_a_client_that_reconnects_gets_the_ending_and_is_then_told_to_stop(site, stepper):
    client, service = site
    job = await service.enqueue(stepper.task)
    async with stream(client, f"/{job.id}") as events:
        await anext(events)
    stepper.finish()
    await job.wait(timeout=20)
    last, ending = await all_events(client, f"/{job.id}")
    assert last["status"] == "completed"
    assert (await client.get(f"/{job.id}", headers={"Last-Event-ID": ending["id"]})).status_code == 204


async def test_a_stopping_server_closes_its_streams_without_an_ending(site, stepper):
    client, service = site
    job = await service.enqueue(stepper.task.using(delay=60))
    async with stream(client, f"/{job.id}") as events:
        await anext(events)
        service.store.watchers.end_streams()
        assert [each async for each in events] == []
    assert await all_events(client, f"/{job.id}") == []
    assert (await anext(job.watch())).status == "scheduled"


async def test_a_job_of_another_store_does_not_show_the_one_that_has_its_id_here(url, open_service, echo):
    ours, theirs = await open_service(), await open_service(queue_backend="memory")
    job = await theirs.get_job((await theirs.enqueue(echo)).id)
    assert (await ours.enqueue(echo)).id == job.id

    @get("/")
    async def follow() -> ServerSentEvent:
        return job_events(job)

    plugin = QueuePlugin(QueueConfig(queue_backend=url))
    async with serve(Litestar([follow], plugins=[plugin], logging_config=None)) as client:
        assert await all_events(client, "/") == [end("missing")]


async def test_a_quiet_stream_sends_comments_and_goes_on(site, monkeypatch, stepper):
    monkeypatch.setattr("litestar_queues.web.events._KEEP_ALIVE_INTERVAL", 0.01)
    client, service = site
    job = await service.enqueue(stepper.task)
    async with asyncio.timeout(20), client.stream("GET", f"/{job.id}") as response:
        lines = response.aiter_lines()
        for _ in range(3):
            await anext(line async for line in lines if line == ": keep-alive")
        stepper.finish()
        assert "data: completed" in [line async for line in lines]


async def test_one_timer_spans_a_streams_changes(site, monkeypatch, stepper):
    (client, service), loop, timers = site, asyncio.get_running_loop(), []
    call_at = loop.call_at

    def noted(when, *arguments, **options):
        timers.append(when - loop.time())
        return call_at(when, *arguments, **options)

    monkeypatch.setattr("litestar_queues.web.events._KEEP_ALIVE_INTERVAL", 777)
    monkeypatch.setattr(loop, "call_at", noted)
    job = await service.enqueue(stepper.task)
    async with stream(client, f"/{job.id}") as events:
        for done in range(3):
            stepper.report(done)
            await next_progress(events)
        stepper.finish()
        assert [each async for each in events][-1] == end("completed")
    assert sum(770 < each <= 777 for each in timers) == 1


async def test_a_stream_keeps_its_handlers_settings_and_ends_when_the_client_leaves(url, echo):
    plugin, left = (
        QueuePlugin(QueueConfig(queue_backend=url, worker=WorkerConfig(placement="external"))),
        asyncio.Event(),
    )

    async def note_end():
        left.set()

    @get("/", response_headers={"X-Team": "a"}, response_cookies={"seen": "1"}, background=BackgroundTask(note_end))
    async def follow() -> ServerSentEvent:
        return job_events(await echo.enqueue())

    async with serve(Litestar([follow], plugins=[plugin], logging_config=None)) as client, asyncio.timeout(20):
        async with client.stream("GET", "/") as response:
            assert (response.headers["X-Team"], response.cookies["seen"]) == ("a", "1")
            events = parse(response)
            assert (await anext(events))["status"] == "pending"
            assert not left.is_set()
        await left.wait()


@pytest.mark.parametrize("wrong", [None, 7])
def test_anything_but_a_job_is_refused(wrong):
    with pytest.raises(ConfigurationError, match="get_job"):
        job_events(wrong)


APP = """
from litestar import Litestar, get
from litestar.response import ServerSentEvent
from litestar_queues import QueueConfig, QueuePlugin, WorkerConfig, job_events, task

@task("later")
async def later() -> None: ...

@get("/")
async def follow() -> ServerSentEvent:
    return job_events(await later.using(delay=600).enqueue())

config = QueueConfig(queue_backend={url!r}, worker=WorkerConfig(placement={placement!r}))
app = Litestar([follow], plugins=[QueuePlugin(config)])
"""


@pytest.mark.parametrize("placement", ["asgi", "external"])
async def test_an_open_stream_does_not_hold_up_the_servers_shutdown(sqlite_url, tmp_path, placement):
    (tmp_path / "app.py").write_text(APP.format(url=sqlite_url, placement=placement))
    port, transport = free_port(), httpx.AsyncHTTPTransport(retries=8)
    with subprocess.Popen([sys.executable, "-m", "uvicorn", "--port", str(port), "app:app"], cwd=tmp_path) as server:
        try:
            async with (
                httpx.AsyncClient(transport=transport, trust_env=False, timeout=60) as client,
                stream(client, f"http://127.0.0.1:{port}") as events,
            ):
                assert (await anext(events))["status"] == "scheduled"
                server.terminate()
                assert [each async for each in events] == []
            await asyncio.to_thread(server.wait, 40)
        finally:
            server.kill()


async def test_a_handle_from_any_kind_of_enqueue_streams_its_job(url, echo):
    plugin = QueuePlugin(QueueConfig(queue_backend=url, worker=WorkerConfig(placement="external")))

    @get("/{place:int}")
    async def follow(place: FromPath[int]) -> ServerSentEvent:
        return job_events(jobs[place])

    async with serve(Litestar([follow], plugins=[plugin], logging_config=None)) as client:
        debounced = echo.using(key="b", debounce=5)
        kinds = [echo, echo, echo.using(delay=5), echo.using(key="a"), echo.using(key="a"), debounced, debounced]
        jobs = await asyncio.gather(*(each.enqueue() for each in kinds))
        large = await plugin.service.enqueue_many(echo, [("x" * 500_000,)] * 20)
        jobs += [large[0], large[-1]]
        await plugin.service.cancel_jobs(task_name=echo.name)
        streams = await asyncio.gather(*(all_events(client, f"/{place}") for place in range(len(jobs))))
    assert [events[-1] for events in streams] == [end("cancelled")] * len(jobs)
