"""A week in which no instance outlives its request, and Google does everything that it warns of."""

import asyncio
import itertools
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

from litestar_queues import current_job, task
from tests.cloud.stand_in import REPLY_LOST

HOUR = timedelta(hours=1)


class Mischief:
    """Delivers each task in the next of the ways that can go wrong. ``used`` counts them."""

    def __init__(self, cloud):
        self.cloud, self.google = cloud, cloud.google
        self.used = Counter()
        self.may_finish, self.has_started = asyncio.Event(), asyncio.Event()
        self.may_finish.set()
        self._troubled = set()
        self._ways = itertools.cycle([getattr(self, name) for name in dir(self) if name.startswith("with_")])

    async def deliver(self, delivery):
        job_id = delivery.body.get("job_id")
        if job_id is None or job_id in self._troubled:
            return await self.cloud.deliver(delivery)
        self._troubled.add(job_id)
        way = next(self._ways)
        self.used[way.__name__] += 1
        return await way(delivery)

    async def with_a_duplicate(self, delivery):
        await asyncio.gather(self.cloud.request(delivery), self.cloud.deliver(delivery))

    async def with_the_next_one_early(self, delivery):
        await self.cloud.deliver(delivery)
        await self.cloud.deliver(next(each for each in self.google.waiting() if each.due_at > self.google.now()))

    async def with_a_delay(self, delivery):
        delivery.due_at += timedelta(minutes=40)

    async def with_the_task_vanished(self, delivery):
        self.google.remove(delivery)

    async def with_all_tries_spent(self, delivery):
        for _ in range(self.google.max_attempts):
            self.google.answered(delivery, 503)

    async def with_the_answer_lost(self, delivery):
        await self.cloud.request(delivery)
        self.google.answered(delivery, None)

    async def with_the_deadline_passing_in_mid_job(self, delivery):
        self.may_finish.clear()
        self.has_started.clear()
        first = asyncio.create_task(self.cloud.request(delivery))
        await asyncio.wait_for(self.has_started.wait(), 20)
        self.google.answered(delivery, None)
        await self.cloud.deliver(delivery)
        self.may_finish.set()
        await first

    async def with_the_instance_killed(self, delivery):
        await self.cloud.orphan(delivery.body["job_id"])
        self.google.answered(delivery, 500)

    async def with_a_creates_reply_lost(self, delivery):
        self.google.fail("CreateTask", REPLY_LOST)
        await self.cloud.deliver(delivery)

    async def with_creates_refused(self, delivery):
        self.google.fail("CreateTask", "UNAVAILABLE", "RESOURCE_EXHAUSTED")
        await self.cloud.deliver(delivery)

    async def with_the_keys_out_of_reach(self, delivery):
        self.google.fail("Keys", "UNAVAILABLE")
        await self.cloud.deliver(delivery)


async def test_a_week_of_faults_loses_no_job_and_runs_each_occurrence_once(cloud, google):
    runs, mischief = defaultdict(list), Mischief(cloud)

    async def work(name, what):
        mischief.has_started.set()
        await mischief.may_finish.wait()
        runs[name].append(what)

    @task("nightly", cron="30 2 * * *", timezone="Europe/Berlin")
    async def nightly() -> None:
        await work("nightly", current_job().scheduled_for)

    @task("sync", interval=12 * HOUR, jitter=600, retries=1, retry_backoff=60)
    async def sync() -> None:
        job = current_job()
        await work("sync", (job.scheduled_for, job.attempt))
        if job.attempt == 1 and job.scheduled_for.day % 2:
            raise RuntimeError("the other side is down")

    @task("mail", retries=1, retry_backoff=900)
    async def mail(day: int, fails: bool) -> None:
        await work("mail", (day, fails, current_job().attempt))
        if fails:
            raise RuntimeError("no such mailbox")

    @task("export", queue="long")
    async def export() -> None:
        await work("export", current_job().record.id)

    async def deliver(delivery):
        is_export = delivery.body.get("job_id") in exports
        await (cloud.deliver if is_export else mischief.deliver)(delivery)
        for execution in google.unfinished_executions():
            await cloud.execute(execution)

    # The week holds Berlin's spring clock change.
    start = datetime(2041, 3, 27, 9, 0, tzinfo=UTC)
    cloud.advance(seconds=(start - google.now()).total_seconds())
    cloud.backend |= {"maintenance_interval": 8 * HOUR, "cloud_run_jobs": cloud.run_jobs(queues=["long"])}
    google.max_attempts, exports = 6, []
    await cloud.start_and_stop()
    service = await cloud.service()
    first_sync = (await service.get_schedule("sync")).next_run

    for day in range(7):
        google.key_id = ("first", "second")[day % 2]
        google.broken = {"GetTask": "PERMISSION_DENIED"} if day in (2, 5) else {}
        if day % 3 == 0:
            google.fail("RunJob", "RESOURCE_EXHAUSTED", REPLY_LOST)
            exports.append((await service.enqueue(export.using(delay=HOUR))).id)
            google.fail("CreateTask", "UNAVAILABLE", "UNAVAILABLE")
        await service.enqueue(mail, day, True)
        await service.enqueue(mail.using(delay=(6 - day) * 12 * HOUR), day, False)
        await cloud.run_for(deliver, days=1)
    google.broken = {}
    await cloud.run_for(hours=8)

    assert len(mischief.used) == 11
    assert min(mischief.used.values()) >= 2
    berlin_nights = [(3, 28, 1, 30), (3, 29, 1, 30), (3, 30, 1, 30), (3, 31, 1, 0), *((4, d, 0, 30) for d in (1, 2, 3))]
    assert runs["nightly"] == [datetime(2041, *night, tzinfo=UTC) for night in berlin_nights]
    first_slot = runs["sync"][0][0]
    assert first_sync - timedelta(minutes=10) <= first_slot <= first_sync
    slots = [first_slot + 12 * HOUR * number for number in range(14)]
    assert runs["sync"] == [(slot, attempt) for slot in slots for attempt in ((1, 2) if slot.day % 2 else (1,))]
    assert sorted(runs["mail"]) == [(day, *run) for day in range(7) for run in ((False, 1), (True, 1), (True, 2))]
    assert runs["export"] == exports
    statistics = await service.get_statistics()
    assert (statistics.pending, statistics.running, statistics.scheduled, statistics.failed) == (0, 0, 2, 7)
