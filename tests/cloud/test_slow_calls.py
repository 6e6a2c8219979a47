"""One slow call to Google holds up its own enqueue and no other."""

import asyncio

import httpx
import pytest

from tests.cloud.stand_in import SILENCE
from tests.support.queue import until


@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize("slow_call", [0, 5])
async def test_only_the_enqueue_whose_call_is_slow_waits(cloud, google, echo, is_keyed, slow_call):
    cloud.backend["api_timeout"] = 60
    service = await cloud.service()
    google.fail("CreateTask", *[None] * slow_call, SILENCE)

    def enqueue(number):
        return asyncio.create_task(service.enqueue(echo.using(key=str(number)) if is_keyed else echo, number))

    together = [enqueue(number) for number in range(10)]
    try:
        await until(lambda: sum(each.done() for each in together) == 9)
        await asyncio.wait_for(enqueue(10), 20)
        assert (len(google.waiting()), sum(each.done() for each in together)) == (10, 9)
    finally:
        google.end_silence()
    ids = {job.id for job in await asyncio.gather(*together)}
    assert ids < {each.body["job_id"] for each in google.waiting()}


async def test_a_burst_that_outlasts_the_api_timeout_is_dispatched_whole(cloud, google, echo):
    cloud.backend["api_timeout"], google.latency = 4, 0.6  # Seven rounds of calls.
    service = await cloud.service()
    await asyncio.gather(*(service.enqueue(echo, number) for number in range(140)))
    assert len(google.waiting()) == 140


async def test_a_silent_google_does_not_make_a_burst_wait_in_turn(cloud, google, echo):
    cloud.backend["api_timeout"], google.broken["CreateTask"] = 0.1, SILENCE
    service = await cloud.service()
    await asyncio.gather(*(service.enqueue(echo, number) for number in range(100)))
    assert await service.count_jobs() == 100
    assert google.calls["CreateTask"] < 200


async def test_the_job_of_a_cancelled_enqueue_is_still_dispatched(cloud, google, echo):
    service = await cloud.service()
    enqueues = [asyncio.create_task(service.enqueue(echo, number)) for number in range(5)]
    await asyncio.sleep(0)
    for each in enqueues:
        each.cancel()
    await until(lambda: len(google.waiting()) == 5)
    assert await service.count_jobs() == 5


async def test_calls_under_way_share_certificates_and_no_pool(cloud, google, echo, monkeypatch):
    google.latency, busy, shared, contexts = 0.05, [], [], set()

    class Client(httpx.AsyncClient):
        def __init__(self, **options):
            contexts.add(options["verify"])
            super().__init__(**options)

        async def request(self, *arguments, **options):
            shared.append(self in busy)
            busy.append(self)
            try:
                return await super().request(*arguments, **options)
            finally:
                busy.remove(self)

    service = await cloud.service()
    monkeypatch.setattr(httpx, "AsyncClient", Client)
    await service.enqueue_many(echo, [()] * 40)
    assert (len(google.waiting()), set(shared), len(contexts)) == (40, {False}, 1)
