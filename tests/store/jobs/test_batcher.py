"""Enqueues that share a commit do not share a failure."""

import asyncio
import multiprocessing

import pytest

from litestar_queues import StoreError
from tests.support.queue import run_sql

REFUSE_POISON = {
    "sqlite": "CREATE TRIGGER refuse BEFORE INSERT ON litestar_queues_jobs WHEN NEW.payload LIKE '%poison%' "
    "BEGIN SELECT RAISE(ABORT, 'refused'); END",
    "postgresql": "ALTER TABLE litestar_queues_jobs ADD CHECK (payload NOT LIKE '%poison%')",
}


@pytest.mark.parametrize("is_keyed", [False, True])
async def test_a_job_that_the_database_refuses_fails_alone(open_service, url, echo, is_keyed):
    service = await open_service()
    run_sql(url, REFUSE_POISON[url.partition(":")[0]])
    given = ["poison" if index in (7, 8, 29) else index for index in range(30)]
    enqueues = (service.enqueue(echo.using(key=str(at)) if is_keyed else echo, each) for at, each in enumerate(given))
    results = await asyncio.gather(*enqueues, return_exceptions=True)

    assert [isinstance(each, StoreError) for each in results] == [each == "poison" for each in given]
    expected = [(job.id, (each,)) for job, each in zip(results, given, strict=True) if each != "poison"]
    assert [(job.id, job.args) for job in await service.list_jobs()][::-1] == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_an_enqueue_in_a_forked_child_raises_at_once(open_service, echo):
    service = await open_service()
    await asyncio.gather(*(service.enqueue(echo) for _ in range(5)))

    def in_child():
        for each in (echo, echo.using(key="k")):
            with pytest.raises(StoreError, match="forked"):
                asyncio.run(service.enqueue(each))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    await asyncio.to_thread(child.join, 20)
    assert child.exitcode == 0
    await service.enqueue(echo)
    assert await service.count_jobs() == 6
