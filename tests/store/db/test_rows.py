"""Values reach the database and come back as they were, however a batch or a wide row travels."""

import pytest

from litestar_queues import current_job, task
from tests.support.probes import JOBS, on_sqlite
from tests.support.queue import drain, run_sql

ODD = ['"', "\\", "null", "[1]", '{"a":1}', "1e5", "007", "é😀", "a\\u0041"]


@pytest.fixture
def reporter():
    @task("reporter")
    async def reporter(text: str) -> list:
        record = current_job().record
        return [text, record.key, record.queue, record.metadata, record.priority]

    return reporter


async def test_a_claimed_job_has_the_text_that_it_was_given(open_service, reporter):
    service, expected = await open_service(tasks=[reporter]), {}
    for text in ODD:
        options = {"key": text, "queue": text, "metadata": {text: f"{text}\n\0"}, "priority": -(2**15)}
        job = await service.enqueue(reporter.using(**options), text)
        expected[job] = [text, *options.values()]
    await drain(service)
    assert [(await job.refresh()).result for job in expected] == list(expected.values())


@on_sqlite
async def test_a_row_that_a_script_gave_bytes_holds_up_no_other(open_service, url, reporter):
    service = await open_service(tasks=[reporter])
    edited, other = await service.enqueue_many(reporter.using(metadata={"a": 1}), [("edited",), ("other",)])
    run_sql(url, f"UPDATE {JOBS} SET metadata = CAST(metadata AS BLOB) WHERE id = {edited.id}")
    await drain(service)
    assert [(await job.refresh()).result[3] for job in (edited, other)] == [{"a": 1}] * 2
