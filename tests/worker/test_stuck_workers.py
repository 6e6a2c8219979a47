"""Whatever keeps a worker or a job from making progress holds up no more than it must, and shows."""

import asyncio
from datetime import timedelta
from uuid import uuid4

from sqlalchemy import make_url

from litestar_queues import QueueConfig, QueueService, Worker, current_job, task
from litestar_queues.testing import QueueTester
from tests.support.probes import HOUR, JOBS, Probe, on_postgres, on_sqlite, refusing, service_on
from tests.support.queue import drain, run_sql, until


async def problem_of(service, kind, saying=""):
    async def find():
        problems = (await service.health()).problems
        return next((each for each in problems if each.kind == kind and saying in each.message), None)

    return await until(find)


async def test_an_outcome_that_the_store_refuses_holds_up_no_other_and_shows_in_health(url, open_service, echo):
    service = await open_service()
    async with Worker(service):
        async with refusing(url, "UPDATE", "NEW.result = '13'"):
            jobs = await service.enqueue_many(echo, [(number,) for number in range(10, 40)])
            refused = jobs.pop(3)
            jobs.append(await service.enqueue(echo))
            assert {(await job.wait(timeout=20)).status for job in jobs} == {"completed"}
            # Until the next renewal, health may show the claim that failed together with that outcome.
            await problem_of(service, "worker_stuck", saying=f"job {refused.id} is refused")
        assert (await refused.wait(timeout=20)).result == 13

        async def is_healthy():
            return (await service.health()).healthy

        await until(is_healthy)


async def test_outcomes_fit_a_database_whose_encoding_lacks_their_characters(postgres_server):
    @task
    async def price(fails: bool) -> str:
        current_job().report_progress(1, message="€")
        if fails:
            raise ValueError("not 5 €")
        return "5 € 🙂"

    name = f"latin_{uuid4().hex}"
    run_sql(postgres_server, f"CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    async with QueueService(QueueConfig(queue_backend=make_url(postgres_server).set(database=name))) as service:
        failed, done = await service.enqueue_many(price, [(True,), (False,)])
        await drain(service)
        assert (await failed.refresh()).error == "ValueError: not 5 \\u20ac"
        assert ((await done.refresh()).result, done.record.progress.message) == ("5 € 🙂", "€")
    run_sql(postgres_server, f"DROP DATABASE {name} WITH (FORCE)")


@on_postgres
async def test_a_worker_that_cannot_connect_for_its_lease_claims_nothing_and_says_so(url, open_service, caplog):
    probe, role = Probe(), f"role_{uuid4().hex}"
    operator = await open_service()
    run_sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'secret' CONNECTION LIMIT 1")
    for kind in ("TABLES", "SEQUENCES"):
        run_sql(url, f"GRANT ALL ON ALL {kind} IN SCHEMA public TO {role}")
    job = await operator.enqueue(probe.task)
    async with service_on(make_url(url).set(username=role, password="secret"), probe) as service, Worker(service):
        assert "too many connections" in (await problem_of(operator, "worker_stuck")).message
        assert ("cannot be renewed" in caplog.text, probe.starts) == (True, [])
        run_sql(url, f"ALTER ROLE {role} CONNECTION LIMIT 20")
        assert (await job.wait(timeout=20)).status == "completed"


@on_sqlite
async def test_a_worker_that_cannot_take_its_life_lock_claims_nothing_and_says_so(open_service, tmp_path, caplog):
    probe = Probe()
    service = await open_service()
    job, worker = await service.enqueue(probe.task), Worker(service)
    (obstacle := tmp_path / f"queue.db-life-{worker.id}").mkdir()
    async with worker:
        assert "could not lock a file" in (await problem_of(service, "worker_stuck")).message
        assert ("cannot be renewed" in caplog.text, probe.starts) == (True, [])
        obstacle.rmdir()
        assert (await job.wait(timeout=20)).status == "completed"


async def test_a_lost_job_is_reported_and_recovered_on_a_server_that_sleeps_between_calls(own_postgres):
    probe, url = Probe(interval=HOUR, initial_delay=0.001), own_postgres.url()
    async with service_on(url, probe) as service:
        await service.initialize_schedules()
    run_sql(url, f"UPDATE {JOBS} SET status = 'running', prefetched = false, worker_id = 'gone', lease_until = 0")
    await asyncio.to_thread(own_postgres.stop)
    await asyncio.to_thread(own_postgres.start)
    async with service_on(url, probe, lease=4) as service:
        assert "worker_lost" in [each.kind for each in (await service.health()).problems]
        await drain(service)
    assert len(probe.starts) == 1


def versions():
    @task("mail", expires=timedelta(days=7))
    async def old(user: int) -> str:
        return "old"

    @task("mail")
    async def new(user: int, locale: str = "en") -> str:
        return locale

    return old, new


async def test_jobs_with_a_new_parameter_all_complete_while_old_workers_run(open_service):
    old, new = versions()
    old_code, new_code = await open_service(tasks=[old]), await open_service(tasks=[new])
    async with Worker(old_code):
        jobs = [await new_code.enqueue(new, user, locale="de") for user in range(30)]

        async def says_why():
            return "locale" in ((await jobs[-1].refresh()).error or "")

        await until(says_why)
        async with Worker(new_code):
            await jobs[0].wait(timeout=60)
    async with QueueTester(new_code) as queue:
        await queue.advance(600)
    for job in jobs:
        record = (await job.refresh()).record
        assert (record.result, record.retry_count, record.failures, record.error) == ("de", 0, [], None)


async def test_a_job_that_fits_no_code_for_a_day_fails_with_the_cause(open_service):
    old, new = versions()
    job = await (await open_service(tasks=[new])).enqueue(new, 1, locale="de")
    async with QueueTester(await open_service(tasks=[old])) as queue:
        await queue.advance(23 * HOUR)
        assert (await job.refresh()).record.finished_at is None
        await queue.advance(2 * HOUR)
    assert ((await job.refresh()).status, "locale" in job.error) == ("failed", True)
